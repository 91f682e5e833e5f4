"""Slow work that many rows need at once is done once."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class SharedLookUps(Generic[T]):
    """Those who ask together share one look-up, and its failure. The next to ask tries again."""

    def __init__(self, keeps_results: bool = True) -> None:
        self._keeps_results = keeps_results
        self._futures: dict[Hashable, asyncio.Future[T]] = {}

    async def get(self, look_up: Callable[[], Awaitable[T]], key: Hashable = None) -> T:
        future = self._futures.get(key)
        if future is None or (future.done() and (future.exception() or not self._keeps_results)):
            future = self._futures[key] = asyncio.ensure_future(look_up())
        return await asyncio.shield(future)
