"""The kinds of error, and retries that never run an agent twice."""

import asyncio
import ssl
import time

import pytest
from aiohttp import web

import aiquery
from tests.stand_ins.counting import CountingServer, chat_reply, echo, status
from udfs.spark.relay import self_signed

QUOTA = {"error": {"message": "You exceeded your quota", "type": "insufficient_quota"}}


def failing_first(failure, times=1):
    return lambda call: failure(call) if call.repeat < times else echo(call)


def asked(engine, endpoint, arguments=""):
    return engine.value(f"SELECT ai_query('{endpoint}', 'hi'{arguments}, failOnError => false)")


async def half_a_body(call):
    response = web.StreamResponse(headers={"Content-Length": "1000"})
    await response.prepare(call.request)
    await response.write(b'{"choices": [')
    return call.drop()


async def too_slow(call):
    await asyncio.sleep(1)
    return echo(call)


UNKNOWN_OUTCOMES = {
    "dropped": lambda call: call.drop(),
    "half a body": half_a_body,
    "500": lambda call: status(500),
    "HTML 502": lambda call: status(502, "<html>\n<h1>Bad Gateway</h1></html>"),
    "timeout": too_slow,
}


def test_one_refused_row_is_data_and_is_not_retried(engine, server):
    server.answer = lambda call: (
        status(400, {"error": {"message": "too long"}}) if call.text == "q7" else echo(call)
    )
    engine.register()
    engine.questions(100)
    results = engine.column("SELECT ai_query('model', q, failOnError => false) FROM t")
    assert [r for r in results if r["errorMessage"]] == [
        {"result": None, "errorMessage": "HTTP 400: too long"}
    ]
    assert server.count == 100


def test_a_failed_row_stops_the_statement_and_says_how_to_go_on(engine, server):
    server.answer = lambda call: status(400, {"detail": "too long"}) if call.text == "q7" else echo(call)
    server.delay = 0.02
    engine.register(max_concurrency=4)
    engine.questions(5000, partitions=1)
    error = engine.error("SELECT ai_query('bot', q) FROM t")
    assert isinstance(error, aiquery.RowError)
    assert "Endpoint 'bot' failed on the request 'q7': HTTP 400: too long." in str(error)
    assert "ai.run('auto-" in str(error)
    assert server.count < 20


@pytest.mark.parametrize("code", [409, 429, 498, 503, 529])
def test_a_request_that_was_not_taken_is_sent_again(engine, server, code):
    server.answer = failing_first(lambda call: status(code), times=2)
    engine.register()
    result = engine.value("SELECT ai_invoke('bot', 'hi')")
    assert (result["result"], result["attempts"], server.count) == ("echo: hi", 3, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "refusal",
    [lambda call: status(429, Retry_After=0.4), lambda call: status(429, {"error": {"retry_after": 0.4}})],
)
def test_retry_after_is_honoured(duckdb_engine, server, refusal):
    server.answer = failing_first(refusal)
    duckdb_engine.register()
    assert asked(duckdb_engine, "bot")["result"] == "echo: hi"
    assert server.received[1].time - server.received[0].time >= 0.39


@pytest.mark.parametrize("code", [409, 429, 500])
def test_attempts_are_bounded(duckdb_engine, server, code):
    server.answer = lambda call: status(code)
    duckdb_engine.register(retry_delay=0.002)
    assert asked(duckdb_engine, "model")["errorMessage"] == f"HTTP {code}: refused. Gave up after 6 attempts."
    assert server.count == 6


@pytest.mark.slow
def test_waiting_out_429s_while_others_succeed_is_no_attempt(duckdb_engine, server):
    server.answer = lambda call: status(429) if call.text == "q0" and call.repeat < 10 else echo(call)
    server.delay = lambda call: 0 if call.text == "q0" else 0.02
    duckdb_engine.register(max_concurrency=2, max_attempts=3)
    duckdb_engine.questions(150)
    assert duckdb_engine.column("SELECT ai_query('bot', q) FROM t")[0] == "echo: q0"


