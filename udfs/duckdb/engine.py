"""A DuckDB connection as an `Engine`."""

import contextlib
import copy
import functools
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Self

import duckdb
import pyarrow as pa

from ..contract import Host
from ..engine import Definition, Engine, Limit, Options, Parameters, Schema, WouldRun
from ..results import Guard
from . import results
from .dialect import DUCKDB, UNSTEADY
from .functions import DuckDBFunctions

_RUN = compile("__connection.sql(__sql, params=__parameters)", "<ai.sql>", "eval")
_ONLY_EXPLAINS = re.compile(r"\s*EXPLAIN\s+(SELECT|WITH|FROM|INSERT|CREATE|COPY)\b", re.IGNORECASE)
# A definition in another schema would find other tables under the same names.
_DEFINITIONS = """
    WITH named AS (
        SELECT database_name, schema_name, view_name AS name, sql, NULL AS parameters, NULL AS types
        FROM duckdb_views() WHERE NOT internal
        UNION ALL SELECT database_name, schema_name, table_name, NULL, NULL, NULL FROM duckdb_tables()
        UNION ALL SELECT database_name, schema_name, function_name || '(', macro_definition, parameters,
            parameter_types
        FROM duckdb_functions() WHERE NOT internal AND macro_definition IS NOT NULL
    )
    SELECT lower(name), first(sql), first(parameters), first(types), first(schema_name) FROM named
    WHERE database_name = 'temp' OR (database_name = current_database() AND schema_name = current_schema())
    GROUP BY 1 HAVING count(*) = 1 AND first(sql) IS NOT NULL
"""


class DuckDBEngine(Engine):
    name = label = "duckdb"
    dialect = DUCKDB
    placements = ("driver",)

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self._variables: dict[str, Any] = {}

    def install(self, host: Host, options: Options) -> None:
        self.functions = DuckDBFunctions(self.connection, host, options)

    def run(self, sql: str, parameters: Parameters = None) -> Any:
        ours = {"__connection": self.connection, "__sql": sql, "__parameters": parameters}
        # Under EXPLAIN, the optimizer would send a call on constants.
        with self.functions.only_binding() if _ONLY_EXPLAINS.match(sql) else contextlib.nullcontext():
            # DuckDB finds `FROM frame` among the variables of whoever calls it, and that should be our user.
            return eval(_RUN, {}, self._variables | ours)

    def schema(self, sql: str, parameters: Parameters = None) -> Schema:
        # A PIVOT that has to find its columns is several statements, of which DuckDB runs the first at once.
        parsed = self.connection.extract_statements(sql) if "pivot" in sql.lower() else []
        if any(statement.type.name == "MULTI" for statement in parsed):
            raise WouldRun("DuckDB cannot bind it without running it")
        with self.functions.only_binding():
            relation = self.run(sql, parameters)
        return Schema(relation.columns, list(map(str, relation.types)))

    def check_syntax(self, sql: str) -> None:
        self.connection.extract_statements(sql)

    def split_script(self, sql: str) -> list[str]:
        statements = DUCKDB.statements(sql) if ";" in sql else []
        return [statement.strip() for statement in statements] if len(statements) > 1 else [sql]

    def is_pure(self, function: str) -> bool:
        return function in _pure_functions()

    def definitions(self) -> dict[str, Definition]:
        return {name: Definition(*rest) for name, *rest in self.run(_DEFINITIONS).fetchall()}

    def with_callers_variables(self) -> Self:
        caller = sys._getframe(2)
        return self._with({**caller.f_globals, **caller.f_locals})

    def with_variables_in(self, sql: str) -> Self:
        words = set(re.findall(r"\w+", sql.lower()))
        return self._with({name: value for name, value in self._variables.items() if name.lower() in words})

    def _with(self, variables: dict[str, Any]) -> Self:
        engine = copy.copy(self)
        engine._variables = variables
        return engine

    def has_unsteady_views(self) -> bool:
        views = self.run("SELECT sql FROM duckdb_views() WHERE NOT internal").fetchall()
        return any(UNSTEADY.search(sql) for (sql,) in views)

    def store_unsteady_variables(self, sql: str) -> None:
        for name, value in self.with_variables_in(sql)._variables.items():
            if type(value) is duckdb.DuckDBPyRelation and UNSTEADY.search(value.sql_query()):
                with self.functions.only_binding() as calls:
                    try:
                        self.schema(f"FROM {DUCKDB.quote(name)}")
                    except duckdb.Error:  # so the query does not read it, and only has the same word
                        continue
                if not calls:
                    self.store(value, name)

    def store(self, result: Any, name: str | None = None) -> Any:
        stored = result.materialize()
        if name:
            self._variables = {**self._variables, name: stored}  # a copy of the engine shares the old one
        return stored

    def guarded(self, result: Any, guard: Guard, limit: Limit | None = None) -> Any:
        return results.guarded(result, guard, limit)

    def from_arrow(self, table: pa.Table) -> Any:
        return self.connection.from_arrow(table)

    def to_arrow(self, result: Any) -> pa.Table:
        return result.to_arrow_table()

    def to_duckdb(self, result: Any) -> Any:
        return result

    def drain(self, result: Any) -> None:
        for _ in result.to_arrow_reader(2048):
            pass

    @contextlib.contextmanager
    def temporary_view(self, name: str, table: pa.Table, needed: Sequence[str]) -> Iterator[None]:
        self.connection.register(name, table)
        try:
            yield
        finally:
            with contextlib.suppress(duckdb.Error):  # a failed transaction refuses this too
                self.connection.unregister(name)


@functools.cache
def _pure_functions() -> frozenset[str]:
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        rows = connection.execute(
            "SELECT function_name FROM duckdb_functions() GROUP BY ALL "
            "HAVING bool_and(function_type = 'scalar' AND stability <> 'VOLATILE')"
        ).fetchall()
    return frozenset(name for (name,) in rows)
