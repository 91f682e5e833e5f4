"""The one event loop on which all of a runtime's state lives, so that none of it needs a lock."""

import asyncio
import concurrent.futures
import contextlib
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from aiquery.errors import SetupError

if sys.platform == "win32":
    from asyncio import new_event_loop
else:
    from uvloop import new_event_loop

T = TypeVar("T")


class BackgroundLoop:
    def __init__(self) -> None:
        self.loop = new_event_loop()
        self._closed = False
        self._process = os.getpid()
        self._thread = threading.Thread(target=self.loop.run_forever, name="aiquery", daemon=True)
        self._thread.start()

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked process, where the loop's thread does not exist."""
        return self._process != os.getpid()

    def refuse_if_inherited(self) -> None:
        if self.is_inherited:
            raise SetupError(
                "This registration belongs to the process that this one was forked from. "
                "Open a connection in this process, and call aiquery.register on it."
            )

    def start(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        if self._closed or self.is_inherited:
            work.close()
            self.refuse_if_inherited()
            raise SetupError("This registration is closed. Register again, and build the query again.")
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine there, from any other thread."""
        if threading.current_thread() is self._thread and not self.is_inherited:
            work.close()
            raise SetupError(
                "An async tool cannot run a query of its own registration. Make it a plain function."
            )
        return self.start(work).result()

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        async def work() -> T:
            return function(*arguments)

        return self.wait(work())

    def post(self, function: Callable[[], object]) -> None:
        """Run a function there without waiting. Safe in a signal handler, and in a finalizer."""
        if not self._closed and not self.is_inherited:
            with contextlib.suppress(RuntimeError):  # another thread has just closed it
                self.loop.call_soon_threadsafe(function)

    def close(self) -> None:
        stopping = self.start(self._stop_tasks())
        self._closed = True
        stopping.result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    async def _stop_tasks(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.loop.shutdown_asyncgens()