@pytest.mark.parametrize("failure", UNKNOWN_OUTCOMES.values(), ids=UNKNOWN_OUTCOMES)
def test_after_an_unknown_outcome_only_an_agent_is_left_alone(engine, server, failure):
    server.answer = failing_first(failure)
    safe = server.endpoints["bot"] | {"idempotent": True}
    engine.register(timeout=0.5, endpoints={"safe": safe})
    rows = engine.rows(
        "SELECT ai_query('model', 'a'), ai_query('safe', 'b'), ai_query('bot', 'c', failOnError => false)"
    )
    ((model, idempotent, agent),) = rows
    assert (model, idempotent, agent["result"]) == ("echo: a", "echo: b", None)
    assert "The agent may have run" in agent["errorMessage"]
    assert "\n" not in agent["errorMessage"]
    assert sorted(server.texts) == ["a", "a", "b", "b", "c"]


UNDER_200 = {
    "429": {"error": {"code": 429, "message": "slow down"}},
    "502": {"error": {"code": "502", "message": "upstream"}},
    "in a choice": {"choices": [{"message": {}, "finish_reason": "error", "error": {"code": 502}}]},
}


@pytest.mark.parametrize("body", UNDER_200.values(), ids=UNDER_200)
def test_a_status_inside_a_200_is_retried_but_never_runs_an_agent_twice(engine, server, body):
    server.answer = failing_first(lambda call: body)
    engine.register({"bot": {"protocol": "chat"}})
    ((model, agent),) = engine.rows(
        "SELECT ai_query('model', 'a'), ai_query('bot', 'b', failOnError => false)"
    )
    assert model == "echo: a"
    assert "The agent may have run" in agent["errorMessage"]
    assert sorted(server.texts) == ["a", "a", "b"]


def test_a_server_error_in_a_response_is_retried_for_a_model_only(engine, server):
    failed = {"status": "failed", "error": {"code": "server_error", "message": "oops"}, "output": []}
    server.answer = failing_first(lambda call: failed)
    engine.register({"model": {"protocol": "responses", "kind": "model"}})
    ((model, agent),) = engine.rows(
        "SELECT ai_query('model', 'a'), ai_query('bot', 'b', failOnError => false)"
    )
    assert model == "echo: a"
    assert "server_error: oops" in agent["errorMessage"]
    assert sorted(server.texts) == ["a", "a", "b"]


def test_a_durable_agents_409_is_not_retried(duckdb_engine, server):
    server.answer = lambda call: status(409, "This id belongs to another request")
    duckdb_engine.register({"bot": {"protocol": "invocations"}})
    assert asked(duckdb_engine, "bot")["errorMessage"] == "HTTP 409: This id belongs to another request"
    assert server.count == 1


NO_VALUES = {
    "empty": (chat_reply(""), "empty"),
    "blank": (chat_reply(" \n"), "empty"),
    "null": (chat_reply(None), "empty"),
    "refusal": (chat_reply(None, refusal="I cannot"), "refused: I cannot"),
    "filtered": (chat_reply("true", "content_filter"), "content_filter"),
    "cut off": (chat_reply('{"value": tr', "length"), "max_tokens"),
    "failure under 200": ({"error": {"message": "overloaded"}}, "overloaded"),
    "no choices": ({"choices": []}, "protocol"),
    "a page": (None, "not JSON: <html>"),
}


@pytest.mark.parametrize("return_type", ["STRING", "BOOLEAN", "INT", "STRUCT<a: INT>"])
def test_an_answer_that_is_none_is_never_a_value(engine, server, return_type):
    server.answer = lambda call: NO_VALUES[call.text][0] or status(200, "<html>Sign in</html>")
    engine.register()
    engine.table("t", {"q": list(NO_VALUES)})
    rows = engine.rows(f"SELECT q, ai_query('model', q, '{return_type}', false) FROM t")
    assert len(rows) == len(NO_VALUES) == server.count
    for case, result in rows:
        assert result["result"] is None
        assert NO_VALUES[case][1] in result["errorMessage"]


