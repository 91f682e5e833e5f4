"""`ai_query('supervisor/...')` with Python tools."""

import asyncio
import collections
import datetime
import json
import sys
import threading
from typing import Annotated, Literal

import pydantic
import pytest

import aiquery
from tests.child import Child, ChildFailed
from tests.stand_ins.counting import chat_reply, status
from tests.stand_ins.scripted import ask, hosted, invoke, script, scripted, shown_tools

SPANS = "main.agents.loop_otel_spans"


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


async def shout(text: str) -> str:
    return text.upper()


@pytest.mark.slow
def test_500_rows_use_a_python_tool_and_an_mcp_server(engine, server, shop):
    engine.register(
        tools=[add],
        mcp_servers={"shop": {"url": shop.url}},
        approve=["refund"],
        max_concurrency=16,
        trace_destination="main.agents.loop",
    )
    questions = [script([("add", {"a": i}), ("refund", {"order": i})]) for i in range(500)]
    engine.table("t", {"id": range(500), "q": questions})
    tools = json.dumps(["add", hosted("uc_connection", "shop")])
    rows = engine.rows(f"SELECT id, ai_query('supervisor/model', q, tools => '{tools}') FROM t")
    assert sorted(rows) == [(i, f"{i + 1}|refunded {i}") for i in range(500)]
    assert sorted(shop.refunded) == list(range(500))
    assert server.count == 1000 and server.peak <= 16

    attributes = {"duckdb": "attributes::JSON::VARCHAR", "spark": "to_json(attributes)"}[engine.name]
    traces = collections.defaultdict(list)
    for trace_id, name, text in engine.rows(f"SELECT trace_id, name, {attributes} FROM {SPANS}"):
        if span_type := json.loads(text).get("mlflow.spanType"):
            traces[trace_id].append(f"{span_type} {name}")
    expected = ["AGENT ai_query", "CHAT_MODEL model", "CHAT_MODEL model", "TOOL add", "TOOL refund"]
    assert [sorted(spans) for spans in traces.values()] == [expected] * 500


@pytest.mark.parametrize("model", ["model", "bot"], ids=["chat", "responses"])
def test_sync_and_async_tools_over_several_turns(engine, model):
    engine.register(tools=[add, shout])
    question = script([("add", {"a": 1, "b": 2}), ("shout", {"text": "a"})], [("add", {"a": 5})])
    result = invoke(engine, question, ["add", "shout"], endpoint=f"supervisor/{model}")
    assert (result["result"], result["status"], result["input_tokens"]) == ("3|A|6", "completed", 30)
    assert [(c["name"], c["output"]) for c in result["tool_calls"]] == [
        ("add", "3"),
        ("shout", "A"),
        ("add", "6"),
    ]


def test_the_model_gets_what_the_user_wrote(duck, server):
    duck.register(tools=[add, shout])
    ask(duck, "hi", ["add"], options="instructions => 'Be brief.', modelParameters => {'temperature': 0.5}")
    [call] = server.received
    assert call.body.keys() == {"model", "messages", "tools", "temperature"}
    assert call.body["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "hi"},
    ]
    assert list(shown_tools(call)) == ["add"]


def test_the_schema_comes_from_the_annotations(duck, server):
    def book(
        day: datetime.date,
        /,
        schema: Literal["a", "b"],
        _seats: Annotated[int, pydantic.Field(description="How many.")] = 2,
        **ignored,
    ):
        """Book a table."""
        return {"weekday": day.isoweekday(), "schema": schema, "seats": _seats}

    duck.register(tools=[book])
    answer = ask(duck, script([("book", {"day": "2027-01-04", "schema": "b"})]), ["book"])
    assert json.loads(answer) == {"weekday": 1, "schema": "b", "seats": 2}
    shown = shown_tools(server.received[0])["book"]
    assert (shown["description"], shown["parameters"]["required"]) == ("Book a table.", ["day", "schema"])
    assert shown["parameters"]["properties"]["_seats"]["description"] == "How many."


def test_a_turns_calls_run_side_by_side(duck):
    everyone = threading.Barrier(50)  # more than any default pool has threads

    def meet() -> str:
        everyone.wait(20)
        return "met"

    duck.register(tools=[meet])
    assert ask(duck, script([("meet", {})] * 50), ["meet"]) == "|".join(["met"] * 50)


def fail(how: str):
    if how == "exit":
        sys.exit(3)
    if how == "cancelled":
        raise asyncio.CancelledError
    if how == "inner validation":
        pydantic.TypeAdapter(int).validate_python("x")
    raise {"value": ValueError("no stock"), "timeout": TimeoutError("theirs"), "stop": StopIteration()}[how]


