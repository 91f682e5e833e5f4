"""What a stream's frames add up to."""

import json

import pytest
from aiohttp import web

from tests.stand_ins.counting import echo, responses_reply, status

DONE = "[DONE]"
CALL = {"type": "function_call", "call_id": "c", "name": "search", "arguments": "{}"}
RESULT = {"type": "function_call_output", "call_id": "c", "output": "found"}


def stream(*frames):
    """Bytes go as they are."""
    data = [f if isinstance(f, bytes | str) else json.dumps(f, ensure_ascii=False) for f in frames]
    body = b"".join(f if isinstance(f, bytes) else f"data: {f}\n\n".encode() for f in data)
    return lambda call: web.Response(body=body, content_type="text/event-stream")


def delta(text):
    return {"type": "response.output_text.delta", "delta": text}


def done(item):
    return {"type": "response.output_item.done", "item": item}


def message(text):
    return responses_reply(text)["output"][0]


def completed(*output):
    return {"type": "response.completed", "response": {"output": output, "usage": {"input_tokens": 10}}}


def chunk(text=None, finish_reason=None):
    return {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}]}


def agent_chunk(id_, text, role="assistant", **fields):
    return {"delta": {"id": id_, "role": role, "content": text, **fields}}


@pytest.fixture
def invoke(duck, server):
    def call(endpoint, *frames):
        server.answer = stream(*frames)
        return duck.value(f"SELECT ai_invoke('{endpoint}', 'hi')")

    chat_agent = {"url": server.url, "protocol": "chat", "mode": "stream"}
    duck.register({"bot": {"mode": "stream"}, "model": {"mode": "stream"}, "chat": chat_agent})
    return call


@pytest.mark.parametrize(
    ("endpoint", "frames"),
    [
        ("bot", [delta("a"), delta("b"), DONE]),
        ("bot", [delta("x"), done(message("ab")), DONE]),
        ("bot", [delta("x"), completed(message("ab"))]),
        ("bot", [b": alive\n\n", b"event: ping\n\n", b"event: ping\ndata: 1\n\n", delta("ab"), DONE]),
        ("bot", [b'data: {"type": "response.output_text.delta",\r\ndata: "delta": "ab"}\r\n\r\n', DONE]),
        ("bot", [delta("ab") | {"custom_outputs": {"score": float("nan")}}, DONE]),
        ("bot", [delta("ab"), done({"type": "reasoning", "summary": []}), DONE]),
        ("model", [chunk("a"), b"event: ping\n\n", chunk("b", "stop"), {"choices": [], "usage": {}}, DONE]),
        ("model", [chunk("ab"), chunk(None, "stop")]),
        ("chat", [agent_chunk("1", "Hm."), agent_chunk("2", "a"), agent_chunk("2", "b"), DONE]),
    ],
)
def test_frames_that_hold_an_answer(invoke, endpoint, frames):
    call = invoke(endpoint, *frames)
    assert (call["result"], call["errorMessage"]) == ("ab", None)


def test_an_agent_with_no_stream_function_is_called_without_one(duck, server):
    refusal = {"detail": "No stream function registered"}
    server.answer = lambda call: status(500, refusal) if call.body.get("stream") else echo(call)
    duck.register({"bot": {"mode": "stream"}})
    assert duck.value("SELECT ai_query('bot', 'hi')") == "echo: hi"


def test_a_long_frame_with_unicodes_line_breaks_stays_whole(invoke):
    text = "a\u2028b\x85c" * 300_000
    assert invoke("bot", delta(text), DONE)["result"] == text


@pytest.mark.parametrize(("endpoint", "start"), [("bot", delta("half")), ("chat", chunk("half"))])
@pytest.mark.parametrize(
    "failure",
    [
        {"error": "boom"},
        {"error": {"message": "boom"}},
        {"type": "error", "message": "boom"},
        {"error_code": "INTERNAL_ERROR", "message": "boom"},
        {"databricks_output": {"error": {"error_code": "BAD_REQUEST", "message": "boom"}}},
        b'event: error\ndata: {"message": "boom"}\n\n',
        b"event: error\ndata: boom\n\n",
    ],
)
def test_half_an_answer_before_a_failure_is_no_answer(invoke, endpoint, start, failure):
    call = invoke(endpoint, start, failure, DONE)
    assert (call["result"], call["status"]) == (None, "failed")
    assert call["errorMessage"].endswith("boom")


@pytest.mark.parametrize(
    ("endpoint", "frames"),
    [
        ("bot", [delta("half")]),
        ("bot", [done(message("Let me look."))]),
        ("bot", [completed(message("Let me look.")), delta("half")]),
        ("chat", [chunk("half")]),
        ("chat", [agent_chunk("1", "half")]),
    ],
)
def test_a_stream_that_just_stops_is_no_answer(invoke, server, endpoint, frames):
    assert "ended before the answer" in invoke(endpoint, *frames)["errorMessage"]
    assert server.count == 1


def test_a_stream_cut_off_at_the_token_limit_says_so(invoke):
    assert "max_tokens" in invoke("model", chunk("half", "length"), DONE)["errorMessage"]
    incomplete = {
        "type": "response.incomplete",
        "response": {"incomplete_details": {"reason": "max_output_tokens"}},
    }
    assert "max_tokens" in invoke("bot", delta("half"), incomplete)["errorMessage"]


def test_an_agent_that_passes_on_each_of_its_models_responses(invoke):
    call = invoke(
        "bot", done(CALL), completed(CALL), done(RESULT), done(message("a")), completed(message("a")), DONE
    )
    assert (call["result"], call["input_tokens"]) == ("a", 20)
    assert call["tool_calls"] == [{"name": "search", "arguments": "{}", "output": "found"}]


def test_a_chat_agents_streamed_tool_calls_and_custom_outputs(invoke):
    asks = agent_chunk("1", "", tool_calls=[{"id": "c", "function": {"name": "search", "arguments": "{}"}}])
    last = agent_chunk("3", "a") | {"custom_outputs": {"k": 1}}
    call = invoke("chat", asks, agent_chunk("2", "found", "tool", tool_call_id="c"), last, DONE)
    assert (call["result"], call["custom_outputs"]) == ("a", '{"k":1}')
    assert call["tool_calls"] == [{"name": "search", "arguments": "{}", "output": "found"}]
