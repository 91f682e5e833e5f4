"""The one retry layer. A retry never runs an agent twice."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from aiquery.errors import RowError, SetupError
from aiquery.protocols import reading
from aiquery.protocols.base import NotTaken, OutcomeUnknown, Reply, Request
from aiquery.runtime.exchange import LiveExchange
from aiquery.runtime.limits import Lane

if TYPE_CHECKING:
    from aiquery.runtime.job import Job

_CONNECTS_TO_A_NEW_ENDPOINT = 3
_LONGEST_DELAY_SECONDS = 60
_jitter = random.Random()


async def send(
    job: "Job", lane: Lane, step: str, request: Request, check_wanted: Callable[[], None]
) -> Reply:
    """Make one call, in a slot that the caller holds."""
    target = lane.target
    url = await target.start() if target.start else target.url
    exchange = LiveExchange(job, lane, step, url, check_wanted)
    try:
        return await _until_answered(job, lane, exchange, request)
    finally:
        if exchange.charged and not exchange.taken:
            job.services.budget.calls -= 1


async def _until_answered(job: "Job", lane: Lane, exchange: LiveExchange, request: Request) -> Reply:
    target, settings = lane.target, job.services.settings
    counted = 0
    last_failure = time.monotonic()
    while True:
        job.attempts += 1
        try:
            return _account(job, lane, exchange, await target.protocol.attempt(exchange, request))
        except RowError as caught:
            caught.args = (exchange.redact(str(caught)),)  # it may quote a reply that came under HTTP 200
            if not isinstance(caught, NotTaken | OutcomeUnknown):
                raise
            error = caught

        if isinstance(error, OutcomeUnknown):
            exchange.may_have_started = True
            if exchange.run_id is None:
                exchange.charged = exchange.taken = False
                if exchange.runs_once:
                    error.args = (
                        f"{_sentence(error)} The agent may have run, so it is not called again. "
                        "If running twice is safe, declare the endpoint idempotent.",
                    )
                    raise error
        elif (
            error.status is None
            and not lane.reached
            and counted + 1 >= min(_CONNECTS_TO_A_NEW_ENDPOINT, settings.max_attempts)
        ):
            raise SetupError(f"{error} Check its url ({target.shown_url}), and that the server is running.")

        # Waiting for one's turn, or for a line to a run that goes on, is no attempt while others are served.
        waiting = error.status == 429 or (exchange.run_id is not None and error.status is None)
        counted += not (waiting and lane.served_others_since(last_failure))
        last_failure = time.monotonic()
        delay = retry_delay(error, counted, settings.retry_delay)
        if counted >= settings.max_attempts or delay > settings.background_timeout:
            error.args = (f"{_sentence(error)} Gave up after {counted} attempts.",)
            raise error
        if exchange.run_id is not None and exchange.may_have_started:
            exchange.check_deadline()

        job.services.progress.retried += 1
        if job.trace:
            job.trace.log_retry(exchange.span_id, error, delay)
        await exchange.back_off(delay)
        if exchange.run_id is None and leaves_agent_running(lane, error):
            await _change_slot(lane)


def leaves_agent_running(lane: Lane, error: BaseException) -> bool:
    """Then its slot stays taken for one more timeout, since the server still counts it."""
    return isinstance(error, OutcomeUnknown) and error.timed_out and lane.target.kind == "agent"


async def _change_slot(lane: Lane) -> None:
    acquiring = asyncio.ensure_future(lane.gate.acquire(begun=True))
    asyncio.get_running_loop().call_later(lane.timeout, lane.gate.release)
    # The caller gives back one slot however we end, so this one is taken even if we are cancelled.
    await asyncio.shield(acquiring)


def retry_delay(error: NotTaken | OutcomeUnknown, counted: int, first: float) -> float:
    if isinstance(error, NotTaken) and error.retry_after:
        return error.retry_after * _jitter.uniform(1, 1.1)
    # Rate limits often count by the minute, so a 429's attempts have to last about that long.
    scale = 4 if error.status == 429 and counted else 1
    return min(scale * first * 2.0 ** max(0, counted - 1), _LONGEST_DELAY_SECONDS) * _jitter.uniform(
        0.75, 1.25
    )


def _account(job: "Job", lane: Lane, exchange: LiveExchange, reply: Reply) -> Reply:
    if reply.input_tokens is None and reply.output_tokens is None:
        # Without reported usage, the budget goes by the size of the text.
        job.services.budget.tokens += round(exchange.estimated_tokens + len(reply.text or "") / 4)
    else:
        used = (reply.input_tokens or 0) + (reply.output_tokens or 0)
        job.services.budget.tokens += used
        job.services.progress.tokens += used
        if exchange.estimated_tokens:
            lane.pacer.settle(exchange.estimated_tokens, used)
    if reply.agent_trace:
        _redact_within(reply.agent_trace, exchange)  # in place, since `raw` holds the same object
    if reply.problem:
        reply.problem = exchange.redact(reply.problem)
        reply.raw = exchange.redact(reading.json_text(reply.raw))
    if job.trace and reply.agent_trace:
        job.trace.graft(reply.agent_trace, exchange.span_id)
    return reply


def _redact_within(value: Any, exchange: LiveExchange) -> None:
    """An agent's own trace may record the headers that it was called with."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, str):
            value[key] = exchange.redact(item)
        elif isinstance(item, dict | list):
            _redact_within(item, exchange)


def _sentence(error: Exception) -> str:
    return str(error).rstrip(".") + "."
