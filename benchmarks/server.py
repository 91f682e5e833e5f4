"""A stand-in for every protocol, in its own process, and cheap enough not to be what is measured.

A prompt is `row <n> ...`, and its answer is `answer <n>`. `GET /counts` gives the counts and resets them.
"""

import asyncio
import contextlib
import functools
import json
import multiprocessing
import random
import re
import socket
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

import orjson
import uvloop

from benchmarks.workloads import BURST, delay

DIMENSIONS = 384
FRAMES = 20
"""In a streamed reply. They come in one piece."""
_ROW = re.compile(rb"row (\d+)")
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_USAGE = {
    "prompt_tokens": 9,
    "completion_tokens": 3,
    "input_tokens": 9,
    "output_tokens": 3,
    "total_tokens": 12,
}
_VECTOR = orjson.Fragment(
    orjson.dumps([round(random.Random(n).uniform(-1, 1), 8) for n in range(DIMENSIONS)])
)


_invocations: dict[str, int] = {}
"""The row of each durable invocation that has not been looked up yet."""


class _State:
    def __init__(self) -> None:
        self.requests = self.refused = self.in_flight = self.peak = 0
        self.allowance, self.refilled = float(BURST), time.monotonic()

    def allows(self, rate: float) -> bool:
        now = time.monotonic()
        self.allowance, self.refilled = min(BURST, self.allowance + (now - self.refilled) * rate), now
        allowed = self.allowance >= 1
        self.allowance -= allowed
        return allowed


class _Connection(asyncio.Protocol):
    state = _State()

    def connection_made(self, transport: Any) -> None:
        self._transport, self._buffer = transport, bytearray()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        head_end = self._buffer.find(b"\r\n\r\n")
        if head_end < 0:
            return
        length = _LENGTH.search(self._buffer, 0, head_end)
        if len(self._buffer) < head_end + 4 + (int(length[1]) if length else 0):
            return
        path, body = self._buffer[:head_end].split(b" ", 2)[1].decode(), bytes(self._buffer[head_end + 4 :])
        self._buffer.clear()
        self._serve(path, body)

    def _serve(self, path: str, body: bytes) -> None:
        state = _Connection.state
        if path == "/counts":
            _Connection.state = _State()
            return self._write(vars(state))
        median_ms, sigma, rate = _behaviour(path)
        state.requests += 1
        if rate and not state.allows(rate):
            state.refused += 1
            return self._write(
                {"error": {"message": "slow down"}}, b"429 Too Many Requests\r\nRetry-After: 1"
            )
        row = int(found[1]) if (found := _ROW.search(body)) else 0
        state.in_flight += 1
        state.peak = max(state.peak, state.in_flight)
        asyncio.get_running_loop().call_later(
            delay(row, median_ms, sigma), self._answer, state, path, body, row
        )

    def _answer(self, state: _State, path: str, body: bytes, row: int) -> None:
        state.in_flight -= 1
        self._write(_reply(path, body, row))

    def _write(self, reply: Any, status: bytes = b"200 OK") -> None:
        kind, data = (
            (b"text/event-stream", reply)
            if isinstance(reply, bytes)
            else (b"application/json", orjson.dumps(reply))
        )
        head = b"HTTP/1.1 %b\r\nContent-Type: %b\r\nContent-Length: %d\r\n\r\n" % (status, kind, len(data))
        if not self._transport.is_closing():
            self._transport.write(head + data)


@functools.cache
def _behaviour(path: str) -> tuple[float, ...]:
    return tuple(map(float, path.split("/")[1:4]))


def _reply(path: str, body: bytes, row: int) -> Any:
    """JSON, or a stream's bytes."""
    if "/api/invocations" in path:
        return _durable_reply(path, body, row)
    if path.endswith("/embeddings"):
        count = len(orjson.loads(body)["input"])
        return {"data": [{"index": index, "embedding": _VECTOR} for index in range(count)], "usage": _USAGE}
    if path.endswith("/invocations"):
        return {"predictions": [0.5] * len(orjson.loads(body)["inputs"])}
    text = f"answer {row}"
    if b"user_messages" in body:  # openaivec wraps its rows
        messages = orjson.loads(orjson.loads(body)["input"])["user_messages"]
        text = json.dumps(
            {"assistant_messages": [{"id": message["id"], "body": text} for message in messages]}
        )
    elif b'"json_schema"' in body:
        text = f'{{"text": "{text}", "score": 0.25, "tags": ["a", "b"], "day": "2027-01-02"}}'
    if "/chat/" in path and b'"stream":true' in body:
        deltas = [{"delta": {"content": piece}} for piece in [text, *[""] * (FRAMES - 1)]]
        frames = [orjson.dumps({"id": "1", "model": "small", "choices": [delta]}) for delta in deltas]
        return b"".join(b"data: %b\n\n" % frame for frame in [*frames, b"[DONE]"])
    common = {"id": "1", "model": "small", "usage": _USAGE}
    if path.endswith("/responses"):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        message = {
            "id": "1",
            "type": "message",
            "role": "assistant",
            "status": "completed",
            "content": content,
        }
        return common | {"object": "response", "status": "completed", "output": [message]}
    choice = {"message": {"role": "assistant", "content": text}} if "/chat/" in path else {"text": text}
    return common | {"choices": [{"index": 0, "finish_reason": "stop", **choice}]}


def _durable_reply(path: str, body: bytes, row: int) -> Any:
    if body:
        _invocations[orjson.loads(body)["id"]] = row
        events = [*[b"delta"] * (FRAMES - 1), b"run.completed"]
        return b"".join(b"id: %d\nevent: %b\ndata: {}\n\n" % pair for pair in enumerate(events, 1))
    return {"status": "completed", "output": f"answer {_invocations.pop(path.rpartition('/')[2])}"}


def _serve(listener: socket.socket) -> None:
    async def forever() -> None:
        server = await asyncio.get_running_loop().create_server(_Connection, sock=listener, backlog=4096)
        await server.serve_forever()

    uvloop.run(forever())


@contextlib.contextmanager
def running() -> Iterator[str]:
    """Yields the server's address."""
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=(listener,), daemon=True)
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()


def counts(url: str) -> dict[str, Any]:
    with urllib.request.urlopen(f"{url}/counts") as response:
        return dict(json.load(response))
