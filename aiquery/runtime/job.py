"""One row's work, and all that a function may use to do it."""

import asyncio
import contextlib
import hashlib
import itertools
import time
import uuid
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import orjson

from aiquery.endpoints.catalog import Catalog
from aiquery.endpoints.target import Target
from aiquery.errors import Abandoned, OutcomeUnknown, RowError, SetupError
from aiquery.jsontext import to_json
from aiquery.protocols.base import Reply, Request
from aiquery.protocols.following import Forgotten
from aiquery.runtime import attempts
from aiquery.runtime.batching import Batcher
from aiquery.runtime.journal import Entry
from aiquery.runtime.limits import Budget, Gate, Lane
from aiquery.runtime.numbers import NumberStore
from aiquery.runtime.operation import Call
from aiquery.runtime.progress import Progress
from aiquery.runtime.recorder import Recorder
from aiquery.runtime.runs import Run
from aiquery.runtime.spans import CallTrace, Step
from aiquery.runtime.statements import Claim
from aiquery.runtime.tracing import Tracer
from aiquery.runtime.transport import Transport
from aiquery.settings import Settings

_MAY_HAVE_RUN = b"The agent may have run"


@dataclass
class Services:
    """What all of a runtime's jobs share."""

    settings: Settings
    shares: int
    catalog: Catalog
    transport: Transport
    recorder: Recorder
    batcher: Batcher
    budget: Budget
    tracer: Tracer
    progress: Progress
    lanes: dict[Target, Lane] = field(default_factory=dict)
    numbers: NumberStore = field(default_factory=NumberStore)

    def lane(self, target: Target) -> Lane:
        if target not in self.lanes:
            self.lanes[target] = Lane(target, self.settings, self.shares)
        return self.lanes[target]


