"""Ollama's own API. Unlike its OpenAI-compatible one, it can be told to refuse a prompt that does not fit."""

import dataclasses
from typing import Any

from aiquery.errors import RowError
from aiquery.jsontext import Json, decode
from aiquery.protocols import chat, embeddings, finishing, reading, writing
from aiquery.protocols.base import Exchange, Protocol
from aiquery.protocols.messages import Reply, Request, ToolCall

# Any other parameter is one of the model's `options`.
_AT_THE_TOP = ("model", "think", "keep_alive", "truncate", "shift", "dimensions", "format", "options")


def _body(request: Request, model: str | None, **fields: object) -> Json:
    options = {name: value for name, value in request.parameters.items() if name not in _AT_THE_TOP}
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    top = {name: value for name, value in request.parameters.items() if name in _AT_THE_TOP}
    request = dataclasses.replace(request, parameters=top)
    return writing.body(request, model, truncate=False, options=options or None, **fields)


def build(request: Request, model: str | None) -> Json:
    images = [{"type": "image_url", "image_url": {"url": url}} for url in request.files]
    asked = request.response_format
    return _body(
        request,
        model,
        messages=list(map(_message, writing.with_files(writing.prompt(request), images))),
        format=asked and asked.get("json_schema", {}).get("schema", "json"),
        tools=request.tools or None,
        stream=False,
        shift=False,  # or a long answer would push the prompt's start out of the context
    )


def _message(message: Json) -> Json:
    if not isinstance(message.get("content"), list):
        return message
    parts = list(map(writing.chat_part, message["content"]))
    urls = [str(reading.dig(part, "image_url", "url")) for part in parts if part.get("type") != "text"]
    if not all(url.startswith("data:image/") for url in urls):
        raise RowError("Ollama takes only text, and images as bytes. For a PDF, send its text.")
    images = {"images": [url.partition(",")[2] for url in urls]} if urls else {}
    return message | {"content": reading.content_text(parts), **images}


@reading.reader
def parse(body: Any) -> Reply:
    if failure := reading.reported_failure(body):
        return failure
    calls = list(map(reading.tool_call, body["message"].get("tool_calls") or ()))
    reply = Reply(body, None if calls else reading.content_text(body["message"]["content"]), tool_calls=calls)
    reply.problem = finishing.problem(body.get("done_reason") if body["done"] else "not done")
    return reading.with_usage(reply, _usage(body))


def _usage(body: Json) -> Json:
    return {"input_tokens": body.get("prompt_eval_count"), "output_tokens": body.get("eval_count")}


async def attempt(exchange: Exchange, request: Request) -> Reply:
    return parse(await exchange.fetch(body=build(request, exchange.model)))


@reading.reader
def parse_embeddings(body: Any, count: int) -> Reply:
    if failure := reading.reported_failure(body):
        return failure
    data = [{"embedding": vector} for vector in body.pop("embeddings")]
    return embeddings.parse(body | {"data": data, "usage": _usage(body)}, count)


async def embed(exchange: Exchange, request: Request) -> Reply:
    body = _body(request, exchange.model, input=request.records)
    return parse_embeddings(await exchange.fetch(body=body), len(request.records))


class _Dialect(chat.ChatDialect):
    def remark(self, reply: Reply) -> str:
        return reading.content_text(reply.raw["message"]["content"])

    def turn(self, calls: list[ToolCall], reply: Reply | None = None) -> list[Json]:
        asking = {"role": "assistant", **(reply.raw["message"] if reply else {})}
        asking["tool_calls"] = [
            {
                "id": c.id,
                "function": {"name": c.name, "arguments": decode(writing.function_call(c)["arguments"])},
            }
            for c in calls
        ]
        outputs = [
            {"role": "tool", "tool_call_id": c.id, "tool_name": c.name, "content": c.output} for c in calls
        ]
        return [asking, *outputs]


PROTOCOL = Protocol(
    "ollama",
    "/api/chat",
    attempt,
    frozenset({"instructions", "responseFormat", "files"}),
    kind="model",
    dialect=_Dialect(),
    quirks={"cap": "num_predict"},
)
EMBEDDINGS = dataclasses.replace(
    embeddings.PROTOCOL, name="ollama_embeddings", path="/api/embed", attempt=embed
)
