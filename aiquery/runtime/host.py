"""The runtime: the one object that owns a job's connections, limits, journal and spans."""

import asyncio
import concurrent.futures
import secrets
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

import pyarrow as pa

from aiquery.endpoints.catalog import Catalog
from aiquery.endpoints.target import Target
from aiquery.errors import CancelledError
from aiquery.runtime import interrupts
from aiquery.runtime.batching import Batcher
from aiquery.runtime.job import Services
from aiquery.runtime.journal import Entry
from aiquery.runtime.limits import Budget, concurrency
from aiquery.runtime.loop import BackgroundLoop
from aiquery.runtime.plan import Call, Plan, calls_of
from aiquery.runtime.progress import Progress
from aiquery.runtime.recorder import Recorder
from aiquery.runtime.scheduler import Scheduler
from aiquery.runtime.slots import Slots
from aiquery.runtime.statements import Claim, Statement, Statements
from aiquery.runtime.tracing import Tracer, active_span
from aiquery.runtime.transport import Transport
from aiquery.runtime.window import Window
from aiquery.settings import Settings
from aiquery.udfs import Binding, Rows, Signature, Task, Usage

T = TypeVar("T")

_MOST_UNFINISHED_BYTES = 256 * 2**20
_MOST_BEHIND_IN_SESSION = 4096
# A stopped statement waits this long for its calls in flight. Slower ones are stored when they arrive.
_STOP_GRACE_SECONDS = 1.0


