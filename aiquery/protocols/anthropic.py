"""Anthropic's Messages API."""

import dataclasses
from contextlib import aclosing
from typing import Any

from aiquery.errors import OutcomeUnknown, RowError, excerpt
from aiquery.jsontext import Json, decode, json_text
from aiquery.protocols import finishing, reading, schemas, writing
from aiquery.protocols.base import Exchange, Protocol
from aiquery.protocols.messages import Reply, Request, ToolCall
from aiquery.protocols.quirks import Quirks

_HEADERS = {"anthropic-version": "2026-10-21"}
# The API needs a cap, and every model takes this one.
_DEFAULT_MAX_TOKENS = 4096
# A longer answer may take more than ten minutes, after which a silent connection is cut.
_MOST_TOKENS_UNSTREAMED = 21_000
_MOST_PAUSES = 10
_ANSWERED = ("end_turn", "stop_sequence", "tool_use")
_PIECE_OF_DELTA = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


def build(request: Request, model: str | None, quirks: Quirks) -> Json:
    mark = {"cache_control": {"type": "ephemeral"}} if quirks.caching == "marks" else None
    everything = [_message(message) for message in writing.prompt(request, mark)]
    system = [block for m in everything if m["role"] == "system" for block in writing.parts(m["content"])]
    messages = [message for message in everything if message["role"] != "system"]
    schema = (request.response_format or {}).get("json_schema", {}).get("schema")
    if request.response_format and not schema and "JSON" not in (request.instructions or ""):
        system.append({"type": "text", "text": "Reply with nothing but a JSON object."})
    parameters = dict(request.parameters)
    if (stop := parameters.pop("stop", None)) is not None:
        parameters["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    thinking = (parameters | request.extra_body).get("thinking")
    budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
    return writing.body(
        dataclasses.replace(request, parameters=parameters),
        model,
        max_tokens=_DEFAULT_MAX_TOKENS + (budget if isinstance(budget, int) else 0),
        system=system or None,
        messages=writing.with_files(messages, list(map(_file, request.files)), before_the_question=True),
        output_config=schema and {"format": {"type": "json_schema", "schema": schema}},
        tools=request.tools or None,
        **quirks.optional(metadata=request.actor and {"user_id": request.actor}),
    )


def _message(message: Json) -> Json:
    """Messages may be written as for chat or for the Responses API."""
    role, content = message.get("role"), message.get("content") or ""
    content = list(map(_block, content)) if isinstance(content, list) else content
    return {"role": "system" if role == "developer" else role, "content": content}


def _block(part: Any) -> Any:
    part = writing.chat_part(part)
    return _file(str(part["image_url"].get("url"))) if isinstance(part.get("image_url"), dict) else part


def _file(url: str) -> Json:
    if not url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": url}}
    media_type, _, data = url.removeprefix("data:").partition(";base64,")
    source = {"type": "base64", "media_type": media_type, "data": data}
    return {"type": "document" if writing.is_pdf(url) else "image", "source": source}


@reading.reader
def parse(body: Any) -> Reply:
    if failure := reading.reported_failure(body):
        return failure
    reply, reason = Reply(body), body["stop_reason"]
    reply.tool_calls = [
        ToolCall(json_text(block["id"]), json_text(block["name"]), json_text(block["input"]))
        for block in body["content"]
        if block["type"] == "tool_use"
    ]
    reply.text = None if reply.tool_calls else reading.content_text(body["content"])
    if reason not in _ANSWERED:
        reply.problem = finishing.problem(reason) or f"The endpoint stopped the answer ({excerpt(reason)})."
    usage = body.get("usage") or {}
    reading.with_usage(reply, usage)
    if reply.input_tokens is not None:  # which leaves out the cached ones
        reply.cached_tokens = reading.count(usage.get("cache_read_input_tokens")) or 0
        reply.written_tokens = reading.count(usage.get("cache_creation_input_tokens")) or 0
        reply.hour_tokens = (
            reading.count(reading.dig(usage, "cache_creation", "ephemeral_1h_input_tokens")) or 0
        )
        reply.input_tokens += reply.cached_tokens + reply.written_tokens
    return reply


@reading.reader
def assemble(frames: Any) -> Json:
    """What a plain request would have returned."""
    message: Json = {}
    blocks: dict[int, Json] = {}
    pieces: dict[tuple[int, str], list[str]] = {}
    for frame in frames:
        if frame.get("error"):
            return dict(frame)
        if frame["type"] == "message_start":
            message = frame["message"]
        elif frame["type"] == "content_block_start":
            blocks[frame["index"]] = frame["content_block"]
        elif frame["type"] == "content_block_delta" and (key := _PIECE_OF_DELTA.get(frame["delta"]["type"])):
            pieces.setdefault((frame["index"], key), []).append(frame["delta"][key])
        elif frame["type"] == "message_delta":
            usage = {name: count for name, count in (frame.get("usage") or {}).items() if count is not None}
            message |= frame["delta"] | {"usage": (message.get("usage") or {}) | usage}
    if not message.get("stop_reason"):
        raise OutcomeUnknown("The stream ended before the answer did.")
    for (index, key), texts in pieces.items():
        block = blocks.setdefault(index, {"type": key})
        if key != "partial_json":
            block[key] = (block.get(key) or "") + "".join(texts)
        elif any(texts) and message["stop_reason"] in (*_ANSWERED, "pause_turn"):  # or else it is cut off
            block["input"] = decode("".join(texts))
    return message | {"content": [blocks[index] for index in sorted(blocks)]}


async def attempt(exchange: Exchange, request: Request) -> Reply:
    """A server's own tools may pause its turn. The parts so far are kept over a retry, since they are paid for."""
    body = build(request, exchange.model, exchange.quirks)
    paused: list[Reply] = exchange.state.setdefault("paused", [])
    while True:
        said = [{"role": "assistant", "content": earlier.raw["content"]} for earlier in paused]
        reply = parse(await _send(exchange, body | {"messages": body["messages"] + said} if said else body))
        if reply.raw.get("stop_reason") != "pause_turn" or len(paused) == _MOST_PAUSES:
            break
        paused.append(reply)
    for earlier in paused if reply.input_tokens is not None else ():
        for name in ("input_tokens", "output_tokens", "cached_tokens", "written_tokens", "hour_tokens"):
            setattr(reply, name, (getattr(reply, name) or 0) + (getattr(earlier, name) or 0))
    return reply


async def _send(exchange: Exchange, body: Json) -> Any:
    if not isinstance(body["max_tokens"], int):
        raise RowError(f"max_tokens must be a whole number, not {excerpt(body['max_tokens'])}.")
    if exchange.mode == "sync" and body["max_tokens"] <= _MOST_TOKENS_UNSTREAMED:
        return await exchange.fetch(body=body, headers=_HEADERS)
    frames = []
    async with aclosing(exchange.events(body=body | {"stream": True}, headers=_HEADERS)) as events:
        async for event in events:
            if event.name == "body":
                return decode(event.data)
            if frame := reading.frame(event):
                frames.append(frame)
    return assemble(frames)


class _Dialect:
    def tool(self, declaration: Json) -> Json:
        schema = declaration.get("parameters") or {"type": "object"}
        kept = {key: declaration[key] for key in ("name", "description", "strict") if declaration.get(key)}
        return kept | {"input_schema": schema}

    def message(self, message: Json) -> Json:
        return message

    def remark(self, reply: Reply) -> str:
        return reading.content_text(reply.raw["content"])

    def turn(self, calls: list[ToolCall], reply: Reply | None = None) -> list[Json]:
        uses = [
            {
                "type": "tool_use",
                "id": c.id,
                "name": c.name,
                "input": decode(writing.function_call(c)["arguments"]),
            }
            for c in calls
        ]
        if reply:  # thinking blocks have to go back as they came
            ours = iter(uses)
            uses = [
                block | next(ours) if block["type"] == "tool_use" else block for block in reply.raw["content"]
            ]
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": call.output}
            | ({"is_error": True} if str(call.output).startswith("Error: ") else {})
            for call in calls
        ]
        return [{"role": "assistant", "content": uses}, {"role": "user", "content": results}]


PROTOCOL = Protocol(
    "messages",
    "/v1/messages",
    attempt,
    frozenset({"instructions", "responseFormat", "files", "actor"}),
    modes=("sync", "stream"),
    kind="model",
    dialect=_Dialect(),
    quirks={"cap": "max_tokens", "caching": "marks", "schema_forms": (schemas.for_claude,)},
)
