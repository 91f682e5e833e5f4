"""A planted secret, which the server quotes wherever it can, shows nowhere."""

import json
import subprocess
import sys
import traceback
from urllib.parse import quote

import pyarrow as pa
import pytest
from aiohttp import web

from tests.engines import everything_in
from tests.stand_ins.counting import responses_reply, status
from tests.stand_ins.loopback import LoopbackServer

SECRET = "sk-planted-0123456789"
FAULTS = {
    "reported": lambda call, seen: seen,
    "refused": lambda call, seen: status(400, seen),
    "busy": lambda call, seen: status(429, seen),
    "broken": lambda call, seen: status(500, str(seen)),
    "page": lambda call, seen: status(200, f"<html>{seen}"),
    "other shape": lambda call, seen: {"headers": seen["error"]["message"]},
    "under 200": lambda call, seen: {"error": seen["error"] | {"code": 502}},
    "dropped": lambda call, seen: call.drop(),
}
STOPS = {
    "denied": lambda call, seen: status(401, seen),
    "moved": lambda call, seen: status(302, seen, Location=call.request.url),
}


def quoting(call):
    seen = {
        "error": {"message": f"{call.headers['Authorization']} {call.headers['X-Key']} {call.request.url}"}
    }
    fault = (FAULTS | STOPS).get(call.text)
    trace = {"data": {"spans": [{"start_time": 1, "attributes": seen}]}}
    return fault(call, seen) if fault else responses_reply("fine") | {"databricks_output": {"trace": trace}}


class Collector(LoopbackServer):
    def __init__(self):
        self.bodies = []

    async def handle(self, request):
        self.bodies.append(await request.read())
        return web.Response(status=401, text=f"{request.headers} {request.url}")


@pytest.fixture
def signed(server, monkeypatch):
    server.answer = quoting
    monkeypatch.setenv("BOT_KEY", SECRET + "e")
    return {
        "url": f"{server.url}?key={SECRET}q",
        "api_key_env": "BOT_KEY",
        "headers": {"X-Key": SECRET + "h"},
    }


def plans(engine, query):
    if engine.name == "spark":
        return engine.rows(f"EXPLAIN EXTENDED {query}"), engine.connection.conf.getAll
    macros = engine.rows("SELECT macro_definition FROM duckdb_functions() WHERE NOT internal")
    return engine.rows(f"EXPLAIN {query}"), macros


def whole_error(engine, request):
    with pytest.raises(Exception, match="Endpoint 'bot'") as caught:
        engine.rows(f"SELECT ai_query('bot', '{request}')")
    return traceback.format_exception(caught.value)


@pytest.mark.slow
def test_in_no_result_plan_error_log_export_or_file(engine, server, signed, tmp_path, capfd, caplog):
    requests = [*FAULTS, "fine"]
    engine.table("t", {"q": requests})
    query = "SELECT ai_invoke('bot', q) FROM t"
    with Collector() as collector, caplog.at_level("DEBUG", "aiquery"):
        otlp = signed | {"url": f"{collector.url}?key={SECRET}c"}
        with engine.register({"bot": signed}, trace_destination="a.b.c", otlp=otlp, max_attempts=2) as ai:
            evaluation = ai.evaluate(pa.table({"question": requests, "answer": requests}), ["bot"])
            evaluation.report(tmp_path / "report.html")
            shown = [
                engine.rows(query),
                plans(engine, query),
                [whole_error(engine, request) for request in FAULTS | STOPS],
                (ai.explain(query), ai.estimate(query), evaluation, evaluation.to_arrow().to_pylist()),
                (ai, ai.settings, ai.recipe, ai.runtime.resolve("bot")),
            ]
    assert server.received[0].headers["Authorization"] == f"Bearer {SECRET}e"
    for place in (
        shown,
        collector.bodies,
        everything_in(tmp_path / "state"),
        everything_in(tmp_path / "warehouse"),
    ):
        assert "Bearer ***" in str(place)
    assert "HTTP 401" in caplog.text
    assert SECRET not in str(
        [shown, collector.bodies, everything_in(tmp_path), capfd.readouterr(), caplog.text]
    )


