"""Commits to the journal in groups: one transaction for all that a turn of the event loop finished."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from aiquery.errors import AiQueryError
from aiquery.runtime.journal import Entry, Journal

Committed = Callable[[AiQueryError | None], None]


class Recorder:
    def __init__(self, folder: Path, before_commit: Callable[[], None]) -> None:
        self._folder = folder
        self._before_commit = before_commit
        self._journal: Journal | None = None
        # Entries that a full disk refused stay here, and go with the next commit.
        self._entries: list[Entry] = []
        self._waiting: list[Committed] = []

    @property
    def journal(self) -> Journal:
        """Not a `cached_property`: on Python 3.11 that has a lock, which a fork could leave locked."""
        if self._journal is None:
            self._journal = Journal(self._folder)
            self._journal.expire()
        return self._journal

    def append(self, entries: Sequence[Entry], then: Committed = lambda error: None) -> None:
        """If the commit fails, `then` gets the error, and the next read raises it."""
        if not self._waiting:
            asyncio.get_running_loop().call_soon(self.commit)
        self._entries += entries
        self._waiting.append(then)

    async def save(self, entries: Sequence[Entry]) -> None:
        """Return once these, and all that was appended before, are stored."""
        stored: asyncio.Future[AiQueryError | None] = asyncio.get_running_loop().create_future()
        self.append(entries, lambda error: None if stored.done() else stored.set_result(error))
        if error := await stored:
            raise error

    def read(self, run: int, keys: Sequence[bytes]) -> dict[bytes, dict[str, Entry]]:
        """Sees all that was appended."""
        if error := self.commit():
            raise error
        return self.journal.read(run, keys)

    def commit(self) -> AiQueryError | None:
        waiting, self._waiting = self._waiting, []
        failure = None
        # Answers are stored even if their spans cannot be.
        for write in (self._before_commit, self._write):
            try:
                write()
            except AiQueryError as error:
                failure = error
        for then in waiting:
            then(failure)
        return failure

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            if self._journal:
                stack.callback(self._journal.close)
            if error := self.commit():
                raise error

    def _write(self) -> None:
        if self._entries:
            self.journal.write(self._entries)
            self._entries = []
