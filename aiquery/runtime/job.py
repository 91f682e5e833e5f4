"""The work for one call, and all that a function or an agent loop may use to do it."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from aiquery.client.caller import Caller
from aiquery.endpoints.target import Target
from aiquery.errors import Abandoned, OutcomeUnknown, RowError, TransientError
from aiquery.protocols.messages import Reply, Request
from aiquery.protocols.polling import Forgotten
from aiquery.runtime.outcome import CallRecord, Row
from aiquery.runtime.services import Services
from aiquery.runtime.spans import CallTrace, OpenSpan
from aiquery.runtime.steps import Steps
from tracing_tables import Span


class Job(CallRecord):
    """Its requests and tools are journalled as steps, so that a replay repeats none of them."""

    trace: CallTrace | None = None
    parent_span: tuple[str, str] | None = None
    setup: object = object
    """See `Caller.setup`."""
    is_stopped = False
    busy = 0
    """Requests and tools in progress. They are paid for, so closing waits for them."""

    def __init__(
        self, services: Services, function: str, target: Target, row: Row, run_name: str, steps: Steps
    ) -> None:
        super().__init__(function, target, row, run_name)
        self.services = services
        self.settings = services.settings
        self.steps = steps
        self.held_slots: list[Callable[[], None]] = []

    def is_wanted(self) -> bool:
        return not self.is_stopped

    def retries_unknown(self) -> bool:
        """Whether the user wants a request sent again that may have run."""
        return False

    def group(self) -> object:
        return self

    def has_stored_answers(self) -> bool:
        return False

    def waiting(self, rows: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def session(self, session_id: str | None) -> contextlib.AbstractAsyncContextManager[None]:
        """Within the block, it is this job's turn in the agent's session."""
        return contextlib.nullcontext()

    def check_wanted(self) -> None:
        if not self.is_wanted():
            raise Abandoned

    def begin(self) -> None:
        if self.started_ns is None:
            self.started_ns = time.time_ns()
            self._start_trace()

    async def ask(self, step: str, target: Target, request: Request) -> Reply:
        """Call an endpoint, or return the reply that `keep` stored for this step.

        The slot stays taken until the reply is in the journal: by `keep`, `once`, or the job's end.
        """
        steps = self.steps
        if stored := steps.recall(step):
            self.reply = Reply.from_json(stored)
            return self.reply
        if target.runs_once and steps.stored:
            self._refuse_if_it_may_have_run(step)
        caller = _StepCaller(self, "batch" if target.batches else step, target)
        try:
            reply = await self.services.client.send(target, request, caller)
        except RowError as error:
            if isinstance(error, OutcomeUnknown | Forgotten):  # it may be billed all the same
                self.calls += 1
                self.unpriced += 1
            else:
                steps.settle(step)
            raise
        steps.settle(step)
        self.add_reply(reply)
        if reply.problem:
            raise RowError(reply.problem)
        return reply

    async def keep(self, step: str, reply: Reply) -> None:
        """Journal a reply that the job goes on from. Never keep the last: a resume has to ask that again."""
        await self.steps.note(step, reply)
        self.release_slots()

    async def once(self, step: str, compute: Callable[[], Awaitable[Any]]) -> Any:
        """Do something with side effects, such as running a tool. A replay gets its JSON result."""
        if step not in self.steps.stored:
            self.check_wanted()
            self.busy += 1
            try:
                await self.steps.note(step, await compute())
            finally:
                self.busy -= 1
            self.release_slots()
        return self.steps.recall(step)

    def span(self, name: str, span_type: str, inputs: Any) -> OpenSpan:
        """Trace a turn or a tool call. Requests and spans inside it become its children."""
        self.check_wanted()
        return OpenSpan(self._start_trace(), self, name, span_type, inputs)

    def release_slots(self) -> None:
        while self.held_slots:
            self.held_slots.pop()()

    def _start_trace(self) -> CallTrace | None:
        self.trace = self.trace or self.services.tracer.begin(self.parent_span)
        return self.trace

    def _refuse_if_it_may_have_run(self, step: str) -> None:
        if self.steps.may_have_run(step) and not (self.retries_unknown() or self.steps.server_id(step)):
            raise OutcomeUnknown(
                "The outcome is unknown: this request was sent before, and no answer came. The agent may have run, "
                "so it is not called again. If it has not, or may run twice, resume with retry_unknown=True or "
                "--retry-unknown."
            )


class _StepCaller(Caller):
    """Journals and traces what the client reports of one of a job's requests."""

    _span: Span | None = None

    def __init__(self, job: Job, step: str, target: Target) -> None:
        self._job, self._steps, self._step, self._target = job, job.steps, step, target
        self.setup, self.has_begun = job.setup, job.started_ns is not None
        self.trace_destination = job.services.tracer.forwarded_destination
        if job.steps.stored:
            self.has_failed_before, self.run_id = job.steps.failures > 0, job.steps.server_id(step)

    def is_wanted(self) -> bool:
        return self._job.is_wanted()

    def group(self) -> object:
        return self._job.group()

    def has_stored_answers(self) -> bool:
        return self._job.has_stored_answers()

    def unique_id(self, purpose: str) -> str:
        return self._steps.unique_id(f"{purpose} {self._steps.id_step(self._step)}")

    def has_met(self, status: int | None) -> bool:
        return bool(self._steps.recall(f"{self._step}/met/{status}"))

    async def met(self, status: int | None) -> None:
        await self._steps.note(f"{self._step}/met/{status}", True)

    async def attached(self, run_id: str) -> None:
        await self._steps.note(self._steps.id_step(self._step), run_id)

    async def sending(self) -> None:
        await self._steps.sending(self._step)

    async def not_taken(self) -> None:
        await self._steps.not_taken(self._step)

    async def stored(self) -> None:
        await self._job.services.recorder.save([])

    def got_slot(self) -> None:
        self._job.begin()

    def keep_slot(self, release: Callable[[], None]) -> None:
        self._job.held_slots.append(release)

    def waiting(self, rows: int) -> contextlib.AbstractContextManager[None]:
        return self._job.waiting(rows)

    def attempting(self) -> None:
        self._job.attempts += 1

    def request_began(self, method: str) -> Mapping[str, str]:
        self._job.busy += 1
        if not (trace := self._job.trace):
            return {}
        self._span = trace.begin_request(method, self._target)
        return {"traceparent": f"00-{trace.trace_id}-{self._span.span_id}-01"}

    def request_ended(self, status: int | None, error: BaseException | None) -> None:
        self._job.busy -= 1
        if self._job.trace and self._span:
            self._job.trace.end_request(self._span, status, error)

    def replied(self, reply: Reply) -> None:
        if self._job.trace and reply.agent_trace:
            self._job.trace.graft(reply.agent_trace, self._span.span_id if self._span else None)

    def will_retry(self, error: TransientError, delay: float) -> None:
        if self._job.trace:
            self._job.trace.log_retry(self._span.span_id if self._span else None, error, delay)
