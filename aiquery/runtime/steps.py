"""What a job has done so far, as the journal keeps it."""

import hashlib
import itertools
import uuid
from typing import Any

import orjson

from aiquery.jsontext import to_json
from aiquery.runtime.journal import Entry
from aiquery.runtime.recorder import Recorder

_MAY_HAVE_RUN = b"The agent may have run"


class Steps:
    """JSON values by name, under one key of one run. Without a recorder they are only kept in memory.

    A step's name has to be the same whenever the job is replayed. A request named `S` may have these below it:

        S/id/N        the server's id for it, after N failures of the call
        S/sent/N      it left for the N-th time, to an agent that must not run twice
        S/settled/N   and that did not leave the outcome in doubt
        S/met/STATUS  it got this status while the endpoint worked
    """

    def __init__(
        self,
        recorder: Recorder | None,
        run: int,
        salt: bytes,
        key: bytes,
        statement: str,
        stored: dict[str, Entry],
    ) -> None:
        self.statement = statement
        self.stored = stored
        self.failures = sum(entry.status == "failed" for entry in stored.values()) if stored else 0
        """How often earlier statements of the run saw the call fail for certain."""
        self.if_not_answered: list[Entry] = []
        """Goes into the journal if the job ends without an answer."""
        self._recorder, self._run, self._salt, self._key = recorder, run, salt, key

    def recall(self, step: str) -> Any:
        entry = self.stored.get(step)
        return None if entry is None else orjson.loads(entry.value)

    async def note(self, step: str, value: Any) -> None:
        """Return once it is stored. The first value of a step stands."""
        if step not in self.stored:
            await self._save([self._add(step, value)])

    def has_any_below(self, step: str) -> bool:
        return any(name.startswith(f"{step}/") for name in self.stored)

    def unique_id(self, purpose: str) -> str:
        """A UUID that is the same on a replay, and new after a failure."""
        seed = self._salt + self._key + f"{purpose} {self.failures}".encode()
        return str(uuid.UUID(bytes=hashlib.blake2b(seed, digest_size=16).digest(), version=4))

    def id_step(self, request: str) -> str:
        return f"{request}/id/{self.failures}"

    def server_id(self, request: str) -> str | None:
        """With one, the run on the server is followed, and the request is not sent again."""
        server_id: str | None = self.recall(self.id_step(request))
        return server_id

    def is_in_doubt(self, request: str) -> bool:
        """Whether the request has left, and nothing says how it ended."""
        times = self._times_sent(request)
        return times > 0 and f"{request}/settled/{times - 1}" not in self.stored

    def may_have_run(self, request: str) -> bool:
        # A journal from 0.2.0 has no record of a request's leaving, but has the error that it ended with.
        return self.is_in_doubt(request) or (
            not self._times_sent(request)
            and any(
                entry.status == "unfinished" and _MAY_HAVE_RUN in entry.value
                for entry in self.stored.values()
            )
        )

    async def sending(self, request: str) -> None:
        """From now on a crash leaves the request in doubt."""
        if self.is_in_doubt(request):
            return
        try:
            await self.note(f"{request}/sent/{self._times_sent(request)}", True)
        except BaseException:  # such as a full disk, after which the note is still written
            self.settle(request)
            raise

    async def not_taken(self, request: str) -> None:
        """The request has not run, so a resume may send it."""
        if entries := self._settled(request):
            await self._save(entries)

    def settle(self, request: str) -> None:
        """The request's outcome is known. That is only worth storing if the job gets no answer."""
        self.if_not_answered += self._settled(request)

    def _settled(self, request: str) -> list[Entry]:
        if not (self.stored and self.is_in_doubt(request)):
            return []
        return [self._add(f"{request}/settled/{self._times_sent(request) - 1}", True)]

    def _times_sent(self, request: str) -> int:
        return next(n for n in itertools.count() if f"{request}/sent/{n}" not in self.stored)

    def _add(self, step: str, value: Any) -> Entry:
        self.stored[step] = Entry(self._run, self._key, step, "step", self.statement, to_json(value))
        return self.stored[step]

    async def _save(self, entries: list[Entry]) -> None:
        if self._recorder:
            await self._recorder.save(entries)
