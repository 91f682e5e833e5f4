"""Whatever a server sends, a row gets a value or a row error, and the statement goes on."""

import copy
import json
import random

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from aiquery.errors import RowError
from aiquery.protocols import chat, completions, dataframe, embeddings, invocations, responses
from tests.protocols.test_streams import CALL, RESULT, agent_chunk, chunk, completed, delta, done, message
from tests.stand_ins.counting import chat_reply, responses_reply
from tests.stand_ins.durable import answered, paused

pytestmark = pytest.mark.slow

EXTRAS = {
    "custom_outputs": {"k": 1},
    "metadata": {"trace_id": "tr-1"},
    "databricks_output": {"trace": {"info": {"trace_id": "tr-1"}, "data": {"spans": [{"start_time": 1}]}}},
}
TOOL_CALLS = [{"id": "c", "index": 0, "function": {"name": "search", "arguments": "{}"}}]
APPROVAL = {"type": "mcp_approval_request", "id": "a", "name": "refund", "arguments": "{}"}
REPLIES = {
    "chat": [
        chat_reply([{"type": "text", "text": "a"}]) | EXTRAS,
        chat_reply(None, tool_calls=TOOL_CALLS),
        {
            "messages": [
                {"role": "assistant", "tool_calls": TOOL_CALLS},
                {"role": "assistant", "content": "a"},
            ]
        },
    ],
    "completions": [{"choices": [{"text": "a", "finish_reason": "stop"}], "usage": {"prompt_tokens": 1}}],
    "embeddings": [{"data": [{"index": 0, "embedding": [0.5, 1]}], "usage": {"prompt_tokens": 1}}],
    "dataframe": [{"predictions": [{"a": [1]}]}],
    "responses": [
        responses_reply("a", CALL, RESULT) | EXTRAS | {"status": "completed"},
        {"output": [APPROVAL]},
        {"status": "failed", "error": {"code": "oauth", "message": "Sign in"}},
    ],
    "invocations": [
        {"status": "completed", "output": answered("a", {"type": "tool", "content": "b"})},
        {"status": "completed", "output": paused("refund")},
    ],
}
REPLIES["supervisor"] = REPLIES["responses"]
FRAMES = {
    "chat": [
        [chunk("a"), chunk("b", "stop") | EXTRAS],
        [{"choices": [{"delta": {"tool_calls": TOOL_CALLS}}]}, chunk("b")],
        [agent_chunk("1", "a", tool_calls=TOOL_CALLS), agent_chunk("2", "b")],
    ],
    "responses": [
        [delta("a") | EXTRAS, done(CALL), done(message("a")), {"trace_id": "tr-1"}, completed(message("a"))],
        [delta("a") | {"sequence_number": 0, "response_id": "r"}, {"type": "error", "message": "no"}],
    ],
    "invocations": [[{"type": "run.started"}, {"type": "run.completed"}]],
}
FRAMES["supervisor"] = FRAMES["responses"]
PARSERS = {
    "chat": chat.parse,
    "completions": completions.parse,
    "embeddings": lambda body: embeddings.parse(body, 1),
    "dataframe": lambda body: dataframe.parse(body, 1),
    "responses": responses.parse,
    "invocations": invocations.parse,
}
DEEP = "<deep>"
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    1e308,
    2**70,
    float("nan"),
    "",
    "x",
    "\ud800",
    "\0",
    [],
    {},
    [None],
    [[]],
    {"a": 1},
    DEEP,
]
ODD_LINES = [b"\xff\xfe", b"\0", b"\r", b"\n\n", b"id: " + b"9" * 5000 + b"\n", b"id: \xc2\xb2 /?#\n", b"retry: x\n",
             b"event: error\n", b"event: body\n", b"data\n\n", b"\xef\xbb\xbf", b"data: [DONE]\n\n"]  # fmt: skip

any_json = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def damaged(value, chance, replacement):
    """The value, with one of its parts replaced or taken out."""
    holder = [json.loads(json.dumps(value))]
    container, key = chance.choice(list(places(holder)))
    if container is not holder and chance.random() < 0.2:
        del container[key]
    else:
        container[key] = copy.deepcopy(replacement)
    return holder[0]


def encoded(value, chance):
    depth = chance.choice([250, 254, 900, 1010, 5000])
    return json.dumps(value).replace(f'"{DEEP}"', '{"error":' * depth + "1" + "}" * depth).encode()


