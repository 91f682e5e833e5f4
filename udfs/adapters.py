"""Chooses the adapter for an engine's object, without importing an engine that the user has not."""

import sys
from typing import Any

import pyarrow as pa

from .duckdb.dialect import DUCKDB
from .engine import Engine
from .spark.dialect import SPARK

DIALECTS = {"duckdb": DUCKDB, "spark": SPARK}
"""By `Engine.name`, for a caller that has no connection yet."""

# DuckDB's own batches have a million rows, however long they are.
_ROWS_A_FETCH = 256


def engine_for(connection: object) -> Engine | None:
    """A new adapter for a DuckDB connection or a SparkSession, with nothing installed. None for any other object."""
    if _is_a(connection, "duckdb", "DuckDBPyConnection"):
        from .duckdb.engine import DuckDBEngine

        return DuckDBEngine(connection)
    is_connect = _is_a(connection, "pyspark.sql.connect.session", "SparkSession")
    if is_connect or _is_a(connection, "pyspark.sql.session", "SparkSession"):
        from .spark.engine import ConnectEngine, SparkEngine

        return ConnectEngine(connection) if is_connect else SparkEngine(connection)
    return None


def read_batches(frame: Any, at_once: bool = False) -> pa.RecordBatchReader | None:
    """The rows of either engine's result, computed once, in small batches. None for any other object.

    With `at_once`, Spark collects them into memory, which is the only way on Connect.
    """
    if hasattr(type(frame), "toArrow"):
        from .spark.results import fetch_by_partition

        return frame.toArrow().to_reader() if at_once else fetch_by_partition(frame)
    return frame.to_arrow_reader(_ROWS_A_FETCH) if hasattr(type(frame), "to_arrow_reader") else None


def _is_a(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
