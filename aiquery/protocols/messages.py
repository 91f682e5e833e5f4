"""What every protocol takes and gives: a request, and a reply."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from aiquery.jsontext import Json


@dataclass(slots=True)
class Request:
    """One call, before it has a wire format."""

    messages: list[Json] = field(default_factory=list)
    records: list[Any] = field(default_factory=list)
    """What a batching protocol sends instead of messages: texts to embed, or rows of features."""
    instructions: str | None = None
    parameters: Json = field(default_factory=dict)
    response_format: Json | None = None
    """In the chat protocol's spelling."""
    tools: list[Json] = field(default_factory=list)
    custom_inputs: Any = None
    session_id: str | None = None
    actor: str | None = None
    files: Sequence[str] = ()
    """Images and PDFs, as data URLs."""
    shared: tuple[int, int] | None = None
    """Where the part ends that other requests have too: a message, or -1 for `instructions`, and its characters."""
    resume: Any = None
    decided: Sequence["ToolCall"] = ()
    """The requests for approval that this one answers. The reply may hold only their results."""
    extra_body: Json = field(default_factory=dict)
    original: str = ""
    """A text that the answer is to be an edited copy of. Its own tags are not the model's reasoning."""


@dataclass(slots=True)
class ToolCall:
    id: str | None
    name: str
    arguments: str
    output: str | None = None


@dataclass(slots=True)
class Reply:
    """An endpoint's answer. With a `problem` it was paid for, but is no value."""

    raw: Any
    text: str | None = None
    problem: str | None = None
    predictions: list[Any] | None = None
    """One for each of the request's records, or a RowError where only that record failed."""
    tool_calls: list[ToolCall] = field(default_factory=list)
    approvals: list[ToolCall] = field(default_factory=list)
    """What a paused agent wants approved."""
    question: str | None = None
    """What a paused agent asks, where that is more than yes or no."""
    custom_outputs: Any = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int = 0
    """Of the input tokens, those that were read from the server's prompt cache."""
    written_tokens: int = 0
    """And those that were written to it."""
    hour_tokens: int = 0
    """Of the written ones, those that it keeps for an hour."""
    cost: float | None = None
    session_id: str | None = None
    agent_trace_id: str | None = None
    agent_trace: Json | None = None
    reasoning: str | None = None
    """The block that came before `text`, with its tags."""

    @classmethod
    def from_json(cls, stored: Json) -> "Reply":
        calls: Json = {
            name: [ToolCall(**call) for call in stored[name]] for name in ("tool_calls", "approvals")
        }
        return cls(**stored | calls)


class Event(NamedTuple):
    """A server-sent event."""

    id: str
    name: str
    data: str
