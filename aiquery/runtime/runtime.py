"""What an engine talks to: it binds calls, hands over their rows, and takes their results."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

import pyarrow as pa

from aiquery.errors import AiQueryError, CancelledError, SetupError
from aiquery.runtime import interrupts
from aiquery.runtime.journal import Entry
from aiquery.runtime.operation import Operation
from aiquery.runtime.rows import Batch, batch_of
from aiquery.runtime.runs import advised
from aiquery.runtime.scheduler import Scheduler
from aiquery.runtime.services import Services
from aiquery.runtime.statements import Claim, Execution, Statement, Statements
from aiquery.runtime.stream import Stream
from aiquery.runtime.tracing import active_span
from aiquery.runtime.window import STOP_GRACE_SECONDS, Window
from aiquery.udfs import Binding, Signature, Task, Usage, joined

_CLAIM_BYTES = 4
# Long answers are held once, in the array that the engine gets, and not as journal entries too.
_ROWS_A_READ = 256


class Runtime:
    """Implements `udfs.Host`. On executors it is one of several with the same `namespace`."""

    def __init__(
        self,
        services: Services,
        signatures: Mapping[str, Signature],
        make_operation: Callable[[Usage], Operation],
        namespace: str | None = None,
    ) -> None:
        self.services = services
        self.settings, self.loop, self.tracer = services.settings, services.loop, services.tracer
        self.wait, self.resolve = services.wait, services.resolve
        self.signatures = signatures
        self.statements = Statements(services.recorder, namespace)
        self._scheduler = Scheduler(services)
        self._make_operation = make_operation
        self._operations: dict[Usage, Operation] = {}
        self._binding = threading.local()

    def operation(self, usage: Usage) -> Operation:
        if usage not in self._operations:
            self._operations.setdefault(usage, self._make_operation(usage))
        return self._operations[usage]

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

    def batch(self, operation: Operation, task: Task, rows: pa.RecordBatch, last: bool) -> Batch:
        return batch_of(operation, task, rows, last, self.resolve)

    def submit(self, usage: Usage, task: Task, rows: pa.RecordBatch, last: bool) -> list[bytes | None]:
        operation = self.operation(usage)
        batch = self.batch(operation, task, rows, last)

        async def start_when_there_is_room() -> list[bytes | None]:
            claim = self.statements.claim(batch.task, operation, operation)
            window = self._window(claim)
            await claim.until(window.room)
            await window.raise_if_stopped()
            keys = await window.start(batch)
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

        async def when_done(place: int) -> Window:
            window = self._window(list(self.statements.execution(execution).claims.values())[place])

            def all_done() -> bool:
                while waiting and not window.is_running(waiting[-1]):
                    waiting.pop()
                return not waiting

            await window.claim.until(all_done)
            await window.raise_if_stopped()
            return window

        window = self.wait(when_done(int.from_bytes(first[:_CLAIM_BYTES])))

        async def read(start: int) -> list[Entry | None]:
            return window.results(keys[start : start + _ROWS_A_READ])

        results = joined(result.unpack(self.wait(read(start))) for start in range(0, len(keys), _ROWS_A_READ))
        self.tracer.flush()
        return results

    def open_stream(self, usage: Usage, task: Task) -> Stream:
        claim = self.loop.call(self.statements.claim, task, self.operation(usage), object())
        return Stream(self.services, self._window(claim), task)

    def cancel(self, execution: str | None = None) -> None:
        """Safe from any thread, and in a signal handler."""
        self.loop.post(lambda: self.statements.stop(self._cancelled, execution))

    def last_cancellation(self) -> CancelledError | None:
        """The latest execution's error, if it was cancelled. It names the run to resume."""
        execution = self.loop.call(self.statements.latest)
        return execution.stopped if execution and isinstance(execution.stopped, CancelledError) else None

    def sum_up(self) -> None:
        """A statement has ended, so its closing line is due. While calls are under way, that comes later."""
        with contextlib.suppress(SetupError):  # it was given when the registration closed
            self.loop.call(lambda: self.services.progress.sum_up() if self._scheduler.idle else None)

    def give_up(self, statement: Statement) -> None:
        """On the event loop: the engine has ended its latest execution with an error, which may be none of ours."""
        if execution := self.statements.latest(statement):
            execution.stop(self._cancelled(execution))
            self.statements.fail(execution)

    def close(self) -> None:
        """Wait for the calls in flight, which are paid for, unless the user interrupts that."""
        with contextlib.closing(self.statements.numbers), contextlib.closing(self.services):
            try:
                self.loop.wait(self._drain())
            finally:
                self.loop.wait(self._scheduler.abort())

    def _window(self, claim: Claim) -> Window:
        return Window(self.services, self.statements, self._scheduler, claim)

    def _cancelled(self, execution: Execution) -> AiQueryError:
        error = CancelledError("The statement was cancelled.")
        runs = [statement.block.run for statement in execution.looks]
        return advised(error, runs[-1], self.settings) if runs else error

    async def _drain(self) -> None:
        self.statements.stop(self._cancelled)
        await self._scheduler.drain(STOP_GRACE_SECONDS)
        self.services.progress.rest()
        if count := self.services.client.in_flight():
            self.services.progress.say(
                f"Waiting for {count} calls that are paid for. Interrupt to abandon them."
            )
        await self._scheduler.drain()
        self.services.progress.sum_up()
