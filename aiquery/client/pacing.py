"""Spaces an endpoint's requests: to its declared rates, to those that it announces, and to what its 429s reveal."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from aiquery.client.allowances import Allowance, Size, announced_in, announces_limits

# Until a first reply shows that the server keeps up, a full window does not leave at once.
_OPENING_RATE = 2000.0
# The very first requests to a model leave more slowly still, since any reply may announce a limit.
_FIRST_REQUESTS, _FIRST_RATE = 64, 400.0
# A timer that fires late is made up for, by this much at most.
_CATCH_UP_SECONDS = 0.02
_FIRST_GUESS = 40.0
_STEP_SECONDS = 0.25
_STEP_REQUESTS = 4
_REFUSALS_FOR_A_CUT = 5
_REQUESTS_THAT_EXCUSE_A_REFUSAL = 25
_GENTLE_GROWTH = 0.02


class Sent(NamedTuple):
    number: int
    time: float
    total: tuple[float, float] = (0, 0)
    """The estimated and the reserved tokens of all requests up to this one."""


class _Waiter(NamedTuple):
    tokens: float
    cap: int
    check_wanted: Callable[[], None]
    turn: asyncio.Future[Sent]


class FoundRate:
    """The rate that the server allows.

    From one refusal to another the server has no allowance to spare, so what it took in between is its
    rate. We drop to just under that. While nothing is refused the rate grows, by twice as much at each
    step, until it no longer holds anything back.
    """

    def __init__(self) -> None:
        self.per_second = _OPENING_RATE
        self._throttled = False
        self._growth = 1.0
        self._most_taken = 0.0
        self._last = self._step = self._cut = Sent(0, -math.inf)
        self._refusals: list[Sent] = []
        self._excused = 0
        self._took_nothing = False

    def note(self, sent: Sent) -> None:
        self._last, now, refusals = sent, sent.time, self._refusals
        if refusals and sent.number - refusals[0].number > _REQUESTS_THAT_EXCUSE_A_REFUSAL * len(refusals):
            refusals.clear()
        count, seconds = sent.number - self._step.number, now - self._step.time
        if self._throttled and not refusals and count >= _STEP_REQUESTS and seconds >= _STEP_SECONDS:
            self._step = sent
            if count / seconds > 0.7 * self.per_second:  # a rate that we do not reach is untested
                self.per_second *= 1 + self._growth
                self._growth = min(1.0, 2 * self._growth)
            if self.per_second > 2 * _OPENING_RATE:
                self._throttled, self.per_second = False, math.inf

    def answered(self) -> None:
        if not self._throttled:
            self.per_second = math.inf
        elif self._took_nothing:
            # That stretch is over, and its last refusals say nothing about the rate.
            self._took_nothing = False
            self._refusals.clear()

    def excuse(self, count: int) -> None:
        """Some 429s have turned out to be their row's own. They were counted already, so the next are not."""
        self._excused = min(self._excused + count, _REFUSALS_FOR_A_CUT)

    def refused(self, sent: Sent) -> bool:
        """Count a 429. Returns whether the server seems to take nothing at all."""
        if sent.number <= self._cut.number:
            return False  # sent at an earlier rate
        if self._excused:
            self._excused -= 1
            return False
        self._refusals.append(sent)
        if len(self._refusals) < _REFUSALS_FOR_A_CUT:
            return False
        first, last = min(self._refusals), max(self._refusals)
        count = last.number - first.number + 1 - len(self._refusals)
        self._refusals.clear()
        self._cut = self._step = self._last
        if not self._throttled:
            # A burst says little about the steady rate, so look for it quickly from below.
            self._throttled, self._growth, self._most_taken = True, 1.0, 0.0
            self.per_second = max(_FIRST_GUESS, count / max(last.time - first.time, _STEP_SECONDS))
            return False
        if count:
            self._slow_to(self.per_second * count / (last.number - first.number))
        else:
            self.per_second = max(self.per_second / 2, min(self.per_second, 1.0))
        self._took_nothing = not count and self.per_second <= _FIRST_GUESS / 4
        return self._took_nothing

    def _slow_to(self, taken: float) -> None:
        self._growth = _GENTLE_GROWTH
        self._most_taken = max(self._most_taken, taken)
        self.per_second = 0.97 * taken
        if taken < self._most_taken / 2.5:
            # The less we send, the less is taken: these refusals are not about our rate.
            self.per_second, self._most_taken = min(4 * self._most_taken, _OPENING_RATE), 0.0


