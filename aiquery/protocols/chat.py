"""Chat completions: OpenAI-compatible models, and MLflow's ChatModel and ChatAgent."""

import hashlib
from contextlib import aclosing
from typing import Any

from aiquery.errors import OutcomeUnknown, excerpt
from aiquery.jsontext import Json, decode
from aiquery.protocols import cut_prompts, finishing, reading, writing
from aiquery.protocols.base import Exchange, Protocol
from aiquery.protocols.chat_stream import assemble, is_finished
from aiquery.protocols.messages import Reply, Request, ToolCall
from aiquery.protocols.quirks import Quirks

_CACHE_MARK = {"prompt_cache_breakpoint": {"mode": "explicit"}}
# A reasoning model needs these back with the results of its tool calls.
_REASONING = ("reasoning_content", "reasoning_details", "extra_content")


def build(request: Request, model: str | None, is_agent: bool, quirks: Quirks) -> Json:
    messages = writing.prompt(request, _CACHE_MARK if quirks.caching == "marks" else None)
    ours = _for_the_cache(request, quirks) if quirks.caching else {}
    if request.actor is not None and not is_agent:
        ours["user"] = request.actor
    if request.files:
        messages = writing.with_files(messages, [_file(url, quirks) for url in request.files])
    return writing.body(
        request,
        model,
        messages=messages,
        response_format=request.response_format,
        tools=request.tools or None,
        custom_inputs=request.custom_inputs,
        context=writing.agent_context(request) if is_agent else None,
        **(ours and quirks.optional(**ours)),
    )


def _for_the_cache(request: Request, quirks: Quirks) -> Json:
    """Left to itself, a cache that charges for writing would keep each row's whole prompt, which nobody reads."""
    prompt = "".join(cut_prompts.prompt_texts(request))
    if quirks.caching == "marks" and (request.files or len(prompt) >= writing.SHORTEST_CACHED_PROMPT):
        return {"prompt_cache_options": {"mode": "explicit"}}
    if quirks.caching == "key" and request.shared:
        start = prompt[: writing.SHORTEST_CACHED_PROMPT // 2].encode()
        return {"prompt_cache_key": hashlib.blake2b(start, digest_size=16).hexdigest()}
    return {}


def _file(url: str, quirks: Quirks) -> Json:
    kind = quirks.pdf_part if writing.is_pdf(url) else "image_url"
    forms = {
        "image_url": {"url": url},
        "document_url": url,
        "file": {"filename": "file.pdf", "file_data": url},
    }
    return {"type": kind, kind: forms[kind]}


@reading.reader
def parse(body: Any) -> Reply:
    if failure := reading.reported_failure(body):
        return failure
    if "choices" in body:
        choice = body["choices"][0]
        message = choice["message"]
        reply = Reply(body, text=reading.content_text(message.get("content")))
        if calls := message.get("tool_calls"):
            reply.tool_calls = list(map(reading.tool_call, calls))
            reply.text = None  # what a model says before it uses a tool is not its answer
        reply.problem = finishing.problem(choice.get("finish_reason"))
        if refusal := message.get("refusal"):
            reply.problem = f"The model refused: {excerpt(refusal)}"
    else:
        reply = reading.read_messages(body, body["messages"])
        reply.problem = finishing.problem(body.get("finish_reason")) or reply.problem
    return reading.with_agent_extras(reading.with_usage(reply, body.get("usage")), body)


async def attempt(exchange: Exchange, request: Request) -> Reply:
    body = build(request, exchange.model, exchange.is_agent, exchange.quirks)
    if exchange.mode == "sync":
        return parse(await exchange.fetch(body=body))
    with_usage = {} if exchange.is_agent else exchange.quirks.optional(stream_options={"include_usage": True})
    streaming = {"stream": True} | with_usage
    chunks: list[Json] = []
    async with aclosing(exchange.events(body=streaming | body)) as events:
        async for event in events:
            if event.name == "body":
                return parse(decode(event.data))
            if event.data == "[DONE]":
                return parse(assemble(chunks))
            if chunk := reading.frame(event):
                chunks.append(chunk)
    whole = assemble(chunks)
    if not is_finished(whole):
        raise OutcomeUnknown("The stream ended before the answer did.")
    return parse(whole)


class ChatDialect:
    def tool(self, declaration: Json) -> Json:
        return {"type": "function", "function": {k: v for k, v in declaration.items() if k != "type"}}

    def message(self, message: Json) -> Json:
        content = message.get("content")
        if isinstance(content, list):
            message = message | {"content": list(map(writing.chat_part, content))}
        return message | {"role": "system"} if message["role"] == "developer" else message

    def remark(self, reply: Reply) -> str:
        return reading.content_text(_message(reply).get("content"))

    def turn(self, calls: list[ToolCall], reply: Reply | None = None) -> list[Json]:
        said = _message(reply) if reply else {}
        originals = said.get("tool_calls") or [{}] * len(calls)
        asking = {"role": "assistant", "content": said.get("content") or None}
        asking |= {name: said[name] for name in _REASONING if said.get(name) is not None}
        tool_calls = [
            {name: value for name, value in original.items() if value is not None and name != "index"}
            | {"id": call.id, "type": "function", "function": writing.function_call(call)}
            for call, original in zip(calls, originals, strict=True)
        ]
        outputs = [{"role": "tool", "tool_call_id": call.id, "content": call.output} for call in calls]
        return [asking | {"tool_calls": tool_calls}, *outputs]


def _message(reply: Reply) -> Json:
    return dict(reply.raw["choices"][0]["message"]) if "choices" in reply.raw else {}


PROTOCOL = Protocol(
    "chat",
    "/chat/completions",
    attempt,
    frozenset({"instructions", "responseFormat", "files", "customInputs", "sessionId", "actor"}),
    modes=("sync", "stream"),
    dialect=ChatDialect(),
)
