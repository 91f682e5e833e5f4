"""Adds up the chunks of a streamed chat completion, or of a ChatAgent's messages."""

from typing import Any

from aiquery.jsontext import Json
from aiquery.protocols import finishing, reading


@reading.reader
def assemble(chunks: Any) -> Json:
    """What a plain request would have returned."""
    whole: Json = {}
    for chunk in chunks:
        if chunk.get("error"):
            return dict(chunk)
        whole |= {key: value for key, value in chunk.items() if value is not None}
    if whole.pop("delta", None):
        whole.pop("choices", None)
        if "finish_reason" in whole:
            whole["finish_reason"] = _finish_reason(chunks)
        return whole | {"messages": _messages([chunk["delta"] for chunk in chunks if chunk.get("delta")])}
    choices = [choice for chunk in chunks for choice in chunk.get("choices") or () if not choice.get("index")]
    return whole | {"choices": [_choice(choices)]}


def is_finished(whole: Json) -> bool:
    """Whether a stream that had no `[DONE]` still said how it ends."""
    return bool(whole.get("error") or whole.get("choices", [whole])[0].get("finish_reason"))


def _messages(deltas: list[Json]) -> list[Json]:
    """A ChatAgent's deltas of one message share its id, and hold whole tool calls."""
    by_id: dict[Any, list[Json]] = {}
    for delta in deltas:
        by_id.setdefault(delta.get("id"), []).append(delta)
    return [
        parts[0]
        | {
            "content": _text(parts),
            "tool_calls": [call for part in parts for call in part.get("tool_calls") or ()],
        }
        for parts in by_id.values()
    ]


def _choice(pieces: list[Json]) -> Json:
    deltas = [piece.get("delta") or {} for piece in pieces]
    calls: dict[int, list[Json]] = {}
    for part in (part for delta in deltas for part in delta.get("tool_calls") or ()):
        calls.setdefault(part.get("index", 0), []).append(part)
    message = {
        "role": "assistant",
        "content": _text(deltas),
        "refusal": "".join(delta.get("refusal") or "" for delta in deltas),
        "tool_calls": [_tool_call(parts) for parts in calls.values()],
    }
    return {"message": message, "finish_reason": _finish_reason(pieces)}


def _finish_reason(pieces: list[Json]) -> Any:
    return finishing.decisive([piece.get("finish_reason") for piece in pieces])


def _tool_call(parts: list[Json]) -> Json:
    pieces = [part.get("function") or {} for part in parts]
    function = {key: "".join(piece.get(key) or "" for piece in pieces) for key in ("name", "arguments")}
    return {"id": parts[0].get("id"), "type": "function", "function": function}


def _text(deltas: list[Json]) -> str:
    return "".join(reading.content_text(delta.get("content")) for delta in deltas)