class Pacer:
    def __init__(self, requests_per_second: float, tokens_per_second: float, is_model: bool) -> None:
        self._has_heard = not is_model
        self.found = FoundRate()
        self.has_met_a_limit = False
        """Whether a request that got a 429 was served later."""
        self._requests_per_second = requests_per_second
        self._tokens_per_second = tokens_per_second
        self._last_request = -math.inf
        self._tokens_paid_until = -math.inf
        self._closed_until = -math.inf
        self._unforeseen_tokens = 0.0
        self._waiting: deque[_Waiter] = deque()
        self._allowances: list[Allowance] = []
        self._count, self._tokens, self._reserved = 0, 0.0, 0.0
        self._last_size = (0.0, 0)
        self._accounted_for = 0

    def estimate(self, request_bytes: int) -> float:
        """The tokens that a request may use: its text, and what calls lately used beyond theirs."""
        return max(1.0, request_bytes / 4 + self._unforeseen_tokens)

    def pass_now(self, tokens: float, cap: int) -> Sent | None:
        """Let a request leave, if that is due and none is waiting. `cap` is its limit on the answer's tokens."""
        return None if self._waiting else self._pass(tokens, cap)

    def wait(self, tokens: float, cap: int, check_wanted: Callable[[], None]) -> asyncio.Future[Sent]:
        """Done when the request may leave. Callers go in order."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._serve)
        self._waiting.append(_Waiter(tokens, cap, check_wanted, loop.create_future()))
        return self._waiting[-1].turn

    def settle(self, estimated: float, used: int) -> None:
        self._tokens_paid_until += (used - estimated) / self._tokens_per_second
        self._unforeseen_tokens += (used - estimated) / 8

    def hear(self, sent: Sent, headers: Mapping[str, str]) -> None:
        self._has_heard = True
        if not self._allowances and announces_limits(headers):
            self._allowances = announced_in(headers)
        for allowance in self._allowances:
            allowance.hear(headers, Size(sent.number, *sent.total), sent.time, time.monotonic())

    def refused(self, sent: Sent, retry_after: float | None) -> None:
        if sent.number <= self._accounted_for:
            return  # it left before we slowed down
        if any([allowance.refused() for allowance in self._allowances]):  # noqa: C419
            self._accounted_for = self._count
            return
        if self.found.refused(sent) and retry_after:
            self._closed_until = time.monotonic() + min(retry_after, 60)

    def _serve(self) -> None:
        """All that are due go together. One for each turn of the loop would keep a queue from ever ending."""
        while self._waiting:
            tokens, cap, check_wanted, turn = self._waiting[0]
            if not turn.cancelled():
                try:
                    check_wanted()
                except Exception as error:
                    turn.set_exception(error)
                else:
                    if not (sent := self._pass(tokens, cap)):
                        # The rate may rise meanwhile, and the caller may be cancelled.
                        delay = min(max(self._due(tokens, cap) - time.monotonic(), 0.001), 0.1)
                        turn.get_loop().call_later(delay, self._serve)
                        return
                    turn.set_result(sent)
            self._waiting.popleft()

    def _pass(self, tokens: float, cap: int) -> Sent | None:
        due, now = self._due(tokens, cap), time.monotonic()
        if due > now:
            return None
        self._last_request = due if now - due < _CATCH_UP_SECONDS else now
        self._tokens_paid_until = (
            max(self._tokens_paid_until, self._last_request) + tokens / self._tokens_per_second
        )
        self._count, self._last_size = self._count + 1, (tokens, cap)
        self._tokens += tokens
        self._reserved += tokens if tokens > cap else cap
        sent = Sent(self._count, now, (self._tokens, self._reserved))
        self.found.note(sent)
        return sent

    def _due(self, tokens: float, cap: int) -> float:
        rate = min(self._requests_per_second, self.found.per_second)
        if not self._has_heard and self._count < _FIRST_REQUESTS:
            rate = min(rate, _FIRST_RATE)
        due = max(self._last_request + 1 / rate, self._tokens_paid_until, self._closed_until)
        for allowance in self._allowances:
            total = Size(self._count, self._tokens, self._reserved)
            last, following = (Size(1, size[0], max(size)) for size in (self._last_size, (tokens, cap)))
            due = max(due, allowance.due(total, last, self._last_request, following))
        return due
