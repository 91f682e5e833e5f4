"""Text completions."""

from typing import Any

from aiquery.errors import RowError
from aiquery.jsontext import Json
from aiquery.protocols import finishing, reading, writing
from aiquery.protocols.base import Exchange, Protocol
from aiquery.protocols.messages import Reply, Request


def build(request: Request, model: str | None) -> Json:
    if len(request.messages) != 1:
        raise RowError("A completions endpoint takes one prompt. Use a chat endpoint for several messages.")
    return writing.body(request, model, prompt=request.messages[0].get("content"))


@reading.reader
def parse(body: Any) -> Reply:
    if failure := reading.reported_failure(body):
        return failure
    choice = body["choices"][0]
    reply = Reply(body, reading.content_text(choice["text"]), finishing.problem(choice.get("finish_reason")))
    return reading.with_usage(reply, body.get("usage"))


async def attempt(exchange: Exchange, request: Request) -> Reply:
    return parse(await exchange.fetch(body=build(request, exchange.model)))


PROTOCOL = Protocol("completions", "/completions", attempt, kind="model", span_type="LLM")
