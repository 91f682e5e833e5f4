"""The job for a row of a statement. It runs for as long as some claim wants it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, MutableMapping

from aiquery.errors import NotTaken, OutcomeUnknown, RowError
from aiquery.runtime.job import Job
from aiquery.runtime.journal import Entry
from aiquery.runtime.operation import Call
from aiquery.runtime.outcome import Paused
from aiquery.runtime.samples import Unsettled
from aiquery.runtime.services import Services
from aiquery.runtime.statements import Claim
from aiquery.runtime.steps import Steps


class RowJob(Job):
    task: asyncio.Task[None]

    def __init__(
        self,
        services: Services,
        key: bytes,
        call: Call,
        claim: Claim,
        stored: dict[str, Entry],
        session_locks: MutableMapping[object, asyncio.Lock],
    ) -> None:
        self.key, self.call, self.claims, self.run = key, call, [claim], claim.run
        self.operation = self.setup = claim.operation
        self.parent_span = claim.operation.parent_span
        self._session_locks = session_locks
        steps = self.steps_from(services, stored)
        super().__init__(services, claim.operation.function, call.target, call.row, claim.run.name, steps)

    def steps_from(self, services: Services, stored: dict[str, Entry]) -> Steps:
        return Steps(
            services.recorder, self.run.id, self.run.salt, self.key, self.claims[0].statement_id, stored
        )

    def is_wanted(self) -> bool:
        return self.claims[-1].alive or any(claim.alive for claim in self.claims)

    def retries_unknown(self) -> bool:
        return any(claim.statement.retry_unknown for claim in self.claims)

    def group(self) -> object:
        return self.claims[-1].execution

    def has_stored_answers(self) -> bool:
        return self.run.reused > 0

    def waiting(self, rows: int) -> contextlib.AbstractContextManager[None]:
        return self.claims[-1].set_aside(rows)

    def session(self, session_id: str | None) -> contextlib.AbstractAsyncContextManager[None]:
        return contextlib.nullcontext() if session_id is None else self._turn(session_id, self.claims[-1])

    @contextlib.asynccontextmanager
    async def _turn(self, session_id: str, claim: Claim) -> AsyncIterator[None]:
        """Rows that share a session run one at a time, in the order in which they came.

        A session does not go past a turn without an answer, since a resume would send that after its successors.
        """
        lock = self._session_locks.setdefault((self.target, session_id), asyncio.Lock())
        with claim.set_aside(1):
            await lock.acquire()
        unsettled, session = claim.samples.block.unsettled, self.call.session or b""
        try:
            if (earlier := unsettled.get(session)) and _holds_back(earlier, self.key, claim):
                raise NotTaken(
                    "The row was not sent: an earlier turn of its session has no answer. "
                    "It is sent when the run is resumed, once that turn has one."
                )
            try:
                yield
            except Paused:
                unsettled.pop(session, None)
                raise
            except RowError as error:
                if session:
                    unsettled[session] = Unsettled(self.key, isinstance(error, OutcomeUnknown), claim.samples)
                raise
            unsettled.pop(session, None)
        finally:
            lock.release()


def _holds_back(earlier: Unsettled, key: bytes, claim: Claim) -> bool:
    """Not where the user has been stopped by a plain failure, and goes on with another statement."""
    is_given_up = (
        earlier.samples.has_failed and earlier.samples is not claim.samples and not earlier.may_have_run
    )
    return earlier.key != key and not is_given_up
