"""What a SQL function hands to the runtime."""

import functools
import hashlib
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from aiquery.endpoints.target import Target
from aiquery.errors import SetupError
from aiquery.jsontext import to_json
from aiquery.runtime.job import Job
from aiquery.runtime.journal import Entry
from aiquery.runtime.outcome import Outcome, Row

RESULT = "_result"
"""An argument by which `ai.sql` says which result a call belongs to."""

_JSON_NULL = re.compile(rb"null(?<=[:,\[]null)")


class Result(Protocol):
    """How outcomes are stored, and how they come back as a column."""

    @property
    def type(self) -> pa.DataType: ...

    @property
    def fail_on_error(self) -> bool:
        """If so, a row that did not complete is stored as its error's text."""

    def pack(self, outcome: Outcome, job: Job) -> bytes: ...

    def unpack(self, entries: Sequence[Entry | None]) -> pa.Array: ...


@dataclass(eq=False)
class Operation:
    """A written call with its constants applied."""

    function: str
    target: Target | None
    """None where each row names its `endpoint`."""
    answer: Callable[[Job, Target, Row], Awaitable[Any]]
    """Gives a row's value, or raises a RowError."""
    result: Result
    per_row: bool
    required: tuple[str, ...]
    """A row in which one of these is NULL gives NULL, and no call."""
    options: dict[str, Any]
    """The constants that change the answer."""
    mark: str | None = None
    """How an estimate counts this call."""
    parent_span: tuple[str, str] | None = None
    """The caller's trace and span, if one was active when the call was last bound."""
    check: Callable[[Row], object] = lambda row: None
    """Raises what a row's arguments would, without calling."""

    @functools.cached_property
    def call(self) -> str:
        """Equal for operations that ask the same of a row."""
        asked = [self.function, self.target and self.target.identity, sorted(self.options.items())]
        return hashlib.blake2b(to_json(asked), digest_size=8).hexdigest()


class Call(NamedTuple):
    digest: bytes
    target: Target
    row: Row
    size: int

    @property
    def session(self) -> bytes | None:
        """Equal for the turns of one session with an agent."""
        if "sessionId" not in self.row or self.target.kind != "agent":
            return None
        return hashlib.blake2b(
            f"{self.target.identity} {self.row['sessionId']}".encode(), digest_size=16
        ).digest()


def calls_of(
    operation: Operation, rows: pa.RecordBatch, resolve: Callable[[str], Target]
) -> list[Call | None]:
    """Each row's call. Its digest covers the address, the model, the request and every option."""
    try:
        columns = [column.to_pylist(maps_as_pydicts="lossy") for column in rows.columns]
    except UnicodeDecodeError:
        raise SetupError(
            f"An argument of {operation.function} is not valid UTF-8. Read the file in its own encoding."
        ) from None
    names, required = rows.schema.names, frozenset(operation.required)
    start = hashlib.blake2b(to_json([operation.function, sorted(operation.options.items())]), digest_size=16)
    calls: list[Call | None] = []
    for values in zip(*columns, strict=True):
        row = dict(zip(names, values, strict=True))
        if None in values:
            row = {name: value for name, value in row.items() if value is not None}
        if not row.keys() >= required:
            calls.append(None)
            continue
        target = operation.target or resolve(str(row.pop("endpoint")))
        text = to_json((target.identity, row))
        digest = start.copy()
        digest.update(text)
        if _JSON_NULL.search(text):  # JSON writes NaN and infinity so too
            digest.update(repr(row).encode())
        calls.append(Call(digest.digest(), target, row, len(text)))
    return calls
