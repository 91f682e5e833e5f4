"""What the server refuses, and how its runs end."""

import asyncio
import contextlib
import gc
import http.client
import json
import re

import httpx
import openai
import pytest

import aiquery
from aiquery.server.guard import Guard
from aiquery.server.run import ServedRun
from aiquery.settings import Server
from tests.stand_ins.counting import status
from tests.stand_ins.scripted import hosted, script, scripted
from tests.waiting import finished, hold, until

HELLO = {"model": "model", "input": [{"role": "user", "content": "hi"}]}
SHOP = hosted("uc_connection", "shop")
ASKED = {"type": "mcp_approval_request", "id": "a", "name": "refund", "arguments": '{"order": 7}'}
APPROVED = {"type": "mcp_approval_response", "approval_request_id": "a", "approve": True}


def post(client, **options):
    return httpx.post(f"{client.base_url}responses", trust_env=False, **options)


def after_hello(*items):
    return {"input": [*HELLO["input"], *items]}


@pytest.mark.slow
def test_a_bad_request_is_refused_before_the_model_is_asked(serve, server, subtests):
    client = serve()
    for change, pointer in [
        ({"model": "local"}, "does not offer the model 'local'. It has: model."),
        ({"model": None}, "needs a `model`"),
        ({"tools": [hosted("app", "model")]}, "does not offer the tool app:model"),
        ({"tools": [{"type": "mcp", "server_label": "a", "server_url": server.url}]}, "with no address"),
        ({"tools": ["shop"]}, "does not offer the tool uc_connection:shop"),
        (
            {"tools": [{"type": "function", "name": "f", "needs_approval": True}]},
            "Unknown key 'needs_approval'",
        ),
        ({"tools": [{"type": "function", "name": "f", "require_approval": "always"}]}, "cannot hold it back"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "needs a `name`"),
        ({"tools": []}, "empty `tools`"),
        ({"temperature": 0}, "refuses temperature"),
        ({"previous_response_id": "x"}, "previous_response_id: unknown key"),
        ({"stream": True, "background": True}, "`stream` together with `background`"),
        (
            {"trace_destination": {"catalog_name": "..", "schema_name": "a", "table_prefix": "b"}},
            "identifier",
        ),
        ({"input": []}, "no messages"),
        ({"input": ["hi"]}, "Item 0 of the input is malformed"),
        ({"input": [{"role": "user", "content": 1}]}, "Item 0 of the input is malformed"),
        (
            after_hello({"type": "function_call", "call_id": "c", "name": "f"}),
            "no function_call_output for f",
        ),
        (
            after_hello({"type": "function_call_output", "call_id": "c", "output": ""}),
            "answers no earlier item",
        ),
        (after_hello(ASKED), "no mcp_approval_response for refund"),
        (after_hello(ASKED, APPROVED | {"approve": "false"}), "Item 2 of the input is malformed"),
    ]:
        with subtests.test(pointer):
            reply = post(client, json=HELLO | change)
            assert (reply.status_code, pointer in reply.json()["error"]["message"]) == (400, True)
    assert server.count == 0


def test_only_json_of_a_bounded_size_under_a_local_name_gets_in(serve, server):
    client, body = serve(max_request_bytes=1000), json.dumps(HELLO).encode()
    as_json = {"Content-Type": "application/json"}
    assert post(client, content=body, headers={"Content-Type": "text/plain"}).status_code == 415
    assert post(client, content=body).status_code == 415
    assert post(client, content=body, headers=as_json | {"Host": "shop.example"}).status_code == 403
    assert post(client, content=body + b" " * 1000, headers=as_json).status_code == 413
    assert post(client, content=iter([body, b" " * 1000]), headers=as_json).status_code == 413
    for broken in (b"{", b"[]", b"\xff", b"[" * 300 + b"]" * 300):
        assert post(client, content=broken, headers=as_json).status_code == 400
    assert server.count == 0
    for host in ("localhost", "LOCALHOST:80", "[::1]:80"):
        assert post(client, content=body, headers=as_json | {"Host": host}).status_code == 200


