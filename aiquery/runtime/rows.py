"""Which of a statement's rows is this? A per-row call has to know, since engines evaluate a row again and again.

A row is told by its request and by its `number` among the statement's rows with that request. Rows that come
again are recognised by the label that `ai.sql` gives them, or else by their place.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyarrow as pa

from aiquery.endpoints.target import Target
from aiquery.errors import SetupError
from aiquery.runtime.numbers import Numbers
from aiquery.runtime.operation import RESULT, Call, Operation, calls_of
from aiquery.udfs import LABEL, PLACE, Task

_THE_WAY_OUT = "Run the query through ai.sql, or give the call a rowKey."


def cannot_tell(reason: str) -> SetupError:
    return SetupError(f"Cannot tell which row a request belongs to: {reason} {_THE_WAY_OUT}")


class Batch(NamedTuple):
    """Some rows of one call, as the engine hands them over."""

    task: Task
    calls: Sequence[Call | None]
    labels: Sequence[int] | None
    places: Sequence[int] | None
    is_last: bool


def batch_of(
    operation: Operation, task: Task, rows: pa.RecordBatch, last: bool, resolve: Callable[[str], Target]
) -> Batch:
    """Separates the columns that say which rows these are from those that say what is asked."""
    names = rows.schema.names
    if RESULT in names and len(rows):
        task = dataclasses.replace(task, result=rows[RESULT][0].as_py())
    labels, places = (
        rows[name].fill_null(0).to_pylist() if operation.per_row and name in names else None
        for name in (LABEL, PLACE)
    )
    asked = rows.select([name for name in names if name not in (RESULT, LABEL, PLACE)])
    return Batch(task, calls_of(operation, asked, resolve), labels, places, last)


class FoundRow(NamedTuple):
    call: Call
    number: int
    position: int
    """How many rows its partition had before it."""
    label: bytes | None
    """The same for this row in any statement with the same text."""


class Extent(NamedTuple):
    """How much of a partition a call has had."""

    rows: int
    is_all: bool

    def covers(self, position: int) -> bool:
        return self.is_all or position < self.rows


class KnownRows:
    """The rows that a statement has had, over all of its executions."""

    def __init__(self, numbers: Numbers) -> None:
        self.numbers = numbers
        self.extents: dict[int, dict[str, Extent]] = {}
        """By partition and site."""
        self.layout: frozenset[int] = frozenset()
        self.looks = 0
        self.is_labelled = False

    def has_layout(self, task: Task) -> bool:
        return not (self.layout and task.layout) or not self.layout.isdisjoint(task.layout)


class Look:
    """One execution's pass over a statement's rows."""

    def __init__(self, known: KnownRows) -> None:
        self._known = known
        self._seen = known.numbers.store.table()
        self._is_first = not known.looks
        self._extents_before = {partition: dict(sites) for partition, sites in known.extents.items()}
        self._positions: dict[str | None, int] = {}
        known.looks += 1

    def find(self, batch: Batch) -> list[FoundRow]:
        """The rows that have a call."""
        task, seen = batch.task, self._seen
        seen.store.count_rows(len(batch.calls))
        start = self._advance(batch)
        site, reading = f" {task.site} ".encode(), f" reading {task.reading}".encode()
        found = []
        for index, call in enumerate(batch.calls):
            if call is None:
                continue
            digest, position, label = call.digest, start + index, None
            place = b"%b%b%d" % (digest, site, batch.places[index]) if batch.places else None
            if task.doubt == "copy":
                number: int | None = self._only_row(digest)
            elif place and task.reading is None:
                if (number := seen.get(place)) is None:
                    number = seen[place] = self._recognise(digest, place, task, position, False)
            else:
                alike = b"%b row %d" % (digest, batch.labels[index]) if batch.labels else digest + site
                nth = b"%b %d:%d" % (alike, task.partition, seen.next(alike + reading))
                if (number := seen.get(nth)) is None:
                    if batch.labels or not place:
                        label = b"%b #%d" % (alike, seen.next(alike))
                    number = seen[nth] = self._recognise(
                        digest, label or place or b"", task, position, bool(label)
                    )
                if place:
                    seen[place] = number
                    if not batch.labels:  # a task that is run again may have its rows in another order
                        self._known.numbers[place] = number
            found.append(FoundRow(call, number or 0, position, label))
        return found

    def occurrences(self, batch: Batch) -> list[str]:
        """A name for each row with a call, on which processes agree without knowing each other's rows."""
        task = batch.task
        self._seen.store.count_rows(len(batch.calls))
        counters = (call.digest + str(task.reading).encode() for call in batch.calls if call)
        return [f"{task.site}:{task.partition}:{self._seen.next(counter)}" for counter in counters]

    def _advance(self, batch: Batch) -> int:
        task, known = batch.task, self._known
        known.is_labelled |= bool(batch.labels)
        known.layout = known.layout or task.layout
        start = batch.places[0] if batch.places and not task.reading else self._positions.get(task.reading, 0)
        end = self._positions[task.reading] = start + len(batch.calls)
        extents = known.extents.setdefault(task.partition, {})
        if not task.is_cut and end >= extents.get(task.site, Extent(0, False)).rows:
            extents[task.site] = Extent(end, batch.is_last)
        return start

    def _only_row(self, digest: bytes) -> int:
        if self._known.numbers.get(digest) != 1:
            raise cannot_tell(
                "the query evaluates one call in two places, which get different rows, and its requests are "
                "equal or random."
            )
        return 0

    def _recognise(self, digest: bytes, name: bytes, task: Task, position: int, is_label: bool) -> int:
        """The number of a row that this look has not had yet. An earlier one may have."""
        known = self._known.numbers
        number = known.get(name)
        if number is not None and self._take(digest, number):
            return number
        if not self._is_first and (number is not None or self._has_moved(task, position)):
            count, unclaimed = known.get(digest) or 0, self._take_any(digest)
            if not is_label and (number is not None or (unclaimed is not None and count > 1)):
                raise cannot_tell(
                    "the rows come in another order than when this result was last read, and some have equal "
                    "requests."
                )
            if task.reads_clock and not count and self._was_read(task, position):
                raise SetupError(
                    "This DataFrame reads the clock, and its requests differ from when it was last read, so its "
                    "rows would be sent twice. Put the time in as a literal, or cache() the DataFrame."
                )
            if unclaimed is not None:
                known[name] = unclaimed
                return unclaimed
        if task.doubt == "unknown" and known.get(digest):
            raise cannot_tell("the query has several calls that may be one, and a request has come twice.")
        number = known[name] = known.next(digest)
        self._take(digest, number)
        return number

    def _has_moved(self, task: Task, position: int) -> bool:
        return not self._known.has_layout(task) or self._was_read(task, position)

    def _was_read(self, task: Task, position: int) -> bool:
        """Whether an earlier look would have had a row at this position."""
        extent = self._extents_before.get(task.partition, {}).get(task.site)
        return extent is not None and extent.covers(position)

    def _take(self, digest: bytes, number: int) -> bool:
        """Whether no other row of this look has that number."""
        return self._is_first or not self._seen.next(b"%b taken %d" % (digest, number))

    def _take_any(self, digest: bytes) -> int | None:
        tried, count = digest + b" tried", self._known.numbers.get(digest) or 0
        while (self._seen.get(tried) or 0) < count:
            if self._take(digest, number := self._seen.next(tried)):
                return number
        return None
