"""How a call ended, and what it took."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from aiquery.endpoints.target import Target
from aiquery.errors import RowError
from aiquery.protocols.messages import Reply
from aiquery.runtime.journal import Status

Row = dict[str, Any]
"""A row's arguments by name, without those that are NULL."""


class Paused(RowError):
    """The agent waits for an approval. The row is `interrupted`, and a resumed run leaves it so."""


class Outcome(NamedTuple):
    status: Status
    value: Any = None
    error: str | None = None

    @property
    def shown_status(self) -> Status:
        """Only the journal tells an unfinished call from a failed one."""
        return "failed" if self.status == "unfinished" else self.status


@dataclass(eq=False)
class CallRecord:
    """What spans and `ai_invoke` report of a call."""

    function: str
    target: Target
    row: Row
    run_name: str
    reply: Reply | None = None
    """The latest, even one that was no value."""
    started_ns: int | None = None
    """When the call first got a slot."""
    attempts: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int = 0
    calls: int = 0
    """Its requests that got a reply or whose outcome is unknown, besides those from the journal."""
    priced: float | None = None
    """The cost of those that have one."""
    unpriced: int = 0

    @property
    def cost(self) -> float | None:
        return None if self.unpriced else self.priced

    def add_reply(self, reply: Reply) -> None:
        self.reply = reply
        self.calls += 1
        self.cached_tokens += reply.cached_tokens
        if reply.input_tokens is not None:
            self.input_tokens = (self.input_tokens or 0) + reply.input_tokens
        if reply.output_tokens is not None:
            self.output_tokens = (self.output_tokens or 0) + reply.output_tokens
        if reply.cost is None:
            self.unpriced += 1
        else:
            self.priced = (self.priced or 0) + reply.cost