def test_a_body_that_stops_is_refused(serve, monkeypatch):
    monkeypatch.setattr("aiquery.server.routes._SILENT_SECONDS", 0.05)
    url = serve().base_url
    with contextlib.closing(http.client.HTTPConnection(url.host, url.port)) as connection:
        headers = {"Content-Type": "application/json", "Content-Length": "100"}
        connection.request("POST", f"{url.path}responses", b"{", headers)
        assert b"stopped before its end" in connection.getresponse().read()


def test_a_wrong_address_is_told_the_right_one(serve):
    client = serve()
    with pytest.raises(openai.NotFoundError, match="use POST /mlflow/v1/responses"):
        client.chat.completions.create(model="model", messages=HELLO["input"])
    reply = httpx.get(f"{client.base_url}responses/%ff%00", trust_env=False)
    assert "There is no response" in reply.json()["error"]["message"]


def test_a_malformed_request_puts_no_key_in_the_log(serve, monkeypatch, caplog):
    monkeypatch.setenv("AIQUERY_API_KEY", "planted-key")
    client = serve()
    assert post(client, json=HELLO, headers={"Authorization": b"Bearer \xff"}).status_code == 401
    too_long = {"Authorization": "Bearer " + "planted-key" * 6000}
    assert post(client, json=HELLO, headers=too_long).status_code == 400
    assert "planted-key" not in caplog.text


@pytest.mark.parametrize("header", [{"Cookie": "a" * 20_000}, {"traceparent": b"\xff"}])
def test_a_header_of_no_use_to_the_server_is_ignored(serve, header):
    client = serve()
    started = post(client, json=HELLO | {"background": True}, headers=header).raise_for_status().json()
    assert finished(client, client.responses.retrieve(started["id"])).output_text == "echo: hi"


def test_a_silent_stream_is_kept_alive(serve, server, monkeypatch):
    monkeypatch.setattr("aiquery.server.events._PING_SECONDS", 0.01)
    server.delay = 0.2
    client = serve()
    assert "\n\n: ping\n\n" in post(client, json=HELLO | {"stream": True}).text
    assert list(client.responses.create(**HELLO, stream=True))[-1].response.output_text == "echo: hi"


@pytest.mark.parametrize("mode", [{}, {"stream": True}, {"background": True}])
def test_a_run_is_freed_when_it_ends(serve, mode):
    """Its request may be megabytes, so it cannot wait for the cycle collector."""

    def is_freed():
        return not any(type(run) is ServedRun and run.response["id"] == started for run in gc.get_objects())

    client = serve()
    gc.disable()
    try:
        [started, *_] = re.findall(r"resp_\w+", post(client, json=HELLO | mode).text)
        until(is_freed, 10)
    finally:
        gc.enable()


def test_a_key_guards_every_route(serve, server, monkeypatch):
    monkeypatch.setenv("AIQUERY_API_KEY", "right")
    responses = serve(api_key="wrong").responses
    for request in (
        lambda: responses.create(**HELLO),
        lambda: responses.retrieve("x"),
        lambda: responses.cancel("x"),
    ):
        with pytest.raises(openai.AuthenticationError):
            request()
    assert serve(api_key="right").responses.create(**HELLO).output_text == "echo: hi"
    assert "Authorization" not in server.received[0].headers


def test_an_address_that_others_reach_needs_a_key(monkeypatch):
    """The guard is made before anything is bound, and alone, it binds nothing."""
    for host in ("0.0.0.0", "::", "", "shop.example"):
        with pytest.raises(aiquery.SetupError, match="needs an API key"):
            Guard.of(host, Server())
    monkeypatch.setenv("AIQUERY_API_KEY", "right")
    Guard.of("0.0.0.0", Server()).check({"host": "shop.example", "authorization": "Bearer right"})


