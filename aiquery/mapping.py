"""`ai.map`: Arrow data through one sliding window, without an engine."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from aiquery import udfs
from aiquery.errors import SetupError, excerpt
from aiquery.runtime.runtime import Runtime
from aiquery.runtime.stream import with_answers

_ROWS_A_BATCH = 2048


def mapped(runtime: Runtime, data: Any, output: str, given: Mapping[str, Any]) -> pa.RecordBatchReader:
    """`given` holds the arguments of `ai_query`, by name."""
    reader = _reader(data)
    if output in reader.schema.names:
        raise SetupError(f"The data has a column '{output}' already. Name the new one with output=...")
    try:
        arguments = runtime.signatures["ai_query"].match(
            (), ((k, v) for k, v in given.items() if v is not None)
        )
        constants = json.dumps({p.name: value for p, value in arguments.items() if p.constant})
        columns = {p.name: _column(p.name, v, reader.schema) for p, v in arguments.items() if not p.constant}
    except (udfs.UsageError, TypeError, pa.ArrowException) as error:
        raise SetupError(f"Bad argument to ai.map: {error}") from None
    usage = udfs.Usage("ai_query", constants, tuple(columns))
    binding, statements = runtime.bind(usage), runtime.statements
    schema = reader.schema.append(pa.field(output, binding.result_type))
    name = runtime.loop.call(statements.add_result, f"map {usage} {columns}", statements.open_block)

    def answered() -> Iterator[pa.RecordBatch]:
        is_labelled = binding.per_row and bool(statements.open_block or statements.result(name).is_pinned)
        stream = runtime.open_stream(usage, udfs.Task(f"map {name}", name, reading="once"))
        for rows, answers in with_answers(
            stream, _slices(reader), lambda rows: _arguments(rows, columns, is_labelled)
        ):
            yield pa.record_batch([*rows.columns, answers], schema=schema)
        runtime.sum_up()

    return pa.RecordBatchReader.from_batches(schema, answered())


def _reader(data: Any) -> pa.RecordBatchReader:
    if hasattr(data, "to_arrow_reader"):  # a DuckDB relation, whose own batches have a million rows
        return data.to_arrow_reader(_ROWS_A_BATCH)
    if hasattr(data, "scanner"):  # a pyarrow dataset
        return data.scanner(batch_size=_ROWS_A_BATCH).to_reader()
    if hasattr(data, "collect_batches"):  # a Polars LazyFrame
        data = data.collect_batches(chunk_size=_ROWS_A_BATCH)
    if not hasattr(data, "__arrow_c_stream__"):
        raise SetupError(
            f"ai.map takes Arrow data, such as a table, a frame or a relation, not {type(data).__name__}. "
            "Convert it with pyarrow.table(...)."
        )
    return data if isinstance(data, pa.RecordBatchReader) else pa.RecordBatchReader.from_stream(data)


def _slices(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    for batch in reader:
        for start in range(0, len(batch), _ROWS_A_BATCH):
            yield batch.slice(start, _ROWS_A_BATCH)


def _column(option: str, value: Any, schema: pa.Schema) -> str | pa.Scalar:
    if not isinstance(value, str):
        return value if isinstance(value, pa.Scalar) else pa.scalar(value)
    if schema.names.count(value) != 1:
        raise SetupError(
            f"{option}={excerpt(value, 80)!r} has to name one of the columns {excerpt(schema.names)}. "
            "For a fixed text, pass pyarrow.scalar(text)."
        )
    return value


def _arguments(
    batch: pa.RecordBatch, columns: Mapping[str, str | pa.Scalar], is_labelled: bool
) -> pa.RecordBatch:
    """By their labels, a run tells the same data from other data that has the same requests."""
    arguments = {
        name: batch[c] if isinstance(c, str) else pa.repeat(c, len(batch)) for name, c in columns.items()
    }
    if is_labelled:
        label = int.from_bytes(hashlib.blake2b(batch.serialize(), digest_size=7).digest())
        arguments[udfs.LABEL] = pa.repeat(label, len(batch))
    return pa.record_batch(arguments)
