"""The `aiquery` command, run as a user runs it."""

import csv
import io
import json
import os
import pty
import re
import signal
import subprocess
import sys

import duckdb
import pytest

from tests.stand_ins.counting import echo, status

pytestmark = pytest.mark.slow

COMMAND = [sys.executable, "-m", "aiquery"]
QUERY = "SELECT q, ai_query('bot', q) AS r FROM 'questions.csv'"


@pytest.fixture(autouse=True)
def _project(server, tmp_path, monkeypatch):
    monkeypatch.delenv("DATABRICKS_HOST")
    (tmp_path / "aiquery.toml").write_text(f'[endpoints.bot]\nurl = "{server.url}"\nprotocol = "responses"\n')
    (tmp_path / "questions.csv").write_text('q\none\n"two, [red]b\x1b[2J"\n')


CLOSING_LINE = re.compile(r"^\d+ rows?: \d+ calls?, .*\n", re.M)


def aiquery(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=False)


def succeed(*arguments):
    result = aiquery(*arguments)
    assert (result.returncode, CLOSING_LINE.sub("", result.stderr)) == (0, "")
    return result.stdout


def test_formats(server):
    assert re.search(r"two, \[red\]b\\x1b\[2J +echo: two", succeed("sql", QUERY))
    assert succeed("sql", QUERY, "--format", "csv").splitlines()[:2] == ["q,r", "one,echo: one"]
    assert json.loads(succeed("sql", QUERY, "--format", "json"))[0] == {"q": "one", "r": "echo: one"}
    assert server.count == 6


@pytest.mark.parametrize("name", ["it's.parquet", "out.csv", "out.jsonl"])
def test_a_file_of_statements_writes_its_last_result(server, tmp_path, name):
    script = f"-- it's a comment;\r\nCREATE VIEW v AS {QUERY} WHERE q <> ';';\r\nFROM v; -- the end\r\n"
    (tmp_path / "script.sql").write_bytes(script.encode("utf-8-sig"))
    succeed("sql", "-f", "script.sql", "-o", name)
    assert duckdb.execute("SELECT r FROM query_table(?)", [f'"{name}"']).fetchall()[0] == ("echo: one",)
    assert server.count == 2


FORMULAS = ["=1+1", "@SUM(A1)", "+A1", "-2+3", " =1", "\t=1", "\uff1d1", '=A("b,c")']
NO_FORMULAS = ["-5", "+1.5e3", "-1,200.50", "-$5", "-3%", "a=b", "'a"]


@pytest.mark.parametrize("engine", ["duckdb", "spark"])
def test_csv_keeps_formulas_as_text(server, engine):
    answers = FORMULAS + NO_FORMULAS
    server.answer = lambda call: answers[int(call.text)]
    name = '"=a"' if engine == "duckdb" else "`=a`"
    query = f"SELECT ai_query('bot', i::STRING) AS {name}, -i AS n FROM range({len(answers)}) t(i)"
    header, *rows = csv.reader(io.StringIO(succeed("sql", query, "--format=csv", "--engine", engine)))
    shown = [f"'{formula}" for formula in FORMULAS] + NO_FORMULAS
    assert (header, rows) == (["'=a", "n"], [[text, str(-i)] for i, text in enumerate(shown)])
    assert server.count == len(answers)


def test_only_csv_marks_formulas(tmp_path):
    query = "SELECT '=1' AS a, '=1'::ENUM('=1') AS e, '=1'::BLOB AS b, NULL::TEXT AS a, '' AS c, ['=1'] AS l"
    for name in ("out.csv", "out.parquet", "out.jsonl"):
        succeed("sql", query, "-o", name)
    assert (tmp_path / "out.csv").read_text() == "a,e,b,a_1,c,l\n'=1,'=1,'=1,,\"\",['=1']\n"
    assert duckdb.execute("SELECT a FROM 'out.parquet' UNION SELECT a FROM 'out.jsonl'").fetchall() == [
        ("=1",)
    ]


