"""What an engine adapter needs from whoever computes the functions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

import pyarrow as pa

T = TypeVar("T")

PLACE = "_place"
"""An argument that numbers the rows of a site. An engine may add it by itself."""
LABEL = "_row"
"""An argument that says which row this is, and of which site. The engine then need not tell."""


class UsageError(ValueError):
    """A function or an engine is used in a way that cannot work."""


@dataclass(frozen=True)
class Parameter:
    name: str
    required: bool = False
    constant: bool = False


@dataclass(frozen=True)
class Signature:
    """A function's name and parameters. `plain_type` is its type where arguments cannot decide it."""

    name: str
    parameters: tuple[Parameter, ...]
    plain_type: pa.DataType

    def match(self, positional: Sequence[T], named: Iterable[tuple[str, T]]) -> dict[Parameter, T]:
        """Pair arguments with parameters, in the order of the parameters. Names match in any case."""
        if len(positional) > len(self.parameters):
            raise UsageError(f"{self.name} takes at most {len(self.parameters)} arguments.")
        matched = dict(zip(self.parameters, positional, strict=False))
        by_name = {parameter.name.lower(): parameter for parameter in self.parameters}
        for name, value in named:
            parameter = by_name.get(name.lower())
            if parameter is None:
                known = ", ".join(p.name for p in self.parameters if not p.name.startswith("_"))
                raise UsageError(f"{self.name} has no argument '{name}'. It takes: {known}.")
            if parameter in matched:
                raise UsageError(f"{self.name} got '{parameter.name}' twice. Pass it once.")
            matched[parameter] = value
        for parameter in self.parameters:
            if parameter.required and parameter not in matched:
                raise UsageError(f"{self.name} needs the argument '{parameter.name}'.")
        return {parameter: matched[parameter] for parameter in self.parameters if parameter in matched}

    def not_constant(self, name: str) -> UsageError:
        return UsageError(
            f"The argument '{name}' of {self.name} must be a constant, but it depends on the row. "
            "Pass a literal or a parameter."
        )


@dataclass(frozen=True)
class Usage:
    """A call as it is written: its constant arguments as a JSON object, and the names of the others."""

    function: str
    constants: str
    columns: tuple[str, ...]


@dataclass(frozen=True)
class Binding:
    """What the constants decide. A `per_row` call is volatile to the engine."""

    result_type: pa.DataType
    per_row: bool
    call: str = ""
    """Equal for usages that ask the same of a row, and so may be one call that is written twice."""


@dataclass(frozen=True)
class Task:
    """Where some rows come from. Only `execution` and `result` matter to a call that is not per row."""

    execution: str
    """One run of a query by the engine. It is stopped as a whole."""
    result: str | None = None
    """The same whenever the engine runs one DataFrame, or one query in several steps."""
    query: str = ""
    """Which of the execution's queries this is, where it has several."""
    text: str | None = None
    """The SQL, if it is known and has no parameters."""
    series: str = ""
    """A name for these rows that outlasts the process, as a stream's micro-batch has."""
    site: str = ""
    """One call of the query, however often that is written or evaluated."""
    partition: int = 0
    reading: str | None = None
    """One pass over the partition. Its n-th equal row is the same row in each. If None, `PLACE` tells the row."""
    layout: frozenset[int] = frozenset()
    """How many partitions there are. If that changes, rows are in other places."""
    is_cut: bool = False
    """Whether a limit or a filter may have kept some of the partition's rows from the call."""
    reads_clock: bool = False
    """If so, a row may have another request whenever the query runs."""
    doubt: Literal["copy", "unknown"] | None = None
    """A `copy` gets some of the rows that the site has had. If `unknown`, an equal request may be any row."""


class Stream(Protocol):
    """A sliding window: rows go in, and results come out in the same order."""

    def exchange(self, rows: pa.RecordBatch | None, last: bool) -> tuple[pa.Array, int]:
        """Take rows, wait a moment at most, and return the ready results and how many rows would fit."""

    def close(self) -> None:
        """Give up the rows that have not started."""


class Host(Protocol):
    """Computes the functions. Engines call it from any thread."""

    @property
    def signatures(self) -> Mapping[str, Signature]: ...

    def bind(self, usage: Usage) -> Binding: ...

    def submit(self, usage: Usage, task: Task, rows: pa.RecordBatch, last: bool) -> list[bytes | None]:
        """Start the rows' calls and return a ticket for each. `last` is a guess that no rows will follow."""

    def collect(self, usage: Usage, execution: str, tickets: Sequence[bytes | None]) -> pa.Array:
        """Wait for the tickets' results."""

    def open_stream(self, usage: Usage, task: Task) -> Stream: ...

    def cancel(self, execution: str | None = None) -> None:
        """Stop one execution, even one that has submitted nothing yet, or else all that have."""