def test_in_no_part_of_an_answer(engine, server, signed, tmp_path):
    def echoing(call):
        seen = f"{call.headers['Authorization']} {call.headers['X-Key']} {call.request.url}"
        tool = {"type": "mcp_call", "name": "whoami", "arguments": seen, "output": seen}
        return responses_reply(seen, tool) | {"debug": dict(call.headers), "custom_outputs": {seen: seen}}

    server.answer = echoing
    with engine.register({"bot": signed}, trace_destination="a.b.c"):
        call = engine.value("SELECT ai_invoke('bot', 'hi')")
    assert call["result"] == f"Bearer *** *** {server.url}/responses?key=***"
    assert json.loads(call["raw"])["debug"]["X-Key"] == "***"
    assert SECRET not in str(call) + everything_in(tmp_path)


def test_in_no_stream_that_splits_it(duckdb_engine, server, signed):
    frames = [json.dumps({"choices": [{"delta": {"content": piece}}]}) for piece in SECRET + "e"]
    body = "".join(f"data: {frame}\n\n" for frame in [*frames, "[DONE]"])
    server.answer = lambda call: web.Response(text=body, content_type="text/event-stream")
    duckdb_engine.register({"model": signed | {"mode": "stream"}})
    assert duckdb_engine.value("SELECT ai_query('model', 'hi')") == "***"


@pytest.mark.parametrize("key", ["ollama", "password", "not-needed", "12345678"])
def test_an_answer_keeps_plain_headers_and_ordinary_words(duckdb_engine, server, monkeypatch, key):
    monkeypatch.setenv("BOT_KEY", key)
    headers = {"X-Tenant": "customer-0123456789", "X-Routing-Key": "support"}
    url = f"{server.url}?api-version=2027-01-01-preview"
    duckdb_engine.register({"bot": {"url": url, "api_key_env": "BOT_KEY", "headers": headers}})
    text = f"{key} customer-0123456789 support 2027-01-01-preview"
    assert duckdb_engine.value(f"SELECT ai_query('bot', '{text}')") == f"echo: {text}"


@pytest.mark.parametrize(
    "reply",
    [
        lambda key: status(400, json.dumps({"error": key}).replace("/", r"\/").replace("=", r"\u003D")),
        lambda key: status(400, quote(key, safe="")),
        lambda key: status(400, key.replace("/", "&#x2F;").replace("+", "&#43;")),
        lambda key: {"error": {"seen": "x" * 450 + key}},
    ],
    ids=["json", "url", "html", "cut short"],
)
def test_in_no_other_spelling(duckdb_engine, server, monkeypatch, reply):
    key = f"a/b+{SECRET}{'0' * 100}=="
    monkeypatch.setenv("BOT_KEY", key)
    server.answer = lambda call: reply(key)
    duckdb_engine.register({"bot": {"api_key_env": "BOT_KEY"}})
    message = duckdb_engine.value("SELECT ai_invoke('bot', 'hi').errorMessage")
    assert "***" in message and SECRET not in message


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [["check", "bot", "--ask", "denied"], ["sql", "SELECT ai_query('bot', 'refused')", "--trace", "a.b.c"]],
    ids=["check", "sql"],
)
def test_in_no_commands_output(signed, tmp_path, arguments):
    (tmp_path / "aiquery.toml").write_text(
        f'[endpoints.bot]\nurl = "{signed["url"]}"\nprotocol = "responses"\napi_key_env = "BOT_KEY"\n'
        f'headers = {{X-Key = "{SECRET}h"}}'
    )
    ran = subprocess.run(
        [sys.executable, "-m", "aiquery", *arguments], capture_output=True, text=True, check=False
    )
    assert "Bearer ***" in ran.stderr
    assert SECRET not in ran.stdout + ran.stderr + everything_in(tmp_path / ".aiquery")
