"""An OpenAI-compatible server that counts what it receives, and answers as the test says."""

import asyncio
import collections
import dataclasses
import inspect
import time

from aiohttp import web

from tests.stand_ins.loopback import LoopbackServer

USAGE = {"prompt_tokens": 10, "completion_tokens": 5}


@dataclasses.dataclass
class Received:
    path: str
    body: dict
    request: web.Request
    number: int
    """Counts all requests, from 0."""
    repeat: int
    """Counts the requests with this text, from 0."""
    time: float

    @property
    def text(self):
        """The last message's text, or the prompt."""
        messages = self.body.get("messages") or self.body.get("input") or self.body.get("prompt")
        last = messages[-1] if isinstance(messages, list) else messages
        return last.get("content") if isinstance(last, dict) else last

    @property
    def headers(self):
        return self.request.headers

    def drop(self):
        """Close the connection without a reply."""
        if self.request.transport:
            self.request.transport.abort()
        return web.Response()


def status(code, body="refused", **headers):
    headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    if isinstance(body, str):
        return web.Response(status=code, text=body, headers=headers)
    return web.json_response(body, status=code, headers=headers)


def chat_reply(content, finish_reason="stop", **message):
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return {"choices": [choice], "usage": USAGE}


def responses_reply(text, *earlier_items):
    message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    return {"output": [*earlier_items, message], "usage": {"input_tokens": 10, "output_tokens": 5}}


def vector_of(text):
    return [float(len(text)), float(ord(text[0])), 0.5]


def echo(call):
    if call.path.endswith("/embeddings"):
        if "" in call.body["input"]:
            return status(400, {"error": {"message": "an input is empty"}})
        data = [{"index": i, "embedding": vector_of(text)} for i, text in enumerate(call.body["input"])]
        return {"data": data[::-1], "usage": {"prompt_tokens": 2 * len(data)}}
    return f"echo: {call.text}"


class CountingServer(LoopbackServer):
    """`answer` gets a `Received`, and gives the answer's text, a whole JSON body or an aiohttp response."""

    def __init__(self):
        self.answer = echo
        self.delay = 0
        """Seconds, or a function from the `Received` to seconds."""
        self.received = []
        self.in_flight = self.peak = 0
        self._repeats = collections.Counter()

    @property
    def endpoints(self):
        return {
            "model": {"url": self.url, "protocol": "chat", "model": "small"},
            "bot": {"url": self.url, "protocol": "responses"},
            "embed": {"url": self.url, "protocol": "embeddings", "model": "vectors"},
        }

    @property
    def count(self):
        return len(self.received)

    @property
    def texts(self):
        return [call.text for call in self.received]

    def wait_for(self, count, seconds=120):
        deadline = time.monotonic() + seconds
        while self.count < count:
            assert time.monotonic() < deadline, f"only {self.count} of {count} requests came"
            time.sleep(0.005)

    async def handle(self, request):
        body = await request.json() if request.can_read_body else {}
        call = Received(request.path, body, request, self.count, 0, time.monotonic())
        call.repeat = self._repeats[str(call.text)]
        self._repeats[str(call.text)] += 1
        self.received.append(call)
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        try:
            if delay := self.delay(call) if callable(self.delay) else self.delay:
                await asyncio.sleep(delay)
            answer = self.answer(call)
            answer = await answer if inspect.isawaitable(answer) else answer
        finally:
            self.in_flight -= 1
        if isinstance(answer, str):
            answer = responses_reply(answer) if call.path.endswith("/responses") else chat_reply(answer)
        return answer if isinstance(answer, web.StreamResponse) else web.json_response(answer)


class RateLimit:
    """An `answer` that allows `rate` requests a second, and refuses the rest with 429."""

    def __init__(self, rate, burst, **headers):
        self.rate, self.burst, self.headers = rate, burst, headers
        self.tokens, self.refilled = burst, time.monotonic()
        self.refused = []

    def __call__(self, call):
        now = time.monotonic()
        self.tokens, self.refilled = min(self.burst, self.tokens + (now - self.refilled) * self.rate), now
        if self.tokens < 1:
            self.refused.append(call.number)
            return status(
                429, {"error_code": "REQUEST_LIMIT_EXCEEDED", "message": "slow down"}, **self.headers
            )
        self.tokens -= 1
        return echo(call)
