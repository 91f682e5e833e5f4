"""What `register` puts on a connection, and how long that lasts."""

import atexit
import contextlib
import logging
import multiprocessing.util
import threading
import weakref
from typing import Any

from aiquery import forks, udfs
from aiquery.errors import AiQueryError, SetupError, require_extra
from aiquery.recipe import Recipe, executor_host
from aiquery.runtime import interrupts
from aiquery.runtime.runtime import Runtime
from tracing_tables import expose

logger = logging.getLogger("aiquery")

_LEASE_CHECK_SECONDS = 1.0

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
                suits = takes_any_recipe or other.recipe == recipe
                if suits and other.engine.functions.are_shared_with(connection):
                    return Installation(connection, other.recipe, lease, other.runtime)
        return Installation(connection, recipe, lease)


def installed_on(connection: Any) -> "Installation | None":
    return next((other for other in list(_live) if other.connection is connection), None)


class Installation:
    """The SQL functions on one connection, and the runtime behind them."""

    def __init__(self, connection: Any, recipe: Recipe, lease: Lease, runtime: Runtime | None = None) -> None:
        engine = udfs.engine_for(connection)
        if engine is None:
            raise SetupError(
                f"register takes a DuckDB connection or a SparkSession, not {type(connection).__name__}."
            )
        self.connection = connection
        self.engine = engine
        self.recipe = recipe
        self.is_cursor = runtime is not None
        settings = recipe.settings
        options = udfs.Options(settings.prefix, lease, executor_host(recipe, engine), settings.relay_port)
        require_extra(engine.name, *engine.modules)

        self.runtime = runtime or recipe.build()
        with contextlib.ExitStack() as undo:
            # Undone last, so that an exit waits for another thread's close.
            undo.callback(atexit.unregister, self.close)
            undo.callback(self._close_runtime)
            try:
                engine.install(self.runtime, options)
            except udfs.UsageError as error:
                raise SetupError(str(error)) from None
            undo.callback(engine.functions.close)
            self._keep_while_open(lease)
            if destination := settings.trace_destination:
                expose(connection, engine.name, settings.warehouse, destination, f"{settings.prefix}ai_calls")
            interrupts.listen(self.cancel)
            undo.callback(interrupts.stop_listening, self.cancel)
            if multiprocessing.parent_process():  # its workers skip atexit
                undo.callback(multiprocessing.util.Finalize(None, self.close, exitpriority=0).cancel)
            # Unlike a weak reference's callback, this does not run while the interpreter is torn down.
            self._lease = weakref.finalize(lease, self._close_soon)
            self._lease.atexit = False
            undo.callback(self._lease.detach)
            self._undo = undo.pop_all()
        _live.append(self)
        atexit.register(self.close)

    @property
    def is_abandoned(self) -> bool:
        return not self._lease.alive

    def cancel(self) -> None:
        self.runtime.cancel()
        for other in self._sharing_the_runtime():
            other.engine.functions.cancel()

    def begin_new_statements(self) -> None:
        for other in self._sharing_the_runtime():
            other.engine.functions.begin_new_statements()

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

    def _keep_while_open(self, lease: Lease) -> None:
        """Holds the lease in a timer, for a connection that cannot hold it."""
        if self.engine.functions.needs_keeping():
            loop = self.runtime.loop
            loop.post(lambda: loop.loop.call_later(_LEASE_CHECK_SECONDS, self._keep_while_open, lease))

    def _close_soon(self) -> None:
        """Called wherever the lease is freed: on any thread, under any lock. So it waits for nothing."""
        if self in _live:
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
