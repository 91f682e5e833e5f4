"""What every protocol takes, gives and may use."""

import typing
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from aiquery.jsontext import Json
from aiquery.settings import Mode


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
    images: Sequence[str] = ()
    """Data URLs."""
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


@dataclass(frozen=True, slots=True)
class Event:
    """A server-sent event."""

    id: str
    name: str
    data: str


class Exchange(typing.Protocol):
    """One call's line to its endpoint. It lasts through all of the call's attempts."""

    model: str | None
    mode: Mode
    is_agent: bool
    trace_destination: Json | None
    state: dict[str, Any]
    """The protocol's own notes, from one attempt to the next."""

    @property
    def may_have_started(self) -> bool:
        """Whether an earlier attempt, or an earlier statement of the run, may have reached the server."""

    @property
    def run_id(self) -> str | None:
        """The server's id for the call, if it can be followed by one."""

    def unique_id(self, purpose: str) -> str:
        """A UUID that is the same whenever this call is replayed, and new when it is sent after a failure."""

    async def attach(self, run_id: str) -> None:
        """Journal the id. From now on another attempt is safe, since it follows the same run."""

    async def fetch(
        self, path: str = "", body: Json | None = None, headers: Mapping[str, str] | None = None
    ) -> Any:
        """POST the body, or GET without one, below the endpoint's address. Returns the JSON reply."""

    def events(
        self, path: str = "", body: Json | None = None, headers: Mapping[str, str] | None = None
    ) -> AsyncGenerator[Event, None]:
        """Like `fetch`, for a stream. A plain JSON reply comes as one event named `body`."""

    async def pause(self) -> None:
        """Wait before polling again, a little longer each time."""


@dataclass(frozen=True)
class Protocol:
    path: str
    """Appended to a declared URL."""
    attempt: Callable[[Exchange, Request], Awaitable[Reply]]
    options: frozenset[str]
    """The optional SQL arguments that it can carry."""
    modes: tuple[Mode, ...] = ("sync",)
    """The first is the default."""
    batches: bool = False
    keeps_history: bool = False
    """Whether the server remembers a session's turns."""
    check: Callable[[Request], None] = lambda request: None
    """Raises a SetupError for what the server is known to refuse."""
    follow_up: Callable[[Request, Reply, list[bool], list[ToolCall]], Request] | None = None
    """The request that continues a reply, given a decision for each approval, and finished tool calls."""
    read: Callable[[Any], Reply] | None = None
    """Parses a stored `raw`, so that a paused call can be continued later."""
