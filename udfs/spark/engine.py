"""A Spark session as an `Engine`."""

import contextlib
import json
import logging
import os
import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyspark.logger import PySparkLogger
from pyspark.sql import Column, functions
from pyspark.sql.pandas.types import from_arrow_schema

from ..contract import Host, Usage, UsageError
from ..engine import Engine, Limit, Options, Parameters, Schema
from ..results import Guard
from . import results
from .dialect import SPARK
from .functions import ConnectFunctions, SparkFunctions

_BUILT_IN = "org.apache.spark.sql.catalyst.expressions."
# Spark's catalog does not tell these from its ordinary functions.
_IMPURE = re.compile("explode|inline|json_tuple|window|grouping|input_file|monotonic|reflect|java_")


class SparkEngine(Engine):
    name = label = "spark"
    dialect = SPARK
    placements: tuple[str, ...] = ("driver", "executors")
    modules = ("pandas",)
    functions: SparkFunctions

    def __init__(self, connection: Any) -> None:
        self.connection = connection

    def install(self, host: Host, options: Options) -> None:
        self.functions = SparkFunctions(self.connection, host, options)

    def task_slots(self) -> int | None:
        master, conf = self.connection.sparkContext.master, self.connection.sparkContext.getConf()
        is_dynamic = conf.get("spark.dynamicAllocation.enabled", "false").lower() == "true"
        if cluster := re.match(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)", master):
            cores = int(cluster[1]) * int(cluster[2])
        elif local := re.match(r"local(?:$|\[\s*(\d+|\*)?)", master):
            cores = (os.cpu_count() or 1) if local[1] == "*" else int(local[1] or 1)
        elif is_dynamic or master.startswith("spark:"):
            cores = int(conf.get("spark.cores.max", "0"))
        else:
            cores = int(conf.get("spark.executor.instances", "0")) * int(
                conf.get("spark.executor.cores", "0")
            )
        return int(cores // float(conf.get("spark.task.cpus", "1"))) or None

    def column(self, function: str, arguments: Mapping[str, Any]) -> Column:
        """It goes through the analyzer, which knows the columns, and not only their names."""
        signature = self.functions.host.signatures[function]
        given = {
            p: _literal(v) if p.constant else v for p, v in signature.match((), arguments.items()).items()
        }
        ordered = (given.get(parameter, functions.lit(None)) for parameter in signature.parameters)
        return functions.call_function(self.functions.prefix + function, *ordered)

    def run(self, sql: str, parameters: Parameters = None) -> Any:
        with _unlogged():
            return self.connection.sql(sql, args=parameters)

    def schema(self, sql: str, parameters: Parameters = None) -> Schema:
        with _unlogged():
            fields = self.run(sql, parameters).schema.fields
        return Schema([f.name for f in fields], [f.dataType.simpleString() for f in fields])

    def is_pure(self, function: str) -> bool:
        catalog = self.connection.catalog
        if _IMPURE.search(function) or not function.isidentifier() or not catalog.functionExists(function):
            return False
        kind = catalog.getFunction(function).className or ""
        return kind.startswith(_BUILT_IN) and ".aggregate." not in kind

    def plan_calls(self, sql: str, parameters: Parameters, functions: Collection[str]) -> bool:
        self.schema(sql, parameters)  # EXPLAIN would give an error as its text
        (plan,) = self.run(f"EXPLAIN FORMATTED {sql}", parameters).first()
        return bool(re.search(rf"\b({'|'.join(functions)})\(", plan))

    def guarded(self, result: Any, guard: Guard, limit: Limit | None = None) -> Any:
        return results.guarded(result, guard)

    def from_arrow(self, table: pa.Table) -> Any:
        # Spark Connect does not read an empty table's schema.
        return self.connection.createDataFrame(table, None if len(table) else from_arrow_schema(table.schema))

    def to_arrow(self, result: Any) -> pa.Table:
        return result.toArrow()

    def to_duckdb(self, result: Any) -> Any:
        import duckdb

        return duckdb.connect().from_arrow(result.toArrow()) if result.columns else None

    def drain(self, result: Any) -> None:
        results.numbered_columns(result).write.format("noop").mode("append").save()

    @contextlib.contextmanager
    def temporary_view(self, name: str, table: pa.Table, needed: Sequence[str]) -> Iterator[None]:
        self.from_arrow(table.select(needed)).createOrReplaceTempView(name)
        try:
            yield
        finally:
            with contextlib.suppress(Exception):  # the session may be stopped, which must not hide why
                self.connection.catalog.dropTempView(name)


class ConnectEngine(SparkEngine):
    """The driver is in another process, so neither its JVM nor a relay is within reach."""

    label = "connect"
    placements = ("executors",)

    def install(self, host: Host, options: Options) -> None:
        self.functions = ConnectFunctions(self.connection, host, options)

    def task_slots(self) -> None:
        return None

    def column(self, function: str, arguments: Mapping[str, Any]) -> Column:
        matched = self.functions.host.signatures[function].match((), arguments.items())
        constants = {p.name: value for p, value in matched.items() if p.constant}
        columns = {p.name: value for p, value in matched.items() if not p.constant}
        for name, value in constants.items():
            if isinstance(value, Column):
                raise UsageError(f"On Spark Connect, pass '{name}' of {function} as a plain Python value.")
        row = functions.struct(*(value.alias(name) for name, value in columns.items()))
        usage = Usage(function, json.dumps(constants), tuple(columns))
        udf, _ = self.functions.udf(usage, repr(row), in_view=False)
        call: Column = udf(row)
        return call


def _literal(value: Any) -> Column:
    return functions.lit(json.dumps(value) if isinstance(value, dict) else value)


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """PySpark logs each refusal with its stack trace, ahead of the error, and even one that a plan avoids."""
    logger, thread = PySparkLogger.getLogger("SQLQueryContextLogger"), threading.get_ident()

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    logger.addFilter(from_elsewhere)
    try:
        yield
    finally:
        logger.removeFilter(from_elsewhere)
