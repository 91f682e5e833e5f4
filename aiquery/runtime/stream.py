"""Rows go in as the window has room for them, and their results come out in the same order."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing

import pyarrow as pa

from aiquery import udfs
from aiquery.runtime.journal import Entry
from aiquery.runtime.rows import Batch, batch_of
from aiquery.runtime.services import Services
from aiquery.runtime.window import Window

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
_MOST_HELD_BYTES = 128 * 2**20


class Stream:
    """Implements `udfs.Stream`."""

    def __init__(self, services: Services, window: Window, task: udfs.Task) -> None:
        self._services, self._window, self._task = services, window, task
        self._claim = window.claim
        self._keys: deque[bytes | None] = deque()
        self._ready = self._delivered = 0
        self._opened = self._last_delivery = time.monotonic()

    def exchange(self, rows: pa.RecordBatch | None, last: bool) -> tuple[pa.Array, int]:
        services, operation = self._services, self._claim.operation
        batch = None if rows is None else batch_of(operation, self._task, rows, last, services.resolve)
        entries, room = services.wait(self._advance(batch, last))
        if entries:
            services.tracer.flush()
        return operation.result.unpack(entries), room

    def close(self) -> None:
        self._services.loop.post(self._claim.withdraw)

    async def _advance(self, batch: Batch | None, last: bool) -> tuple[list[Entry | None], int]:
        self._window.touch(self._task.execution)
        await self._window.raise_if_stopped()
        if batch:
            self._keys += await self._window.start(batch)
        await self._claim.until(lambda: self._worth_a_turn(last), _HEARTBEAT_SECONDS)
        await self._window.raise_if_stopped()

        self._count_ready()
        entries = []
        if self._ready and self._may_deliver(last):
            count = self._ready if self._services.tracer.enabled else min(self._ready, _MOST_IN_ONE_DELIVERY)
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
            entries += (read := self._window.results(keys))
            size += sum(len(entry.value) for entry in read if entry)
        return entries

    def _worth_a_turn(self, last: bool) -> bool:
        if not self._claim.unfinished:
            return True
        if last or not self._window.room():
            return False
        self._count_ready()
        return self._room() > 0

    def _count_ready(self) -> None:
        for key in itertools.islice(self._keys, self._ready, None):
            if self._window.is_running(key):
                break
            self._ready += 1

    def _room(self) -> int:
        earned = min(_AHEAD_PER_ROW_DELIVERED * (self._delivered + self._ready), _MOST_AHEAD)
        ahead = _WINDOWS_AHEAD_AT_FIRST * self._window.size() + earned
        ahead += self._claim.waiting
        # Rows that are stored or shared cost no call, so they may come faster than the window's size.
        unpaid = 0 if self._claim.unfinished else min(self._delivered // 4, _MOST_IN_ONE_DELIVERY)
        return max(0, min(max(self._window.room(), unpaid), ahead - len(self._keys)))

    def _may_deliver(self, last: bool) -> bool:
        """Spans are made readable before their results leave. Ever longer waits keep the files few."""
        if not self._services.tracer.enabled or self._ready >= 4 * _MOST_IN_ONE_DELIVERY:
            return True
        now = time.monotonic()
        ended = last and self._ready == len(self._keys)
        return ended or now - self._last_delivery >= min((now - self._opened) / 3, 60)


def with_answers(
    stream: udfs.Stream,
    batches: Iterable[pa.RecordBatch],
    arguments: Callable[[pa.RecordBatch], pa.RecordBatch] = lambda batch: batch,
    whole: bool = False,
) -> Iterator[tuple[pa.RecordBatch, pa.Array]]:
    """Send each batch's `arguments` through the stream, and yield its rows beside their answers, in order.

    Rows come as soon as they are answered, unless each batch is wanted `whole`. No batch may be empty.
    Open the stream with `Runtime.open_stream`. It is closed at the end, and gives up what has not started.
    """
    held = _HoldingStream(stream)
    ready: list[pa.Array] = []
    with closing(udfs.pump(held, (arguments(held.hold(batch)) for batch in batches))) as results:
        for answers in filter(len, results):
            ready.append(answers)
            while ready and not (whole and sum(map(len, ready)) < len(held.batches[0])):
                answers = pa.concat_arrays(ready) if len(ready) > 1 else ready[0]
                rows = held.take(len(answers))
                yield rows, answers[: len(rows)]
                ready = [answers[len(rows) :]] if len(answers) > len(rows) else []


class _HoldingStream:
    """A stream that holds the rows whose answers are owed, and takes no more once they fill the memory."""

    def __init__(self, stream: udfs.Stream) -> None:
        self._stream = stream
        self.batches: deque[pa.RecordBatch] = deque()
        self._full = False
        self.close = stream.close

    def hold(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        self.batches.append(batch)
        return batch

    def take(self, most: int) -> pa.RecordBatch:
        first = self.batches.popleft()
        if most < len(first):
            self.batches.appendleft(first[most:])
        return first[:most]

    def exchange(self, rows: pa.RecordBatch | None, last: bool) -> tuple[pa.Array, int]:
        results, room = self._stream.exchange(rows, last or self._full)
        # The newest batch may be unsent. With no other, nothing is owed, and waiting would never end.
        self._full = len(self.batches) > 2 and sum(b.nbytes for b in self.batches) > _MOST_HELD_BYTES
        return results, 0 if self._full else room
