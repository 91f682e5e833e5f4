"""An endpoint's limits, and the registration's budget."""

import asyncio
import math
from collections import defaultdict, deque
from dataclasses import dataclass

from aiquery.client.caller import Activity
from aiquery.client.health import Health
from aiquery.client.pacing import Pacer
from aiquery.client.scouts import Scout, SharedParts
from aiquery.endpoints.target import Target
from aiquery.errors import BudgetError, OutcomeUnknown, SetupError
from aiquery.http.transport import Transport
from aiquery.settings import Settings


class Slots:
    """A semaphore that serves in order, except that work which has begun goes first."""

    def __init__(self, size: int) -> None:
        self._free = size
        self._waiting: tuple[deque[asyncio.Future[None]], ...] = (deque(), deque())

    async def acquire(self, begun: bool = False) -> None:
        if self._free > 0:
            self._free -= 1
            return
        turn = asyncio.get_running_loop().create_future()
        self._waiting[not begun].append(turn)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.release()
            raise

    def overdraw(self) -> None:
        """Take a slot at once, even if none is free. It is for one that is about to be released."""
        self._free -= 1

    def release(self) -> None:
        for queue in self._waiting if self._free >= 0 else ():
            while queue:
                if not (turn := queue.popleft()).done():
                    turn.set_result(None)
                    return
        self._free += 1


def concurrency(target: Target, settings: Settings, shares: int) -> int:
    """The calls that this process may have in flight, as one of `shares` that run at once."""
    whole = target.settings.max_concurrency or min(settings.max_concurrency, target.slots or math.inf)
    if whole < shares:
        raise SetupError(
            f"Endpoint '{target.name}' allows {whole} calls at once, which {shares} task slots cannot share. "
            'Raise max_concurrency, or use placement="driver".'
        )
    return int(whole) // shares


@dataclass
class Budget:
    max_calls: int | None
    max_tokens: int | None
    max_cost: float | None
    calls: int = 0
    tokens: int = 0
    cost: float = 0
    """With what the calls in flight are expected to cost."""

    def charge(self, expected_cost: float) -> None:
        """Count a call that is about to leave."""
        if self.max_calls is not None and self.calls >= self.max_calls:
            raise BudgetError(
                f"The budget max_calls={self.max_calls} is spent. Register again with a higher one."
            )
        if self.max_tokens is not None and self.tokens >= self.max_tokens:
            raise BudgetError(
                f"The budget max_tokens={self.max_tokens} is spent: {self.tokens} are used. "
                "Register again with a higher one."
            )
        if self.max_cost is not None and self.cost + expected_cost > self.max_cost:
            raise BudgetError(
                f"The budget max_cost={self.max_cost:g} is spent: the next call would go over it. "
                "Register again with a higher one."
            )
        self.calls += 1
        self.cost += expected_cost


class Lane:
    """All that the requests to one endpoint share. The transport, the budget and the activity are the client's."""

    def __init__(
        self,
        target: Target,
        settings: Settings,
        shares: int,
        transport: Transport,
        budget: Budget,
        activity: Activity,
    ) -> None:
        declared = target.settings
        self.target, self.settings = target, settings
        self.transport, self.budget, self.activity = transport, budget, activity
        self.timeout = declared.timeout or settings.timeout
        self.concurrency = concurrency(target, settings, shares)
        self.slots = Slots(self.concurrency)
        self.pacer = Pacer(
            (declared.requests_per_minute or math.inf) / 60 / shares,
            (declared.tokens_per_minute or math.inf) / 60 / shares,
            target.kind == "model",
        )
        self.health = Health(target, settings, activity)
        self.scouts: defaultdict[object, Scout] = defaultdict(Scout)
        self.shared_parts = SharedParts()
        self.usual_cost: float | None = None
        """Of its recent calls."""
        rates = target.price.rates() if budget.max_cost is not None else None
        if rates and (rates.input is None or (rates.output is None and target.protocol.takes == "messages")):
            raise SetupError(
                "Its price is unknown, so max_cost cannot hold. Declare its input_price and output_price, "
                "or use max_calls or max_tokens."
            )
        self._left_taken: dict[object, asyncio.TimerHandle] = {}

    def expected_cost(self, input_tokens: float) -> float:
        return max(self.usual_cost or 0, self.target.price.of_tokens(round(input_tokens)) or 0)

    def leave_slot_taken(self, run_id: str | None) -> None:
        """For one more timeout, or until a later request follows that run again."""
        key = run_id or object()

        def release() -> None:
            self._left_taken.pop(key, None)
            self.slots.release()

        self._left_taken[key] = asyncio.get_running_loop().call_later(self.timeout, release)

    def take_back_slot(self, run_id: str | None) -> bool:
        if timer := self._left_taken.pop(run_id, None):
            timer.cancel()
        return timer is not None

    def may_be_running(self, error: BaseException) -> bool:
        """If so its slot stays taken for one more timeout, since the server still counts it."""
        return isinstance(error, OutcomeUnknown) and error.timed_out and self.target.kind == "agent"
