"""The runtime: the one object that owns a job's connections, limits, journal and spans."""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import secrets
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import pyarrow as pa

from aiquery.endpoints.catalog import Catalog
from aiquery.endpoints.target import Target
from aiquery.errors import AiQueryError, CancelledError
from aiquery.runtime import interrupts
from aiquery.runtime.advice import advised
from aiquery.runtime.batching import Batcher
from aiquery.runtime.job import Services
from aiquery.runtime.journal import Entry
from aiquery.runtime.keys import keyed
from aiquery.runtime.limits import Budget, concurrency
from aiquery.runtime.loop import BackgroundLoop
from aiquery.runtime.operation import RESULT, Operation, calls_of
from aiquery.runtime.progress import Progress
from aiquery.runtime.recorder import Recorder
from aiquery.runtime.rows import Batch
from aiquery.runtime.scheduler import Scheduler
from aiquery.runtime.statements import Claim, Execution, Statement, Statements
from aiquery.runtime.tracing import Tracer, active_span
from aiquery.runtime.transport import Transport
from aiquery.runtime.window import Window
from aiquery.settings import Settings
from aiquery.udfs import LABEL, PLACE, Binding, Signature, Task, Usage, joined

T = TypeVar("T")

_CLAIM_BYTES = 4
_MOST_UNFINISHED_BYTES = 256 * 2**20
_MOST_BEHIND_IN_SESSION = 4096
# Long answers are held once, in the array that the engine gets, and not as journal entries too.
_ROWS_A_READ = 256
# A stopped statement waits this long for its calls in flight. Slower ones are stored when they arrive.
_STOP_GRACE_SECONDS = 1.0


