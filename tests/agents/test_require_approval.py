"""Any tool can need approval, wherever its loop runs."""

import json

import pytest

import aiquery
from tests.stand_ins.counting import CountingServer
from tests.stand_ins.scripted import ask, hosted, invoke, resuming, script, shown_tools

ALWAYS = {"require_approval": "always"}
PAY_TOOL = {"type": "function", "name": "pay"}
PAY = script([("pay", {"to": "a"})])
REFUND = script([("refund", {"order": 7})])
REJECTED = "The user rejected this tool call, so it did not run."


@pytest.fixture(params=["supervisor/model", "bot", "api"], ids=["own loop", "agent", "Supervisor API"])
def loop(request, serve):
    """The endpoint to ask, and the endpoints to register for it."""
    if request.param != "api":
        return {"endpoint": request.param}, {}
    return {"endpoint": "api"}, {
        "api": {"url": str(serve().base_url), "protocol": "supervisor", "model": "model"}
    }


@pytest.mark.parametrize("marked", [{}, ALWAYS])
def test_an_approve_function_can_reject_any_python_tool(engine, loop, pay, ran, marked):
    where, endpoints = loop
    engine.register(endpoints, tools=[pay], approve=lambda call: False)
    assert (ask(engine, PAY, [PAY_TOOL | marked], **where), ran) == (REJECTED, [])


@pytest.mark.parametrize("how", ["object", "setting"])
def test_a_python_tool_waits_and_is_continued_once(duck, server, loop, pay, ran, how):
    where, endpoints = loop
    duck.register(endpoints, tools=[pay], require_approval=["pay"] if how == "setting" else [])
    tools = [PAY_TOOL | ALWAYS] if how == "object" else ["pay"]
    paused = invoke(duck, PAY, tools, **where)
    assert (paused["status"], ran) == ("interrupted", [])
    assert paused["tool_calls"] == [{"name": "pay", "arguments": '{"to": "a"}', "output": None}]
    assert (ask(duck, PAY, tools, **where, options=resuming(duck, paused, "reject")), ran) == (REJECTED, [])
    for _ in range(2):
        assert ask(duck, PAY, tools, **where, options=resuming(duck, paused)) == "paid a"
    too_late = invoke(duck, PAY, tools, **where, options=resuming(duck, paused, "reject"))
    assert "approved before, and has run" in too_late["errorMessage"]
    assert (ran, server.count) == (["a"], 3)
    assert "require_approval" not in json.dumps([call.body for call in server.received])
    assert "pause" not in json.dumps([call.body for call in server.received])


def test_none_leaves_the_default_and_a_rejection_outlasts_the_pause(duck, loop, pay, ran):
    asked = []

    def note() -> str:
        ran.append("note")
        return "noted"

    def approve(call):
        asked.append(call.name)
        return False if "thief" in call.arguments else None

    where, endpoints = loop
    duck.register(endpoints, tools=[pay, note], approve=approve, require_approval=["pay"])
    question, tools = script([("pay", {"to": "a"}), ("pay", {"to": "thief"}), ("note", {})]), ["pay", "note"]
    paused = invoke(duck, question, tools, **where)
    answer = ask(duck, question, tools, **where, options=resuming(duck, paused))
    assert sorted(answer.split("|")) == [REJECTED, "noted", "paid a"]
    assert (asked, sorted(ran)) == (["pay", "pay", "note"], ["a", "note"])


def test_a_row_that_pauses_twice_uses_each_approval_once(duck, server, loop, pay, ran):
    where, endpoints = loop
    duck.register(endpoints, tools=[pay], require_approval=["pay"])
    question = script([("pay", {"to": "a"})], [("pay", {"to": "b"})])
    if where["endpoint"] == "bot":  # the scripted model takes no history in which an id comes twice
        answer = server.answer
        server.answer = lambda call: with_own_ids(answer(call), call.number)
    first = invoke(duck, question, ["pay"], **where)
    seconds = [invoke(duck, question, ["pay"], **where, options=resuming(duck, first)) for _ in range(2)]
    answers = [ask(duck, question, ["pay"], **where, options=resuming(duck, second)) for second in seconds]
    assert (answers, ran, server.count) == (["paid a|paid b"] * 2, ["a", "b"], 3)


