"""Decides whether and when a call is tried again. A retry never runs an agent twice."""

import asyncio
import time
from collections.abc import Sequence

from aiquery.client import refusals
from aiquery.client.caller import Caller
from aiquery.client.exchange import LiveExchange
from aiquery.client.health import says_unavailable
from aiquery.client.limits import Lane
from aiquery.errors import (
    NotTaken,
    OutcomeUnknown,
    Refused,
    RowError,
    SetupError,
    TransientError,
    Unauthorized,
    sentence,
)
from aiquery.http.retrying import LONGEST_DELAY_SECONDS, given_up, retry_delay, retrying
from aiquery.protocols.messages import Reply, Request
from aiquery.protocols.quirks import CAPS

_A_MODEL = ' If it is a plain model, declare kind = "model".'
_CONNECTS_TO_A_NEW_ENDPOINT = 3
# In units of `retry_delay`, for a row that gets one 429 after another while the rest are served.
_LONGEST_FREE_WAIT = 8
# A row that is refused more often says more about itself.
_REFUSALS_THAT_SHOW_THE_RATE = 2


async def send(lane: Lane, request: Request, callers: Sequence[Caller], more_to_try: bool = False) -> Reply:
    """Make one call, in a slot that is held for it. `more_to_try` says that other parts of its batch follow."""
    for caller in callers:
        caller.got_slot()
    target = lane.target
    exchange = LiveExchange(lane, await target.start() if target.start else target.url, callers)
    if request.parameters:
        caps = (request.parameters.get(name) for name in CAPS)
        exchange.cap = next((cap for cap in caps if isinstance(cap, int)), 0)
    attempts = _Attempts(exchange, request, more_to_try)
    try:
        return await retrying(attempts.make, attempts.recover)
    finally:
        lane.health.leave(attempts.trial)
        if exchange.charged and not exchange.taken:
            lane.budget.calls -= 1
        # A request that got no reply may be billed all the same.
        if exchange.expected_cost and not exchange.may_have_started:
            lane.budget.cost -= exchange.expected_cost