class Runtime:
    """Implements `udfs.Host`. On executors it is one of `shares` runtimes with the same `namespace`."""

    def __init__(
        self,
        settings: Settings,
        signatures: Mapping[str, Signature],
        make_operation: Callable[[Usage, Callable[[str], Target]], Operation],
        *,
        shares: int = 1,
        namespace: str | None = None,
    ) -> None:
        self.settings = settings
        self.signatures = signatures
        self._make_operation = make_operation
        self._operations: dict[Usage, Operation] = {}
        self._is_shared = namespace is not None
        self._binding = threading.local()
        self.loop = BackgroundLoop()
        transport = Transport(settings.max_reply_bytes)
        self.catalog = Catalog(settings, transport.get_json)
        try:
            self.tracer = Tracer(settings, self.catalog.workspace, self.loop)
        except BaseException:
            self.loop.close()
            raise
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
        self.scheduler = Scheduler(self.services)
        self.statements = Statements(
            recorder, self.services.numbers, namespace or secrets.token_hex(), not self._is_shared
        )
        self.on_close: list[Callable[[], Coroutine[Any, Any, None]]] = [transport.close]
        """Run on the event loop, once the last call has ended."""

    def bind(self, usage: Usage) -> Binding:
        self.loop.refuse_if_inherited()
        operation = self.operation(usage)
        interrupts.arm()
        if self.tracer.enabled:
            operation.parent_span = active_span()
        getattr(self._binding, "operations", []).append(operation)
        return Binding(operation.result.type, operation.per_row, operation.call)

    @contextlib.contextmanager
    def bound_operations(self) -> Iterator[list[Operation]]:
        """Lists the calls that the engine binds for this thread."""
        self._binding.operations = []
        try:
            yield self._binding.operations
        finally:
            del self._binding.operations

    def submit(self, usage: Usage, task: Task, rows: pa.RecordBatch, last: bool) -> list[bytes | None]:
        operation = self.operation(usage)
        batch = self.batch(operation, task, rows, last)

        async def start_when_there_is_room() -> list[bytes | None]:
            claim = self.statements.claim(batch.task, operation, operation)
            await claim.until(lambda: self.room(claim))
            await self.raise_if_stopped(claim)
            keys = await self.start(claim, batch)
            # A ticket starts with its claim's place, since two results in one query may have the same call.
            place = list(claim.execution.claims.values()).index(claim).to_bytes(_CLAIM_BYTES)
            return [key and place + key for key in keys]

        return self.wait(start_when_there_is_room())

    def collect(self, usage: Usage, execution: str, tickets: Sequence[bytes | None]) -> pa.Array:
        result, first = self.operation(usage).result, next(filter(None, tickets), None)
        if first is None:
            return result.unpack([None] * len(tickets))
        keys = [ticket and ticket[_CLAIM_BYTES:] for ticket in tickets]
        waiting = list(keys)

        async def when_done(place: int) -> Claim:
            claim = list(self.statements.execution(execution).claims.values())[place]

            def all_done() -> bool:
                while waiting and not self.scheduler.is_running(claim, waiting[-1]):
                    waiting.pop()
                return not waiting

            await claim.until(all_done)
            await self.raise_if_stopped(claim)
            return claim

        claim = self.wait(when_done(int.from_bytes(first[:_CLAIM_BYTES])))

        async def read(start: int) -> list[Entry | None]:
            return self.results(claim, keys[start : start + _ROWS_A_READ])

        results = joined(result.unpack(self.wait(read(start))) for start in range(0, len(keys), _ROWS_A_READ))
        self.tracer.flush()
        return results

    def open_stream(self, usage: Usage, task: Task) -> Window:
        return Window(self, self.operation(usage), task)

    def cancel(self, execution: str | None = None) -> None:
        """Safe from any thread, and in a signal handler."""
        self.loop.post(lambda: self.statements.stop(self._cancelled, execution))

    def last_cancellation(self) -> CancelledError | None:
        """The latest execution's error, if it was cancelled. It names the run to resume."""
        execution = self.loop.call(self.statements.latest)
        return execution.stopped if execution and isinstance(execution.stopped, CancelledError) else None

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
                self.statements.numbers.close()

    def operation(self, usage: Usage) -> Operation:
        if usage not in self._operations:
            self._operations.setdefault(usage, self._make_operation(usage, self.resolve))
        return self._operations[usage]

    def resolve(self, name: str) -> Target:
        return self.catalog.resolved.get(name) or self.wait(self.catalog.resolve(name))

    def batch(self, operation: Operation, task: Task, rows: pa.RecordBatch, last: bool) -> Batch:
        """Takes the columns that say which rows these are from those that say what is asked."""
        names = rows.schema.names
        if RESULT in names and len(rows):
            task = dataclasses.replace(task, result=rows[RESULT][0].as_py())
        labels, places = (
            rows[name].fill_null(0).to_pylist() if operation.per_row and name in names else None
            for name in (LABEL, PLACE)
        )
        asked = rows.select([name for name in names if name not in (RESULT, LABEL, PLACE)])
        return Batch(task, calls_of(operation, asked, self.resolve), labels, places, last)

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

    async def start(self, claim: Claim, batch: Batch) -> list[bytes | None]:
        """Start the calls and return their keys."""
        try:
            rows = keyed(claim, batch, self.statements.failed, self._is_shared)
            if rows.calls:
                claim.targets.update(call.target for call in rows.calls)
                self.services.progress.watch(
                    claim.execution.id, self.scheduler.in_flight, lambda: self.scheduler.idle
                )
                self.scheduler.submit(claim, rows)
        except AiQueryError as error:
            claim.execution.stop(advised(error, claim.run, self.settings))
            await self.raise_if_stopped(claim)
        remaining = iter(rows.keys)
        return [call and next(remaining) for call in batch.calls]

    def results(self, claim: Claim, keys: Sequence[bytes | None]) -> list[Entry | None]:
        if self.scheduler.idle:
            self.services.progress.rest()
        return self.scheduler.results(claim, keys) if any(keys) else [None] * len(keys)

    def window_size(self, claim: Claim) -> int:
        """The rows that it takes to fill the slots of the claim's endpoints."""
        rows = 0
        for named in filter(None, claim.targets or [claim.operation.target]):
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

    def give_up(self, statement: Statement) -> None:
        """The engine has ended its latest execution with an error, which may be none of ours."""
        if execution := self.statements.latest(statement):
            execution.stop(self._cancelled(execution))
            self.statements.fail(execution)

    async def raise_if_stopped(self, claim: Claim) -> None:
        if (error := claim.execution.stopped) is not None:
            self.statements.fail(claim.execution)
            if not isinstance(error, CancelledError):
                await self.scheduler.drain(_STOP_GRACE_SECONDS)
            self.services.recorder.commit()
            self.services.progress.rest()
            raise type(error)(*error.args)

    def _cancelled(self, execution: Execution) -> AiQueryError:
        error = CancelledError("The statement was cancelled.")
        runs = [statement.block.run for statement in execution.looks]
        return advised(error, runs[-1], self.settings) if runs else error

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