def with_own_ids(reply, number):
    for item in reply["output"] if isinstance(reply, dict) else ():
        item["call_id"] += f"_{number}"
    return reply


def test_an_approve_function_has_to_say_yes_no_or_nothing(duck, pay, ran):
    duck.register(tools=[pay], approve=lambda call: 0)
    assert ask(duck, PAY, ["pay"]) == REJECTED
    duck.register(tools=[pay], approve=lambda call: "no")
    with pytest.raises(Exception, match="must return True, False or None"):
        ask(duck, PAY, ["pay"])
    assert not ran


@pytest.mark.slow
@pytest.mark.parametrize("how", ["object", "key", "type and key", "tool's name", "approve function"])
@pytest.mark.parametrize(
    ("kind", "key", "name", "arguments"),
    [
        ("uc_function", "main.shop.flag", "main__shop__flag", {"review": "bad"}),
        ("genie_space", "sales", "query_space_sales", {"query": "Orders?"}),
        ("app", "helper", "helper", {"request": "hi"}),
    ],
)
def test_a_hosted_tool_can_need_approval(duck, managed, how, kind, key, name, arguments):
    required = {"key": [key], "type and key": [f"{kind}:{key}"], "tool's name": [name]}.get(how, [])
    question, tools = script([(name, arguments)]), [hosted(kind, key) | (ALWAYS if how == "object" else {})]
    managed.genie_states = ["COMPLETED"]
    with CountingServer() as helper:
        approve = (lambda call: False) if how == "approve function" else None
        duck.register({"helper": helper.endpoints["bot"]}, require_approval=required, approve=approve)
        result = invoke(duck, question, tools)
        assert len(managed.calls) + helper.count == 0
        if approve:
            assert result["result"] == REJECTED
        else:
            [answer] = {ask(duck, question, tools, options=resuming(duck, result)) for _ in range(2)}
            assert not answer.startswith("Error") and len(managed.calls) + helper.count == 1


@pytest.mark.slow
def test_a_name_that_protects_nothing_is_refused(duck, server, shop, pay):
    settings = {"tools": [pay], "mcp_servers": {"shop": {"url": shop.url}}}
    duck.register(**settings, require_approval=["pya"])
    for endpoint in ("supervisor/model", "bot"):
        with pytest.raises(Exception, match=r"SetupError.*'pya', which is no tool"):
            invoke(duck, PAY, ["pay"], endpoint=endpoint)
    assert "no tool that aiquery runs" in str(duck.error("SELECT ai_query('bot', 'hi')"))
    assert server.count == 0
    duck.register(**settings, require_approval=["refund", "uc_function:main.shop.flag"])  # for other queries
    assert ask(duck, PAY, ["pay"]) == "paid a"


def test_a_name_that_cannot_be_checked_is_reported(duck, pay, caplog, tmp_path):
    down = {"down": {"command": [str(tmp_path / "missing")]}}
    duck.register(tools=[pay], mcp_servers=down, require_approval=["refund"])
    assert ask(duck, PAY, ["pay"]) == "paid a"
    assert "Cannot tell whether require_approval's refund is a tool" in caplog.text


