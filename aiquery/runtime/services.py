"""What all the jobs of a runtime, or of a server, share."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from aiquery.client.client import Client
from aiquery.endpoints.target import Target
from aiquery.errors import CancelledError
from aiquery.runtime.loop import BackgroundLoop
from aiquery.runtime.progress import Progress
from aiquery.runtime.recorder import Recorder
from aiquery.runtime.tracing import Tracer
from aiquery.settings import Settings

T = TypeVar("T")


class Services:
    """A client, a journal and a tracer, on an event loop of their own. The methods are for other threads."""

    def __init__(self, settings: Settings, shares: int = 1) -> None:
        self.settings = settings
        self.progress = Progress(settings.progress)
        self.client = Client(settings, shares, self.progress)
        self.loop = BackgroundLoop()
        with contextlib.ExitStack() as undo:
            undo.callback(self.loop.close)
            self.tracer = Tracer(settings, self.client.catalog.workspace, self.loop)
            undo.pop_all()
        self.recorder = Recorder(settings.state_dir, self.tracer.spool)
        self.on_close: list[Callable[[], Awaitable[None]]] = [self.client.close]

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Run on the event loop. The spans of a failure can be read by the time that it is raised."""
        try:
            return self.loop.wait(work)
        except concurrent.futures.CancelledError:
            raise CancelledError("The registration was closed.") from None
        except Exception:
            self.tracer.flush()
            raise

    def resolve(self, name: str) -> Target:
        catalog = self.client.catalog
        return catalog.resolved.get(name) or self.wait(catalog.resolve(name))

    def close(self) -> None:
        with contextlib.closing(self.loop), contextlib.closing(self.tracer):
            self.loop.wait(self._release())

    async def _release(self) -> None:
        await asyncio.gather(*(close() for close in self.on_close), return_exceptions=True)
        self.recorder.close()
