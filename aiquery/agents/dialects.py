"""How a conversation with tools is written for a chat model, and for a Responses model."""

from typing import Protocol

import orjson

from aiquery.jsontext import Json
from aiquery.protocols import reading
from aiquery.protocols.base import Reply, ToolCall


class Dialect(Protocol):
    def tool(self, declaration: Json) -> Json: ...

    def message(self, message: Json) -> Json: ...

    def remark(self, reply: Reply) -> str:
        """What the model said beside its tool calls."""

    def turn(self, calls: list[ToolCall], reply: Reply | None = None) -> list[Json]:
        """Calls and their outputs. What else is in `reply` goes back too, as reasoning models require."""


class Chat:
    def tool(self, declaration: Json) -> Json:
        return {"type": "function", "function": {k: v for k, v in declaration.items() if k != "type"}}

    def message(self, message: Json) -> Json:
        content = message.get("content")
        if isinstance(content, list):
            message = message | {"content": list(map(_chat_part, content))}
        return message | {"role": "system"} if message["role"] == "developer" else message

    def remark(self, reply: Reply) -> str:
        return reading.content_text(_chat_message(reply).get("content"))

    def turn(self, calls: list[ToolCall], reply: Reply | None = None) -> list[Json]:
        said = _chat_message(reply) if reply else {}
        originals = said.get("tool_calls") or [{}] * len(calls)
        asking = {"role": "assistant", "content": said.get("content") or None}
        if said.get("reasoning_content"):
            asking["reasoning_content"] = said["reasoning_content"]
        tool_calls = [
            {name: value for name, value in original.items() if value is not None and name != "index"}
            | {"id": call.id, "type": "function", "function": _function(call)}
            for call, original in zip(calls, originals, strict=True)
        ]
        outputs = [{"role": "tool", "tool_call_id": call.id, "content": call.output} for call in calls]
        return [asking | {"tool_calls": tool_calls}, *outputs]


class Responses:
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
            return [*({"type": "function_call", "call_id": c.id, **_function(c)} for c in calls), *outputs]
        # An agent's reply also holds the calls that it ran itself. Those stay as they are.
        reported, ours = iter(reply.tool_calls), iter(calls)
        said = []
        for item in reply.raw["output"]:
            if item.get("type") in ("function_call", "mcp_call") and next(reported).output is None:
                call = next(ours)
                item = item | {"call_id": call.id, **_function(call)}
            said.append(item)
        return [*said, *outputs]


DIALECTS: dict[str, Dialect] = {"chat": Chat(), "responses": Responses()}


def _chat_message(reply: Reply) -> Json:
    return dict(reply.raw["choices"][0]["message"]) if "choices" in reply.raw else {}


def _chat_part(part: Json | str) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.get("type") in ("input_text", "output_text"):
        return {"type": "text", "text": part.get("text")}
    if part.get("type") == "input_image":
        return {"type": "image_url", "image_url": {"url": part.get("image_url")}}
    return part


def _function(call: ToolCall) -> Json:
    """Servers refuse a history whose arguments are no JSON object, even though their model wrote them."""
    try:
        is_object = isinstance(orjson.loads(call.arguments), dict)
    except orjson.JSONDecodeError:
        is_object = False
    return {"name": call.name, "arguments": call.arguments if is_object else "{}"}