@pytest.mark.parametrize(
    ("tool", "pointer"),
    [
        (PAY_TOOL | {"requires_approval": "always"}, "Unknown key 'requires_approval'"),
        (PAY_TOOL | {"require_approval": True}, 'can only be "always"'),
        (hosted("app", "bot") | {"approval": "always"}, "Unknown key 'approval'"),
        (hosted("app", "bot", **ALWAYS), "Unknown key 'require_approval' in `app`"),
    ],
)
def test_an_unknown_key_is_refused_before_any_call(duck, server, loop, pay, tool, pointer):
    where, endpoints = loop
    duck.register(endpoints, tools=[pay])
    with pytest.raises(Exception, match=f"SetupError.*{pointer}"):
        invoke(duck, PAY, [tool], **where)
    assert server.count == 0


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["shop", {"type": "mcp", "server_label": "shop"}])
def test_a_declared_mcp_server_by_its_name(engine, shop, tool):
    engine.register(mcp_servers={"shop": {"url": shop.url}})
    paused = invoke(engine, REFUND, [tool])
    assert (paused["status"], shop.refunded) == ("interrupted", [])
    assert ask(engine, REFUND, [tool], options=resuming(engine, paused)) == "refunded 7"


def test_sql_cannot_give_an_mcp_server_an_address(duck, server, shop, managed):
    duck.register(mcp_servers={"shop": {"url": shop.url}})
    for fields, pointer in [
        ({"server_label": "shop", "server_url": shop.url}, "with no address"),
        ({"server_label": "shop", "headers": {"a": "b"}}, "Unknown key 'headers'"),
        ({"server_label": "web"}, "Unknown MCP server 'web'"),
    ]:
        with pytest.raises(Exception, match=pointer):
            invoke(duck, REFUND, [{"type": "mcp", **fields}])
    assert (server.count, shop.authorizations, managed.opened) == (0, set(), 0)


def test_a_remote_server_gets_only_the_keys_that_it_knows(duck, server, shop, pay):
    server.answer = lambda call: "done"
    api = {"api": {"url": server.url, "protocol": "supervisor", "model": "model"}}
    duck.register(api, tools=[pay], mcp_servers={"shop": {"url": shop.url}})
    ask(duck, "hi", ["shop", hosted("uc_connection", "web") | ALWAYS, PAY_TOOL | ALWAYS], endpoint="api")
    *connections, function = server.received[0].body["tools"]
    assert connections == [hosted("uc_connection", "shop"), hosted("uc_connection", "web")]
    assert function.keys() == {"type", "name", "description", "parameters"}

    theirs = [{"type": "web_search"}, {"type": "mcp", "server_label": "docs", "require_approval": "never"}]
    ask(duck, "hi", theirs, endpoint="bot")
    assert server.received[1].body["tools"] == theirs

    for endpoint, tool, pointer in [
        ("api", hosted("app", "billing") | ALWAYS, "cannot hold it back"),
        ("bot", {"type": "web_search"} | ALWAYS, "cannot hold it back"),
        ("bot", "shop", "Call 'supervisor/bot'"),
    ]:
        with pytest.raises(Exception, match=f"SetupError.*{pointer}"):
            ask(duck, "hi", [tool], endpoint=endpoint)
    assert server.count == 2


@pytest.mark.slow
@pytest.mark.parametrize("how", ["object", "setting"])
def test_the_server_holds_back_any_hosted_tool(serve, managed, how):
    required = ["main__shop__flag"] if how == "setting" else []
    client = serve(server={"tools": ["uc_function:main.shop.flag"]}, require_approval=required)
    tool = hosted("uc_function", "main.shop.flag") | (ALWAYS if how == "object" else {})
    question = script([("main__shop__flag", {"review": "bad"})])
    [asked] = client.responses.create(model="model", input=question, tools=[tool]).output
    assert (asked.type, asked.server_label, managed.calls) == ("mcp_approval_request", "main.shop.flag", [])


def test_the_server_takes_mcp_tools_and_checks_its_names_at_the_start(serve, server, shop):
    servers = {"shop": {"url": shop.url}}
    with pytest.raises(aiquery.SetupError, match="'refnud', which is no tool"):
        serve(mcp_servers=servers, require_approval=["refnud"])
    client = serve(mcp_servers=servers, require_approval=["refund"])
    for tool in ("shop", {"type": "mcp", "server_label": "shop"} | ALWAYS):
        client.responses.create(model="model", input="hi", tools=[tool])
        assert "refund" in shown_tools(server.received[-1])