@pytest.mark.parametrize(
    ("name", "arguments", "output"),
    [
        ("fail", {"how": "value"}, "Error: ValueError: no stock"),
        ("fail", {"how": "timeout"}, "Error: TimeoutError: theirs"),
        ("fail", {"how": "exit"}, "Error: SystemExit: 3"),
        ("fail", {"how": "cancelled"}, "Error: CancelledError"),
        ("fail", {"how": "stop"}, "Error: RuntimeError"),
        ("fail", {"how": "inner validation"}, "Error: ValidationError"),
        ("add", {"a": "many"}, "Error: bad arguments: a: Input should be a valid integer"),
        ("add", {"a": 1, "c": 2}, "Error: bad arguments: c: unknown key"),
        ("add", '{"a": ', "Error: bad arguments: Invalid JSON"),
        ("pay", {"to": "me"}, "Error: there is no tool named pay. The tools are: add, fail."),
    ],
)
def test_a_mistake_goes_back_to_the_model(duck, pay, ran, name, arguments, output):
    duck.register(tools=[add, fail, pay])
    assert ask(duck, script([(name, arguments)]), ["add", "fail"]).startswith(output)
    assert not ran


def test_tool_time_is_bounded(duck):
    release = threading.Event()

    def stuck():
        release.wait(60)

    async def waiting():
        await asyncio.sleep(60)

    duck.register(tools=[stuck, waiting], tool_timeout=0.05)
    outputs = ask(duck, script([("stuck", {}), ("waiting", {})]), ["stuck", "waiting"]).split("|")
    release.set()
    message = (
        "timed out after tool_timeout=0.05 seconds. The tool may have taken effect, so do not call it again."
    )
    assert outputs == [f"Error: {message}"] * 2


def test_tool_output_is_bounded(duck):
    def flood():
        return "\ud800" + "x" * 999

    duck.register(tools=[flood], max_tool_output_chars=5)
    answer = ask(duck, script([("flood", {})]), ["flood"])
    assert answer == "?xxxx\n[The output was cut: these are the first 5 of 1000 characters.]"


def test_turns_are_bounded_and_a_resume_goes_on(duck, server, pay, ran):
    question = script(*([("pay", {"to": name})] for name in "abcd"))
    with duck.register(tools=[pay], max_turns=3).run("r"):
        result = invoke(duck, question, ["pay"])
    assert "max_turns=3" in result["errorMessage"]
    assert [call["output"] for call in result["tool_calls"]] == ["paid a", "paid b"]
    with duck.register(tools=[pay]).run("r"):
        assert invoke(duck, question, ["pay"])["result"] == "paid a|paid b|paid c|paid d"
    assert (ran, server.count) == (list("abcd"), 5)


def test_the_loop_shares_the_models_limit_of_one(engine, server):
    server.delay = 0.002
    engine.register(tools=[add], max_concurrency=1)
    engine.table("t", {"q": [script([("add", {"a": i})], [("add", {"a": 0})]) for i in range(10)]})
    rows = engine.rows(
        "SELECT ai_query('supervisor/model', q, tools => '[\"add\"]'), ai_query('model', 'x') FROM t"
    )
    assert sorted(rows) == sorted((f"{i + 1}|1", "echo: x") for i in range(10))
    assert server.peak == 1


def test_each_turn_counts_against_the_budget(duck, server, pay, ran):
    question = script([("pay", {"to": "a"})], [("pay", {"to": "b"})])
    with (
        duck.register(tools=[pay], max_calls=2).run("r"),
        pytest.raises(Exception, match="max_calls=2 is spent"),
    ):
        ask(duck, question, ["pay"])
    with duck.register(tools=[pay], max_calls=1).run("r"):
        assert ask(duck, question, ["pay"]) == "paid a|paid b"
    assert (ran, server.count) == (["a", "b"], 3)


def test_a_retry_repeats_the_turn_and_not_the_tool(duck, server, pay, ran):
    server.answer = lambda call: status(500) if call.number in (1, 2) else scripted(call)
    duck.register(tools=[pay])
    assert ask(duck, script([("pay", {"to": "a"})]), ["pay"]) == "paid a"
    assert (ran, server.count) == (["a"], 4)


def test_a_replayed_turn_is_not_counted_again(duck, server, pay):
    server.answer = lambda call: status(400) if call.number == 1 else scripted(call)
    with duck.register(tools=[pay], trace_destination="main.agents.loop").run("r"):
        statuses = [invoke(duck, script([("pay", {"to": "a"})]), ["pay"])["status"] for _ in range(2)]
    assert statuses == ["failed", "completed"]
    assert duck.value(f"SELECT sum(attributes['gen_ai.usage.input_tokens']::INT) FROM {SPANS}") == 20


def test_a_fatal_error_waits_for_the_tool_beside_it(duck, ran):
    async def slow() -> str:
        await asyncio.sleep(0.2)
        ran.append("slow")
        return "done"

    question = script([("slow", {}), ("bot", {"request": "hi"})])
    tools = ["slow", hosted("app", "bot")]
    with (
        duck.register(tools=[slow], max_calls=1).run("r"),
        pytest.raises(Exception, match="max_calls=1 is spent"),
    ):
        ask(duck, question, tools)
    with duck.register(tools=[slow]).run("r"):
        assert ask(duck, question, tools) == "done|echo: hi"
    assert ran == ["slow"]


