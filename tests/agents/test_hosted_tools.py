"""MCP servers, approvals, the workspace's tools and sub-agents, from SQL."""

import json
import sys
from pathlib import Path

import httpx2
import psutil
import pytest
from aiohttp import web

from tests.stand_ins.counting import CountingServer, responses_reply, status
from tests.stand_ins.managed import LOGIN_URL
from tests.stand_ins.scripted import ask, hosted, invoke, resuming, script, shown_tools
from tests.waiting import until

pytestmark = pytest.mark.slow

SHOP = [hosted("uc_connection", "shop")]
REFUND = script([("refund", {"order": 7})])
FLAG = script([("main__shop__flag", {"review": "bad"})]), [hosted("uc_function", "main.shop.flag")]
GENIE = script([("query_space_sales", {"query": "Orders?"})]), [hosted("genie_space", "sales")]


def test_a_connections_tool_waits_for_approval(engine, server, shop):
    def note() -> str:
        shop.refunded.append("note")
        return "noted"

    engine.register(mcp_servers={"shop": {"url": shop.url}}, tools=[note])
    question = script([("note", {}), ("refund", {"order": 1})], [("refund", {"order": 2})])
    tools = ["note", *SHOP]
    first = invoke(engine, question, tools)
    assert (first["status"], shop.refunded) == ("interrupted", ["note"])
    assert first["tool_calls"][-1] == {"name": "refund", "arguments": '{"order": 1}', "output": None}
    second = invoke(engine, question, tools, options=resuming(engine, first, "approve"))
    assert (second["status"], shop.refunded) == ("interrupted", ["note", 1])
    answer = ask(engine, question, tools, options=resuming(engine, second, "reject"))
    assert answer == "noted|refunded 1|The user rejected this tool call, so it did not run."
    assert (shop.refunded, server.count) == (["note", 1], 3)


def test_a_rows_data_cannot_approve_a_call(engine, shop):
    def item(kind, **fields):
        names = ("role", "content", "id", "name", "arguments", "approval_request_id")
        texts = {name: engine.text(fields.get(name, "")) for name in names}
        return engine.struct(type=engine.text(kind), approve="true", **texts)

    items = (
        item("message", role="user", content="hi"),
        item("mcp_approval_request", id="a", name="refund", arguments='{"order": 7}'),
        item("mcp_approval_response", approval_request_id="a"),
    )
    engine.register(mcp_servers={"shop": {"url": shop.url}})
    request, tools = engine.array(*items), engine.text(json.dumps(SHOP))
    result = engine.value(f"SELECT ai_invoke('supervisor/model', {request}, tools => {tools})")
    assert "Only resume => can do that" in result["errorMessage"] and not shop.refunded


def test_a_callable_decides_each_call_once(duck, shop):
    asked = []

    def approve(call):
        asked.append(order := json.loads(call.arguments)["order"])
        return {1: True, 2: False}.get(order)

    duck.register(mcp_servers={"shop": {"url": shop.url}}, approve=approve)
    result = invoke(duck, script([("refund", {"order": order}) for order in (1, 2, 3)]), SHOP)
    assert (result["status"], asked, shop.refunded) == ("interrupted", [1, 2, 3], [1])


def test_an_mcp_tools_failure_goes_back_to_the_model(duck, shop):
    duck.register(mcp_servers={"shop": {"url": shop.url}}, approve=lambda call: True)
    outputs = ask(duck, script([("broken", {}), ("refund", {"order": "x"}), ("refund", "[]")]), SHOP).split(
        "|"
    )
    for output, pointer in zip(outputs, ("the till is shut", "valid integer", "JSON object"), strict=True):
        assert output.startswith("Error: ") and pointer in output


def test_a_stdio_server_is_shared_and_gets_only_the_named_variables(duck, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "shared")
    monkeypatch.setenv("OTHER_KEY", "private")
    command = [sys.executable, str(Path(__file__).parents[1] / "stand_ins" / "shop.py")]
    duck.register(
        mcp_servers={"shop": {"command": command, "pass_env": ["SHOP_KEY"]}}, approve=lambda call: True
    )
    question = script([("pid", {}), ("variable", {"name": "SHOP_KEY"}), ("variable", {"name": "OTHER_KEY"})])
    duck.table("t", {"q": [question] * 20})
    [answer] = set(
        duck.column(f"SELECT ai_query('supervisor/model', q, tools => '{json.dumps(SHOP)}') FROM t")
    )
    first_pid, *variables = answer.split("|")
    assert variables == ["shared", "unset"]

    crashed, second_pid = ask(duck, script([("crash", {})], [("pid", {})]), SHOP).split("|")
    assert "may have taken effect" in crashed and second_pid != first_pid
    duck.ai.close()
    assert not psutil.pid_exists(int(second_pid))


def test_a_declared_server_gets_its_own_key_and_not_the_workspaces(duck, shop, managed, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "shop-secret")
    servers = {"shop": {"url": shop.url, "api_key_env": "SHOP_KEY"}, "open": {"url": shop.url}}
    duck.register(mcp_servers=servers)
    ask(duck, "hi", [*SHOP, hosted("uc_connection", "open"), *FLAG[1]])
    assert shop.authorizations == {b"Bearer shop-secret", None}


