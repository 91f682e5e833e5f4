"""Tells a new row from another evaluation of the same row.

DuckDB evaluates a volatile function again for each use, as in `unnest(f(x))` or `WHERE f(x) ... SELECT f(x)`, and
gives it no row identity. There are three clues:

- Each place where the binder met a call is a *site*. Copies that it made share that, and differ in their *instance*.
- A stable UDF hands out a fresh *token* for each row. Equal calls in one projection share it, because DuckDB
  computes a common stable expression once.
- The query says whether two sites are one call that is written twice: see `written.py`.
"""

import dataclasses
import itertools
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence

import pyarrow as pa

from ..contract import LABEL, PLACE, Host, Task, Usage
from .written import Relation, Written, relation_of

_FULL_VECTOR = 2048


class Tokens:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._next = 0

    def take(self, count: int) -> range:
        with self._lock:
            self._next += count
            return range(self._next - count, self._next)


@dataclasses.dataclass(frozen=True)
class Evaluation:
    """One copy of a call, in one query."""

    query: int
    site: str
    instance: int


@dataclasses.dataclass
class _Vector:
    """The rows that a thread has just had."""

    site: str
    token: int
    checksum: int
    task: Task
    places: range
    instances: set[int] = dataclasses.field(default_factory=set)
    tickets: dict[Usage, pa.Array] = dataclasses.field(default_factory=dict)


class Sites:
    """The sites of one query whose calls ask the same of a row."""

    def __init__(
        self, call: str, host: Host, find: Callable[[int], Sequence[Written] | None], may_repeat: bool
    ) -> None:
        self._may_repeat = may_repeat
        self._passes = itertools.count()
        self._waiting_passes: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        self._call, self._host, self._find = call, host, find
        self._lock = threading.Lock()
        self._sites: list[str] = []
        self._relation: Relation | None = "separate"
        self._first_instances: dict[str, int] = {}
        self._places: dict[str, Tokens] = {}
        self._latest: dict[int, dict[str, _Vector]] = {}

    def meet(self, site: str) -> bool:
        """Returns whether the query's plan is needed, to tell how this site relates to the others."""
        with self._lock:
            if site not in self._sites:
                self._sites.append(site)
                self._relation = None if len(self._sites) > 1 else "separate"
            return self._relate() is None

    def submit(
        self, usage: Usage, task: Task, evaluation: Evaluation, rows: pa.RecordBatch, tokens: pa.Array
    ) -> pa.Array:
        # A copy evaluates its arguments anew, and one like `sessionId => uuid()` then differs.
        required = [p.name for p in self._host.signatures[usage.function].parameters if p.required]
        told = [name for name in usage.columns if name in required or name == LABEL]
        checksum = zlib.crc32(rows.select(told).serialize())
        with self._lock:
            vector = self._vector(task, evaluation, rows, tokens[0].as_py(), checksum)
        if usage not in vector.tickets:
            if vector.task.reading is None:
                rows = rows.append_column(PLACE, pa.array(vector.places, pa.int64()))
            elif PLACE in rows.column_names:
                rows = rows.drop_columns(PLACE)
            is_all = vector.places.start == 0 and len(rows) < _FULL_VECTOR
            vector.tickets[usage] = pa.array(self._host.submit(usage, vector.task, rows, is_all), pa.binary())
        return vector.tickets[usage]

    def _relate(self) -> Relation | None:
        if self._relation is None and (calls := self._find(len(self._sites))) is not None:
            self._relation = relation_of(calls)
        return self._relation

    def _reading(self, evaluation: Evaluation, rows: pa.RecordBatch) -> str:
        """Names the pass over a result's rows. Where a query reads a result twice, both have one instance."""
        number = next(self._passes) if self._may_repeat else 0
        if PLACE in rows.column_names and self._may_repeat:
            first = rows[PLACE][0].as_py()
            if waiting := self._waiting_passes.get((evaluation.instance, first)):
                number = waiting.pop()
            self._waiting_passes[evaluation.instance, first + len(rows)].append(number)
        return f"{evaluation.query} {evaluation.instance} {number}"

    def _vector(
        self, task: Task, evaluation: Evaluation, rows: pa.RecordBatch, token: int, checksum: int
    ) -> _Vector:
        """The vector that another copy of the call has just had, or else a new one."""
        relation, labelled = self._relate(), LABEL in rows.column_names
        latest = self._latest.setdefault(threading.get_ident(), {})
        for vector in latest.values():
            is_copy = vector.site == evaluation.site or (relation == "copies" and not labelled)
            is_same = (is_copy and vector.checksum == checksum) or (vector.token == token and not labelled)
            if is_same and len(vector.places) == len(rows) and evaluation.instance not in vector.instances:
                vector.instances.add(evaluation.instance)
                return vector

        number = 0 if relation == "copies" else self._sites.index(evaluation.site)
        site = f"{self._call} {number}"
        task = dataclasses.replace(task, site=site)
        if labelled:
            task = dataclasses.replace(task, reading=self._reading(evaluation, rows))
        elif self._first_instances.setdefault(site, evaluation.instance) != evaluation.instance:
            task = dataclasses.replace(task, doubt="copy", is_cut=True)
            return _Vector(site, token, checksum, task, range(len(rows)))
        elif self._may_repeat or relation not in ("separate", "copies"):
            task = dataclasses.replace(task, doubt="unknown")
        places = self._places.setdefault(site, Tokens()).take(len(rows))
        vector = _Vector(evaluation.site, token, checksum, task, places, {evaluation.instance})
        latest[evaluation.site] = vector
        return vector
