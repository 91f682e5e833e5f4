"""The Responses API: OpenAI-compatible models, and MLflow's agents, long-running ones included."""

import dataclasses
from contextlib import aclosing
from typing import Any
from urllib.parse import quote

from aiquery.errors import OutcomeUnknown, RowError, excerpt
from aiquery.jsontext import Json, decode, json_text, optional_text
from aiquery.protocols import finishing, polling, reading, writing
from aiquery.protocols.base import Exchange, Protocol
from aiquery.protocols.messages import Reply, Request, ToolCall
from aiquery.protocols.responses_stream import ResponseStream

_UNFINISHED = ("queued", "in_progress")
_RETURN_TRACE_ID = {"x-mlflow-return-trace-id": "true"}


class _EndedEarly(OutcomeUnknown):
    """The server closed a stream in good order, but without its last frame."""


def build(request: Request, model: str | None, is_agent: bool) -> Json:
    # MLflow's agents have no `instructions` field.
    messages = writing.prompt(request) if is_agent else request.messages
    parameters = dict(request.parameters)
    if "max_tokens" in parameters:
        parameters["max_output_tokens"] = parameters.pop("max_tokens")
    return writing.body(
        dataclasses.replace(request, parameters=parameters) if parameters else request,
        model,
        input=writing.with_files(messages, list(map(_file, request.files)), "input_text"),
        instructions=None if is_agent else request.instructions,
        text=request.response_format and {"format": _text_format(request.response_format)},
        tools=request.tools or None,
        custom_inputs=request.custom_inputs,
        context=writing.agent_context(request) if is_agent else None,
        user=None if is_agent else request.actor,
    )


def _file(url: str) -> Json:
    if writing.is_pdf(url):
        return {"type": "input_file", "filename": "file.pdf", "file_data": url}
    return {"type": "input_image", "image_url": url}


def _text_format(response_format: Json) -> Json:
    return {"type": response_format["type"], **response_format.get("json_schema", {})}


@reading.reader
def parse(body: Any) -> Reply:
    reply = reading.reported_failure(body) or _read_output(body)
    return reading.with_agent_extras(reading.with_usage(reply, body.get("usage")), body)


def _read_output(body: Json) -> Reply:
    reason = (body.get("incomplete_details") or {}).get("reason")
    status = body.get("status") or ("incomplete" if reason else "completed")
    reply, has_commentary = Reply(body), False
    for item in body["output"] if status == "completed" else body.get("output") or ():
        kind = item.get("type", "message")
        if kind == "message" and not reading.is_final(item):
            has_commentary = True
        elif kind == "message" and item.get("role", "assistant") == "assistant":
            reply.text = reading.content_text(item.get("content")) or reply.text
            reply.problem = _refusal(item) or _unfinished(item)
        elif kind in ("function_call", "mcp_call"):
            reply.text = None  # what an agent says before it uses a tool is not its answer
            reply.tool_calls.append(reading.tool_call(item))
            reply.tool_calls[-1].output = optional_text(item.get("output"))
            if item.get("status") == "incomplete":
                reply.problem = finishing.CUT_OFF
        elif kind == "function_call_output":
            reading.record_output(reply.tool_calls, item.get("call_id"), item.get("output"))
        elif kind == "mcp_approval_request":
            reply.approvals.append(dataclasses.replace(reading.tool_call(item), id=json_text(item["id"])))
        elif kind == "mcp_approval_response":
            reply.approvals = [call for call in reply.approvals if call.id != item.get("approval_request_id")]
    if status == "incomplete":
        reply.problem = (
            finishing.CUT_OFF
            if not reason or reason == "max_output_tokens"
            else f"The answer is incomplete: {excerpt(reason)}."
        )
    elif status != "completed":
        reply.problem = f"The response ended as {excerpt(status)}, without an answer."
    elif has_commentary and not (reply.text or reply.problem or reply.tool_calls or reply.approvals):
        reply.problem = "The response holds only commentary, and no final answer."
    return reply


def _unfinished(message: Json) -> str | None:
    status = message.get("status")
    return finishing.CUT_OFF if status == "incomplete" else finishing.problem(status)


def _refusal(message: Json) -> str | None:
    parts = message["content"] if isinstance(message.get("content"), list) else ()
    refusal = next((part for part in parts if isinstance(part, dict) and part.get("type") == "refusal"), None)
    return f"The model refused: {excerpt(refusal.get('refusal'))}" if refusal else None


def follow_up(request: Request, reply: Reply, decisions: list[bool], finished: list[ToolCall]) -> Request:
    """The server keeps no state, so the whole history goes again."""
    answers = [
        {"type": "mcp_approval_response", "id": call.id, "approval_request_id": call.id, "approve": decision}
        for call, decision in zip(reply.approvals, decisions, strict=True)
    ]
    outputs = [
        {"type": "function_call_output", "call_id": call.id, "output": call.output} for call in finished
    ]
    messages = [*request.messages, *reply.raw["output"], *answers, *outputs]
    return dataclasses.replace(request, messages=messages, decided=reply.approvals)


