"""Reads the data of an evaluation, once."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from aiquery.errors import SetupError
from aiquery.evaluation.cases import retyped
from aiquery.evaluation.session import Session

# DuckDB's own batches have a million rows, however long they are.
_ROWS_A_FETCH = 256
_BYTES_A_FETCH = 8 * 2**20


def read(session: Session, data: Any) -> pa.Table:
    if isinstance(data, str):
        data = session.ai.connection.table(data)
    if hasattr(type(data), "toArrow"):
        return data.toArrow() if session.on_executors else _from_spark(session, data)
    if hasattr(type(data), "to_arrow_reader"):
        data = data.to_arrow_reader(_ROWS_A_FETCH)
    if isinstance(data, pa.RecordBatchReader):
        return session.store.table(
            schema := _without_views(data.schema), (batch.cast(schema) for batch in data)
        )
    if not hasattr(data, "__arrow_c_stream__"):
        raise SetupError(
            f"The data must be a table's name, a relation, a DataFrame or an Arrow table, "
            f"not {type(data).__name__}."
        )
    table = pa.table(data)
    return table.cast(_without_views(table.schema))


def _without_views(schema: pa.Schema) -> pa.Schema:
    """Polars gives text and bytes as views, from which Arrow can neither take nor filter rows."""
    fields = retyped(pa.struct(schema), pa.string_view(), pa.large_string())
    return pa.schema(retyped(fields, pa.binary_view(), pa.large_binary()), schema.metadata)


def _from_spark(session: Session, frame: Any) -> pa.Table:
    """The executors compute all partitions in one statement, and the driver then fetches one at a time."""
    from pyspark import StorageLevel

    def packed(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            size = max(1, _BYTES_A_FETCH * len(batch) // max(1, batch.nbytes))
            for start in range(0, len(batch), size):
                with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
                    writer.write_batch(batch.slice(start, size))
                yield pa.record_batch({"batch": [sink.getvalue().to_pybytes()]})

    schema = frame.limit(0).toArrow().schema
    # `mapInArrow` reads a dot in a column's name as a field.
    plain = frame.toDF(*(f"c{i}" for i in range(len(schema))))
    kept = plain.mapInArrow(packed, "batch BINARY").localCheckpoint(storageLevel=StorageLevel.DISK_ONLY)
    # With `toLocalIterator`, the JVM runs out of memory once the table is about as large as its heap.
    rows = kept.rdd
    partitions = (rows.context.runJob(rows, list, [number]) for number in range(rows.getNumPartitions()))
    batches = (pa.ipc.open_stream(row.batch).read_next_batch() for part in partitions for row in part)
    return session.store.table(schema, (batch.rename_columns(schema.names).cast(schema) for batch in batches))
