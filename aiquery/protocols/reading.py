"""Small readers that the protocols share. Servers send anything, so each checks what it gets."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

import orjson

from aiquery.errors import RowError, excerpt
from aiquery.jsontext import Json, check_depth, decode, json_text, optional_text
from aiquery.protocols import finishing
from aiquery.protocols.messages import Event, Reply, ToolCall

P = ParamSpec("P")
T = TypeVar("T")

_TEXT_PARTS = ("text", "output_text")
_LONGEST_MESSAGE = 2000  # enough for a sign-in URL


def reader(parse: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """Make a reply of an unexpected shape a row error, wherever in the parser it shows."""

    @functools.wraps(parse)
    def guarded(body: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            parsed = parse(body, *args, **kwargs)
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise RowError(
                f"The reply does not have this protocol's shape: {excerpt(json_text(body))}. "
                "Check the endpoint's protocol."
            ) from None
        if isinstance(parsed, Reply):
            check_depth(parsed.raw)
        return parsed

    return guarded


def frame(event: Event) -> Json:
    """A stream's frame, which is empty for a keep-alive, and has an `error` for each spelling of a failure."""
    if event.name == "ping" or not (event.data or event.name == "error"):
        return {}
    if event.name == "error" and not event.data.startswith("{"):
        return {"error": event.data or "it gave no reason"}
    body = decode(event.data)
    if not isinstance(body, dict):
        raise RowError(f"A frame of the stream is not an object: {excerpt(event.data)}")
    error = _error_in(body) or ("error" in (event.name, body.get("type")) and (body or "it gave no reason"))
    return {"error": error} if error else body


def content_text(content: Any) -> str:
    """A message's text. Content is a string, nothing, or a list of parts, of which reasoning is left out."""
    if isinstance(content, str):
        return content
    return "".join(
        part if isinstance(part, str) else part["text"]
        for part in content or ()
        if isinstance(part, str) or part.get("type") in _TEXT_PARTS
    )


def answer_text(reply: Reply) -> str:
    if reply.text and not reply.text.isspace():
        return reply.text
    if unanswered := [call.name for call in reply.tool_calls if call.output is None]:
        raise RowError(
            f"The endpoint gave no answer: it asks for the tool {', '.join(unanswered)}. Name it in `tools`."
        )
    if reply.reasoning:
        raise RowError("The endpoint's answer is empty: it holds only reasoning.")
    raise RowError("The endpoint's answer is empty.")


def error_text(body: Any) -> str:
    """The message in an error body, in any of the places where servers put it."""
    while isinstance(body, dict) and (inner := body.get("error") or body.get("detail")):
        body = inner
    if not isinstance(body, dict):
        return excerpt(json_text(body), _LONGEST_MESSAGE)
    code = body.get("code") or body.get("error_code") or body.get("type")
    if not body.get("message"):
        return excerpt(json_text(body), 500)
    message = excerpt(json_text(body["message"]), _LONGEST_MESSAGE)
    return f"{excerpt(json_text(code))}: {message}" if code and code != "error" else message


def reported_failure(body: Json) -> Reply | None:
    """A failure that came under HTTP 200."""
    if error := _error_in(body):
        return Reply(body, problem=f"The endpoint reported a failure: {error_text(error)}")
    return None


def with_usage(reply: Reply, usage: Any) -> Reply:
    if isinstance(usage, dict):
        reply.input_tokens = count(usage.get("input_tokens", usage.get("prompt_tokens")))
        reply.output_tokens = count(usage.get("output_tokens", usage.get("completion_tokens")))
        # Gemini's thinking shows only in the total.
        if reply.output_tokens is not None and reply.input_tokens is not None:
            total = count(usage.get("total_tokens")) or 0
            reply.output_tokens = max(reply.output_tokens, total - reply.input_tokens)
        if details := usage.get("prompt_tokens_details") or usage.get("input_tokens_details"):
            reply.cached_tokens = count(dig(details, "cached_tokens")) or 0
            reply.written_tokens = count(dig(details, "cache_write_tokens")) or 0
        elif "prompt_cache_hit_tokens" in usage:
            reply.cached_tokens = count(usage["prompt_cache_hit_tokens"]) or 0
    return reply


