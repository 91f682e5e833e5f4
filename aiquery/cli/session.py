"""The options and the engine that commands share."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from aiquery.errors import CancelledError, SetupError, excerpt, own_error, require_extra

if TYPE_CHECKING:
    from aiquery.registration import Registration

EngineOption = Annotated[Literal["duckdb", "spark"], typer.Option(help="The engine that runs the SQL.")]
ConfigOption = Annotated[
    Path | None, typer.Option(help="The settings file. By default ./aiquery.toml, if it exists.")
]
RunOption = Annotated[
    str | None, typer.Option(help="Name the run. Do it again, and only what is missing is sent.")
]
TraceOption = Annotated[str | None, typer.Option(help="Trace every call into catalog.schema.prefix tables.")]


@contextlib.contextmanager
def registered(
    engine: str,
    config: Path | None,
    run: str | None = None,
    trace: str | None = None,
    retry_unknown: bool = False,
    **overrides: Any,
) -> Iterator["Registration"]:
    """A new connection with the SQL functions, inside the named run if there is one."""
    from aiquery.registration import register
    from aiquery.settings import load_settings

    overrides |= {} if trace is None else {"trace_destination": trace}
    load_settings(config, overrides)  # a mistake shows before an engine starts
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(_CONNECT[engine]())
        ai = stack.enter_context(register(connection, config=config, **overrides))
        named = None if run is None else stack.enter_context(ai.run(run, retry_unknown=retry_unknown))
        progress = ai.runtime.services.progress
        progress.holds_summaries = True
        try:
            yield ai
        except (Exception, KeyboardInterrupt) as error:
            # An engine reports Ctrl-C in its own way, without the run to resume.
            if (cancelled := ai.runtime.last_cancellation()) and not isinstance(
                own_error(error), CancelledError
            ):
                raise cancelled from None
            raise
        ai.runtime.sum_up()
        if named and named.reused and not progress.visible:
            print(named.report(), file=sys.stderr)


def _duckdb() -> Any:
    import duckdb

    connection = duckdb.connect()
    connection.execute("SET enable_progress_bar = false")
    return connection


def _spark() -> Any:
    require_extra("spark", "pyspark")
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.appName("aiquery")
    if not {"SPARK_REMOTE", "MASTER", "SPARK_CONF_DIR", "SPARK_HOME"} & os.environ.keys():
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        builder = builder.config(map={"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false"})
    with _stderr_closed_to_children():
        try:
            spark = builder.getOrCreate()
        except Exception as error:
            raise SetupError(f"Spark did not start. It needs Java 17 or later. {excerpt(error)}") from None
    # PySpark would log each error as JSON, before we print it.
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger", "py4j", "py4j.clientserver"):
        logging.getLogger(name).disabled = True
    return spark


_CONNECT = {"duckdb": _duckdb, "spark": _spark}


@contextlib.contextmanager
def _stderr_closed_to_children() -> Iterator[None]:
    """The JVM keeps the stderr that it starts with, and would write its logs and stack traces there."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
