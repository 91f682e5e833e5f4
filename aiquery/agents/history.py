"""Reads a request's `input`. The API keeps no state, so all that happened before is in there."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from typing import Any

from aiquery.errors import RowError, excerpt
from aiquery.jsontext import Json, json_text
from aiquery.protocols import reading
from aiquery.protocols.messages import ToolCall

_ITEM_FIELDS = ("type", "id", "status", "phase")
_LOST = "Error: the tool's result is missing from the conversation."
_MARK = re.compile(r"_after_[0-9a-f]{8}$")
_PAUSE = re.compile(r"_pause_([0-9a-f]{32})$")


@dataclass
class History:
    entries: list[Json | list[ToolCall]] = field(default_factory=list)
    """Messages, and between them the tool calls of each turn."""
    decided: list[tuple[ToolCall, bool]] = field(default_factory=list)
    """Calls that now have their approval or rejection, and still need their output."""

    pause: str | None = None
    """The id of the pause that those calls are from, if their own ids hold it."""

    @property
    def calls(self) -> list[ToolCall]:
        return [call for entry in self.entries if isinstance(entry, list) for call in entry]


def mark_of(decided: ToolCall) -> str:
    """Ends the ids that the client has to answer, in the response that carries out this decision.

    A client may keep only those items. The mark is then all that shows that the decided call has run.
    """
    return f"_after_{hashlib.blake2b(str(decided.id).encode(), digest_size=4).hexdigest()}"


def approval_id(call: ToolCall, pause: str, mark: str) -> str:
    """Models reuse ids such as call_0, so the pause's own id is what tells two approvals apart."""
    return f"{call.id}_pause_{pause}{mark}"


def unmarked(call: ToolCall) -> ToolCall:
    """With the id that its model gave it. Some accept no other form."""
    return replace(call, id=_PAUSE.sub("", _MARK.sub("", call.id or "")))


def _pause_of(call: ToolCall) -> str | None:
    found = _PAUSE.search(_MARK.sub("", call.id or ""))
    return found[1] if found else None


def read_history(items: list[Any]) -> History:
    """Raises a RowError for input that no model could go on from."""
    reader = _Reader()
    for number, item in enumerate(items):
        try:
            reader.add({name: value for name, value in item.items() if value is not None})
        except (AttributeError, KeyError, TypeError):
            raise RowError(
                f"Item {number} of the input is malformed, or answers no earlier item: {excerpt(item)}"
            ) from None
    return reader.finish()


class _Reader:
    def __init__(self) -> None:
        self._history = History()
        self._open: dict[str | None, ToolCall] = {}
        self._asked: set[str | None] = set()
        self._decisions: dict[str | None, bool] = {}
        self._marks: dict[str, str | None] = {}
        self._in_a_turn = False

    def add(self, item: Json) -> None:
        match item.get("type", "message"):
            case "message":
                self._message(item)
            case "function_call":
                self._call(reading.tool_call(item))
            case "mcp_approval_request":
                self._call(reading.tool_call(item | {"call_id": item["id"]}))
                self._asked.add(item["id"])
                self._decisions.pop(item["id"], None)
            case "mcp_approval_response":
                asked = self._open[item["approval_request_id"]]
                if asked.id not in self._asked or not isinstance(item["approve"], bool):
                    raise TypeError
                self._decisions[asked.id] = item["approve"]
                self._marks[mark_of(asked)] = asked.id
            case "function_call_output":
                self._open.pop(item["call_id"]).output = json_text(item["output"])
                self._asked.discard(item["call_id"])
                self._decisions.pop(item["call_id"], None)
                self._in_a_turn = False
            case "reasoning":
                pass  # it is of use only to the model that wrote it
            case other:
                raise RowError(f"The input has an item of the unknown type '{excerpt(other)}'.")

    def finish(self) -> History:
        for call in self._open.values():
            if (decision := self._decisions.get(call.id)) is None:
                answer = "mcp_approval_response" if call.id in self._asked else "function_call_output"
                raise RowError(f"The input has no {answer} for {excerpt(call.name)} ({excerpt(call.id)}).")
            self._history.decided.append((call, decision))
        pauses = {_pause_of(call) for call, _ in self._history.decided}
        if len(pauses) > 1:
            raise RowError(
                "The input decides on calls from several responses. Send each in a request of its own."
            )
        self._history.pause = next(iter(pauses), None)
        if not self._history.entries:
            raise RowError("The input has no messages.")
        return self._history

    def _message(self, item: Json) -> None:
        if not isinstance(item["role"], str) or not (item.get("tool_calls") or "content" in item):
            raise TypeError
        reading.content_text(item.get("content"))  # raises for parts of any other shape
        if item["role"] == "assistant":
            self._close_decided()
        self._history.entries.append({name: item[name] for name in item if name not in _ITEM_FIELDS})
        self._in_a_turn = False

    def _call(self, call: ToolCall) -> None:
        if call.id is None:
            raise TypeError
        if call.id in self._open:
            return  # an approved call appears again, with its output
        if (mark := _MARK.search(call.id)) and self._marks.pop(mark[0], None) in self._decisions:
            self._close_decided()
        entries = self._history.entries
        if self._in_a_turn and isinstance(entries[-1], list):
            entries[-1].append(call)
        else:
            entries.append([call])
        self._open[call.id], self._in_a_turn = call, True

    def _close_decided(self) -> None:
        """The model has had a turn since these were decided, so they have run, and must not run again."""
        for call_id in self._decisions:
            self._open.pop(call_id).output = _LOST
            self._asked.discard(call_id)
        self._decisions.clear()
        self._in_a_turn = False
