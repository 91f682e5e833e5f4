"""What runs in Spark's Python workers."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
from filelock import FileLock
from pyspark import TaskContext

from ..contract import PLACE, Host, Task, Usage
from ..pump import pump
from .calls import Source
from .relay import RelayAddress, RelayError, RelayStream

_FIRST_TURN_ROWS = 64
_CLOSED = "SetupError: The registration was closed or replaced. Build the query again."
# `monotonically_increasing_id` has the partition above these.
_ROW_NUMBER_BITS = 33


class Placement(Protocol):
    """Where a worker's rows are computed. It is pickled with the UDF."""

    def evaluate(self, usage: Usage, site: str, arguments: Iterator[Any]) -> Iterator[pa.Array]:
        """`site` is what is equal for equal calls on the same columns, a space, and what is not."""


@dataclass(frozen=True)
class OnDriver:
    address: RelayAddress

    def evaluate(self, usage: Usage, site: str, arguments: Iterator[Any]) -> Iterator[pa.Array]:
        first = next((pair for pair in arguments if len(pair) and len(pair[0])), None)
        if first is None:
            return
        if not isinstance(first, tuple):  # the optimizer no longer has our rule
            raise RelayError(_CLOSED)
        context, place = _context(), first[1][0].as_py()
        batches = (
            pa.RecordBatch.from_struct_array(rows).append_column(PLACE, places.field("row"))
            for rows, places in itertools.chain([first], arguments)
        )
        source = Source(
            execution=_execution(context),
            stream=context.getLocalProperty("sql.streaming.queryId"),
            batch=context.getLocalProperty("streaming.sql.batchId"),
            stage=context.stageId(),
            call=place["call"],
            first_copy=place["first_copy"],
            is_copy=place["is_copy"],
            is_cut=place["is_cut"],
            partition=place["row"] >> _ROW_NUMBER_BITS,
        )
        yield from pump(RelayStream(self.address, usage, source), batches)


@dataclass(frozen=True)
class OnExecutors:
    make_host: Callable[[Path], Host]

    def host(self) -> Host:
        return self.make_host(_scratch_folder())

    def evaluate(self, usage: Usage, site: str, arguments: Iterator[Any]) -> Iterator[pa.Array]:
        """A task has one worker for each call in its query. They take turns at the task's share."""
        context = _context()
        turn = FileLock(_scratch_folder() / f"aiquery-task-{context.taskAttemptId()}.lock")
        site, _, copy = site.rpartition(" ")
        reading = f"{copy} {context.taskAttemptId()}"
        task = Task(_execution(context), site=site, partition=context.partitionId(), reading=reading)
        size = _FIRST_TURN_ROWS
        for batch in map(pa.RecordBatch.from_struct_array, arguments):
            while batch.num_rows:
                with (
                    turn,
                    closing(pump(self.host().open_stream(usage, task), [batch[:size]])) as results,
                ):
                    finished = pa.concat_arrays(list(results))
                yield finished
                batch, size = batch[size:], min(4 * size, 2**20)


def _execution(context: TaskContext) -> str:
    read = context.getLocalProperty
    if batch := read("streaming.sql.batchId"):
        # The job group is the streaming query's run, so a restart is a new execution.
        return f"{read('spark.jobGroup.id')}:{batch}"
    # An RDD action has no SQL execution.
    return read("spark.sql.execution.root.id") or f"stage:{context.stageId()}"


def _context() -> TaskContext:
    context = TaskContext.get()
    assert context is not None, "this runs inside a Spark task"
    return context


def _scratch_folder() -> Path:
    """This executor's own disk, which Spark clears when the application ends."""
    return Path(os.environ.get("SPARK_LOCAL_DIRS", "").partition(",")[0] or tempfile.gettempdir())
