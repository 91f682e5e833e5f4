"""Builds Spark UDFs through PySpark's public interface."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyspark.sql import functions
from pyspark.sql.pandas.types import from_arrow_type

from ..contract import Binding, Signature, Usage, UsageError
from .worker import OnExecutors, Placement


def typed_udf(placement: Placement, usage: Usage, binding: Binding, site: str) -> Any:
    """A UDF for one call. Its argument is a struct of the call's columns. `RowNumbers.java` adds a second."""

    def evaluate(rows: Iterator[pa.Array]) -> Iterator[pa.Array]:
        return placement.evaluate(usage, site, rows)

    evaluate.__name__ = usage.function
    udf = _arrow_udf(evaluate, binding.result_type)
    return udf.asNondeterministic() if binding.per_row else udf


def plain_udf(placement: OnExecutors, signature: Signature) -> Any:
    """A UDF for every call of a function, where the analyzer is out of reach. It has one result type."""

    def evaluate(*positional: pa.Array, **named: pa.Array) -> pa.Array:
        constants, columns = {}, {}
        for parameter, values in signature.match(positional, named.items()).items():
            if parameter.constant:
                first, *others = values.to_pylist(maps_as_pydicts="lossy")
                if any(other != first for other in others):
                    raise signature.not_constant(parameter.name)
                constants[parameter.name] = first
            elif parameter.required or values.type != pa.null():
                columns[parameter.name] = values
        usage = Usage(signature.name, json.dumps(constants, default=float), tuple(columns))
        if placement.host().bind(usage).result_type != signature.plain_type:
            raise UsageError(
                f"On Spark Connect, {signature.name} in SQL has one fixed type, and these arguments need "
                f"another. Use the Column function aiquery.columns.{signature.name}(...), or ai_invoke."
            )
        rows = iter([pa.record_batch(columns).to_struct_array()])
        return pa.concat_arrays(list(placement.evaluate(usage, "", rows)))

    evaluate.__name__ = signature.name
    return _arrow_udf(evaluate, signature.plain_type).asNondeterministic()


def _arrow_udf(function: Any, result_type: pa.DataType) -> Any:
    spark_type = from_arrow_type(result_type, prefer_timestamp_ntz=True)
    return functions.arrow_udf(function, spark_type)  # type: ignore[attr-defined]
