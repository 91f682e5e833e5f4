"""Keeps an evaluation's large tables on disk, as Arrow tables that are mapped from nameless files."""

import contextlib
import itertools
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aiquery.errors import disk_errors
from aiquery.folders import make_private

ROWS_A_BATCH = 2048
_BYTES_A_BATCH = 8 * 2**20
_ROWS_A_WRITE = 8 * ROWS_A_BATCH


class Spill:
    """Writes and reads such tables. A file is freed with the last table that uses it, even after a crash."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._maps: list[mmap.mmap] = []

    def table(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> pa.Table:
        return self.tables(schema, 1, ([batch] for batch in batches))[0]

    def tables(self, schema: pa.Schema, count: int, steps: Iterable[list[pa.RecordBatch]]) -> list[pa.Table]:
        """Write `count` tables side by side: each step has the next batch of each. Small ones stay in memory."""
        writes = _gathered(steps)
        first = list(itertools.islice(writes, 2))
        if len(first) < 2:
            return [pa.Table.from_batches([step[i] for step in first], schema) for i in range(count)]
        doing = f"keep the evaluation's rows in {self._folder or tempfile.gettempdir()}"
        with contextlib.ExitStack() as stack:
            with disk_errors(doing):
                if self._folder:
                    make_private(self._folder)
                files = [
                    stack.enter_context(tempfile.TemporaryFile(buffering=0, dir=self._folder))
                    for _ in range(count)
                ]
            writers = [pa.ipc.new_stream(file, schema) for file in files]
            for step in itertools.chain(first, writes):
                with disk_errors(doing):
                    for writer, batch in zip(writers, step, strict=True):
                        writer.write_batch(batch)
            return list(map(self._mapped, files))

    def batches(self, table: pa.Table) -> Iterator[pa.RecordBatch]:
        """The way to read a whole table: only the batch in hand stays in memory."""
        for chunk in table.to_batches():
            size = min(ROWS_A_BATCH, max(1, _BYTES_A_BATCH * len(chunk) // max(1, chunk.nbytes)))
            for start in range(0, len(chunk), size):
                yield chunk.slice(start, size)
            self._release()

    def compute(self, table: pa.Table, function: Callable[[pa.RecordBatch], pa.Array]) -> pa.ChunkedArray:
        """Apply `function` a batch at a time. Even a narrow column, read at once, loads the pages around it."""
        return pa.chunked_array(list(map(function, self.batches(table))))

    def take(self, table: pa.Table, positions: NDArray[np.intp]) -> pa.Table:
        """As `Table.take`, which would first copy each whole column into one array, of 2 GB at most."""
        ranks = np.argsort(positions)
        ordered, start, pieces = positions[ranks], 0, []
        for batch in self.batches(table):
            low, high = np.searchsorted(ordered, [start, start + len(batch)])
            pieces.append(batch.take(ordered[low:high] - start))
            start += len(batch)
        return _rearranged(pa.Table.from_batches(pieces, table.schema), np.argsort(ranks))

    def _mapped(self, file: IO[bytes]) -> pa.Table:
        self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        reader, batches = pa.ipc.open_stream(pa.py_buffer(self._maps[-1])), []
        for batch in reader:
            batches.append(batch)
            self._release()
        return pa.Table.from_batches(batches, reader.schema)

    def _release(self) -> None:
        """Pages that have been read count as this process's memory until it hands them back."""
        for mapped in self._maps if hasattr(mmap, "MADV_DONTNEED") else ():
            mapped.madvise(mmap.MADV_DONTNEED)


def _gathered(steps: Iterable[list[pa.RecordBatch]]) -> Iterator[list[pa.RecordBatch]]:
    """Joins small batches, since each batch of a mapped table takes some memory."""
    waiting, rows, size = [], 0, 0
    for step in steps:
        waiting.append(step)
        rows, size = rows + len(step[0]), size + sum(batch.nbytes for batch in step)
        if rows >= _ROWS_A_WRITE or size >= _BYTES_A_BATCH:
            yield list(map(pa.concat_batches, zip(*waiting, strict=True))) if len(waiting) > 1 else step
            waiting, rows, size = [], 0, 0
    if waiting:
        yield list(map(pa.concat_batches, zip(*waiting, strict=True)))


def _rearranged(table: pa.Table, order: NDArray[np.intp]) -> pa.Table:
    """The rows in this order, about 256 MB at a time."""
    parts = []
    for part in np.array_split(order, 1 + table.nbytes // 2**28):
        wanted = np.zeros(len(table), bool)
        wanted[part] = True
        parts.append(table.filter(wanted).take(np.argsort(np.argsort(part))))
    return pa.concat_tables(parts)
