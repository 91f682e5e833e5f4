"""Names in a Databricks workspace, and signing in to it: the real SDK against the stand-in."""

import asyncio
import time

import pytest

import aiquery
from tests.engines import everything_in
from tests.stand_ins.counting import chat_reply, responses_reply, status
from tests.stand_ins.workspace import CLIENT_ID, CLIENT_SECRET, PERSONAL_TOKEN, Workspace

ASK_THE_APP = "SELECT ai_query('apps/agent-bricks-support', 'hi', failOnError => false).result"


@pytest.fixture
def llama(workspace):
    workspace.serve(
        "llama", "llm/v1/chat", lambda body: chat_reply(f"echo: {body['messages'][-1]['content']}")
    )


@pytest.fixture
def app(workspace, durable, monkeypatch):
    workspace.sign_in(monkeypatch, "oauth-m2m")
    workspace.deploy("agent-bricks-support", durable)
    return durable


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "reply", "answer", "requests"),
    [
        ("agent/v1/responses", responses_reply("a"), "a", 5),
        ("agent/v2/chat", {"messages": [{"role": "assistant", "content": "a"}]}, "a", 5),
        ("agent/v1/chat", chat_reply("a"), "a", 5),
        ("llm/v1/chat", chat_reply("a"), "a", 1),
        ("llm/v1/completions", {"choices": [{"text": "a"}]}, "a", 1),
        ("llm/v1/embeddings", {"data": [{"index": 0, "embedding": [0.5]}]}, [0.5], 1),
    ],
)
def test_the_task_is_found_once_and_gives_protocol_and_kind(duck, workspace, task, reply, answer, requests):
    workspace.serve("my endpoint?", task, lambda body: reply)
    duck.register()
    duck.questions(5, distinct=1)
    for _ in range(2):
        assert duck.column("SELECT ai_query('my endpoint?', q) FROM t") == [answer] * 5
    assert len(workspace.bodies) == 2 * requests
    assert workspace.requests.count(("GET", "/api/2.0/serving-endpoints/my endpoint?")) == 1


LOOK_UP, TOKEN = "/api/2.0/serving-endpoints/llama", "/oidc/v1/token"


@pytest.mark.slow
def test_a_busy_workspace_is_waited_out(engine, workspace, llama, app):
    paths = [LOOK_UP, TOKEN, "/api/2.0/apps/agent-bricks-support"]
    workspace.mishaps = {path: [status(429), status(503), status(502)] for path in paths}
    engine.register()
    assert engine.value("SELECT ai_query('llama', 'hi')") == engine.value(ASK_THE_APP) == "echo: hi"
    assert [sum(path == asked for _, asked in workspace.requests) for path in paths] == [4, 4, 4]


@pytest.mark.slow
def test_a_refresh_waits_out_a_busy_workspace(duck, workspace, app):
    duck.register()
    duck.value(ASK_THE_APP)
    workspace.token_seconds, workspace.issued = 3600, dict.fromkeys(workspace.issued, -3600)
    workspace.mishaps[TOKEN] = [status(429), status(503)]
    assert duck.column(f"{ASK_THE_APP} FROM range(20)") == ["echo: hi"] * 20
    assert workspace.requests.count(("POST", TOKEN)) == 4


@pytest.mark.parametrize("path", [LOOK_UP, TOKEN])
@pytest.mark.parametrize(("headers", "attempts"), [({}, 3), ({"Retry_After": 3600}, 1)])
def test_a_workspace_that_stays_busy_stops_only_this_statement(
    duck, workspace, llama, app, path, headers, attempts
):
    workspace.mishaps[path] = [status(503, **headers) for _ in range(100)]
    duck.register(max_attempts=3)
    error = duck.error("SELECT ai_query('llama', 'hi', failOnError => false)")
    assert isinstance(error, aiquery.SetupError)
    assert "HTTP 503" in str(error) and f"Gave up after {attempts} attempts" in str(error)
    workspace.mishaps.clear()
    assert duck.value("SELECT ai_query('llama', 'hi')") == "echo: hi"


def test_tasks_share_a_look_up_and_its_failure(duck, workspace, llama):
    async def together():
        return await asyncio.gather(
            *(runtime.services.client.catalog.resolve("llama") for _ in range(8)), return_exceptions=True
        )

    workspace.mishaps[LOOK_UP] = [status(503), status(503)]
    runtime = duck.register(max_attempts=2).runtime
    assert {type(outcome) for outcome in runtime.wait(together())} == {aiquery.SetupError}
    assert workspace.requests.count(("GET", LOOK_UP)) == 2


@pytest.mark.parametrize("url", ["https://[", "https://127.0.0.1:port", "https://", ["https://127.0.0.1"]])
def test_an_app_whose_address_cannot_be_read_stops_the_statement(duck, workspace, url):
    workspace.deploy("odd", url)
    duck.register()
    assert "no secure address" in str(duck.error("SELECT ai_query('apps/odd', 'hi')"))


