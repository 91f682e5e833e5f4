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
    calls: dict[Any, list[Json]] = {}
    for part in (part for delta in deltas for part in delta.get("tool_calls") or ()):
        # Gemini numbers no call, or all alike, but gives each an id.
        place = part.get("index") or 0
        same = [key for key in calls if key[0] == place and part.get("id") in (None, "", key[1])]
        calls.setdefault(same[-1] if same else (place, part.get("id")), []).append(part)
    message = {
        "role": "assistant",
        "content": _text(deltas),
        "refusal": "".join(delta.get("refusal") or "" for delta in deltas),
        "tool_calls": [_tool_call(parts) for parts in calls.values()],
    }
    if any(delta.get("reasoning_content") is not None for delta in deltas):
        message["reasoning_content"] = "".join(delta.get("reasoning_content") or "" for delta in deltas)
    if details := [detail for delta in deltas for detail in delta.get("reasoning_details") or ()]:
        message["reasoning_details"] = _reasoning_details(details)
    return {"message": message | _signature(deltas), "finish_reason": _finish_reason(pieces)}


def _finish_reason(pieces: list[Json]) -> Any:
    return finishing.decisive([piece.get("finish_reason") for piece in pieces])


def _tool_call(parts: list[Json]) -> Json:
    pieces = [part.get("function") or {} for part in parts]
    function = {key: "".join(piece.get(key) or "" for piece in pieces) for key in ("name", "arguments")}
    return {"id": parts[0].get("id"), "type": "function", "function": function} | _signature(parts)


def _signature(parts: list[Json]) -> Json:
    """Gemini's, of the thoughts behind a message or a call."""
    return next(({"extra_content": part["extra_content"]} for part in parts if part.get("extra_content")), {})


def _reasoning_details(pieces: list[Json]) -> list[Json]:
    """OpenRouter sends the text of each in pieces, and its signature last."""
    details: list[Json] = []
    for piece in pieces:
        last = details[-1] if details else {}
        if "data" in piece or not last or any(last.get(key) != piece.get(key) for key in ("type", "index")):
            details.append(dict(piece))
            continue
        texts = {key: (last.get(key) or "") + piece[key] for key in ("text", "summary") if piece.get(key)}
        last |= {key: value for key, value in piece.items() if value} | texts
    return details


def _text(deltas: list[Json]) -> str:
    return "".join(reading.content_text(delta.get("content")) for delta in deltas)