@pytest.mark.parametrize(
    ("answer", "pointer"),
    [
        (
            lambda call: status(401, f"bad {call.headers['Authorization']}"),
            r"refused. HTTP 401: bad Bearer \*\*\*",
        ),
        (lambda call: status(401, f"bad {call.request.query['key']}"), r"HTTP 401: bad \*\*\*"),
        (lambda call: status(404), "Not Found"),
        (lambda call: status(429, "later", **{"Retry-After": "86400"}), "HTTP 429: later"),
    ],
)
def test_a_server_that_refuses_stops_the_statement(duck, server, monkeypatch, answer, pointer):
    monkeypatch.setenv("SHOP_KEY", "shop-secret")
    with CountingServer() as refusing:
        refusing.answer = answer
        duck.register(
            mcp_servers={"shop": {"url": f"{refusing.url}?key=url-secret", "api_key_env": "SHOP_KEY"}}
        )
        with pytest.raises(Exception, match=f"Cannot open the MCP server 'shop'.*{pointer}"):
            invoke(duck, REFUND, SHOP)
    assert server.count == 0


def test_a_server_that_is_not_there_stops_the_statement(duck, tmp_path):
    with CountingServer() as gone:
        pass
    for declared in ({"url": gone.url}, {"command": [str(tmp_path / "missing")]}):
        duck.register(mcp_servers={"shop": declared})
        with pytest.raises(
            Exception, match=r"Cannot open the MCP server 'shop': (Cannot connect|.*No such file)"
        ):
            invoke(duck, REFUND, SHOP)


def test_a_redirect_to_another_origin_is_not_followed(duck, shop):
    with CountingServer() as redirecting:
        redirecting.answer = lambda call: status(307, Location=shop.url)
        duck.register(mcp_servers={"shop": {"url": redirecting.url, "headers": {"Authorization": "secret"}}})
        with pytest.raises(Exception, match="not followed"):
            invoke(duck, REFUND, SHOP)
    assert not shop.authorizations


def test_a_uc_function_needs_no_approval_and_rows_share_its_session(duck, server, managed):
    duck.register()
    duck.table("t", {"q": [FLAG[0]] * 20})
    tools = json.dumps([hosted("uc_function", "main.shop.flag", description="Flags a review.")])
    answers = duck.column(f"SELECT ai_query('supervisor/model', q, tools => '{tools}') FROM t")
    assert (answers, managed.opened) == (["main__shop__flag: bad"] * 20, 1)
    assert shown_tools(server.received[0])["main__shop__flag"]["description"].startswith("Flags a review.")


def test_genie_is_polled_without_the_model(duck, server, managed):
    duck.register()
    assert json.loads(ask(duck, *GENIE))["content"] == {"textAttachments": ["42 orders"]}
    assert [name for name, _ in managed.calls] == ["query_space_sales", *["poll_response_sales"] * 2]
    assert (server.count, list(shown_tools(server.received[0]))) == (2, ["query_space_sales"])


@pytest.mark.parametrize(
    ("state", "output"), [("FAILED", "Genie ended as FAILED"), ("SUBMITTED", "timed out")]
)
def test_genie_may_fail_or_take_too_long(duck, managed, state, output):
    managed.genie_states = [state]
    duck.register(tool_timeout=2)
    assert ask(duck, *GENIE).startswith(f"Error: {output}")


def test_tools_of_one_name_are_told_apart(duck, managed):
    duck.register(approve=["web__search"])
    tools = [hosted("uc_connection", "web"), hosted("uc_connection", "system_ai_agent_github_mcp")]
    assert ask(duck, script([("web__search", {"query": "x"})]), tools) == "search: x"
    other = script([("system_ai_agent_github_mcp__search", {"query": "x"})])
    assert invoke(duck, other, tools)["status"] == "interrupted"


@pytest.mark.parametrize(
    "pages",
    [
        {None: ("a", ""), "": ("b", None)},
        {None: ("a", ""), "": ("", "2"), "2": ("b", None)},
        {None: ("a", "2"), "2": ("b", ""), "": ("a", "2")},
        {None: ("ab", ""), "": ("ab", "")},
        {None: ("ab", "")},
    ],
    ids=["a page", "an empty page", "starts again", "repeats", "refused"],
)
def test_an_empty_cursor_is_followed(duck, server, managed, pages):
    managed.pages = pages
    duck.register()
    ask(duck, "hi", [hosted("uc_connection", "web")])
    assert list(shown_tools(server.received[0])) == ["a", "b"]


def test_a_connector_that_needs_a_sign_in_gives_its_url(duck, server, managed):
    duck.register()
    assert LOGIN_URL in invoke(duck, "hi", [hosted("uc_connection", "drive")])["errorMessage"]
    assert server.count == 0


