"""The one retry layer. A retry never runs an agent twice."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

from aiquery.errors import AiQueryError, NotTaken, OutcomeUnknown, Refused, RowError, SetupError, Unauthorized
from aiquery.protocols.base import Reply, Request
from aiquery.runtime import failures, refusals
from aiquery.runtime.exchange import LiveExchange
from aiquery.runtime.limits import Lane

if TYPE_CHECKING:
    from aiquery.runtime.job import Job

_CONNECTS_TO_A_NEW_ENDPOINT = 3
_LONGEST_DELAY_SECONDS = 60
# In units of `retry_delay`, for a row that gets one 429 after another while the rest are served.
_LONGEST_FREE_WAIT = 8
# A row that is refused more often says more about itself.
_REFUSALS_THAT_SHOW_THE_RATE = 2
_jitter = random.Random()


async def send(
    job: "Job",
    lane: Lane,
    step: str,
    request: Request,
    check_wanted: Callable[[], None],
    rows: int = 1,
    more_to_try: bool = False,
) -> Reply:
    """Make one call, in a slot that the caller holds. A batch says its `rows`, and whether parts of it follow."""
    target = lane.target
    url = await target.start() if target.start else target.url
    exchange = LiveExchange(job, lane, step, url, check_wanted)
    call = Attempts(job, lane, step, exchange, rows, more_to_try)
    try:
        return await call.until_answered(request)
    finally:
        lane.health.leave(call.trial)
        if exchange.charged and not exchange.taken:
            job.services.budget.calls -= 1


class Attempts:
    """Those of one call."""

    _counted = 0

    def __init__(
        self, job: "Job", lane: Lane, step: str, exchange: LiveExchange, rows: int, more_to_try: bool
    ) -> None:
        self.job = job
        self.lane = lane
        self.exchange = exchange
        self.rows = rows
        self.more_to_try = more_to_try
        self.trial = lane.health.enter(job)
        self._step = step
        self._last_failure = time.monotonic()

    async def until_answered(self, request: Request) -> Reply:
        while True:
            if self.lane.health.paused:
                await self._wait_for_endpoint(has_slot=True)
            self.job.attempts += 1
            try:
                return self._accept(await self.lane.target.protocol.attempt(self.exchange, request))
            except (RowError, Unauthorized) as error:
                error.__traceback__ = None  # its frames hold what was read of the reply
                self.exchange.count_as_served()
                error.args = (
                    self.exchange.redact(str(error)),
                )  # it may quote a reply that came under HTTP 200
                await self._get_over(error)

    @property
    def has_worked(self) -> bool:
        """Whether the endpoint has answered this process, or this run."""
        return self.lane.last_success > 0 or self.job.run.reused > 0

    def check_wanted(self) -> None:
        self.exchange.check_wanted_or_running()

    async def remember(self, status: int | None) -> None:
        """On a resume only the rows that fail are left, which must not look like a failing endpoint."""
        if self.has_worked:
            await self.job.note(f"{self._step}/met/{status}", True)

    def met_before(self, status: int | None) -> bool:
        return bool(self.job.recall(f"{self._step}/met/{status}"))

    @contextlib.asynccontextmanager
    async def without_slot(self, take_again: bool = True, after: float = 0) -> AsyncIterator[None]:
        """Let another row go meanwhile: it need not wait, and it shows whether the endpoint works."""
        gate, claim = self.lane.gate, self.job.claims[-1]
        asyncio.get_running_loop().call_later(after, gate.release)
        claim.behind_in_session += self.rows
        claim.changed.set()
        has_slot = False
        try:
            yield
            if take_again:
                await gate.acquire(begun=True)
                has_slot = True
        finally:
            claim.behind_in_session -= self.rows
            if not has_slot:
                gate.overdraw()  # the caller gives one back however we end

    def _accept(self, reply: Reply) -> Reply:
        job, exchange = self.job, self.exchange
        # A run that ended in a failure would only report it again.
        failure = reply.problem and exchange.run_id is None and failures.within(reply, exchange.is_agent)
        if reply.input_tokens is not None or reply.output_tokens is not None:
            used = (reply.input_tokens or 0) + (reply.output_tokens or 0)
            job.services.budget.tokens += used
            job.services.progress.tokens += used
            if exchange.estimated_tokens:
                self.lane.pacer.settle(exchange.estimated_tokens, used)
        elif not failure:
            # Without reported usage, the budget goes by the size of the text.
            job.services.budget.tokens += round(exchange.estimated_tokens + len(reply.text or "") / 4)
        reply = exchange.without_secrets(reply)
        if job.trace and reply.agent_trace:
            job.trace.graft(reply.agent_trace, exchange.span_id)
        if failure:
            raise exchange.failed_after_all(failure)
        exchange.count_as_served()
        return reply

    async def _get_over(self, error: AiQueryError) -> None:
        """Return when the next attempt is due, or raise what ends the call."""
        settings = self.job.services.settings
        longest_wait = max(settings.outage_timeout, _LONGEST_DELAY_SECONDS)
        if isinstance(error, NotTaken) and (error.retry_after or 0) > longest_wait:
            raise await refusals.verdict(self, error)
        if isinstance(error, NotTaken | OutcomeUnknown):
            self._count(error)
            await self._give_up_if_due(error)
            return await self._back_off(error)
        # A poll holds nothing of the row's.
        if self.exchange.posted and (
            isinstance(error, Refused) or (isinstance(error, Unauthorized) and error.forbidden)
        ):
            raise await refusals.verdict(self, error)
        raise error

    def _count(self, error: NotTaken | OutcomeUnknown) -> None:
        exchange, health, trial = self.exchange, self.lane.health, self.trial
        max_attempts = self.job.services.settings.max_attempts
        if isinstance(error, OutcomeUnknown):
            exchange.may_have_started = True
            if exchange.run_id is None:
                exchange.charged = exchange.taken = False
        elif error.status is None and not health.reached:
            self._counted += 1
            if self._counted >= min(_CONNECTS_TO_A_NEW_ENDPOINT, max_attempts):
                url = self.lane.target.shown_url
                raise SetupError(f"{error} Check its url ({url}), and that the server is running.")
            return

        was_at_fault = trial.at_fault = trial.at_fault or (
            not trial.failures and self.met_before(error.status)
        )
        # A proxy cuts the line to every run that takes long, which is no outage.
        line_was_cut = (
            exchange.is_following and isinstance(error, OutcomeUnknown) and error.status in (None, 504)
        )
        is_endpoints = not (line_was_cut and not health.paused) and health.failed(
            trial, error, exchange.sent.time, is_last_try=self._counted + 1 >= max_attempts
        )
        if isinstance(error, NotTaken) and error.status == 429 and not was_at_fault:
            if trial.at_fault:
                self.lane.pacer.found.excuse_one()
            elif not health.paused and trial.failures <= _REFUSALS_THAT_SHOW_THE_RATE:
                self.lane.pacer.refused(exchange.sent, error.retry_after)

        # Waiting for one's turn, or for a line to a run that goes on, is no attempt while others are served.
        waiting = error.status == 429 or (exchange.run_id is not None and error.status is None)
        self._counted += not (is_endpoints or (waiting and health.served_others_since(self._last_failure)))
        self._last_failure = time.monotonic()

    async def _give_up_if_due(self, error: NotTaken | OutcomeUnknown) -> None:
        exchange = self.exchange
        is_spent = self._counted >= self.job.services.settings.max_attempts
        may_be_the_rows = (
            error.status != 429 and not failures.says_unavailable(error) and not exchange.is_following
        )
        if may_be_the_rows or is_spent:
            await self.remember(error.status)
        if isinstance(error, OutcomeUnknown) and exchange.run_id is None and exchange.runs_once:
            error.args = (
                f"{_sentence(error)} The agent may have run, so it is not called again. "
                "If running twice is safe, declare the endpoint idempotent.",
            )
            raise error
        if is_spent:
            error.args = (f"{_sentence(error)} Gave up after {self._counted} attempts.",)
            raise error
        if exchange.is_following and not self.lane.health.paused:
            exchange.check_deadline()

    async def _back_off(self, error: NotTaken | OutcomeUnknown) -> None:
        job, lane, exchange = self.job, self.lane, self.exchange
        first = job.services.settings.retry_delay
        delay = retry_delay(error, self._counted, first)
        if self.trial.at_fault and error.status == 429:
            delay = max(delay, first * min(self.trial.failures - 1, _LONGEST_FREE_WAIT))
        job.services.progress.retried += 1
        if job.trace:
            job.trace.log_retry(exchange.span_id, error, delay)
        if exchange.is_following:  # its run takes a slot on the server
            return await exchange.back_off(delay)
        async with self.without_slot(after=lane.timeout if leaves_agent_running(lane, error) else 0):
            await exchange.back_off(delay)
            await self._wait_for_endpoint(has_slot=False)

    async def _wait_for_endpoint(self, has_slot: bool) -> None:
        began = time.monotonic()
        await self.lane.health.wait_for_turn(self.trial, self.check_wanted, has_slot)
        if self.exchange.deadline is not None:
            self.exchange.deadline += time.monotonic() - began


def leaves_agent_running(lane: Lane, error: BaseException) -> bool:
    """Then its slot stays taken for one more timeout, since the server still counts it."""
    return isinstance(error, OutcomeUnknown) and error.timed_out and lane.target.kind == "agent"


def retry_delay(error: NotTaken | OutcomeUnknown, counted: int, first: float) -> float:
    if isinstance(error, NotTaken) and error.retry_after:
        return error.retry_after * _jitter.uniform(1, 1.1)
    # Rate limits often count by the minute, so a 429's attempts have to last about that long.
    scale = 4 if error.status == 429 and counted else 1
    return min(scale * first * 2.0 ** max(0, counted - 1), _LONGEST_DELAY_SECONDS) * _jitter.uniform(
        0.75, 1.25
    )


def _sentence(error: Exception) -> str:
    return str(error).rstrip(".") + "."