def test_spark(server):
    read = "CREATE TEMP VIEW t USING csv OPTIONS (path 'questions.csv', header true)"
    result = aiquery(
        "sql",
        f"{read}; SELECT ai_query('bot', q) AS r FROM t; SELECT nope",
        "--engine=spark",
        "--format=json",
    )
    assert json.loads(result.stdout)[0] == {"r": "echo: one"}
    assert re.fullmatch(r"2 rows: 2 calls, .*\naiquery: \[UNRESOLVED_COLUMN.*`nope`.*\n", result.stderr)
    assert server.count == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["SELEC 1"], "syntax error"),
        (["SELECT ai_query('nobody', 'hi')"], "Unknown endpoint 'nobody'"),
        (["FROM 'missing.csv'"], "missing.csv"),
        (["-f", "missing.sql"], "Cannot read missing.sql"),
        ([], "either as an argument or with -f"),
        ([QUERY, "-o", "out.xlsx"], "End its name in"),
        ([QUERY, "-o", "missing/out.csv"], "Cannot write"),
        ([QUERY, "--config", "questions.csv"], "not valid TOML"),
        ([QUERY, "--trace", "two.parts"], "catalog.schema.prefix"),
    ],
)
def test_a_mistake_is_one_line(server, arguments, message):
    result = aiquery("sql", *arguments)
    assert (result.returncode, result.stdout, server.count) == (1, "", 0)
    assert re.fullmatch(f"aiquery: .*{re.escape(message)}.*\n", result.stderr)


def test_a_failed_query_keeps_the_old_file_and_resumes(server, tmp_path):
    server.answer = lambda call: status(400) if call.text == "one" and not call.repeat else echo(call)
    (tmp_path / "out.csv").write_text("old")
    failed = aiquery("sql", QUERY, "-o", "out.csv")
    assert (tmp_path / "out.csv").read_text() == "old"
    name = re.search(r"ai\.run\('(.+?)'\)", failed.stderr)[1]
    assert re.search(rf"{name} +\S+ \S+ +1 +1 +0 +7 days", succeed("runs"))

    resumed = aiquery("sql", QUERY, "-o", "out.csv", "--run", name)
    assert resumed.stderr.splitlines() == [
        "2 rows: 1 call, 0 shared, 1 reused, 0 failed, 15 tokens, cost unknown.",
        f"Run '{name}' reused 1 stored answers.",
    ]
    assert server.count == 3
    succeed("runs", "--delete", name)
    assert name not in succeed("runs")
    assert "no run named" in aiquery("runs", "--delete", name).stderr


def test_ctrl_c_names_the_run_to_resume(server):
    server.delay = 0.2
    query = "SELECT ai_query('bot', 'q' || id) FROM range(5000) t(id)"
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(
        [*COMMAND, "sql", query], stderr=subprocess.PIPE, text=True, preexec_fn=restore
    ) as process:
        server.wait_for(100)
        process.send_signal(signal.SIGINT)
        name = re.fullmatch(
            r"[\d,]+ rows: [\d,]+ calls, 0 shared, .*\naiquery: The statement was cancelled.*ai\.run\('(.+?)'\).*\n",
            process.stderr.read(),
        )[1]
    assert re.search(rf"{name} +\S+ \S+ +{server.count} ", succeed("runs"))


def test_progress_shows_in_a_terminal(server):
    server.delay = 0.6
    terminal, end = pty.openpty()
    subprocess.run([*COMMAND, "sql", QUERY], stderr=end, stdout=subprocess.DEVNULL, check=True)
    shown = os.read(terminal, 10_000).decode()
    os.close(end), os.close(terminal)
    assert "0 done, 0 failed, 2 in flight, 0 retried, 0 tokens" in shown
    assert shown.endswith("\r2 rows: 2 calls, 0 shared, 0 reused, 0 failed, 30 tokens, cost unknown.\r\n")


def test_trace_and_compact():
    traced = ["--trace", "main.agents.support", "--format", "csv"]
    for _ in range(2):
        trace_id = succeed("sql", "SELECT ai_invoke('bot', 'hi').trace_id", *traced).split()[-1]
    assert "main.agents.support_otel_spans" in succeed("compact")
    assert re.search(r"ai_invoke.*AGENT(.|\n)*POST", succeed("trace", trace_id))
    assert succeed("sql", "SELECT count(*) FROM ai_calls", *traced).split()[-1] == "2"
    assert "There is no trace" in aiquery("trace", "0" * 32).stderr


def test_help_loads_nothing_heavy():
    loaded = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "sql" in loaded.stdout
    assert not re.search(
        r"\| +(duckdb|pyarrow|pydantic|aiohttp|sqlglot|pyspark)$", loaded.stderr, re.MULTILINE
    )