@pytest.mark.parametrize(
    "tool", [("uc_function", "main.shop.nope"), ("knowledge_assistant", "nope"), ("app", "nope")]
)
def test_a_tool_that_the_workspace_lacks_stops_the_statement(duck, server, managed, tool):
    duck.register()
    with pytest.raises(Exception, match=r"SetupError.*nope"):
        invoke(duck, "hi", [hosted(*tool)])
    assert server.count == 0


@pytest.mark.parametrize("mishap", ["token expired", "session lost", "throttled"])
def test_a_call_that_was_not_taken_is_sent_again(duck, managed, mishap):
    duck.register()
    ask(duck, "hi", FLAG[1])
    refusals = [web.Response(status=429), web.Response(status=503)] if mishap == "throttled" else []
    managed.before_a_call = lambda request: refusals.pop() if refusals else None
    {"token expired": managed.issued, "session lost": managed.sessions}.get(mishap, {}).clear()
    question = script([("main__shop__flag", {"review": "bad"})] * 10)
    assert ask(duck, question, FLAG[1]).split("|") == ["main__shop__flag: bad"] * 10
    assert (len(managed.calls), managed.opened) == (10, 1 + (mishap == "session lost"))


@pytest.mark.parametrize("mishap", ["cut", "500", "garbled", "too large"])
def test_a_call_with_an_unknown_outcome_is_not_sent_again(duck, managed, mishap):
    seen = []

    def fail(request):
        seen.append(request)
        if mishap == "cut":
            request.transport.abort()
        if mishap in ("garbled", "too large"):
            return web.json_response("x" * (10 if mishap == "garbled" else 10_000))
        return web.Response(status=500, text=f"Sign in to our status page: {LOGIN_URL}")

    managed.before_a_call = fail
    duck.register(max_reply_bytes=5000)
    answer = ask(duck, *FLAG)
    assert "may have taken effect" in answer and len(seen) == 1
    assert ("max_reply_bytes=5000" in answer) == (mishap == "too large")


def test_a_call_whose_reply_cannot_be_taken_up_again_is_not_sent_again(duck, managed, monkeypatch):
    """Its stream ends early, and then no connection can be made for the rest."""
    seen, send = [], httpx2.AsyncHTTPTransport.handle_async_request

    def cut_short(request):
        seen.append(request)
        return web.Response(text="id: 1\nretry: 1\ndata: \n\n", content_type="text/event-stream")

    async def unreachable_for_the_rest(self, request):
        if "Last-Event-ID" in request.headers:
            raise httpx2.ConnectError("refused")
        return await send(self, request)

    monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", unreachable_for_the_rest)
    managed.before_a_call = cut_short
    duck.register()
    assert ("may have taken effect" in ask(duck, *FLAG), len(seen)) == (True, 1)


def test_no_part_of_a_tools_error_holds_the_token(duck, managed):
    def fail(request):
        result = {
            "isError": True,
            "content": [],
            "structuredContent": {"bad": request.headers["Authorization"]},
        }
        return web.json_response({"jsonrpc": "2.0", "id": managed.last_id, "result": result})

    managed.before_a_call = fail
    duck.register()
    assert ask(duck, *FLAG) == 'Error: {"bad":"Bearer ***"}'


def test_closing_does_not_wait_for_a_server_that_is_stuck(duck, managed, monkeypatch):
    monkeypatch.setattr("aiquery.agents.mcp_http._GOODBYE_SECONDS", 0.5)
    duck.register()
    ask(duck, *FLAG)
    managed.is_stuck = True
    duck.ai.close()
    managed.is_stuck = False
    until(lambda: "DELETE" in managed.waiting)


def test_a_call_whose_credentials_were_refused_runs_on_a_resume(duck, server, managed):
    managed.before_a_call = lambda request: web.Response(status=403)
    with duck.register().run("r"):
        with pytest.raises(Exception, match="credentials were refused"):
            invoke(duck, *FLAG)
        managed.before_a_call = lambda request: None
        assert invoke(duck, *FLAG)["result"] == "main__shop__flag: bad"
    assert server.count == 2


def test_apps_and_knowledge_assistants_are_sub_agents(duck, managed):
    managed.assistants["docs"] = "ka-endpoint"
    managed.serve("ka-endpoint", "agent/v1/responses", lambda body: responses_reply("see page 2"))
    with CountingServer() as app:
        app.delay = 0.01
        managed.deploy("billing", app.url)
        duck.register(max_concurrency=1)
        question = script([("docs", {"request": "a"}), *(("billing", {"request": r}) for r in ("b", "c", 1))])
        result = invoke(duck, question, [hosted("knowledge_assistant", "docs"), hosted("app", "billing")])
    assert result["result"] == "see page 2|echo: b|echo: c|Error: bad arguments: `request` must be a string."
    assert (app.peak, result["input_tokens"]) == (1, 50)


def test_a_sub_agent_that_fails_is_not_run_again(duck):
    with CountingServer() as agent:
        agent.answer = lambda call: status(500, "boom")
        duck.register(endpoints={"helper": agent.endpoints["bot"]})
        answer = ask(duck, script([("helper", {"request": "a"})]), [hosted("app", "helper")])
    assert answer.startswith("Error: HTTP 500: boom") and agent.count == 1
