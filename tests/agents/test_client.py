"""`protocol = "supervisor"`, against `aiquery serve` and against a server that records what it gets."""

import json

import pytest

from tests.stand_ins.counting import responses_reply
from tests.stand_ins.managed import LOGIN_URL
from tests.stand_ins.scripted import ask, hosted, invoke, script
from tracing_tables import read_traces

SHOP = hosted("uc_connection", "shop")
API = {"endpoint": "api"}


def add(a: int, b: int) -> int:
    return a + b


def at(url, **more):
    return {"api": {"url": str(url), "protocol": "supervisor", "model": "model"} | more}


@pytest.mark.parametrize("mode", ["sync", "stream", "background"])
def test_functions_and_approvals_in_every_mode(engine, serve, shop, mode):
    url = serve(mcp_servers={"shop": {"url": shop.url}}).base_url
    engine.register(endpoints=at(url, mode=mode), tools=[add], approve=["refund"], max_concurrency=1)
    question = script([("add", {"a": 1, "b": 2}), ("refund", {"order": 7})], [("add", {"a": 2, "b": 2})])
    result = invoke(engine, question, ["add", SHOP], **API)
    assert (result["result"], result["input_tokens"], shop.refunded) == ("3|refunded 7|4", 30, [7])
    assert [call["output"] for call in result["tool_calls"]] == ["3", "refunded 7", "4"]


@pytest.mark.slow
def test_a_paused_row_goes_on_with_the_functions_that_waited(duck, serve, shop):
    duck.register(endpoints=at(serve(mcp_servers={"shop": {"url": shop.url}}).base_url), tools=[add])
    question, tools = script([("add", {"a": 1, "b": 2}), ("refund", {"order": 7})]), ["add", SHOP]
    paused = invoke(duck, question, tools, **API)
    assert (paused["status"], shop.refunded) == ("interrupted", [])
    resume = duck.struct(decision="'approve'", raw=duck.text(paused["raw"]))
    assert ask(duck, question, tools, **API, options=f"resume => {resume}") == "3|refunded 7"


def test_all_six_tool_types_are_sent_as_written(duck, server):
    server.answer = lambda call: "done"
    tools = [
        hosted("genie_space", "sales", description="Sales."),
        {"type": "genie_space", "genie_space": {"id": "stock"}},
        hosted("uc_function", "main.shop.flag"),
        hosted("knowledge_assistant", "docs"),
        hosted("app", "billing"),
        SHOP,
        {"type": "function", "name": "add", "description": "Mine.", "parameters": {"type": "object"}},
    ]
    duck.register(endpoints=at(server.url), tools=[add], trace_destination="main.agents.api")
    assert ask(duck, "hi", tools, **API, options="instructions => 'Be brief.'") == "done"
    assert server.received[0].body == {
        "model": "model",
        "input": [{"role": "user", "content": "hi"}],
        "instructions": "Be brief.",
        "tools": tools,
        "trace_destination": {"catalog_name": "main", "schema_name": "agents", "table_prefix": "api"},
    }


def test_a_hosted_tools_call_is_not_run_here(duck, server):
    hosted_call = {"type": "function_call", "call_id": "c", "name": "add", "arguments": '{"a": 1, "b": 1}'}
    server.answer = lambda call: responses_reply("done", hosted_call)
    duck.register(endpoints=at(server.url), tools=[add])
    assert (ask(duck, "hi", [SHOP], **API), server.count) == ("done", 1)


@pytest.mark.parametrize(
    ("tools", "options", "pointer"),
    [
        ([], "modelParameters => {'temperature': 0}", "refuses temperature"),
        ([], "extraBody => {'top_p': 1}", "refuses top_p"),
        ([], """extraBody => '{"tools": []}'""", "empty `tools`"),
        ([], """extraBody => '{"model": null}'""", "needs a `model`"),
        ([{"type": "app", "name": "billing"}], "", "is written"),
        ([hosted("uc_function", "flag")], "", "catalog.schema.function"),
        ([{"type": "function", "function": {"name": "add"}}], "", "needs a `name`"),
        ([{"type": "function", "name": "missing"}], "", "Unknown tool 'missing'"),
    ],
)
def test_what_the_api_refuses_is_never_sent(duck, server, tools, options, pointer):
    duck.register(endpoints=at(server.url), tools=[add])
    with pytest.raises(Exception, match=f"SetupError.*{pointer}"):
        invoke(duck, "hi", tools, **API, options=options)
    assert server.count == 0


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "stream", "background"])
def test_a_needed_sign_in_is_a_row_error_with_its_url(duck, serve, managed, mode):
    duck.register(endpoints=at(serve(server={"tools": ["uc_connection:drive"]}).base_url, mode=mode))
    message = invoke(duck, "hi", [hosted("uc_connection", "drive")], **API)["errorMessage"]
    assert "oauth" in message and LOGIN_URL in message


@pytest.mark.slow
@pytest.mark.parametrize("how", ["shared warehouse", "return_trace"])
def test_the_servers_spans_join_the_rows_trace(duck, serve, tmp_path, how):
    warehouse = tmp_path / ("warehouse" if how == "shared warehouse" else "elsewhere")
    duck.register(endpoints=at(serve(warehouse=warehouse).base_url), trace_destination="main.agents.api")
    extra = json.dumps({"databricks_options": {"return_trace": how == "return_trace"}})
    trace_id = invoke(duck, "hi", [], **API, options=f"extraBody => '{extra}'")["trace_id"]
    spans = read_traces(tmp_path / "warehouse", [trace_id])[trace_id]
    assert [span.name for span in spans] == ["ai_invoke", "POST", "responses", "model", "POST"]
    assert [span.parent_span_id for span in spans[1:]] == [span.span_id for span in spans[:-1]]
    assert duck.value("SELECT count(*) FROM ai_calls") == 1
