"""The Supervisor API's documented flows, with the official `openai` package against `aiquery serve`."""

import json

import openai
import pytest

from tests.server.program import ServeProgram
from tests.stand_ins.counting import CountingServer, responses_reply
from tests.stand_ins.managed import LOGIN_URL
from tests.stand_ins.scripted import hosted, script
from tests.waiting import finished
from tracing_tables import Destination, read_traces

WEATHER = {
    "type": "function",
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}
DESTINATION = {"catalog_name": "main", "schema_name": "agents", "table_prefix": "served"}


def said(text):
    return [{"type": "message", "role": "user", "content": text}]


@pytest.mark.slow
def test_every_flow_runs_against_the_command(server, shop, managed, tmp_path, subtests):
    managed.assistants["docs"] = "ka-endpoint"
    managed.serve("ka-endpoint", "agent/v1/responses", lambda body: responses_reply("see page 2"))
    offered = [
        ("genie_space", "sales"),
        ("uc_function", "main.shop.flag"),
        ("knowledge_assistant", "docs"),
        ("app", "billing"),
        ("uc_connection", "web"),
    ]
    config = f"""
        approve = ["search"]
        endpoints.model = {{ url = "{server.url}", protocol = "chat", model = "small" }}
        mcp_servers.shop.url = "{shop.url}"
        server.tools = {json.dumps([*map(":".join, offered), "uc_connection:drive"])}
    """
    with CountingServer() as app, ServeProgram(tmp_path, config) as program:
        managed.deploy("billing", app.url)
        client = openai.OpenAI(base_url=program.url, api_key="unused")
        for flow in (plain, two_turns, background, approval, sign_in):
            with subtests.test(flow.__name__):
                flow(client)
        with subtests.test("streamed"):
            streamed(client, [hosted(*tool, description="A tool.") for tool in offered])
        with subtests.test("tracing"):
            tracing(client, tmp_path)
        assert shop.refunded == [7]
        assert program.stop() == 0
    assert "Traceback" not in program.log


def plain(client):
    response = client.responses.create(model="model", input=said("Hello"), stream=False)
    assert (response.status, response.output_text, response.usage.total_tokens) == (
        "completed",
        "echo: Hello",
        15,
    )


def streamed(client, tools):
    calls = [
        ("query_space_sales", {"query": "Orders?"}),
        ("main__shop__flag", {"review": "bad"}),
        ("docs", {"request": "a"}),
        ("billing", {"request": "b"}),
        ("search", {"query": "c"}),
    ]
    events = list(client.responses.create(model="model", input=said(script(calls)), tools=tools, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    items = [event.item.type for event in events if event.type == "response.output_item.done"]
    assert items == ["function_call"] * 5 + ["function_call_output"] * 5 + ["message"]
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    genie, *others = text.split("|")
    assert "42 orders" in genie and others == ["main__shop__flag: bad", "see page 2", "echo: b", "search: c"]
    assert events[-1].response.output_text == text


def two_turns(client):
    history = [{"role": "user", "content": script([("weather", {"city": "Oslo"})])}]
    first = client.responses.create(model="model", input=history, tools=[WEATHER])
    [call] = first.output
    assert (call.type, call.name, json.loads(call.arguments)) == (
        "function_call",
        "weather",
        {"city": "Oslo"},
    )
    history += [
        call.model_dump(),
        {"type": "function_call_output", "call_id": call.call_id, "output": "snow"},
    ]
    assert client.responses.create(model="model", input=history, tools=[WEATHER]).output_text == "snow"


def background(client):
    response = client.responses.create(model="model", input=said("Hello"), background=True)
    assert response.status in {"queued", "in_progress"}
    assert finished(client, response).output_text == "echo: Hello"


def approval(client):
    history = said(script([("refund", {"order": 7})]))
    options = {"model": "model", "tools": [hosted("uc_connection", "shop")], "background": True}
    paused = finished(client, client.responses.create(input=history, **options))
    [asked] = paused.output
    assert (paused.status, asked.type) == ("completed", "mcp_approval_request")
    assert (asked.name, asked.server_label, asked.arguments) == ("refund", "shop", '{"order": 7}')
    answer = {
        "type": "mcp_approval_response",
        "id": asked.id,
        "approval_request_id": asked.id,
        "approve": True,
    }
    resumed = client.responses.create(input=[*history, asked.model_dump(), answer], **options)
    assert finished(client, resumed).output_text == "refunded 7"


def sign_in(client):
    response = client.responses.create(
        model="model", input=said("Hi"), tools=[hosted("uc_connection", "drive")]
    )
    assert (response.status, response.error.code) == ("failed", "oauth")
    assert LOGIN_URL in response.error.message


def tracing(client, folder):
    from mlflow.entities import Trace

    trace_id, parent_id = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    response = client.responses.create(
        model="model",
        input=said(script([("main__shop__flag", {"review": "bad"})])),
        tools=[hosted("uc_function", "main.shop.flag")],
        extra_body={"trace_destination": DESTINATION, "databricks_options": {"return_trace": True}},
        extra_headers={"traceparent": f"00-{trace_id}-{parent_id}-01"},
    )
    stored = read_traces(folder / ".aiquery/warehouse", [trace_id], Destination(**DESTINATION))[trace_id]
    expected = ["AGENT", "CHAT_MODEL", "TOOL", "CHAT_MODEL"]
    assert list(filter(None, (span.attributes.get("mlflow.spanType") for span in stored))) == expected
    assert stored[0].parent_span_id == parent_id
    returned = Trace.from_dict(response.databricks_output["trace"])
    assert returned.info.trace_id == f"tr-{trace_id}"
    assert [span.span_type for span in returned.data.spans if span.name != "POST"] == expected
    assert returned.search_spans(span_type="TOOL")[0].outputs == "main__shop__flag: bad"


@pytest.mark.parametrize("prefix", ["", "/ai-gateway"])
def test_the_stream_helper_reads_every_event(serve, prefix):
    client = serve()
    client.base_url = str(client.base_url).replace("/mlflow", f"{prefix}/mlflow")
    with client.responses.stream(model="model", input="Hello") as stream:
        assert stream.get_final_response().output_text == "echo: Hello"
    question = script([("weather", {"city": "Oslo"})])
    with client.responses.stream(model="model", input=question, tools=[WEATHER]) as stream:
        assert stream.get_final_response().output[0].arguments == '{"city": "Oslo"}'
