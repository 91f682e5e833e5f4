"""Whether a failure is the row's or the endpoint's, judged by what happens to the other rows.

A row that fails is a witness against the endpoint until another row is served. Enough witnesses pause it.
A failure that may pass is then waited out, with one probe at a time. A refusal stops the statement.
"""

import asyncio
import math
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from aiquery.client.caller import Activity, Caller
from aiquery.endpoints.target import Target
from aiquery.errors import NotTaken, OutcomeUnknown, TransientError, UnavailableError
from aiquery.http.retrying import cannot_connect
from aiquery.settings import Settings

_UNAVAILABLE = (498, 502, 503, 529)
_ROWS_FOR_AN_OUTAGE = 8
# Both in units of `retry_delay`. A probe of an agent that must run once may cost a row, so those are rarer.
_LONGEST_PROBE_WAIT = 20
_LONGEST_COSTLY_PROBE_WAIT = 60
_SERVED_FOR_EACH_FAILED = 3
_LONGEST_TICK_SECONDS = 0.1
# How long an engine may take to hand over more rows, which could show that a refusal is the row's.
_NEXT_ROWS_SECONDS = 0.5


def says_unavailable(error: TransientError) -> bool:
    """Whether it speaks of the endpoint. A 500, a 429 or a timeout may as well come from what the row holds."""
    return error.status in _UNAVAILABLE or cannot_connect(error)


@dataclass(eq=False, slots=True)
class Trial:
    """What one call has met so far."""

    caller: Caller
    failures: int = 0
    at_fault: bool = False
    """It fails where others do not, so it says nothing about the endpoint."""
    is_witness: bool = False
    first_failure: float = math.inf
    counts_then: tuple[int, int] = (0, 0)
    """The requests served and the rows failed, at its first failure."""


@dataclass(eq=False)
class _Outage:
    began: float
    next_probe: float
    wait: float
    last_sent: float
    """Only a request sent since then shows that the outage is over."""
    is_certain: bool
    """The failure itself says that the endpoint is unavailable. Otherwise only untried rows can show it."""
    probe: Trial | None = None
    is_announced: bool = False
    stop: str | None = None


@dataclass(eq=False)
class Refusal:
    """One request that the endpoint will not do."""

    kind: object
    """Equal for rows that were refused alike."""
    sent: float
    enough: int
    """After this many alike, no more rows are sent."""
    enough_at_the_end: int
    """This many stop the statement, once there is no row left to try."""
    is_witness: bool
    stops: bool = False


