"""Reads the data of an evaluation, once."""

from typing import Any

import pyarrow as pa

from aiquery.errors import SetupError
from aiquery.evaluation.cases import retyped
from aiquery.evaluation.runner import Runner
from aiquery.udfs import read_batches


def read(runner: Runner, data: Any) -> pa.Table:
    if isinstance(data, str):
        data = runner.engine.table(data)
    data = read_batches(data, at_once=runner.on_executors) or data
    if isinstance(data, pa.RecordBatchReader):
        schema = _without_views(data.schema)
        return runner.spill.table(schema, (batch.cast(schema) for batch in data))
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