def test_a_hosted_model_needs_no_look_up(duck, workspace):
    workspace.serve("system.ai.llama", "llm/v1/chat", lambda body: chat_reply("a"))
    duck.register()
    assert duck.value("SELECT ai_query('system.ai.llama', 'hi', actor => 'ann')") == "a"
    assert workspace.requests[1:] == [("POST", "/ai-gateway/mlflow/v1/chat/completions")]


def test_who_may_only_query_is_told_to_declare_the_protocol(duck, workspace):
    workspace.serve("support", "agent/v1/responses", lambda body: responses_reply("a"), readable=False)
    duck.register()
    assert "Declare its protocol" in str(duck.error("SELECT ai_query('support', 'hi')"))
    duck.register({"support": {"protocol": "responses"}})
    assert duck.value("SELECT ai_query('support', 'hi')") == "a"


@pytest.mark.parametrize(
    ("name", "pointer"),
    [
        ("nope", "Unknown endpoint 'nope'"),
        ("../apps/stopped", "Unknown endpoint"),
        ("apps/..", "Unknown endpoint"),
        ("apps/", "Unknown endpoint"),
        ("apps/support", "apps/agent-bricks-support"),
        ("apps/stopped", "is STOPPED"),
        ("apps/new", "Deploy"),
        ("system.ai.nope", "404"),
        ("odd", "unknown task 'llm/v9/odd'"),
    ],
)
def test_a_name_that_leads_nowhere_stops_the_statement(duck, workspace, server, name, pointer):
    workspace.deploy("stopped", server.url, state="STOPPED")
    workspace.deploy("new", "")
    workspace.serve("odd", "llm/v9/odd", None)
    duck.register()
    error = duck.error(f"SELECT ai_query('{name}', 'hi', failOnError => false)")
    assert isinstance(error, aiquery.SetupError)
    assert pointer in str(error)


def test_each_kind_of_app_is_called_in_a_way_that_outlasts_the_time_limit(
    duck, workspace, app, long_running, mlflow
):
    workspace.deploy("research", long_running)
    workspace.deploy("plain", f"{mlflow.url}/app")
    for server in (app, long_running):
        server.delay, server.time_limit = 0.4, 0.1
    duck.register()
    names = "(VALUES ('agent-bricks-support'), ('research'), ('plain')) t(name)"
    assert duck.column(f"SELECT ai_invoke('apps/' || name, 'hi').result FROM {names}") == ["echo: hi"] * 3
    assert (len(app.runs), len(long_running.runs)) == (1, 1)


@pytest.mark.slow
def test_a_durable_app_under_another_name_needs_its_protocol(duck, workspace, app):
    workspace.deploy("renamed", app)
    duck.register()
    assert "protocol" in str(duck.error("SELECT ai_query('apps/renamed', 'hi')"))
    duck.register({"apps/renamed": {"protocol": "invocations"}})
    assert duck.value("SELECT ai_query('apps/renamed', 'hi')") == "echo: hi"


def test_a_302_is_not_followed_and_asks_for_oauth(engine, workspace, app, monkeypatch):
    workspace.sign_in(monkeypatch, "pat")
    engine.register()
    error = engine.error(ASK_THE_APP)
    assert isinstance(error, aiquery.SetupError)
    assert "HTTP 302" in str(error) and "sign in with OAuth" in str(error)
    assert ("GET", "/login.html") not in workspace.requests

    workspace.sign_in(monkeypatch, "oauth-m2m")
    assert engine.value(ASK_THE_APP) == "echo: hi"


@pytest.mark.slow
def test_tokens_that_expire_in_mid_job_are_refreshed_once_for_all_rows(engine, workspace, app):
    workspace.token_seconds, app.delay = 2, 0.25
    engine.register(max_concurrency=20)
    engine.questions(200)
    started = time.monotonic()
    answers = engine.column("SELECT ai_query('apps/agent-bricks-support', q) FROM t")
    assert sorted(answers) == sorted(f"echo: q{i}" for i in range(200))
    assert len(app.runs) == 200
    assert 2 <= len(workspace.issued) <= 1 + (time.monotonic() - started) / 2


def test_a_401_is_refreshed_too(duck, workspace, app):
    duck.register()
    duck.value(ASK_THE_APP)
    workspace.token_seconds, workspace.expired_status = 3600, 401
    workspace.issued = {token: issued - 3600 for token, issued in workspace.issued.items()}
    assert duck.value(ASK_THE_APP) == "echo: hi"
    assert len(workspace.issued) == 2


def test_a_row_outlasts_a_second_token_that_expires_on_its_way(duck, workspace, server, monkeypatch):
    workspace.sign_in(monkeypatch, "oauth-m2m")
    server.answer = lambda call: status(403, "Token is expired") if call.repeat < 2 else "done"
    duck.register({"bot": {"auth": "databricks"}})
    assert duck.value("SELECT ai_query('bot', 'hi')") == "done"
    assert len({call.headers["Authorization"] for call in server.received}) == server.count == 3


