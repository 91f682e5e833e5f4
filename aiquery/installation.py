"""What `register` puts on a connection, and how long that lasts."""

import atexit
import contextlib
import logging
import multiprocessing.util
import sys
import threading
import weakref
from typing import Any

from aiquery import forks, udfs
from aiquery.errors import AiQueryError, SetupError, require_extra
from aiquery.placement import executor_host
from aiquery.recipe import Recipe
from aiquery.runtime import interrupts
from aiquery.runtime.runtime import Runtime
from tracing_tables import expose_duckdb, expose_spark

logger = logging.getLogger("aiquery")

_SPARK_CHECK_SECONDS = 1.0

_lock = threading.RLock()
_live: list["Installation"] = []


class Lease:
    """Held by the user's `Registration`, and for the connection while that is open. The installation ends with it."""


def install(connection: Any, recipe: Recipe, lease: Lease, takes_any_recipe: bool) -> "Installation":
    with _lock:
        for abandoned in [other for other in _live if other.is_abandoned]:
            abandoned.close_unasked()  # first, as it may hold a run that is about to be resumed
        earlier = installed_on(connection)
        if earlier:
            earlier.close()
        # A cursor of a registered database joins its runtime, so that one limit holds across threads.
        if earlier is None or earlier.is_cursor:
            for other in reversed(_live):
                if (takes_any_recipe or other.recipe == recipe) and other.serves(connection):
                    return Installation(connection, other.recipe, lease, other.runtime)
        return Installation(connection, recipe, lease)


def installed_on(connection: Any) -> "Installation | None":
    return next((other for other in list(_live) if other.connection is connection), None)


class Installation:
    """The SQL functions on one connection, and the runtime behind them."""

    def __init__(self, connection: Any, recipe: Recipe, lease: Lease, runtime: Runtime | None = None) -> None:
        kind = udfs.engine_kind(connection)
        if kind is None:
            raise SetupError(
                f"register takes a DuckDB connection or a SparkSession, not {type(connection).__name__}."
            )
        self.connection = connection
        self.engine_kind = kind
        self.recipe = recipe
        self.is_cursor = runtime is not None
        on_executors = recipe.settings.placement == "executors"
        if kind == "duckdb" and on_executors:
            raise SetupError('placement="executors" is for Spark. Leave it out on DuckDB.')
        if kind == "connect" and not on_executors:
            raise SetupError(
                'Spark Connect\'s workers cannot reach this process. Use placement="executors", with task_slots.'
            )
        executors = executor_host(recipe, connection, kind == "connect") if on_executors else None

        self.runtime = runtime or recipe.build()
        with contextlib.ExitStack() as undo:
            undo.callback(
                atexit.unregister, self.close
            )  # last, so that an exit waits for another thread's close
            undo.callback(self._close_runtime)
            self.engine = self._install(executors, lease)
            undo.callback(self.engine.close)
            self._expose_traces()
            interrupts.listen(self.cancel)
            undo.callback(interrupts.stop_listening, self.cancel)
            if multiprocessing.parent_process():  # its workers skip atexit
                undo.callback(multiprocessing.util.Finalize(None, self.close, exitpriority=0).cancel)
            self._undo = undo.pop_all()
        self._lease = weakref.ref(lease, self._close_soon)
        _live.append(self)
        atexit.register(self.close)

    @property
    def is_abandoned(self) -> bool:
        return self._lease() is None

    def cancel(self) -> None:
        self.runtime.cancel()
        for other in self._sharing_the_runtime():
            other.engine.cancel()

    def begin_new_statements(self) -> None:
        for other in self._sharing_the_runtime():
            if isinstance(other.engine, udfs.DuckDBEngine):
                other.engine.split_transaction()

    def close(self) -> None:
        with _lock:
            if self not in _live:
                return
            _live.remove(self)
            if not self._sharing_the_runtime():
                self.runtime.cancel()  # a statement on another thread holds the connection
            self._undo.close()

    def close_unasked(self) -> None:
        try:
            self.close()
        except AiQueryError as error:
            logger.warning("%s", error)

    def serves(self, connection: Any) -> bool:
        """Whether this is on another connection to the same DuckDB database."""
        engine = self.engine
        return (
            isinstance(engine, udfs.DuckDBEngine)
            and udfs.engine_kind(connection) == "duckdb"
            and engine.shares_database_with(connection)
        )

    def _install(self, executors: Any, lease: Lease) -> udfs.Engine:
        settings = self.recipe.settings
        if self.engine_kind == "duckdb":
            return udfs.DuckDBEngine(self.connection, self.runtime, settings.prefix, kept_while_open=lease)
        require_extra("spark", "pandas")
        try:
            engine = udfs.spark_engine(
                self.connection,
                self.runtime,
                settings.prefix,
                executor_host=executors,
                relay_port=settings.relay_port,
            )
        except udfs.UsageError as error:
            raise SetupError(str(error)) from None

        def keep_until_stopped(lease: Lease) -> None:
            """PySpark tells nobody that a session has stopped."""
            if not engine.is_stopped():
                self.runtime.loop.loop.call_later(_SPARK_CHECK_SECONDS, keep_until_stopped, lease)

        self.runtime.loop.call(keep_until_stopped, lease)
        return engine

    def _expose_traces(self) -> None:
        settings = self.recipe.settings
        if destination := settings.trace_destination:
            expose = expose_duckdb if self.engine_kind == "duckdb" else expose_spark
            expose(self.connection, settings.warehouse, destination, calls_view=f"{settings.prefix}ai_calls")

    def _close_soon(self, lease: object) -> None:
        """Called wherever the lease is freed: on any thread, under any lock. So it waits for nothing."""
        if not sys.is_finalizing() and self in _live:
            interrupts.stop_listening(self.cancel)  # here, as only the main thread can put the handler back
            self.runtime.loop.post(
                lambda: threading.Thread(target=self.close_unasked, name="aiquery-close", daemon=True).start()
            )

    def _sharing_the_runtime(self) -> list["Installation"]:
        return [other for other in list(_live) if other.runtime is self.runtime]

    def _close_runtime(self) -> None:
        if not self._sharing_the_runtime():
            self.runtime.close()


def _forget_the_parents() -> None:
    global _lock
    _lock = threading.RLock()
    forks.never_free(list(_live))
    _live.clear()


forks.in_child(_forget_the_parents)
