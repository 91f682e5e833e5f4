"""Rows that share an agent's session run one at a time, in the order in which they came."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator

from aiquery.errors import NotTaken, OutcomeUnknown, RowError
from aiquery.runtime.operation import Call, Paused
from aiquery.runtime.samples import Unsettled
from aiquery.runtime.statements import Claim


class Sessions:
    """Those of one endpoint."""

    def __init__(self) -> None:
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    @contextlib.asynccontextmanager
    async def turn(self, session_id: str, key: bytes, call: Call, claim: Claim) -> AsyncIterator[None]:
        """A session does not go past a turn without an answer, since a resume would send that after its successors."""
        lock = self._locks.setdefault(session_id, asyncio.Lock())
        claim.behind_in_session += 1
        claim.changed.set()  # there is room for a row of another session
        try:
            await lock.acquire()
        finally:
            claim.behind_in_session -= 1
        unsettled, session = claim.samples.block.unsettled, call.session or b""
        try:
            if (earlier := unsettled.get(session)) and _holds_back(earlier, key, claim):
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
                    unsettled[session] = Unsettled(key, isinstance(error, OutcomeUnknown), claim.samples)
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