def test_a_return_type_is_asked_for_apart_from_the_tools(engine, server):
    server.answer = lambda call: '{"total": 3}' if "response_format" in call.body else scripted(call)
    engine.register(tools=[add])
    typed = "returnType => 'STRUCT<total: INT>'"
    assert ask(engine, script([("add", {"a": 2})]), ["add"], options=typed) == {"total": 3}
    asked = [("tools" in call.body, "response_format" in call.body) for call in server.received]
    assert asked == [(True, False), (True, False), (False, True)]
    assert server.received[2].body["messages"] == server.received[1].body["messages"]


def test_an_answer_that_fits_its_type_costs_no_more(duck, server):
    def total():
        return {"total": 3}

    duck.register(tools=[total])
    assert ask(duck, script([("total", {})]), ["total"], options="returnType => 'STRUCT<total: INT>'") == {
        "total": 3
    }
    assert server.count == 2


def test_what_a_model_adds_to_its_calls_goes_back_to_it(duck, server):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}, "signature": "s"}
    server.answer = lambda got: scripted(got) if got.number else chat_reply("One moment.", tool_calls=[call])
    duck.register(tools=[add])
    assert ask(duck, script([("add", {})]), ["add"]) == "2"
    said = server.received[1].body["messages"][1]
    assert (said["content"], said["tool_calls"][0]["signature"]) == ("One moment.", "s")


@pytest.mark.parametrize("last", [chat_reply(" "), chat_reply("cut o", "length")], ids=["empty", "cut off"])
def test_a_bad_last_turn_is_a_row_error(duck, server, last):
    server.answer = lambda call: last if call.number else scripted(call)
    duck.register(tools=[add])
    result = invoke(duck, script([("add", {"a": 1})]), ["add"])
    assert (result["status"], result["result"], len(result["tool_calls"])) == ("failed", None, 1)


def test_a_conversation_uses_tools(duck):
    duck.register(tools=[add], max_concurrency=1)
    turns = duck.array(duck.text(script([("add", {"a": 1})])), "'again'")
    assert duck.value(f"SELECT ai_conversation('supervisor/model', {turns}, tools => '[\"add\"]')") == [
        "2",
        "2",
    ]


@pytest.mark.parametrize(
    ("tools", "pointer"),
    [
        (["subtract"], "Unknown tool 'subtract'.*add"),
        ([{"type": "function", "name": "subtract"}], "Unknown tool 'subtract'"),
        (["add", "add"], "named twice"),
        ({"type": "app"}, "JSON array"),
        ([{"type": "web_search"}], "Unknown tool type 'web_search'"),
        ([hosted("uc_connection", "shop")], "needs a Databricks workspace.*mcp_servers are: none"),
    ],
)
def test_bad_tools_stop_the_statement_before_any_request(duck, server, monkeypatch, tools, pointer):
    monkeypatch.delenv("DATABRICKS_HOST")
    duck.register(tools=[add])
    with pytest.raises(Exception, match=pointer):
        invoke(duck, "hi", tools)
    assert server.count == 0


@pytest.mark.slow
def test_python_tools_need_no_extra_and_a_crash_does_not_run_one_again(server, tmp_path):
    program = """
        import duckdb, os, sys
        sys.modules.update(dict.fromkeys(["mcp", "starlette", "uvicorn", "httpx2"]))

        def pay():
            with open("paid", "a") as file:
                file.write("x")
            os._exit(1)

        con = duckdb.connect()
        with aiquery.register(con, endpoints=endpoints, tools=[pay]).run("r"):
            result = fetch(con.sql(query))
    """
    query = f"""SELECT ai_query('supervisor/model', '{script([("pay", {})])}', tools => '["pay"]')"""
    with Child(tmp_path) as child:
        child.start(program, endpoints=server.endpoints, query=query)
        child.process.wait(60)
    with Child(tmp_path) as child:
        [[answer]] = child.run(program, endpoints=server.endpoints, query=query)
        assert "the result is lost" in answer
        with pytest.raises(ChildFailed, match="needs the 'supervisor' extra"):
            child.run(program, query=query.replace('"pay"]\'', json.dumps(hosted("genie_space", "s")) + "]'"))
    assert ((tmp_path / "paid").read_text(), server.count) == ("x", 2)


def yields():
    yield 1


def takes_a_lock(lock: threading.Thread): ...


@pytest.mark.parametrize("tools", [[lambda: 1], ["add"], [add, add], [takes_a_lock], [yields]])
def test_register_refuses_what_cannot_be_a_tool(duck, tools):
    with pytest.raises(aiquery.SetupError, match="tool"):
        duck.register(tools=tools)