class Runtime:
    """Implements `udfs.Host`. On executors it is one of `shares` runtimes with the same `namespace`."""

    def __init__(
        self,
        settings: Settings,
        signatures: Mapping[str, Signature],
        make_plan: Callable[[Usage, Callable[[str], Target]], Plan],
        *,
        shares: int = 1,
        namespace: str | None = None,
    ) -> None:
        self.settings = settings
        self.signatures = signatures
        self._make_plan = make_plan
        self._plans: dict[Usage, Plan] = {}
        self._resumable = namespace is None
        self._slots = Slots()
        self.loop = BackgroundLoop()
        transport = Transport(settings.max_reply_bytes)
        self.catalog = Catalog(settings, transport.get_json)
        self.tracer = Tracer(settings, self.catalog.workspace, self.loop)
        recorder = Recorder(settings.state_dir, self.tracer.spool)
        budget, progress = Budget(settings.max_calls, settings.max_tokens), Progress(settings.progress)
        self.services = Services(
            settings,
            shares,
            self.catalog,
            transport,
            recorder,
            Batcher(recorder),
            budget,
            self.tracer,
            progress,
        )
        self.scheduler = Scheduler(self.services, self._slots)
        self.statements = Statements(recorder, self._slots, namespace or secrets.token_hex(), self._resumable)
        self.on_close: list[Callable[[], Coroutine[Any, Any, None]]] = [transport.close]
        """Run on the event loop, once the last call has ended."""

    def bind(self, usage: Usage) -> Binding:
        plan = self.plan(usage)
        interrupts.arm()
        if self.tracer.enabled:
            plan.parent_span = active_span()
        return Binding(plan.result.type, plan.per_row)

    def submit(
        self, usage: Usage, statement: str, rows: pa.RecordBatch, occurrences: Rows | None
    ) -> list[bytes | None]:
        plan = self.plan(usage)
        calls = self.calls(plan, rows)

        async def start_when_there_is_room() -> list[bytes | None]:
            claim = self.statements.claim(statement, plan, plan)
            await claim.until(lambda: self.room(claim))
            await self.raise_if_stopped(claim)
            return self.start(claim, calls, occurrences)

        return self.wait(start_when_there_is_room())

    def collect(self, usage: Usage, statement: str, tickets: Sequence[bytes | None]) -> pa.Array:
        plan = self.plan(usage)
        waiting = list(tickets)

        async def read_when_done() -> list[Entry | None]:
            claim = self.statements.claim(statement, plan, plan)

            def all_done() -> bool:
                while waiting and not self.scheduler.is_running(claim, waiting[-1]):
                    waiting.pop()
                return not waiting

            await claim.until(all_done)
            await self.raise_if_stopped(claim)
            return self.results(claim, tickets)

        entries = self.wait(read_when_done())
        self.tracer.flush()
        return plan.result.unpack(entries)

    def open_stream(self, usage: Usage, task: Task) -> Window:
        return Window(self, self.plan(usage), task)

    def cancel(self, statement: str | None = None) -> None:
        """Safe from any thread, and in a signal handler."""
        self.loop.post(lambda: self.statements.stop(self._cancelled, statement))

    def last_cancellation(self) -> CancelledError | None:
        """The latest statement's error, if it was cancelled. It names the run to resume."""
        statement = self.loop.call(self.statements.latest)
        return statement.stopped if statement and isinstance(statement.stopped, CancelledError) else None

    def close(self) -> None:
        """Wait for the calls in flight, which are paid for, unless the user interrupts that."""
        try:
            self.loop.wait(self._drain())
        finally:
            try:
                self.loop.wait(self._release())
            finally:
                self.tracer.close()
                self.loop.close()
                self.catalog.close()
                self._slots.close()

    def plan(self, usage: Usage) -> Plan:
        if usage not in self._plans:
            self._plans.setdefault(usage, self._make_plan(usage, self.resolve))
        return self._plans[usage]

    def resolve(self, name: str) -> Target:
        return self.catalog.resolved.get(name) or self.wait(self.catalog.resolve(name))

    def calls(self, plan: Plan, rows: pa.RecordBatch) -> list[Call | None]:
        return calls_of(plan, rows, self.resolve)

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Run on the event loop, from an engine's thread."""
        try:
            return self.loop.wait(work)
        except concurrent.futures.CancelledError:
            raise CancelledError("The registration was closed.") from None
        except Exception:
            self.tracer.flush()
            raise

    # The rest runs on the event loop.

    def start(self, claim: Claim, calls: list[Call | None], origin: Task | Rows | None) -> list[bytes | None]:
        """Start the calls and return their keys. `origin` tells apart equal rows of a per-row call."""
        present = [call for call in calls if call]
        origin = origin if claim.plan.per_row else None
        keys = self._slots.keys_of(claim.statement.id, calls, origin, self._resumable)
        if present:
            claim.targets.update(call.target for call in present)
            self.services.progress.watch(
                claim.statement.id, self.scheduler.in_flight, lambda: self.scheduler.idle
            )
            self.scheduler.submit(claim, keys, present)
        remaining = iter(keys)
        return [call and next(remaining) for call in calls]

    def results(self, claim: Claim, keys: Sequence[bytes | None]) -> list[Entry | None]:
        if self.scheduler.idle:
            self.services.progress.rest()
        return self.scheduler.results(claim, keys) if any(keys) else [None] * len(keys)

    def window_size(self, claim: Claim) -> int:
        """The rows that it takes to fill the slots of the claim's endpoints."""
        rows = 0
        for named in filter(None, claim.targets or [claim.plan.target]):
            target = named.loop_over or named
            rows_a_call = target.settings.batch_size if target.protocol.batches else 1
            rows += concurrency(target, self.settings, self.services.shares) * rows_a_call
        return rows or max(1, self.settings.max_concurrency // self.services.shares)

    def room(self, claim: Claim) -> int:
        """How many rows would fill the slots and as many again: half a window or more, or else none."""
        if claim.unfinished_bytes > _MOST_UNFINISHED_BYTES:
            return 0
        size = self.window_size(claim)
        room = 2 * size - claim.unfinished + min(claim.behind_in_session, _MOST_BEHIND_IN_SESSION)
        return room if 2 * room >= size else 0

    async def raise_if_stopped(self, claim: Claim) -> None:
        if (error := claim.statement.stopped) is not None:
            if not isinstance(error, CancelledError):
                await self.scheduler.drain(_STOP_GRACE_SECONDS)
            self.services.recorder.commit()
            self.services.progress.rest()
            raise type(error)(*error.args)

    def _cancelled(self, statement: Statement) -> CancelledError:
        runs = [claim.run for claim in statement.claims.values()] or [statement.run]
        return CancelledError(f"The statement was cancelled.{self.scheduler.advice(runs[0])}")

    async def _drain(self) -> None:
        self.statements.stop(self._cancelled)
        await self.scheduler.drain(_STOP_GRACE_SECONDS)
        self.services.progress.rest()
        if count := self.scheduler.in_flight():
            self.services.progress.say(
                f"Waiting for {count} calls that are paid for. Interrupt to abandon them."
            )
        await self.scheduler.drain()

    async def _release(self) -> None:
        await self.scheduler.abort()
        await asyncio.gather(*(close() for close in self.on_close), return_exceptions=True)
        self.services.recorder.close()