class Job:
    """A step's name has to be the same whenever the row is replayed: it is the step's place in the journal."""

    task: asyncio.Task[None]
    trace: CallTrace | None = None
    reply: Reply | None = None
    """The latest reply, even one that was no value."""
    started_ns: int | None = None
    """When the row first got a slot."""
    attempts = 0
    busy = 0
    """Requests and tools in progress. They are paid for, so closing waits for them."""
    failures = 0
    """How often earlier statements of the run saw this call fail for certain."""
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None

    def __init__(
        self, services: Services, key: bytes, call: Call, claim: Claim, stored: dict[str, Entry]
    ) -> None:
        self.services = services
        self.key = key
        self.call = call
        self.operation = claim.operation
        self.run = claim.run
        self.claims = [claim]
        self._stored: dict[str, Entry] = {}
        self._slots: list[Gate] = []
        self.if_not_answered: list[Entry] = []
        """Goes into the journal if the row ends without an answer."""
        if stored:
            self.go_on_from(stored)

    def go_on_from(self, stored: dict[str, Entry]) -> None:
        self._stored = stored
        self.failures = sum(entry.status == "failed" for entry in stored.values())

    @contextlib.contextmanager
    def steps_under(self, run: Run, key: bytes, stored: dict[str, Entry]) -> Iterator[None]:
        """Within the block, the job's steps are journalled there, and not under its row."""
        own = self.run, self.key, self._stored, self.if_not_answered
        self.run, self.key, self.if_not_answered = run, key, []
        self.go_on_from(stored)
        try:
            yield
        finally:
            self.services.recorder.append(self.if_not_answered, lambda error: None)  # the next read raises it
            self.run, self.key, stored, self.if_not_answered = own
            self.go_on_from(stored)

    def has_steps(self, below: str) -> bool:
        return any(name.startswith(f"{below}/") for name in self._stored)

    @property
    def retry_unknown(self) -> bool:
        """Whether the user wants a request sent again that may have run."""
        return any(claim.statement.retry_unknown for claim in self.claims)

    @property
    def wanted(self) -> bool:
        return self.claims[-1].alive or any(claim.alive for claim in self.claims)

    def check_wanted(self) -> None:
        if not self.wanted:
            raise Abandoned

    def begin(self) -> None:
        if self.started_ns is None:
            self.started_ns = time.time_ns()
            self.start_trace()

    def start_trace(self) -> CallTrace | None:
        self.trace = self.trace or self.services.tracer.begin(self.operation.parent_span)
        return self.trace

    async def ask(self, step: str, target: Target, request: Request) -> Reply:
        """Call an endpoint under its limits, or return the reply that `keep` stored for this step.

        The slot stays taken until the reply is in the journal: by `keep`, `once`, or the row's end.
        """
        if stored := self.recall(step):
            self.reply = Reply.from_json(stored)
            return self.reply
        lane = self.services.lane(target)
        try:
            if target.protocol.batches:
                reply = await self.services.batcher.ask(self, lane, request)
            else:
                reply = await self._send(step, lane, request)
        except SetupError as error:
            raise SetupError(f"Endpoint '{target.name}': {error}") from None
        self.reply = reply
        self._add_usage(target, reply)
        if reply.problem:
            raise RowError(reply.problem)
        return reply

    async def keep(self, step: str, reply: Reply) -> None:
        """Journal a reply that the row goes on from. Never keep the last: a resume has to ask that again."""
        await self.note(step, reply)
        self.release_slots()

    async def once(self, step: str, compute: Callable[[], Awaitable[Any]]) -> Any:
        """Do something with side effects, such as running a tool. A replay gets its JSON result."""
        if step not in self._stored:
            self.check_wanted()
            self.busy += 1
            try:
                await self.note(step, await compute())
            finally:
                self.busy -= 1
            self.release_slots()
        return self.recall(step)

    async def note(self, step: str, value: Any) -> None:
        if step not in self._stored:
            await self.services.recorder.save([self._step(step, value)])

    async def sending(self, step: str) -> None:
        """Journal that a request which must not run twice is about to leave. A crash then leaves it in doubt."""
        if self.is_in_doubt(step):
            return
        try:
            await self.note(f"{step}/sent/{self._times_sent(step)}", True)
        except BaseException:  # such as a full disk, after which the note is still written
            self.if_not_answered += self._settled(step)
            raise

    async def not_taken(self, step: str) -> None:
        """The request of `sending` has not run, so a resume may send it."""
        if entries := self._settled(step):
            await self.services.recorder.save(entries)

    def recall(self, step: str) -> Any:
        entry = self._stored.get(step)
        return None if entry is None else orjson.loads(entry.value)

    def unique_id(self, purpose: str) -> str:
        """A UUID that is the same on a replay, and new after a failure."""
        seed = self.run.salt + self.key + f"{purpose} {self.failures}".encode()
        return str(uuid.UUID(bytes=hashlib.blake2b(seed, digest_size=16).digest(), version=4))

    def id_step(self, step: str) -> str:
        """Where the server's id for a call is stored. After a definite failure the call is a new one."""
        return f"{step}/id/{self.failures}"

    def session(self, session_id: str | None) -> contextlib.AbstractAsyncContextManager[None]:
        if session_id is None:
            return contextlib.nullcontext()
        return self.services.lane(self.call.target).sessions.turn(
            session_id, self.key, self.call, self.claims[-1]
        )

    def span(self, name: str, span_type: str, inputs: Any) -> Step:
        """Trace a turn or a tool call. Requests and spans inside it become its children."""
        return Step(self, name, span_type, inputs)

    def release_slots(self) -> None:
        while self._slots:
            self._slots.pop().release()

    def _step(self, step: str, value: Any) -> Entry:
        entry = Entry(self.run.id, self.key, step, "step", self.claims[0].statement_id, to_json(value))
        self._stored[step] = entry
        return entry

    def _times_sent(self, step: str) -> int:
        return next(n for n in itertools.count() if f"{step}/sent/{n}" not in self._stored)

    def is_in_doubt(self, step: str) -> bool:
        """Whether the step's request has left, and nothing says how it ended."""
        times = self._times_sent(step)
        return times > 0 and f"{step}/settled/{times - 1}" not in self._stored

    def _settled(self, step: str) -> list[Entry]:
        if not self.is_in_doubt(step):
            return []
        return [self._step(f"{step}/settled/{self._times_sent(step) - 1}", True)]

    async def _send(self, step: str, lane: Lane, request: Request) -> Reply:
        if lane.target.runs_once and self._stored:
            self._refuse_if_it_may_have_run(step)
        if not lane.take_back_slot(self.recall(self.id_step(step))):
            await lane.gate.acquire(begun=self.started_ns is not None)
        try:
            self.check_wanted()
            self.begin()
            reply = await attempts.send(self, lane, step, request, self.check_wanted)
        except BaseException as error:
            if isinstance(error, RowError) and not isinstance(error, OutcomeUnknown | Forgotten):
                self.if_not_answered += self._settled(step)
            if attempts.leaves_agent_running(lane, error):
                lane.leave_slot_taken(self.recall(self.id_step(step)))
            else:
                # The row stops its statement first, if it is going to, so that no other row starts.
                asyncio.get_running_loop().call_soon(lane.gate.release)
            raise
        self._slots.append(lane.gate)
        if self._stored:
            self.if_not_answered += self._settled(step)
        return reply

    def _refuse_if_it_may_have_run(self, step: str) -> None:
        if self.retry_unknown or self.recall(self.id_step(step)):  # with its id, the run is followed
            return
        # A journal from 0.2.0 has no record of a request's leaving, but has the error that it ended with.
        ended_so = not self._times_sent(step) and any(
            entry.status == "unfinished" and _MAY_HAVE_RUN in entry.value for entry in self._stored.values()
        )
        if ended_so or self.is_in_doubt(step):
            raise OutcomeUnknown(
                "The outcome is unknown: this request was sent before, and no answer came. The agent may have run, "
                "so it is not called again. If it has not, or may run twice, resume with retry_unknown=True or "
                "--retry-unknown."
            )

    def _add_usage(self, target: Target, reply: Reply) -> None:
        if reply.input_tokens is not None:
            self.input_tokens = (self.input_tokens or 0) + reply.input_tokens
        if reply.output_tokens is not None:
            self.output_tokens = (self.output_tokens or 0) + reply.output_tokens
        if (cost := target.cost(reply.input_tokens, reply.output_tokens)) is not None:
            self.cost = (self.cost or 0) + cost