def test_a_real_403_does_not_loop(engine, workspace, monkeypatch):
    workspace.sign_in(monkeypatch, "oauth-m2m")
    workspace.serve("private", "agent/v1/responses", None, queryable=False)
    engine.register(max_concurrency=10)
    engine.questions(200)
    error = engine.error("SELECT ai_query('private', q, failOnError => false) FROM t")
    assert isinstance(error, aiquery.SetupError)
    assert "permission 'Query'" in str(error)
    assert 2 <= len(workspace.issued) <= 4  # a row that starts on the new token may refresh once itself
    assert workspace.requests.count(("POST", "/serving-endpoints/private/invocations")) <= 2 * (10 + 3)


def test_a_refresh_that_fails_is_tried_once_for_all_rows(duck, workspace, app, monkeypatch):
    ai = duck.register()
    assert duck.value(ASK_THE_APP) == "echo: hi"
    workspace.token_seconds = 0
    monkeypatch.setenv("DATABRICKS_CLIENT_SECRET", "revoked-secret")
    error = duck.error(f"{ASK_THE_APP} FROM range(50)")
    ai.close()
    assert "sign-in failed" in str(error) and "revoked-secret" not in str(error)
    assert workspace.requests.count(("POST", "/oidc/v1/token")) <= 5


@pytest.mark.slow
def test_credentials_set_after_the_engine_started_work_and_show_nowhere(engine, workspace, app, monkeypatch):
    engine.register(trace_destination="main.agents.support")
    monkeypatch.delenv("DATABRICKS_CLIENT_SECRET")
    shown = str(engine.error(ASK_THE_APP))
    assert "sign-in failed" in shown

    monkeypatch.setenv("DATABRICKS_CLIENT_SECRET", CLIENT_SECRET)
    assert engine.value(ASK_THE_APP) == "echo: hi"
    shown += str(engine.rows(f"EXPLAIN {ASK_THE_APP}"))
    workspace.token_seconds = 0  # the refusal quotes the token
    shown += str(engine.error(ASK_THE_APP))
    assert "Token *** is expired" in shown
    engine.close()
    shown += everything_in(engine.folder)
    assert "SPAN_KIND_CLIENT" in shown
    assert not [secret for secret in (CLIENT_SECRET, *workspace.issued) if secret in shown]


@pytest.mark.parametrize(
    ("section", "settings"),
    [
        ("[DEFAULT]", {}),
        ("[eval]", {"databricks_profile": "eval"}),
        ("[__settings__]\ndefault_profile = eval\n[eval]", {}),
    ],
    ids=["default", "named", "chosen"],
)
def test_a_profile_signs_in(duck, workspace, llama, monkeypatch, tmp_path, section, settings):
    profile = f"host = {workspace.url}\nclient_id = {CLIENT_ID}\nclient_secret = {CLIENT_SECRET}"
    (tmp_path / "profiles").write_text(f"{section}\n{profile}")
    monkeypatch.setenv("DATABRICKS_CONFIG_FILE", str(tmp_path / "profiles"))
    monkeypatch.setenv("DATABRICKS_AUTH_TYPE", "oauth-m2m")
    monkeypatch.delenv("DATABRICKS_HOST")
    monkeypatch.delenv("DATABRICKS_TOKEN")
    duck.register(**settings)
    assert duck.value("SELECT ai_query('llama', 'hi')") == "echo: hi"


@pytest.mark.parametrize("settings", [{}, {"databricks_profile": "eval"}])
def test_a_broken_file_of_profiles_is_not_quoted(duck, monkeypatch, tmp_path, settings):
    (tmp_path / "profiles").write_text(f"token = {PERSONAL_TOKEN}")
    monkeypatch.setenv("DATABRICKS_CONFIG_FILE", str(tmp_path / "profiles"))
    monkeypatch.delenv("DATABRICKS_HOST")
    duck.register(**settings)
    message = str(duck.error("SELECT ai_query('llama', 'hi')"))
    assert "valid" in message and PERSONAL_TOKEN not in message


def test_only_an_endpoint_that_asks_for_the_workspaces_token_gets_it(duck, workspace, server):
    duck.register({"model": {"auth": "databricks"}})
    duck.rows("SELECT ai_query('model', 'a'), ai_query('bot', 'b')")
    sent = {call.text: call.headers.get("Authorization") for call in server.received}
    assert sent == {"a": f"Bearer {PERSONAL_TOKEN}", "b": None}


def test_a_refresh_never_takes_another_workspaces_token(duck, workspace, app, monkeypatch):
    duck.register()
    assert duck.value(ASK_THE_APP) == "echo: hi"
    workspace.token_seconds, seen = 0, []
    app.check_token = lambda request: (
        seen.append(request.headers["Authorization"]) or workspace.check_token(request)
    )
    with Workspace() as other:
        other.sign_in(monkeypatch, "oauth-m2m")
        assert "Register again" in str(duck.error(ASK_THE_APP))
    assert {header.removeprefix("Bearer ") for header in seen} == workspace.issued.keys()