def with_agent_extras(reply: Reply, body: Json) -> Reply:
    """Add what MLflow agents return beside their answer."""
    reply.custom_outputs = body.get("custom_outputs")
    if not body.keys() & ("databricks_output", "metadata"):
        return reply
    trace = dig(body, "databricks_output", "trace")
    if isinstance(trace, dict):
        reply.agent_trace = trace
    trace_id = dig(body, "metadata", "trace_id") or dig(trace, "info", "trace_id")
    if isinstance(trace_id, str) and trace_id != "MLFLOW_NO_OP_SPAN_TRACE_ID":
        reply.agent_trace_id = trace_id
    return reply


def tool_call(call: Json) -> ToolCall:
    """A tool call in OpenAI's, LangChain's or the Responses API's spelling."""
    function = call.get("function") or call
    arguments = function.get("arguments", function.get("args"))
    identifier = optional_text(call.get("call_id") or call.get("id"))
    return ToolCall(
        identifier, json_text(function["name"]), json_text({} if arguments is None else arguments)
    )


def read_messages(body: Json, messages: list[Json]) -> Reply:
    """The answer in an agent's list of chat messages, and the tool calls that led to it."""
    reply = Reply(body)
    for message in last_turn(messages):
        role = _role(message)
        if role in ("assistant", "ai") and message.get("tool_calls"):
            reply.tool_calls += map(tool_call, message["tool_calls"])
        elif role in ("assistant", "ai"):
            text = _message_text(message.get("content")) if is_final(message) else ""
            problem = finishing.problem(_finish_reason(message))
            if text or problem:
                reply.text, reply.problem = text, problem
        elif role == "tool":
            record_output(reply.tool_calls, message.get("tool_call_id"), message.get("content"))
    return reply


def is_final(message: Json) -> bool:
    """Whether a message, or a part of one, is meant as the answer. `commentary` is said on the way to it."""
    return message.get("phase") in (None, "", "final_answer", "final")


def last_turn(messages: list[Json]) -> list[Json]:
    """A server may return the whole session. What came before the user's last message is not this call's."""
    asked = [index for index, message in enumerate(messages) if _role(message) in ("user", "human")]
    return messages[asked[-1] + 1 :] if asked else messages


def record_output(calls: list[ToolCall], call_id: Any, output: Any) -> None:
    for call in calls:
        if call.output is None and (call_id is None or call.id in (call_id, None)):
            call.output = json_text(output)
            return


def with_results(reply: Reply, decided: Sequence[ToolCall], items: Any) -> Reply:
    """Add the calls that an earlier reply asked to have approved, and whose results are among these items."""
    if decided and isinstance(items, list):
        results = {
            optional_text(item.get("call_id") or item.get("tool_call_id")): item.get(
                "output", item.get("content")
            )
            for item in items
            if isinstance(item, dict) and _role(item) in ("tool", "function_call_output")
        }
        late = results.keys() - {None, *(call.id for call in reply.tool_calls)}
        reply.tool_calls[:0] = [
            dataclasses.replace(call, output=json_text(results[call.id]))
            for call in decided
            if call.id in late
        ]
    return reply


def _role(message: Json) -> Any:
    return message.get("role") or message.get("type")


def _finish_reason(message: Json) -> Any:
    """LangChain keeps a model's reason in the message's metadata, under the provider's name for it."""
    names = ("finish_reason", "stop_reason", "stopReason", "done_reason")
    reasons = (dig(message, "response_metadata", name) for name in names)
    incomplete = dig(message, "response_metadata", "incomplete_details", "reason")
    return message.get("finish_reason") or incomplete or next(filter(None, reasons), None)


def _error_in(body: Json) -> Any:
    inner = "databricks_output" in body and dig(body, "databricks_output", "error")
    return body.get("error") or (body.get("error_code") and body) or inner


def _message_text(content: Any) -> str:
    """Some agents return the list of parts as JSON text."""
    if isinstance(content, str) and content.startswith("[{"):
        try:
            parts = orjson.loads(content)
            if all(part["type"] == "reasoning" or part["type"] in _TEXT_PARTS for part in parts):
                content = parts
        except (KeyError, TypeError, ValueError):
            pass  # an answer that merely starts like one
    if isinstance(content, list):
        content = [part for part in content if isinstance(part, str) or is_final(part)]
    return content_text(content)


def count(value: Any) -> int | None:
    return int(value) if type(value) in (int, float) and 0 <= value < 2**40 else None


def dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
