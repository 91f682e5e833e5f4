"""Rows that share an agent's session run one at a time, in the order in which they came."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator

from aiquery.protocols.base import NotTaken, OutcomeUnknown
from aiquery.runtime.statements import Claim


class Sessions:
    """Those of one endpoint."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._overrun: set[tuple[str, str]] = set()

    @contextlib.asynccontextmanager
    async def turn(self, session_id: str, claim: Claim) -> AsyncIterator[None]:
        """After a timeout the agent may still be on that turn, so the statement's next ones are left to a resume."""
        place = session_id, claim.statement.id
        lock = self._locks.setdefault(session_id, asyncio.Lock())
        claim.behind_in_session += 1
        claim.changed.set()  # there is room for a row of another session
        try:
            await lock.acquire()
        finally:
            claim.behind_in_session -= 1
        try:
            if place in self._overrun:
                raise NotTaken(
                    "The row was not sent: an earlier row of its session timed out, and may still be running. "
                    "Raise `timeout`, and resume the run."
                )
            yield
        except OutcomeUnknown as error:
            if error.timed_out:
                self._overrun.add(place)
                asyncio.get_running_loop().call_later(self._timeout, self._overrun.discard, place)
            raise
        finally:
            lock.release()