@pytest.mark.parametrize(
    ("settings", "pointer"),
    [
        ({"endpoints": {}}, "no model to serve"),
        ({"server": {"api_key_env": "NOT_SET"}}, "is not set"),
        ({"server": {"models": ["nope"]}}, "Unknown endpoint 'nope'"),
    ],
)
def test_a_mistake_in_the_settings_shows_at_the_start(serve, monkeypatch, settings, pointer):
    monkeypatch.delenv("DATABRICKS_HOST")
    with pytest.raises(aiquery.SetupError, match=pointer):
        serve(**settings)


@pytest.mark.slow
def test_200_runs_are_held_at_once_and_one_more_is_refused(serve, server):
    released = hold(server)
    url = serve(max_concurrency=500, server={"max_runs": 200}).base_url

    async def main():
        async with openai.AsyncOpenAI(base_url=url, api_key="unused", max_retries=0) as client:
            answers = asyncio.gather(
                *(client.responses.create(model="model", input=str(i)) for i in range(200))
            )
            await asyncio.to_thread(server.wait_for, 200)
            try:
                with pytest.raises(openai.RateLimitError, match="max_runs=200"):
                    await client.responses.create(**HELLO)
            finally:
                released.set()
            return [response.output_text for response in await answers]

    assert asyncio.run(main()) == [f"echo: {i}" for i in range(200)]
    assert server.peak == 200


@pytest.mark.slow
def test_a_failed_run_is_an_error_that_the_client_does_not_retry(serve, server, shop):
    server.answer = lambda call: status(400, "too long") if call.number % 2 else scripted(call)
    client = serve(mcp_servers={"shop": {"url": shop.url}}, approve=["refund"]).with_options(max_retries=2)
    request = {"model": "model", "input": script([("refund", {"order": 7})]), "tools": [SHOP]}
    with pytest.raises(openai.APIStatusError, match="too long") as caught:
        client.responses.create(**request)
    assert caught.value.response.json()["output"][-1]["output"] == "refunded 7"
    assert shop.refunded == [7]
    assert list(client.responses.create(**request, stream=True))[-1].type == "response.failed"
    assert "too long" in finished(client, client.responses.create(**request, background=True)).error.message


@pytest.mark.slow
def test_hosted_tools_run_beside_a_call_that_is_handed_back(serve, shop):
    client = serve(mcp_servers={"shop": {"url": shop.url}}, approve=["refund"])
    history = [{"role": "user", "content": script([("mine", {}), ("refund", {"order": 7})])}]
    tools = [SHOP, {"type": "function", "name": "mine"}]
    first = client.responses.create(model="model", input=history, tools=tools)
    history += [item.model_dump() for item in first.output]
    history.append({"type": "function_call_output", "call_id": first.output[0].call_id, "output": "mine"})
    assert client.responses.create(model="model", input=history, tools=tools).output_text == "mine|refunded 7"
    assert shop.refunded == [7]


def test_an_old_approval_does_not_run_its_tool_again(serve, shop):
    client = serve(mcp_servers={"shop": {"url": shop.url}})
    request = HELLO | after_hello(ASKED, APPROVED) | {"tools": [SHOP]}
    output = [item.model_dump() for item in client.responses.create(**request).output]
    for kept in (output, output[-1:]):
        client.responses.create(**request | after_hello(ASKED, APPROVED, *kept, *HELLO["input"]))
    assert shop.refunded == [7]


