"""Settings, `aiquery.toml`, secrets and the package itself."""

import stat
import subprocess
import sys

import pytest

import aiquery
from tests.child import Child

SECRET = "sk-planted-0123456789"


def test_the_file_is_read_and_keywords_win(con, server, tmp_path):
    text = f'max_concurrency = 3\r\nmax_calls = 9\r\n[endpoints.filed]\r\nurl = "{server.url}"\r\nprotocol = "chat"\r\n'
    (tmp_path / "aiquery.toml").write_bytes(text.encode("utf-8-sig"))
    given = aiquery.Endpoint(url=server.url, protocol="responses")
    with aiquery.register(con, max_calls=2, endpoints={"given": given}) as ai:
        assert (ai.settings.max_concurrency, ai.settings.max_calls) == (3, 2)
        assert con.sql("SELECT ai_query('filed', 'a'), ai_query('given', 'b')").fetchall() == [
            ("echo: a", "echo: b")
        ]


def test_a_folder_in_the_file_is_relative_to_the_file(con, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "settings.toml").write_text('state_dir = "kept"')
    with aiquery.register(con, config="project/settings.toml") as ai:
        assert ai.settings.state_dir == tmp_path / "project" / "kept"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_concurency": 4}, "max_concurency: unknown key"),
        ({"max_concurrency": 0}, "max_concurrency: .* greater than 0"),
        ({"endpoints": {"a": {"url": "http://127.0.0.1"}}}, "endpoints.a: needs a protocol"),
        ({"endpoints": {"a": {"url": "127.0.0.1:80", "protocol": "chat"}}}, "starts with http"),
        (
            {"endpoints": {"a": {"url": f"http://me:{SECRET}@127.0.0.1", "protocol": "chat"}}},
            "must not hold credentials",
        ),
        ({"endpoints": {"a": {"api_key": SECRET}}}, "api_key: unknown key"),
        ({"endpoints": {"a": {"api_key_env": SECRET}}}, "api_key_env"),
        ({"endpoints": {"a": {"headers": {"X-Key": SECRET + "\r\nX: y"}}}}, "line breaks"),
        ({"prefix": "a; DROP"}, "prefix"),
        ({"warehouse": "s3://bucket/traces"}, "not a URL"),
        ({"placement": "executors"}, "is for Spark"),
        ({"config": "missing.toml"}, "Cannot read missing.toml"),
    ],
)
def test_a_bad_setting_is_named(con, settings, message):
    with pytest.raises(aiquery.SetupError, match=message) as caught:
        aiquery.register(con, **settings)
    assert SECRET not in str(caught.value)


def test_a_bad_setting_leaves_the_earlier_registration(duckdb_engine):
    duckdb_engine.register()
    with pytest.raises(aiquery.SetupError):
        duckdb_engine.register(max_calls=-1)
    assert duckdb_engine.value("SELECT ai_query('bot', 'hi')") == "echo: hi"


def test_default_folders_are_private_and_ignored(con, server, tmp_path):
    with aiquery.register(con, endpoints=server.endpoints, trace_destination="a.b.c"):
        con.sql("SELECT ai_query('bot', 'hi')").fetchall()
    for folder in (".aiquery", ".aiquery/state", ".aiquery/warehouse"):
        assert stat.S_IMODE((tmp_path / folder).stat().st_mode) == 0o700
    subprocess.run(["git", "init", "-q"], check=True)
    assert subprocess.check_output(["git", "status", "--porcelain"]) == b""


def test_the_journal_holds_no_request(duckdb_engine, server, tmp_path):
    server.answer = lambda call: "an answer"
    with duckdb_engine.register(trace_destination="a.b.c"):
        duckdb_engine.rows("SELECT ai_invoke('bot', 'private words', instructions => 'private too')")
    stored = (tmp_path / "state" / "journal.sqlite").read_bytes()
    assert b"an answer" in stored
    assert b"private" not in stored


def test_a_missing_key_names_its_variable(engine, server):
    engine.register(endpoints={"bot": {"api_key_env": "BOT_KEY"}})
    assert "Set $BOT_KEY" in str(engine.error("SELECT ai_query('bot', 'hi', failOnError => false)"))
    assert server.count == 0


@pytest.mark.slow
def test_importing_and_registering_load_no_optional_library():
    code = "import aiquery, duckdb, sys; aiquery.register(duckdb.connect()); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pyspark", "databricks", "mlflow", "mcp", "xllamacpp", "huggingface_hub"} & set(loaded)


@pytest.mark.slow
def test_a_project_may_have_a_udfs_module_of_its_own(server, tmp_path):
    (tmp_path / "udfs.py").write_text("def shout(text): return text.upper()")
    with Child(tmp_path) as child:
        code = """
            import udfs
            con = start_spark('local[1]')
            con.udf.register('shout', udfs.shout)
            aiquery.register(con, endpoints=endpoints)
            result = fetch(con.sql("SELECT shout(ai_query('bot', 'hi'))"))
        """
        assert child.run(code, endpoints=server.endpoints) == [["ECHO: HI"]]
