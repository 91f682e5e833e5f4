"""What a protocol declares, and what it may use to reach its server."""

import typing
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from aiquery.errors import AiQueryError
from aiquery.jsontext import Json
from aiquery.protocols import failures
from aiquery.protocols.messages import Event, Reply, Request, ToolCall
from aiquery.protocols.quirks import Quirks
from aiquery.settings import Kind, Mode


class Exchange(typing.Protocol):
    """One call's line to its endpoint. It lasts through all of the call's attempts."""

    model: str | None
    mode: Mode
    is_agent: bool
    quirks: Quirks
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


class Dialect(typing.Protocol):
    """How a protocol writes a conversation with tools. What it is given is in the Responses API's form."""

    def tool(self, declaration: Json) -> Json: ...

    def message(self, message: Json) -> Json: ...

    def remark(self, reply: Reply) -> str:
        """What the model said beside its tool calls."""

    def turn(self, calls: list[ToolCall], reply: Reply | None = None) -> list[Json]:
        """Calls and their outputs. What else is in `reply` goes back too, as reasoning models require."""


@dataclass(frozen=True)
class Protocol:
    name: str
    path: str
    """Appended to a declared URL."""
    attempt: Callable[[Exchange, Request], Awaitable[Reply]]
    options: frozenset[str] = frozenset()
    """The optional SQL arguments that it can carry."""
    modes: tuple[Mode, ...] = ("sync",)
    """The first is the default."""
    takes: Literal["messages", "texts", "features"] = "messages"
    """Texts give vectors, and features give predictions. Both go in `Request.records`, many rows at once."""
    kind: Kind | None = None
    """That of an endpoint which declares none. If None, it is a model where it names one, and else an agent."""
    span_type: str = "CHAT_MODEL"
    """That of a call to a model."""
    failure_of: Callable[[int, str, str | None], AiQueryError] = failures.of_call
    """What an error status means, given the reply's text and its `Retry-After`."""
    failure_under_200: Callable[[Any, bool], AiQueryError | None] = failures.under_200
    """The same for a body that reports a failure, given whether it is an agent's."""
    dialect: Dialect | None = None
    """Without one, our own agent loop cannot drive the model."""
    quirks: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `Quirks` that hold for each of its servers."""
    hosts_tools: bool = False
    """Whether the server runs the Supervisor API's hosted tools."""
    takes_any_struct: bool = False
    """Whether a STRUCT without messages is a request."""
    keeps_history: bool = False
    """Whether the server remembers a session's turns."""
    check: Callable[[Request], None] = lambda request: None
    """Raises a SetupError for what the server is known to refuse."""
    follow_up: Callable[[Request, Reply, list[bool], list[ToolCall]], Request] | None = None
    """The request that continues a reply, given a decision for each approval, and finished tool calls."""
    read: Callable[[Any], Reply] | None = None
    """Parses a stored `raw`, so that a paused call can be continued later."""