async def attempt(exchange: Exchange, request: Request) -> Reply:
    body = build(request, exchange.model, exchange.is_agent)
    if exchange.mode == "stream" and exchange.is_agent and "model" not in body:
        # A long-running server then stores the frames, and a cut stream can go on. MLflow's others ignore it.
        body = {"background": True} | body
    reply = await send(exchange, body)
    return reading.with_results(reply, request.decided, reply.raw.get("output"))


async def send(exchange: Exchange, body: Json) -> Reply:
    """Start the response in the exchange's mode, or go on with the one that is already running."""
    headers = _RETURN_TRACE_ID if exchange.is_agent else None
    if exchange.run_id is None:
        response = await _start(exchange, body, headers)
        if not _is_running(response):
            return parse(response)
        if not isinstance(response.get("id"), str) or not response["id"].strip("."):
            raise RowError("The response is still running, and has no id to follow it by.")
        await exchange.attach(response["id"])

    response = await polling.look_up(exchange, _path(exchange), headers)
    may_answer = _is_running(response) or response.get("status") == "completed"
    if exchange.mode == "stream" and body.get("background") and may_answer:
        # Polling loses the custom outputs, so stored frames are read where there are any.
        response = await _read_on(exchange, response, headers)
    return parse(await polling.poll(exchange, _path(exchange), headers, response, _UNFINISHED))


async def _read_on(exchange: Exchange, state: Json, headers: Json | None) -> Json:
    """What a stored run's frames add up to, or its `state` where only polling can tell."""
    stream = exchange.state.setdefault("stream", ResponseStream(exchange.run_id))
    path = f"{_path(exchange)}?stream=true&starting_after={stream.position}"
    try:
        response = await _read(exchange, stream, path, None, headers)
    except _EndedEarly:
        if _is_running(state):
            raise
        return state
    except RowError as error:
        if not polling.is_unreadable(error):
            raise
        return state
    # What came in place of frames is no better than the state.
    return response if stream.ended else state


async def _start(exchange: Exchange, body: Json, headers: Json | None) -> Any:
    if exchange.mode == "stream":
        stream = exchange.state["stream"] = ResponseStream()
        try:
            return await _read(exchange, stream, "", body | {"stream": True}, headers)
        except RowError as error:
            if exchange.run_id is not None and polling.is_unreadable(error):
                return {"id": exchange.run_id, "status": "in_progress"}
            # MLflow's AgentServer says so before it runs anything.
            if not str(error).endswith("HTTP 500: No stream function registered"):
                raise
            exchange.mode = "background"
    background = {"background": True} if exchange.mode == "background" else {}
    return await exchange.fetch(body=body | background, headers=headers)


async def _read(
    exchange: Exchange, stream: ResponseStream, path: str, body: Json | None, headers: Json | None
) -> Any:
    async with aclosing(exchange.events(path, body, headers)) as events:
        async for event in events:
            if event.name == "body":
                return decode(event.data)
            if event.data == "[DONE]":
                stream.ended = True
                break
            stream.add(reading.frame(event))
            if stream.stored_as and exchange.run_id is None and body and body.get("background"):
                await exchange.attach(stream.stored_as)
    if not stream.ended:
        raise _EndedEarly("The stream ended before the answer did.")
    return stream.response()


def _is_running(response: Any) -> bool:
    return isinstance(response, dict) and response.get("status") in _UNFINISHED


def _path(exchange: Exchange) -> str:
    return "/" + quote(exchange.run_id or "", safe="")


class _Dialect:
    def tool(self, declaration: Json) -> Json:
        # Left unsaid, OpenAI makes every optional parameter a required one.
        return {"strict": False} | declaration

    def message(self, message: Json) -> Json:
        if message["role"] == "assistant":
            return message | {"content": reading.content_text(message.get("content"))}
        return message

    def remark(self, reply: Reply) -> str:
        messages = (item for item in reply.raw["output"] if item.get("type", "message") == "message")
        return "".join(reading.content_text(message.get("content")) for message in messages)

    def turn(self, calls: list[ToolCall], reply: Reply | None = None) -> list[Json]:
        outputs = [{"type": "function_call_output", "call_id": c.id, "output": c.output} for c in calls]
        if reply is None:
            return [
                *({"type": "function_call", "call_id": c.id, **writing.function_call(c)} for c in calls),
                *outputs,
            ]
        # An agent's reply also holds the calls that it ran itself. Those stay as they are.
        reported, ours = iter(reply.tool_calls), iter(calls)
        said = []
        for item in reply.raw["output"]:
            if item.get("type") in ("function_call", "mcp_call") and next(reported).output is None:
                call = next(ours)
                item = item | {"call_id": call.id, **writing.function_call(call)}
            said.append(item)
        return [*said, *outputs]


PROTOCOL = Protocol(
    "responses",
    "/responses",
    attempt,
    frozenset(
        {"instructions", "responseFormat", "files", "customInputs", "sessionId", "actor", "tools", "resume"}
    ),
    modes=("sync", "stream", "background"),
    kind="agent",
    dialect=_Dialect(),
    quirks={"cap": "max_output_tokens"},
    follow_up=follow_up,
    read=parse,
)
