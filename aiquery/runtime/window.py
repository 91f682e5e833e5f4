"""A sliding window over a stream of rows."""

import itertools
import time
from collections import deque
from typing import TYPE_CHECKING

import pyarrow as pa

from aiquery.runtime.journal import Entry
from aiquery.runtime.operation import Operation
from aiquery.runtime.rows import Batch
from aiquery.runtime.statements import Claim
from aiquery.udfs import Task

if TYPE_CHECKING:
    from aiquery.runtime.runtime import Runtime

# How long a consumer may go without a heartbeat, through which it can stop us.
_HEARTBEAT_SECONDS = 0.1
# Results leave in order, so rows behind a slow one pile up. Only their keys are in memory. How many
# may do so grows with the rows delivered, so that a LIMIT does not pay for a long read-ahead.
_WINDOWS_AHEAD_AT_FIRST = 8
_AHEAD_PER_ROW_DELIVERED = 16
_MOST_AHEAD = 50_000
_MOST_IN_ONE_DELIVERY = 2048
_BYTES_IN_ONE_DELIVERY = 16 * 2**20
_ROWS_A_READ = 128


class Window:
    """Implements `udfs.Stream`."""

    def __init__(self, runtime: "Runtime", operation: Operation, task: Task) -> None:
        self._runtime = runtime
        self._operation = operation
        self._task = task
        self._keys: deque[bytes | None] = deque()
        self._ready = 0
        self._delivered = 0
        self._opened = self._last_delivery = time.monotonic()
        self._claim: Claim = runtime.loop.call(runtime.statements.claim, task, operation, self)

    def exchange(self, rows: pa.RecordBatch | None, last: bool) -> tuple[pa.Array, int]:
        batch = None if rows is None else self._runtime.batch(self._operation, self._task, rows, last)
        entries, room = self._runtime.wait(self._advance(batch, last))
        if entries:
            self._runtime.tracer.flush()
        return self._operation.result.unpack(entries), room

    def close(self) -> None:
        def give_up() -> None:
            self._claim.closed = True
            self._claim.execution.claims.pop((self, self._claim.statement), None)

        self._runtime.loop.post(give_up)

    async def _advance(self, batch: Batch | None, last: bool) -> tuple[list[Entry | None], int]:
        runtime, claim = self._runtime, self._claim
        runtime.statements.execution(self._task.execution)
        await runtime.raise_if_stopped(claim)
        if batch:
            self._keys += await runtime.start(claim, batch)
        await claim.until(lambda: self._worth_a_turn(last), _HEARTBEAT_SECONDS)
        await runtime.raise_if_stopped(claim)

        self._count_ready()
        entries = []
        if self._ready and self._may_deliver(last):
            count = self._ready if runtime.tracer.enabled else min(self._ready, _MOST_IN_ONE_DELIVERY)
            entries = self._take(count)
            self._ready -= len(entries)
            self._delivered += len(entries)
            if len(entries) == count:
                self._last_delivery = time.monotonic()
        return entries, self._room()

    def _take(self, most: int) -> list[Entry | None]:
        entries: list[Entry | None] = []
        size = 0
        while len(entries) < most and size < _BYTES_IN_ONE_DELIVERY:
            keys = [self._keys.popleft() for _ in range(min(most - len(entries), _ROWS_A_READ))]
            entries += (read := self._runtime.results(self._claim, keys))
            size += sum(len(entry.value) for entry in read if entry)
        return entries

    def _worth_a_turn(self, last: bool) -> bool:
        if not self._claim.unfinished:
            return True
        if last or not self._runtime.room(self._claim):
            return False
        self._count_ready()
        return self._room() > 0

    def _count_ready(self) -> None:
        for key in itertools.islice(self._keys, self._ready, None):
            if self._runtime.scheduler.is_running(self._claim, key):
                break
            self._ready += 1

    def _room(self) -> int:
        earned = min(_AHEAD_PER_ROW_DELIVERED * (self._delivered + self._ready), _MOST_AHEAD)
        ahead = _WINDOWS_AHEAD_AT_FIRST * self._runtime.window_size(self._claim) + earned
        ahead += self._claim.behind_in_session
        # Rows that are stored or shared cost no call, so they may come faster than the window's size.
        unpaid = 0 if self._claim.unfinished else min(self._delivered // 4, _MOST_IN_ONE_DELIVERY)
        return max(0, min(max(self._runtime.room(self._claim), unpaid), ahead - len(self._keys)))

    def _may_deliver(self, last: bool) -> bool:
        """Spans are made readable before their results leave. Ever longer waits keep the files few."""
        if not self._runtime.tracer.enabled or self._ready >= 4 * _MOST_IN_ONE_DELIVERY:
            return True
        now = time.monotonic()
        ended = last and self._ready == len(self._keys)
        return ended or now - self._last_delivery >= min((now - self._opened) / 3, 60)
