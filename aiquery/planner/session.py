"""The engine, as the planner uses it."""

import contextlib
import logging
import re
import threading
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from aiquery import udfs
from aiquery.errors import excerpt
from aiquery.planner.statement import Parameters
from aiquery.planner.syntax import Unsure
from aiquery.runtime.samples import Block

if TYPE_CHECKING:
    from aiquery.registration import Registration

_RUN = compile("__connection.sql(__sql, params=__parameters)", "<ai.sql>", "eval")
_ONLY_EXPLAINS = re.compile(r"\s*EXPLAIN\s+(SELECT|WITH|FROM|INSERT|CREATE|COPY)\b", re.IGNORECASE)


class Schema(NamedTuple):
    names: list[str]
    types: list[str]


class Refused(Unsure):
    """The engine cannot bind a query."""


class Session:
    def __init__(self, ai: "Registration", variables: dict[str, Any], block: Block | None) -> None:
        self.ai, self.variables, self.block = ai, variables, block
        self.on_duckdb = ai.engine_kind == "duckdb"
        # Only this dialect reads Spark's `column:field`.
        self.dialect = "duckdb" if self.on_duckdb else "databricks"

    @classmethod
    def of(cls, ai: "Registration", caller: FrameType) -> "Session":
        return cls(ai, {**caller.f_globals, **caller.f_locals}, ai.runtime.statements.open_block)

    def kept_for(self, sql: str) -> "Session":
        """For later use. It holds on to no variable that the query does not name."""
        words = set(re.findall(r"\w+", sql.lower()))
        named = {name: value for name, value in self.variables.items() if name.lower() in words}
        return Session(self.ai, named, self.block)

    def run(self, sql: str, parameters: Parameters) -> Any:
        """The engine's own lazy result. A statement that is not a query is executed."""
        connection = self.ai.connection
        if not self.on_duckdb:
            return connection.sql(sql, args=parameters)
        # DuckDB finds `FROM frame` among the variables of whoever calls it, and that should be our caller.
        ours = {"__connection": connection, "__sql": sql, "__parameters": parameters}
        return eval(_RUN, {}, self.variables | ours)

    def execute(self, sql: str, parameters: Parameters) -> Any:
        """As `run`, but under EXPLAIN, DuckDB's optimizer does not get to send a call on constants."""
        if not self.on_duckdb:
            with _unlogged():
                return self.run(sql, parameters)
        with self.only_binding() if _ONLY_EXPLAINS.match(sql) else contextlib.nullcontext():
            return self.run(sql, parameters)

    def schema(self, sql: str, parameters: Parameters) -> Schema:
        """Binds a query. Nothing is executed, and no call is sent."""
        try:
            if not self.on_duckdb:
                with _unlogged():
                    fields = self.run(sql, parameters).schema.fields
                return Schema([f.name for f in fields], [f.dataType.simpleString() for f in fields])
            # A PIVOT that has to find its columns is several statements, of which DuckDB runs the first at once.
            parsed = self.ai.connection.extract_statements(sql) if "pivot" in sql.lower() else []
            if any(statement.type.name == "MULTI" for statement in parsed):
                raise Unsure("DuckDB cannot bind it without running it")
            with self.only_binding():
                relation = self.run(sql, parameters)
            return Schema(relation.columns, list(map(str, relation.types)))
        except Unsure:
            raise
        except Exception as error:
            raise Refused(excerpt(error, 400)) from error

    def first_row(self, sql: str) -> Any:
        result = self.run(sql, None)
        return result.fetchall()[0] if self.on_duckdb else result.first()

    def building(self, result: str) -> contextlib.AbstractContextManager[None]:
        return self.ai.engine.functions.building(result)

    def only_binding(self) -> contextlib.AbstractContextManager[list[udfs.Usage]]:
        return self.ai.engine.functions.only_binding()


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """PySpark logs each refusal with its stack trace, ahead of the error, and even one that a plan avoids."""
    from pyspark.logger import PySparkLogger

    logger, thread = PySparkLogger.getLogger("SQLQueryContextLogger"), threading.get_ident()

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(from_elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(from_elsewhere)


def used(named: Mapping[str, Any], sql: str) -> dict[str, Any] | None:
    """DuckDB refuses a parameter that the text does not use."""
    return {name: value for name, value in named.items() if name in sql} or None
