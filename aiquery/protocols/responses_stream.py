"""Adds up the frames of a streamed response."""

from typing import Any

from aiquery.jsontext import Json
from aiquery.protocols import reading

_FINAL_FRAMES = ("response.completed", "response.failed", "response.incomplete")
_TOKEN_COUNTS = ("input_tokens", "output_tokens", "total_tokens")


class ResponseStream:
    def __init__(self, stored_as: str | None = None) -> None:
        self.position = 0
        """The last frame's sequence number."""
        self.stored_as = stored_as
        """The id under which a long-running server keeps the frames."""
        self.ended = False
        self._seen_numbered = False
        self._items: list[Json] = []
        self._deltas: list[str] = []
        self._phase: Json = {}
        """That of the message which the deltas belong to, if it has one."""
        self._fields: Json = {}

    def add(self, frame: Json) -> None:
        reading.reader(self._add)(frame)

    def response(self) -> Json:
        """What a plain request would have returned. A server may send only items, or only deltas."""
        unfinished = [
            {"type": "message", "role": "assistant", "content": "".join(self._deltas), **self._phase}
        ]
        return self._fields | {"output": self._items + (unfinished if self._deltas else [])}

    def _add(self, frame: Any) -> None:
        number = frame.get("sequence_number")
        if isinstance(number, int):
            # After a reconnect, frames that we have may come again.
            if self.stored_as and self._seen_numbered and number <= self.position:
                return
            self.position, self._seen_numbered = number, True
            if isinstance(frame.get("response_id"), str):
                self.stored_as = frame["response_id"]

        kind = frame.get("type") or ""
        if frame.get("error"):
            self._fields.setdefault("error", frame["error"])
        elif kind == "response.output_item.added" and (phase := (frame.get("item") or {}).get("phase")):
            self._deltas, self._phase = [], {"phase": phase}
        elif kind == "response.output_item.done":
            self._items.append(frame["item"])
            if frame["item"].get("type") != "reasoning":
                self._deltas, self._phase = [], {}
        elif kind == "response.output_text.delta":
            self._deltas.append(reading.content_text(frame["delta"]))
        elif kind in _FINAL_FRAMES:
            self._finish(frame["response"], kind.removeprefix("response."))
        if kind.startswith("response.") or frame.get("error"):
            self.ended = kind in _FINAL_FRAMES or "error" in self._fields
        if frame.get("trace_id"):
            self._fields["metadata"] = {**self._fields.get("metadata", {}), "trace_id": frame["trace_id"]}
        for key in ("custom_outputs", "databricks_output"):
            if frame.get(key):
                self._fields[key] = {**self._fields.get(key, {}), **frame[key]}

    def _finish(self, response: Json, status: str) -> None:
        """An agent may pass on a final frame for each call to its model, which holds only that call's part."""
        final = {key: value for key, value in response.items() if value is not None}
        if (output := list(final.pop("output", ()))) and len(output) >= len(self._items):
            self._items, self._deltas = output, []
        if earlier := self._fields.get("usage"):
            usage = final.get("usage", {})
            final["usage"] = {key: (earlier.get(key) or 0) + (usage.get(key) or 0) for key in _TOKEN_COUNTS}
        if status == "completed" and final.get("status") not in (None, "", "queued", "in_progress"):
            status = final["status"]  # some servers end every stream with this frame
        self._fields |= final | {"status": status}