def any_body(protocol, chance):
    reply = damaged(chance.choice(REPLIES[protocol]), chance, chance.choice(ODD_VALUES))
    status = 200 if chance.random() < 0.9 else chance.choice([400, 422, 500])
    return web.Response(status=status, body=encoded(reply, chance), content_type="application/json")


def any_stream(protocol, chance):
    frames = [damaged(f, chance, chance.choice(ODD_VALUES)) if chance.random() < 0.4 else f
              for f in chance.choice(FRAMES[protocol])]  # fmt: skip
    lines = [b"data: " + encoded(frame, chance) + b"\n\n" for frame in frames] + [b"data: [DONE]\n\n"]
    if chance.random() < 0.5:
        lines.insert(chance.randrange(len(lines)), chance.choice([*ODD_LINES, chance.randbytes(20)]))
    body = b"".join(lines)
    end = chance.randrange(len(body)) if chance.random() < 0.1 else None
    return web.Response(body=body[:end], content_type="text/event-stream")


def assert_values_or_errors(duck, server, protocol, mode):
    endpoint = {"url": server.url, "protocol": protocol, "mode": mode, "batch_size": 1}
    endpoint |= {"model": "small"} if protocol == "supervisor" else {}
    duck.register({"any": endpoint}, trace_destination="main.agents.support", approve=["refund"], max_turns=2)
    calls = duck.column("SELECT ai_invoke('any', 'q' || i) FROM range(250) t(i)")
    for call in calls:
        assert bool(call["result"]) == (call["status"] == "completed") == (not call["errorMessage"]), call
    assert {"completed", "failed"} <= {call["status"] for call in calls}


@pytest.mark.parametrize("protocol", PARSERS)
@settings(max_examples=100)
@given(st.randoms(use_true_random=False), any_json)
def test_a_parser_gives_a_reply_or_a_row_error(protocol, chance, replacement):
    try:
        reply = PARSERS[protocol](damaged(chance.choice(REPLIES[protocol]), chance, replacement))
    except RowError as error:
        assert str(error)
    else:
        texts = [reply.text, reply.problem, reply.agent_trace_id]
        texts += [
            text for c in reply.tool_calls + reply.approvals for text in (c.id, c.name, c.arguments, c.output)
        ]
        assert all(text is None or isinstance(text, str) for text in texts)


@pytest.mark.parametrize("protocol", REPLIES)
def test_any_body(duck, server, protocol):
    server.answer = lambda call: any_body(protocol, random.Random(call.number))
    assert_values_or_errors(duck, server, protocol, "sync")


@pytest.mark.parametrize("protocol", ["responses", "invocations"])
def test_any_state_of_a_background_run(duck, server, protocol):
    def answer(call):
        if call.body:
            return {"id": "run", "status": "queued"}
        return any_body(protocol, random.Random(call.number))

    server.answer = answer
    assert_values_or_errors(duck, server, protocol, "background")


@pytest.mark.parametrize("protocol", PARSERS)
def test_deep_nesting_in_any_place(duck, server, protocol):
    """Past 1,024 levels the decoder refuses a body. Just under that, Python's own recursion gives out."""
    bodies = []
    for reply in copy.deepcopy(REPLIES[protocol]):
        holder = [reply | {"status": reply.get("status")}]
        for container, key in list(places(holder)):
            kept, container[key] = container[key], DEEP
            bodies.append(json.dumps(holder[0]).replace(f'"{DEEP}"', "[" * 1010 + "]" * 1010))
            container[key] = kept
    server.answer = lambda call: web.Response(text=bodies[call.number % len(bodies)])
    duck.register({"any": {"url": server.url, "protocol": protocol, "mode": "sync", "batch_size": 1}})
    assert all(duck.column(f"SELECT ai_invoke('any', 'q' || i).errorMessage FROM range({len(bodies)}) t(i)"))


@pytest.mark.parametrize("protocol", FRAMES)
def test_any_bytes_in_a_stream(duck, server, protocol):
    def answer(call):
        is_stream = call.body.get("stream") or call.request.query
        return (any_stream if is_stream else any_body)(protocol, random.Random(call.number))

    server.answer = answer
    assert_values_or_errors(duck, server, protocol, "stream")
