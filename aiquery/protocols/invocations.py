"""Durable agents. An invocation's id is an idempotency key, so no attempt runs the agent again."""

import contextlib
import dataclasses
import re
from typing import Any
from urllib.parse import quote

from aiquery.errors import OutcomeUnknown, Refused, RowError, SetupError, excerpt
from aiquery.jsontext import Json, decode, json_text, optional_text
from aiquery.protocols import failures, polling, reading, writing
from aiquery.protocols.base import Exchange, Protocol
from aiquery.protocols.messages import Reply, Request, ToolCall

_UNFINISHED = ("queued", "active")
_LAST_EVENTS = ("run.completed", "run.failed")
_EVENT_ID = re.compile("[0-9]{1,20}")


def check(request: Request) -> None:
    if refused := sorted(request.parameters.keys() - {"model"}):
        raise SetupError(f"A durable agent takes only 'model' in modelParameters, not {', '.join(refused)}.")


def build(request: Request, model: str | None, invocation_id: str, session_id: str) -> Json:
    """The server refuses unknown keys at the top, so the extra body goes into `input`."""
    messages = None if request.resume is not None else writing.prompt(request)
    fields = writing.body(
        request, model, messages=messages or None, actor=request.actor, resume=request.resume
    )
    if not session_id:
        raise RowError("The sessionId is empty. Pass NULL to give the row a session of its own.")
    if _holds_nul([session_id, fields]):
        raise RowError(
            "A durable agent cannot store a NUL character. Take it out, as with replace(text, chr(0), '')."
        )
    return {
        "id": invocation_id,
        "session_id": session_id,
        "input": fields["messages"] if fields.keys() == {"messages"} else fields,
    }


def _holds_nul(value: Any) -> bool:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return (
        any(map(_holds_nul, value)) if isinstance(value, list) else isinstance(value, str) and "\0" in value
    )


@reading.reader
def parse(body: Any) -> Reply:
    if body["status"] != "completed":
        return Reply(body, problem=f"The agent failed: {reading.error_text(body)}")
    output = body["output"]
    items = output.get("output") if isinstance(output, dict) else None
    status = output.get("status") if isinstance(output, dict) else None
    if status in ("failed", "error"):
        return Reply(body, problem=f"The agent failed: {reading.error_text(output)}")
    if status != "interrupted" and not (status and _is_message_list(items)):
        return Reply(body, text=optional_text(output))

    messages = list(items or ())
    reply = reading.read_messages(body, messages)
    if status == "interrupted":
        reply.text = reply.problem = None
        _add_what_is_asked(reply, [item.get("value") for item in messages if item.get("type") == "interrupt"])
    elif status != "completed":
        reply.problem = f"The agent ended as {excerpt(status)}, without an answer."
    usages = [
        reading.with_usage(Reply(None), message["usage_metadata"])
        for message in reading.last_turn(messages)
        if message.get("usage_metadata")
    ]
    if usages:
        reply.input_tokens = sum(usage.input_tokens or 0 for usage in usages)
        reply.output_tokens = sum(usage.output_tokens or 0 for usage in usages)
    return reply


def _is_message_list(items: Any) -> bool:
    return isinstance(items, list) and all(
        isinstance(m, dict) and ("role" in m or "type" in m) for m in items
    )


def _add_what_is_asked(reply: Reply, interrupts: list[Any]) -> None:
    """Only `action_requests` take decisions. An agent's own question would read a rejection as a yes."""
    if interrupts and all(isinstance(value, dict) and value.get("action_requests") for value in interrupts):
        reply.approvals = [
            reading.tool_call(call) for value in interrupts for call in value["action_requests"]
        ]
    else:
        reply.question = " ".join(map(json_text, interrupts))


def follow_up(request: Request, reply: Reply, decisions: list[bool], finished: list[ToolCall]) -> Request:
    answers = [
        {"type": "approve" if decision else "reject"} | ({"call_id": call.id} if call.id else {})
        for call, decision in zip(reply.approvals, decisions, strict=True)
    ]
    session_id = reply.session_id or request.session_id
    return dataclasses.replace(
        request, session_id=session_id, resume={"decisions": answers}, decided=reply.approvals
    )


async def attempt(exchange: Exchange, request: Request) -> Reply:
    invocation_id = exchange.run_id or exchange.unique_id("invocation")
    session_id = exchange.unique_id("session") if request.session_id is None else request.session_id
    body = build(request, exchange.model, invocation_id, session_id)
    headers = {"X-Routing-Key": quote(session_id, safe="!#$&'()*+,/:;=?@[]")}
    path = "/" + invocation_id

    invocation = await _find(exchange, path, headers) if exchange.may_have_started else None
    await exchange.attach(invocation_id)
    if invocation is None:
        invocation = await _start(exchange, path, body, headers)
    elif exchange.mode == "stream" and invocation.get("status") in _UNFINISHED:
        try:
            await _wait(exchange, f"{path}/events?after={exchange.state.get('last_event', 0)}", None, headers)
        except RowError as error:
            # A cut stream is taken up again. Where the events cannot be had at all, polling does as well.
            if isinstance(error, OutcomeUnknown) and error.status is None:
                raise
        invocation = await polling.look_up(exchange, path, headers)

    reply = parse(await polling.poll(exchange, path, headers, invocation, _UNFINISHED))
    reply.session_id = session_id
    output = reply.raw.get("output")
    return reading.with_results(reply, request.decided, isinstance(output, dict) and output.get("output"))


async def _find(exchange: Exchange, path: str, headers: Json) -> Json | None:
    """The invocation, or None if it never arrived. One that was there and is gone must not be sent again."""
    try:
        invocation = await polling.look_up(exchange, path, headers)
    except polling.Forgotten:
        if exchange.state.get("arrived"):
            raise
        return None
    exchange.state["arrived"] = True
    return invocation


async def _start(exchange: Exchange, path: str, body: Json, headers: Json) -> Json:
    try:
        if exchange.mode == "stream":
            await _wait(exchange, "", body | {"stream": True}, headers)
        elif exchange.mode == "background":
            await exchange.fetch(body=body | {"background": True}, headers=headers)
        elif isinstance(done := await exchange.fetch(body=body, headers=headers), dict) and "output" in done:
            return done
    except Refused:
        raise
    except RowError as error:
        # A reply that cannot be read may still come from a run that goes on.
        if polling.is_unreadable(error) and (invocation := await _find(exchange, path, headers)):
            return invocation
        raise
    exchange.state["arrived"] = True
    if exchange.mode == "background":
        await exchange.pause()
    # Neither a stream's last frame nor the reply to a background request holds the output.
    return await polling.look_up(exchange, path, headers)


async def _wait(exchange: Exchange, path: str, body: Json | None, headers: Json) -> None:
    """Read events until the run ends or the server closes the stream."""
    async with contextlib.aclosing(exchange.events(path, body, headers)) as events:
        async for event in events:
            if event.name == "body":
                decode(event.data)  # a web page, as from a wrong address, is no invocation
            exchange.state["arrived"] = True
            if _EVENT_ID.fullmatch(event.id):
                exchange.state["last_event"] = event.id
            if event.name in _LAST_EVENTS:
                return


PROTOCOL = Protocol(
    "invocations",
    "/api/invocations",
    attempt,
    frozenset({"instructions", "sessionId", "actor", "resume"}),
    modes=("stream", "sync", "background"),
    kind="agent",
    failure_of=failures.of_status,  # a 409 means: same id, other input
    takes_any_struct=True,
    keeps_history=True,
    check=check,
    follow_up=follow_up,
    read=parse,
)
