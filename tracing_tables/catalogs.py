"""Gives the trace tables their names on either engine."""

from typing import Any

from tracing_tables.destination import Destination
from tracing_tables.duckdb_catalog import expose_duckdb
from tracing_tables.folders import Warehouse
from tracing_tables.spark_catalog import expose_spark


def expose(
    connection: Any,
    engine_name: str,
    warehouse: Warehouse,
    destination: Destination,
    calls_view: str = "ai_calls",
) -> str:
    """Name a destination's tables on a connection, and return the `catalog.schema` that has them.

    `engine_name` is "duckdb", "spark" or "connect". See `expose_duckdb` and `expose_spark`.
    """
    on_engine = expose_duckdb if engine_name == "duckdb" else expose_spark
    return on_engine(connection, warehouse, destination, calls_view)
