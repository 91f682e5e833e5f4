"""`aiquery.register`, and the object that it returns."""

import atexit
import contextlib
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

from aiquery import evaluation, mapping, planner, udfs
from aiquery.errors import SetupError, require_extra
from aiquery.functions.tools import Approver
from aiquery.placement import Recipe, executor_host
from aiquery.runs import RunBlock
from aiquery.runtime import interrupts
from aiquery.runtime.host import Runtime
from aiquery.settings import load_settings
from tracing_tables import expose_duckdb, expose_spark

_lock = threading.RLock()
_live: list["Registration"] = []


def register(
    connection: Any,
    *,
    config: str | Path | None = None,
    tools: Iterable[Callable[..., Any]] = (),
    approve: Iterable[str] | Approver | None = None,
    **settings: Any,
) -> "Registration":
    """Add the SQL functions to a DuckDB connection or a SparkSession, replacing an earlier registration.

    Args:
        connection: A DuckDB connection or cursor, or a SparkSession.
        config: A TOML file of settings. By default `./aiquery.toml`, if it exists.
        tools: Python functions that agents may call.
        approve: The tools whose approval is granted, or a function from a `ToolCall` to True, False or None.
        **settings: Any field of `aiquery.Settings`. They win over the file.

    >>> import duckdb
    >>> bot = {"url": "http://127.0.0.1:8000", "protocol": "responses"}
    >>> with register(duckdb.connect(), endpoints={"bot": bot}, max_concurrency=8) as ai:
    ...     ai.settings.max_concurrency
    8
    """
    bare = config is None and not tools and approve is None and not settings
    approver = approve if callable(approve) else None
    if approve is not None and not callable(approve):
        settings["approve"] = [approve] if isinstance(approve, str) else list(approve)
    recipe = Recipe(load_settings(config, settings), tuple(tools), approver)
    with _lock:
        earlier = next((other for other in _live if other.connection is connection), None)
        if earlier:
            earlier.close()
        # A cursor of a registered database joins its runtime, so that one limit holds across threads.
        if earlier is None or earlier.is_cursor:
            for other in reversed(_live):
                if (bare or other.recipe == recipe) and other.serves(connection):
                    return Registration(connection, other.recipe, other.runtime)
        return Registration(connection, recipe)


def active(connection: Any) -> "Registration":
    """The registration of this connection or session."""
    for registration in _live:
        if registration.connection is connection:
            return registration
    raise SetupError("aiquery is not registered in this session. Call aiquery.register(spark) first.")


class Registration:
    """The SQL functions on one connection, and the runtime behind them. Made by `aiquery.register`."""

    sql = planner.sql
    explain = planner.explain
    estimate = planner.estimate
    map = mapping.map_rows
    evaluate = evaluation.evaluate

    def __init__(self, connection: Any, recipe: Recipe, runtime: Runtime | None = None) -> None:
        kind = udfs.engine_kind(connection)
        if kind is None:
            raise SetupError(
                f"register takes a DuckDB connection or a SparkSession, not {type(connection).__name__}."
            )
        self.connection = connection
        self.engine_kind = kind
        self.recipe = recipe
        self.settings = recipe.settings
        self.is_cursor = runtime is not None
        on_executors = self.settings.placement == "executors"
        if kind == "duckdb" and on_executors:
            raise SetupError('placement="executors" is for Spark. Leave it out on DuckDB.')
        if kind == "connect" and not on_executors:
            raise SetupError(
                'Spark Connect\'s workers cannot reach this process. Use placement="executors", with task_slots.'
            )
        executors = executor_host(recipe, connection, kind == "connect") if on_executors else None

        self.runtime = runtime or recipe.build()
        with contextlib.ExitStack() as undo:
            undo.callback(self._close_runtime)
            self.engine = self._install(executors)
            undo.callback(self.engine.close)
            self._expose_traces()
            interrupts.listen(self.cancel)
            undo.callback(interrupts.stop_listening, self.cancel)
            self._undo = undo.pop_all()
        _live.append(self)
        atexit.register(self.close)

    def run(self, name: str, *, retry_unknown: bool = False) -> RunBlock:
        """Name the statements that start in this block. Do them again, and only what is missing is sent.

        Args:
            retry_unknown: Also send an agent the rows that it may have run already.

        >>> with ai.run("eval-2027-01-02") as run:  # doctest: +SKIP
        ...     ai.sql("SELECT ai_query('bot', question) FROM questions").fetchall()
        >>> run.reused  # doctest: +SKIP
        900
        """
        return RunBlock(self.runtime, name, retry_unknown, self._begin_new_statements)

    def cancel(self) -> None:
        """Stop every running statement, from any thread. Calls in flight still finish, and are kept."""
        self.runtime.cancel()
        for other in [other for other in _live if other.runtime is self.runtime]:
            other.engine.cancel()

    def close(self) -> None:
        """Remove the SQL functions, wait for the calls in flight, and release everything."""
        with _lock:
            if self not in _live:
                return
            _live.remove(self)
            atexit.unregister(self.close)
            if not self._runtime_is_shared():
                self.runtime.cancel()  # a statement on another thread holds the connection
            self._undo.close()

    def serves(self, connection: Any) -> bool:
        """Whether this is a registration on another connection to the same DuckDB database."""
        engine = self.engine
        return (
            isinstance(engine, udfs.DuckDBEngine)
            and udfs.engine_kind(connection) == "duckdb"
            and engine.shares_database_with(connection)
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<aiquery on {self.engine_kind}, endpoints: {', '.join([*self.settings.endpoints, 'local'])}>"

    def _install(self, executors: Any) -> udfs.Engine:
        settings = self.settings
        if self.engine_kind == "duckdb":
            return udfs.DuckDBEngine(self.connection, self.runtime, settings.prefix)
        require_extra("spark", "pandas")
        try:
            return udfs.spark_engine(
                self.connection,
                self.runtime,
                settings.prefix,
                executor_host=executors,
                relay_port=settings.relay_port,
            )
        except udfs.UsageError as error:
            raise SetupError(str(error)) from None

    def _expose_traces(self) -> None:
        if destination := self.settings.trace_destination:
            expose = expose_duckdb if self.engine_kind == "duckdb" else expose_spark
            expose(
                self.connection,
                self.settings.warehouse,
                destination,
                calls_view=f"{self.settings.prefix}ai_calls",
            )

    def _begin_new_statements(self) -> None:
        for other in _live:
            if other.runtime is self.runtime and isinstance(other.engine, udfs.DuckDBEngine):
                other.engine.split_transaction()

    def _runtime_is_shared(self) -> bool:
        return any(other.runtime is self.runtime for other in _live)

    def _close_runtime(self) -> None:
        if not self._runtime_is_shared():
            self.runtime.close()
