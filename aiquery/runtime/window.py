"""How far a call reads ahead of its answers. Every way of handing over rows goes through this."""

from collections.abc import Sequence

from aiquery.client.limits import concurrency
from aiquery.errors import AiQueryError, CancelledError
from aiquery.runtime.journal import Entry
from aiquery.runtime.keys import keyed
from aiquery.runtime.rows import Batch
from aiquery.runtime.runs import advised
from aiquery.runtime.scheduler import Scheduler
from aiquery.runtime.services import Services
from aiquery.runtime.statements import Claim, Statements

_MOST_UNFINISHED_BYTES = 256 * 2**20
_MOST_SET_ASIDE = 4096
STOP_GRACE_SECONDS = 1.0
"""A stopped statement waits this long for its calls in flight. Slower ones are stored when they arrive."""


class Window:
    """One claim's rows that have been handed over, and are not finished. Use it on the event loop."""

    def __init__(
        self, services: Services, statements: Statements, scheduler: Scheduler, claim: Claim
    ) -> None:
        self.claim = claim
        self._services, self._statements, self._scheduler = services, statements, scheduler

    def size(self) -> int:
        """How many rows it takes to keep all the slots of the claim's endpoints busy."""
        settings, shares = self._services.settings, self._services.client.shares
        rows = 0
        for named in filter(None, self.claim.targets or [self.claim.operation.target]):
            target = named.loop_over or named
            rows += concurrency(target, settings, shares) * (
                target.quirks.batch_size if target.batches else 1
            )
        return rows or max(1, settings.max_concurrency // shares)

    def room(self) -> int:
        """How many more rows to read, up to twice the window's size. Zero until half a window is free."""
        claim = self.claim
        if claim.unfinished_bytes > _MOST_UNFINISHED_BYTES:
            return 0
        size = self.size()
        room = 2 * size - claim.unfinished + min(claim.waiting, _MOST_SET_ASIDE)
        return room if 2 * room >= size else 0

    async def start(self, batch: Batch) -> list[bytes | None]:
        """Start the rows' calls, and return their keys."""
        claim, services, scheduler = self.claim, self._services, self._scheduler
        try:
            rows = keyed(claim, batch, self._statements.failed, self._statements.is_shared)
            if rows.calls:
                claim.targets.update(call.target for call in rows.calls)
                services.progress.watch(
                    claim.execution.summary, services.client.in_flight, lambda: scheduler.idle
                )
                scheduler.submit(claim, rows)
        except AiQueryError as error:
            claim.execution.stop(advised(error, claim.run, services.settings))
            await self.raise_if_stopped()
        remaining = iter(rows.keys)
        return [call and next(remaining) for call in batch.calls]

    def touch(self, execution: str) -> None:
        """An execution that is idle for long is forgotten."""
        self._statements.execution(execution)

    def is_running(self, key: bytes | None) -> bool:
        return self._scheduler.is_running(self.claim, key)

    def results(self, keys: Sequence[bytes | None]) -> list[Entry | None]:
        if self._scheduler.idle:
            self._services.progress.rest()
        return self._scheduler.results(self.claim, keys) if any(keys) else [None] * len(keys)

    async def raise_if_stopped(self) -> None:
        if (error := self.claim.execution.stopped) is not None:
            self._statements.fail(self.claim.execution)
            if not isinstance(error, CancelledError):
                await self._scheduler.drain(STOP_GRACE_SECONDS)
            self._services.recorder.commit()
            self._services.progress.rest()
            raise type(error)(*error.args)