@pytest.mark.parametrize("keeps_all", [True, False])
def test_each_approved_call_runs_once_whatever_the_client_keeps(serve, server, shop, keeps_all):
    refunds = [("refund", {"order": order}) for order in range(5)]
    history = [{"role": "user", "content": script(refunds[:2], refunds[2:4], [("mine", {})], refunds[4:])}]
    client = serve(mcp_servers={"shop": {"url": shop.url}})
    tools = [SHOP, {"type": "function", "name": "mine"}]
    for _ in range(5):
        response = client.responses.create(model="model", input=history, tools=tools)
        for item in response.output:
            if item.type == "mcp_approval_request":
                history += [item.model_dump(), APPROVED | {"approval_request_id": item.id}]
            elif item.type == "function_call" and item.name == "mine":
                output = {"type": "function_call_output", "call_id": item.call_id, "output": "mine"}
                history += [item.model_dump(), output]
            elif keeps_all:
                history.append(item.model_dump())
    assert sorted(shop.refunded) == [0, 1, 2, 3, 4]
    assert response.output_text.endswith("|mine|refunded 4")
    assert "_after_" not in json.dumps(server.received[-1].body)


def test_a_function_tool_takes_no_approval(serve, server):
    request = HELLO | after_hello(ASKED, APPROVED) | {"tools": [{"type": "function", "name": "refund"}]}
    with pytest.raises(openai.APIStatusError, match="needs a function_call_output"):
        serve().responses.create(**request)
    assert server.count == 0


def test_an_approval_cannot_run_a_tool_that_the_request_does_not_name(serve, shop):
    client = serve(mcp_servers={"shop": {"url": shop.url}})
    response = client.responses.create(**HELLO | after_hello(ASKED, APPROVED))
    assert "no tool named refund" in response.output[1].output and not shop.refunded


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cancel", "timeout", "stream closed", "client gone"])
def test_a_run_that_is_stopped_starts_no_tool(serve, server, shop, how):
    settings = {"mcp_servers": {"shop": {"url": shop.url}}, "approve": ["refund"], "server": {"max_runs": 1}}
    client = serve(**settings, background_timeout=1 if how == "timeout" else 60)
    request = {"model": "model", "input": script([("refund", {"order": 7})]), "tools": [SHOP]}
    client.responses.create(**request | HELLO)  # the MCP session is now open
    released = hold(server)
    if how == "client gone":
        with pytest.raises(openai.APITimeoutError):
            client.responses.create(**request, timeout=0.5)
    else:
        started = client.responses.create(
            **request, **{"stream" if how == "stream closed" else "background": True}
        )
    server.wait_for(2)
    if how == "cancel":
        assert client.responses.cancel(started.id).status == "cancelled"
    elif how == "timeout":
        assert finished(client, started).error.code == "timeout"
    elif how == "stream closed":
        started.close()
    assert post(client, json=HELLO).status_code == 429  # its turn is still in flight
    released.set()
    until(lambda: post(client, json=HELLO).status_code == 200)
    assert not shop.refunded
    if how == "cancel":
        assert serve().responses.retrieve(started.id).status == "cancelled"


def test_cancelling_an_ended_response_changes_nothing(serve):
    client = serve()
    response = finished(client, client.responses.create(**HELLO, background=True))
    assert client.responses.cancel(response.id) == response


def test_only_background_responses_are_kept(serve):
    client = serve()
    with pytest.raises(openai.NotFoundError, match="Only background responses are kept"):
        client.responses.retrieve(client.responses.create(**HELLO).id)


def test_nothing_is_traced_unless_someone_asks(serve, tmp_path):
    response = serve().responses.create(**HELLO, extra_body={"databricks_options": {"return_trace": True}})
    assert len(response.databricks_output["trace"]["data"]["spans"]) == 3
    assert not (tmp_path / ".aiquery/warehouse").exists()


def test_an_answer_goes_out_even_if_its_spans_cannot_be_written(serve, tmp_path, caplog):
    (tmp_path / "a file").touch()
    destination = {"catalog_name": "main", "schema_name": "agents", "table_prefix": "served"}
    client = serve(warehouse=tmp_path / "a file")
    assert (
        client.responses.create(**HELLO, extra_body={"trace_destination": destination}).output_text
        == "echo: hi"
    )
    assert "Cannot write spans to main.agents.served" in caplog.text