class Health:
    def __init__(self, target: Target, settings: Settings, activity: Activity) -> None:
        self.reached = False
        """Whether a connect has ever succeeded."""
        self.last_success = -math.inf
        self.open_requests: dict[object, float] = {}
        """When each was sent, oldest first."""
        self.paused = False
        self._last_setup_served: Callable[[], object] = lambda: None
        self._name = target.name
        self._activity = activity
        self._settings = settings
        self._runs_once = target.runs_once
        self._tick = min(settings.retry_delay, _LONGEST_TICK_SECONDS)
        self._trials: set[Trial] = set()
        self._groups: weakref.WeakSet[object] = weakref.WeakSet()
        self._served = self._failed = self._witnesses = self._untried_waiting = self._waiting = 0
        self._newest_served = self._last_refusal = -math.inf
        self._outage: _Outage | None = None
        self._refusals: set[Refusal] = set()
        self._alike: Counter[object] = Counter()
        self._awaiting_verdict = 0
        self._refuses_all = False
        self._stopping: asyncio.Future[None] | None = None

    def enter(self, caller: Caller) -> Trial:
        if (self._witnesses or self._refusals) and caller.group() not in self._groups:
            # What ended statements have met is not held against a new one.
            self._groups.add(caller.group())
            if not any(trial.caller.is_wanted() for trial in self._trials):
                self._forget()
        self._trials.add(trial := Trial(caller))
        return trial

    def has_worked(self, caller: Caller) -> bool:
        return self.last_success > 0 or caller.has_stored_answers()

    async def remember(self, caller: Caller, status: int | None) -> None:
        """On a resume only the rows that fail are left, which must not look like a failing endpoint."""
        if self.has_worked(caller):
            await caller.met(status)

    def leave(self, trial: Trial) -> None:
        self._trials.remove(trial)
        self._end_probe(trial)

    def served(self, sent: float, setup: object) -> None:
        self.reached, self.last_success = True, time.monotonic()
        self._last_setup_served = weakref.ref(setup)
        self._served += 1
        if sent > self._newest_served:
            self._newest_served = sent
        if self._refusals:
            self._keep_refusals([refusal for refusal in self._refusals if refusal.sent > sent])
        if self._witnesses and (self._outage is None or sent >= self._outage.last_sent):
            self._end_outage(is_back=True)

    def has_just_served(self, setup: object) -> bool:
        return self._last_setup_served() is setup

    def served_others_since(self, moment: float) -> bool:
        """Whether the server has answered a request since then, or is still working on an older one."""
        return self.last_success > moment or next(iter(self.open_requests.values()), math.inf) < moment

    def failed(self, trial: Trial, error: TransientError, sent: float, is_last_try: bool) -> bool:
        """Take note of a failure that may pass. Returns whether it is the endpoint's, and so no attempt."""
        now = time.monotonic()
        self._note(trial, now)
        is_certain = cannot_connect(error) or (says_unavailable(error) and not trial.at_fault)
        is_alone = not self.served_others_since(trial.first_failure)
        if not (trial.is_witness or trial.at_fault) and (self._outage or not self._is_pacing(trial, error)):
            trial.is_witness = True
            self._witnesses += 1

        if outage := self._outage:
            was_probe = outage.probe is trial
            if was_probe:
                outage.is_certain = is_certain
                self._probe_failed(outage, error, now)
            return is_certain or was_probe or trial.failures == 1 or self._untried_waiting > 0
        persists = is_last_try or (trial.failures > 1 and (is_alone or cannot_connect(error)))
        if self._witnesses < _ROWS_FOR_AN_OUTAGE and not (is_certain and persists):
            return False
        wait = self._settings.retry_delay
        # Where requests are only turned away, any answer frees a place, and it costs nothing to find out.
        last_sent = -math.inf if isinstance(error, NotTaken) else sent
        self._outage, self.paused = _Outage(now, now + wait, wait, last_sent, is_certain), True
        self._witnesses += 1
        return is_certain or trial.failures == 1

    async def wait_for_turn(self, trial: Trial, check_wanted: Callable[[], None], has_slot: bool) -> None:
        """Return once the call may send. Without a slot, once it is worth its while to take one."""
        is_untried = not trial.failures
        self._untried_waiting += is_untried
        self._waiting += 1
        try:
            while self.paused:
                check_wanted()
                if (outage := self._outage) and not outage.stop and self._is_due(outage, is_untried):
                    if has_slot and (is_untried or outage.is_certain):
                        outage.probe = trial
                    return
                if self._refuses_all and not self._awaiting_verdict:
                    self._keep_refusals([])  # their statement has stopped
                await self._wait_a_tick()
                if outage and outage.stop:
                    if outage is self._outage:
                        self._forget()
                        self._wake_all()
                    raise UnavailableError(outage.stop)
        finally:
            self._untried_waiting -= is_untried
            self._waiting -= 1

    def refused(self, trial: Trial, refusal: Refusal) -> bool:
        """Take note of a refusal. Returns whether there are enough like it."""
        self._end_probe(trial)
        self._groups.add(trial.caller.group())
        self._last_refusal = time.monotonic()
        if refusal.sent > self._newest_served:
            self._add_refusal(refusal)
        return self._refuses_all

    async def refuses_every_row(self, refusal: Refusal, check_wanted: Callable[[], None]) -> bool:
        """Wait until a later request is served, or until there is no request left to learn from."""
        self._awaiting_verdict += 1
        try:
            while not refusal.stops and refusal in self._refusals:
                check_wanted()
                would_stop = self._alike[refusal.kind] >= refusal.enough_at_the_end
                patience = _NEXT_ROWS_SECONDS if would_stop else self._settings.retry_delay
                is_quiet = time.monotonic() - self._last_refusal >= patience
                all_wait = self._waiting + self._awaiting_verdict >= len(self._trials)
                if all_wait and (is_quiet or self._refuses_all):
                    if not would_stop:
                        return False
                    for other in self._refusals:
                        other.stops = other.kind == refusal.kind
                    self._keep_refusals([other for other in self._refusals if not other.stops])
                    self._wake_all()
                else:
                    await self._wait_a_tick()
        finally:
            self._awaiting_verdict -= 1
        return refusal.stops

    async def _wait_a_tick(self) -> None:
        self._stopping = self._stopping or asyncio.get_running_loop().create_future()
        await asyncio.wait([self._stopping], timeout=self._tick)

    def _wake_all(self) -> None:
        """A call that learnt of a stop only later would stop the next statement that joins it."""
        if self._stopping:
            self._stopping.set_result(None)
            self._stopping = None

    def _note(self, trial: Trial, now: float) -> None:
        self._groups.add(trial.caller.group())
        trial.failures += 1
        if trial.failures == 1:
            self._failed += 1
            trial.first_failure, trial.counts_then = now, (self._served, self._failed)
        elif self._newest_served > trial.first_failure:
            served, failed = self._served - trial.counts_then[0], self._failed - trial.counts_then[1]
            trial.at_fault |= served > _SERVED_FOR_EACH_FAILED * failed

    def _is_pacing(self, trial: Trial, error: TransientError) -> bool:
        """A 429 is the pacer's business, unless the wait is long or nothing has been served since the last."""
        if not isinstance(error, NotTaken) or error.status != 429 or (error.retry_after or 0) > 60:
            return False
        return trial.failures == 1 or self.served_others_since(trial.first_failure)

    def _is_due(self, outage: _Outage, is_untried: bool) -> bool:
        """An untried row goes first, since a row that has failed may be failing by its own fault."""
        is_next = is_untried or not self._untried_waiting
        return is_next and outage.probe is None and time.monotonic() >= outage.next_probe

    def _probe_failed(self, outage: _Outage, error: TransientError, now: float) -> None:
        is_costly = self._runs_once and isinstance(error, OutcomeUnknown)
        longest = _LONGEST_COSTLY_PROBE_WAIT if is_costly else _LONGEST_PROBE_WAIT
        outage.probe, outage.wait = None, min(2 * outage.wait, longest * self._settings.retry_delay)
        asked = error.retry_after or 0
        deadline = outage.began + self._settings.outage_timeout
        outage.next_probe = min(now + max(outage.wait, asked), deadline)
        if isinstance(error, NotTaken) and error.status and self.served_others_since(outage.began):
            return  # it is full, not down
        since = time.strftime("%H:%M:%S", time.localtime(time.time() - (now - outage.began)))
        cause = str(error).rstrip(".")
        if now >= deadline:
            outage.stop = (
                f"Endpoint '{self._name}' has been down since {since}, for longer than "
                f"outage_timeout={self._settings.outage_timeout:g} seconds: {cause}."
            )
        elif not outage.is_announced:
            outage.is_announced = True
            self._activity.outage_began(self._name, since, cause)

    def _end_probe(self, trial: Trial) -> None:
        if self._outage and self._outage.probe is trial:
            self._outage.probe = None

    def _end_outage(self, is_back: bool) -> None:
        if self._outage and self._outage.is_announced:
            self._activity.outage_ended(self._name, is_back)
        self._outage, self._witnesses, self.paused = None, 0, self._refuses_all

    def _add_refusal(self, refusal: Refusal) -> None:
        self._refusals.add(refusal)
        self._alike[refusal.kind] += refusal.is_witness
        if self._alike[refusal.kind] >= refusal.enough:
            self.paused = self._refuses_all = True

    def _keep_refusals(self, refusals: list[Refusal]) -> None:
        self._refusals, self._alike = set(), Counter()
        self.paused, self._refuses_all = self._outage is not None, False
        for refusal in refusals:
            self._add_refusal(refusal)

    def _forget(self) -> None:
        self._keep_refusals([])
        self._end_outage(is_back=False)
