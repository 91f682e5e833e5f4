"""Spark's DataFrames: their guard, and a way to read one that is larger than the driver's memory."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyspark import StorageLevel

from ..results import GuardedClasses

_BYTES_A_FETCH = 8 * 2**20
_CLASSES = ("DataFrame", "DataFrameWriter", "DataFrameWriterV2", "GroupedData")

guarded = GuardedClasses(("pyspark",), {name: {} for name in _CLASSES}).guarded


def fetch_by_partition(frame: Any) -> pa.RecordBatchReader:
    """The executors compute all partitions in one statement, and the driver then fetches one at a time."""

    def packed(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            size = max(1, _BYTES_A_FETCH * len(batch) // max(1, batch.nbytes))
            for start in range(0, len(batch), size):
                with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
                    writer.write_batch(batch.slice(start, size))
                yield pa.record_batch({"batch": [sink.getvalue().to_pybytes()]})

    schema = frame.limit(0).toArrow().schema
    kept = numbered_columns(frame).mapInArrow(packed, "batch BINARY")
    # With `toLocalIterator`, the JVM runs out of memory once the table is about as large as its heap.
    rows = kept.localCheckpoint(storageLevel=StorageLevel.DISK_ONLY).rdd
    partitions = (rows.context.runJob(rows, list, [number]) for number in range(rows.getNumPartitions()))
    batches = (pa.ipc.open_stream(row.batch).read_next_batch() for part in partitions for row in part)
    named = (batch.rename_columns(schema.names).cast(schema) for batch in batches)
    return pa.RecordBatchReader.from_batches(schema, named)


def numbered_columns(frame: Any) -> Any:
    """A writer refuses a name that comes twice, and `mapInArrow` reads a dot in one as a field."""
    return frame.toDF(*(f"c{number}" for number in range(len(frame.columns))))
