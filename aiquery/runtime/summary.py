"""What one execution of a statement took, for its closing line."""

from dataclasses import dataclass

from aiquery.endpoints.prices import dollars
from aiquery.runtime.outcome import CallRecord


@dataclass(eq=False)
class Summary:
    rows: int = 0
    started: int = 0
    """Rows that got a job of their own."""
    reused: int = 0
    """Rows whose answers were stored before."""
    calls: int = 0
    failed: int = 0
    tokens: int = 0
    cost: float | None = None
    unpriced: int = 0
    is_news: bool = False
    """Whether there is more to say than was said. Reading a result again is no news."""

    def add(self, call: CallRecord, has_failed: bool) -> None:
        self.is_news = True
        self.calls += call.calls
        self.failed += has_failed
        self.tokens += (call.input_tokens or 0) + (call.output_tokens or 0)
        self.unpriced += call.unpriced
        if call.priced is not None:
            self.cost = (self.cost or 0) + call.priced

    def __str__(self) -> str:
        shared = self.rows - self.started - self.reused
        cost = dollars(self.cost or 0)
        if self.unpriced:
            cost = (
                "cost unknown"
                if self.cost is None
                else f"{cost}, and {_counted(self.unpriced, 'call')} of unknown cost"
            )
        line = (
            f"{_counted(self.rows, 'row')}: {_counted(self.calls, 'call')}, {shared:,} shared, {self.reused:,} reused, "
            f"{self.failed:,} failed, {self.tokens:,} tokens, {cost}."
        )
        return line + " Equal requests share a call, unless temperature is above 0." * bool(shared)


def _counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'' if count == 1 else 's'}"
