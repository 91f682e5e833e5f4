"""Chat completions: OpenAI-compatible models, and MLflow's ChatModel and ChatAgent."""

from contextlib import aclosing
from typing import Any

from aiquery.errors import OutcomeUnknown, excerpt
from aiquery.jsontext import Json, decode
from aiquery.protocols import finishing, reading, writing
from aiquery.protocols.base import Exchange, Protocol, Reply, Request
from aiquery.protocols.chat_stream import assemble, is_finished


def build(request: Request, model: str | None, is_agent: bool) -> Json:
    messages = writing.with_images(
        request, "text", lambda url: {"type": "image_url", "image_url": {"url": url}}
    )
    return writing.body(
        request,
        model,
        messages=writing.with_system_message(request, messages),
        response_format=request.response_format,
        tools=request.tools or None,
        custom_inputs=request.custom_inputs,
        context=writing.agent_context(request) if is_agent else None,
        user=None if is_agent else request.actor,
    )


@reading.reader
def parse(body: Any) -> Reply:
    if failure := reading.reported_failure(body):
        return failure
    if "choices" in body:
        choice = body["choices"][0]
        message = choice["message"]
        reply = Reply(body, text=reading.content_text(message.get("content")))
        reply.tool_calls = [reading.tool_call(call) for call in message.get("tool_calls") or ()]
        if reply.tool_calls:
            reply.text = None  # what a model says before it uses a tool is not its answer
        reply.problem = finishing.problem(choice.get("finish_reason"))
        if refusal := message.get("refusal"):
            reply.problem = f"The model refused: {excerpt(refusal)}"
    else:
        reply = reading.read_messages(body, body["messages"])
        reply.problem = finishing.problem(body.get("finish_reason")) or reply.problem
    return reading.with_agent_extras(reading.with_usage(reply, body.get("usage")), body)


async def attempt(exchange: Exchange, request: Request) -> Reply:
    body = build(request, exchange.model, exchange.is_agent)
    if exchange.mode == "sync":
        return parse(await exchange.fetch(body=body))
    streaming = {"stream": True} | ({} if exchange.is_agent else {"stream_options": {"include_usage": True}})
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


PROTOCOL = Protocol(
    "/chat/completions",
    attempt,
    frozenset({"instructions", "responseFormat", "files", "customInputs", "sessionId", "actor"}),
    modes=("sync", "stream"),
)