def test_a_gateways_page_is_a_readable_row_error(engine, server):
    server.answer = lambda call: status(504, "<html>\n<h1>Gateway Timeout</h1></html>")
    engine.register(max_attempts=2)
    assert asked(engine, "model", ", 'BOOLEAN'") == {
        "result": None,
        "errorMessage": "HTTP 504: <html> <h1>Gateway Timeout</h1></html>. Gave up after 2 attempts.",
    }


@pytest.mark.parametrize(
    ("code", "body", "cause"),
    [
        (401, "no", "credentials"),
        (403, "no", "credentials"),
        (404, "no", "Check its url"),
        (429, QUOTA, "quota"),
    ],
)
def test_a_mistake_in_set_up_stops_the_statement_at_once(engine, server, code, body, cause):
    server.answer = lambda call: status(code, body)
    engine.register(max_concurrency=4)
    engine.questions(1000)
    error = engine.error("SELECT ai_query('bot', q, failOnError => false) FROM t")
    assert isinstance(error, aiquery.SetupError)
    assert "Endpoint 'bot'" in str(error)
    assert cause in str(error)
    assert server.count <= (32 + 4 if code == 403 else 4)


def test_an_endpoint_that_never_answers_is_a_mistake_in_set_up(engine):
    with CountingServer() as gone:
        pass
    engine.register(endpoints={"bot": {"url": gone.url}})
    engine.questions(1000)
    error = engine.error("SELECT ai_query('bot', q, failOnError => false) FROM t")
    assert isinstance(error, aiquery.SetupError)
    assert "Cannot connect" in str(error)


def test_a_redirect_is_not_followed(duckdb_engine, server):
    with CountingServer() as elsewhere:
        server.answer = lambda call: status(307, Location=elsewhere.url + "/responses")
        duckdb_engine.register()
        assert "redirects are not followed" in str(duckdb_engine.error("SELECT ai_query('bot', 'hi')"))
        assert elsewhere.count == 0


@pytest.mark.slow
def test_connections_are_kept_alive_but_not_for_long(duckdb_engine, server):
    ports = []
    server.answer = lambda call: ports.append(call.request.transport.get_extra_info("peername")[1]) or "ok"
    duckdb_engine.register(max_concurrency=4)
    duckdb_engine.questions(200)
    duckdb_engine.rows("SELECT ai_query('bot', q) FROM t")
    assert len(set(ports)) <= 8
    time.sleep(1.2)
    asked(duckdb_engine, "bot")
    assert ports[-1] not in ports[:-1]


def test_a_proxy_from_the_environment_is_used(duckdb_engine, server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    duckdb_engine.register(endpoints={"bot": {"url": "http://agent.localhost/v1"}})
    assert asked(duckdb_engine, "bot")["result"] == "echo: hi"
    assert server.received[0].headers["Host"] == "agent.localhost"


def test_a_private_authority_is_trusted_once_it_is_named(duckdb_engine, tmp_path, monkeypatch):
    certificate, key = self_signed("localhost")
    (tmp_path / "authority.pem").write_bytes(certificate)
    (tmp_path / "server.pem").write_bytes(certificate + key)
    secure = CountingServer()
    secure.ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    secure.ssl_context.load_cert_chain(tmp_path / "server.pem")
    with secure:
        endpoints = {"bot": {"url": secure.url.replace("127.0.0.1", "localhost")}}
        duckdb_engine.register(endpoints=endpoints)
        assert "SSL_CERT_FILE" in str(duckdb_engine.error("SELECT ai_query('bot', 'hi')"))
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        duckdb_engine.register(endpoints=endpoints)
        assert asked(duckdb_engine, "bot")["result"] == "echo: hi"