class _Attempts:
    """Those of one call."""

    _counted = _lessons = _refusals_told = 0

    def __init__(self, exchange: LiveExchange, request: Request, more_to_try: bool) -> None:
        self._request = request
        self.exchange, self.lane, self.caller = exchange, exchange.lane, exchange.caller
        self.trial = self.lane.health.enter(self.caller)
        self._more_to_try = more_to_try
        self._last_failure = time.monotonic()

    async def make(self) -> Reply:
        exchange, protocol = self.exchange, self.lane.target.protocol
        if self.lane.health.paused:
            await self._wait_for_endpoint(has_slot=True)
        for caller in exchange.callers:
            caller.attempting()
        self._lessons = exchange.quirks.lessons
        request = self._request if exchange.is_agent else exchange.quirks.adapted(self._request)
        reply = await protocol.attempt(exchange, request)
        # A run that ended in a failure would only report it again.
        failure = (
            reply.problem
            and exchange.run_id is None
            and protocol.failure_under_200(reply.raw, exchange.is_agent)
        )
        self._count_tokens(reply, bool(failure))
        if self.lane.target.price.may_be_known:
            self._count_cost(reply)
        reply = exchange.without_secrets(reply)
        self.caller.replied(reply)
        if failure:
            raise exchange.failed_after_all(failure)
        exchange.count_as_served()
        if self._refusals_told:
            self.lane.pacer.has_met_a_limit = True
        return reply

    async def recover(self, error: Exception) -> None:
        """Return when the next attempt is due, or raise what ends the call."""
        if not isinstance(error, RowError | Unauthorized):
            raise error
        exchange = self.exchange
        error.__traceback__ = None  # its frames hold what was read of the reply
        error.args = (exchange.redact(str(error)),)  # it may quote a reply that came under HTTP 200
        exchange.count_as_served()
        longest_wait = max(self.lane.settings.outage_timeout, LONGEST_DELAY_SECONDS)
        if isinstance(error, NotTaken) and (error.retry_after or 0) > longest_wait:
            raise await refusals.verdict(exchange, self.trial, error, self._more_to_try)
        if isinstance(error, TransientError):
            self._count(error)
            await self._give_up_if_due(error)
            return await self._back_off(error)
        if isinstance(error, Refused) and self._has_learnt(error):
            return None
        # A poll holds nothing of the row's.
        if exchange.posted and (
            isinstance(error, Refused) or (isinstance(error, Unauthorized) and error.forbidden)
        ):
            raise await refusals.verdict(exchange, self.trial, error, self._more_to_try)
        raise error

    def _has_learnt(self, error: Refused) -> bool:
        """Whether a model's server would now get another request than the one that it has refused."""
        exchange, quirks = self.exchange, self.exchange.quirks
        if exchange.is_agent or exchange.body is None or error.status not in (400, 404, 422):
            return False
        if quirks.lessons == self._lessons:
            quirks.learn(str(error), self._request, exchange.body)
        return quirks.lessons != self._lessons

    def _count_cost(self, reply: Reply) -> None:
        exchange, lane = self.exchange, self.lane
        cost = reply.cost = lane.target.price.of(reply)
        if cost is not None:
            lane.activity.cost = (lane.activity.cost or 0) + cost
        elif lane.budget.max_cost is not None:  # without reported usage, it goes by the size of the text
            cost = lane.target.price.of_tokens(round(exchange.estimated_tokens), len(reply.text or "") // 4)
        if cost is not None:
            lane.budget.cost += cost - exchange.expected_cost
            exchange.expected_cost = 0
            lane.usual_cost = cost if lane.usual_cost is None else (7 * lane.usual_cost + cost) / 8

    def _count_tokens(self, reply: Reply, has_failed: bool) -> None:
        lane, estimated = self.lane, self.exchange.estimated_tokens
        if reply.input_tokens is not None or reply.output_tokens is not None:
            used = (reply.input_tokens or 0) + (reply.output_tokens or 0)
            lane.budget.tokens += used
            lane.activity.tokens += used
            if estimated:
                lane.pacer.settle(estimated, used)
        elif not has_failed:
            # Without reported usage, the budget goes by the size of the text.
            lane.budget.tokens += round(estimated + len(reply.text or "") / 4)

    def _count(self, error: TransientError) -> None:
        exchange, health, trial = self.exchange, self.lane.health, self.trial
        max_attempts = self.lane.settings.max_attempts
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

        trial.at_fault = trial.at_fault or (not trial.failures and self.caller.has_met(error.status))
        # A proxy cuts the line to every run that takes long, which is no outage.
        line_was_cut = (
            exchange.is_following and isinstance(error, OutcomeUnknown) and error.status in (None, 504)
        )
        is_endpoints = not (line_was_cut and not health.paused) and health.failed(
            trial, error, exchange.sent.time, is_last_try=self._counted + 1 >= max_attempts
        )
        if isinstance(error, NotTaken) and error.status == 429:
            self._tell_the_pacer(error)

        # Waiting for one's turn, or for a line to a run that goes on, is no attempt while others are served.
        waiting = error.status == 429 or (exchange.run_id is not None and error.status is None)
        self._counted += not (is_endpoints or (waiting and health.served_others_since(self._last_failure)))
        self._last_failure = time.monotonic()

    def _tell_the_pacer(self, error: NotTaken) -> None:
        pacer, is_early = self.lane.pacer, self.trial.failures <= _REFUSALS_THAT_SHOW_THE_RATE
        # Where there is a real limit, some rows are refused twice by chance.
        if self.trial.at_fault and not (is_early and pacer.has_met_a_limit):
            pacer.found.excuse(self._refusals_told)
            self._refusals_told = 0
        elif is_early and not self.lane.health.paused:
            pacer.refused(self.exchange.sent, error.retry_after)
            self._refusals_told += 1

    async def _give_up_if_due(self, error: TransientError) -> None:
        exchange, lane = self.exchange, self.lane
        is_spent = self._counted >= lane.settings.max_attempts
        may_be_the_rows = error.status != 429 and not says_unavailable(error) and not exchange.is_following
        if may_be_the_rows or is_spent:
            await lane.health.remember(self.caller, error.status)
        if isinstance(error, OutcomeUnknown) and exchange.run_id is None and lane.target.runs_once:
            may_be_a_model = bool(lane.target.model and not lane.target.settings.kind)
            error.args = (
                f"{sentence(error)} The agent may have run, so it is not called again. "
                "If running twice is safe, declare the endpoint idempotent." + _A_MODEL * may_be_a_model,
            )
            raise error
        if is_spent:
            raise given_up(error, self._counted)
        if exchange.is_following and not lane.health.paused:
            exchange.check_deadline()

    async def _back_off(self, error: TransientError) -> None:
        lane, first = self.lane, self.lane.settings.retry_delay
        delay = retry_delay(error, self._counted, first)
        if self.trial.at_fault and error.status == 429:
            delay = max(delay, first * min(self.trial.failures - 1, _LONGEST_FREE_WAIT))
        lane.activity.retried += 1
        self.caller.will_retry(error, delay)
        if self.exchange.is_following:  # its run takes a slot on the server
            return await asyncio.sleep(delay)
        async with self.exchange.without_slot(after=lane.timeout if lane.may_be_running(error) else 0):
            until = time.monotonic() + delay
            while (left := until - time.monotonic()) > 0:
                self.exchange.check_wanted()
                await asyncio.sleep(min(left, 0.1))
            await self._wait_for_endpoint(has_slot=False)

    async def _wait_for_endpoint(self, has_slot: bool) -> None:
        began = time.monotonic()
        await self.lane.health.wait_for_turn(self.trial, self.exchange.check_wanted_or_running, has_slot)
        if self.exchange.deadline is not None:
            self.exchange.deadline += time.monotonic() - began
