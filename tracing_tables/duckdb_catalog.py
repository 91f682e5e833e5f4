"""Gives the trace tables their names in DuckDB."""

import warnings
from typing import TYPE_CHECKING, Any

from tracing_tables.destination import Destination
from tracing_tables.dialects import DUCKDB
from tracing_tables.folders import Folders, Warehouse
from tracing_tables.storage import open_tables
from tracing_tables.views import VIEW_COMMENT, calls_query, name_taken, views

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_HOLDER_OF_MAIN = "main_traces"


def expose_duckdb(
    con: "DuckDBPyConnection", warehouse: Warehouse, destination: Destination, calls_view: str = "ai_calls"
) -> str:
    """Name a destination's tables on `con`, in memory only, and return the `catalog.schema` that has them.

    That is the destination's own, unless DuckDB cannot give out the catalog name: then it is
    `<catalog>_traces`, with a warning.

    A query then reads an attribute as `attributes['mlflow.spanType']::string`.
    """
    folders = Folders.of(warehouse, destination)
    open_tables(folders)
    catalog = _claim_catalog(con, destination)
    schema = f"{DUCKDB.name(catalog)}.{DUCKDB.name(destination.schema_name)}"
    database = _value(con, "SELECT current_database()") if catalog == "main" else catalog
    con.execute(f"CREATE SCHEMA IF NOT EXISTS {schema}")
    for view in views(DUCKDB, folders):
        if _is_taken(con, database, destination.schema_name, view.name):
            raise name_taken(f"{catalog}.{destination.schema_name}.{view.name}")
        _create_view(con, "VIEW", f"{schema}.{DUCKDB.name(view.name)}", view.query)
    _create_view(con, "TEMP VIEW", DUCKDB.name(calls_view), calls_query(DUCKDB, folders))
    return f"{catalog}.{destination.schema_name}"


def _claim_catalog(con: "DuckDBPyConnection", destination: Destination) -> str:
    """The first part of the tables' names, which stands for a database in memory."""
    wanted = destination.catalog_name
    if _claim_main(con) if wanted == "main" else _attach(con, wanted):
        return wanted
    other = f"{wanted}_traces"
    if not _attach(con, other):
        raise name_taken(other)
    warnings.warn(
        f"DuckDB cannot give the name {wanted!r} to the trace tables without changing your database, so on "
        f"this connection they are {other}.{destination.schema_name}.{destination.table_prefix}_*. "
        "To use one name everywhere, choose another catalog in the trace destination.",
        stacklevel=3,
    )
    return other


def _claim_main(con: "DuckDBPyConnection") -> bool:
    """No database may be called `main`. DuckDB reads `main.a.b` as nested schemas of the current one."""
    current, in_memory, read_only = con.execute(
        "SELECT database_name, path IS NULL, readonly FROM duckdb_databases() "
        "WHERE database_name = current_database()"
    ).fetchall()[0]
    if in_memory or not read_only:
        return bool(in_memory)
    # Nothing can be created in a read-only file, so nothing goes astray if ours becomes the current one.
    if not _attach(con, _HOLDER_OF_MAIN):
        return False
    # The file's schemas go on the path too, or the user's `schema.table` would no longer be found.
    schemas = con.execute(
        "SELECT schema_name FROM duckdb_schemas() WHERE database_name = ? AND parent_schema IS NULL "
        "ORDER BY schema_name <> 'main', schema_name",
        [current],
    ).fetchall()
    path = [
        f"{_HOLDER_OF_MAIN}.main",
        _value(con, "SELECT current_setting('search_path')"),
        *(f"{DUCKDB.name(current)}.{DUCKDB.name(schema)}" for (schema,) in schemas),
    ]
    con.execute(f"SET search_path = {DUCKDB.literal(','.join(filter(None, path)))}")
    return True


def _attach(con: "DuckDBPyConnection", name: str) -> bool:
    """Whether `name` now stands for a database in memory that we can add views to."""
    usable = _value(
        con,
        "SELECT bool_and(type = 'duckdb' AND path IS NULL AND NOT readonly AND NOT internal) "
        "FROM duckdb_databases() WHERE lower(database_name) = ?",
        name,
    )
    if usable is not None:
        return bool(usable)
    # A database with the name of a schema would make the user's `schema.table` ambiguous.
    if _value(
        con,
        "SELECT count(*) FROM duckdb_schemas() WHERE lower(schema_name) = ? AND parent_schema IS NULL "
        "AND database_name IN (current_database(), 'system')",
        name,
    ):
        return False
    con.execute(f"ATTACH ':memory:' AS {DUCKDB.name(name)} (READ_WRITE)")
    return True


def _is_taken(con: "DuckDBPyConnection", database: str, schema: str, name: str) -> bool:
    query = """
        SELECT count(*) FROM (
            SELECT database_name, schema_name, table_name, comment FROM duckdb_tables()
            UNION ALL SELECT database_name, schema_name, view_name, comment FROM duckdb_views()
        )
        WHERE lower(database_name) = lower(?) AND lower(schema_name) = ? AND lower(table_name) = ?
            AND comment IS DISTINCT FROM ?"""
    return bool(_value(con, query, database, schema, name, VIEW_COMMENT))


def _create_view(con: "DuckDBPyConnection", kind: str, name: str, query: str) -> None:
    con.execute(f"CREATE OR REPLACE {kind} {name} AS {query}")
    con.execute(f"COMMENT ON VIEW {name} IS {DUCKDB.literal(VIEW_COMMENT)}")


def _value(con: "DuckDBPyConnection", query: str, *parameters: str) -> Any:
    return con.execute(query, parameters).fetchall()[0][0]
