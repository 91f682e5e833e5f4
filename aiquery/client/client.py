"""`send(target, request)`."""

import asyncio
import contextlib

from aiquery.client import attempts
from aiquery.client.batching import Batcher
from aiquery.client.caller import Activity, Caller
from aiquery.client.limits import Budget, Lane
from aiquery.client.scouts import (
    SECONDS_FOR_A_REFUSAL,
    SECONDS_FOR_A_SHORT_ANSWER,
    SECONDS_FOR_AN_ANSWER,
    Scout,
)
from aiquery.endpoints.catalog import Catalog
from aiquery.endpoints.target import Target
from aiquery.errors import Abandoned, SetupError
from aiquery.http.transport import Transport
from aiquery.protocols.messages import Reply, Request
from aiquery.protocols.quirks import CAPS
from aiquery.settings import Settings


class Client:
    """Use it on one event loop. As one of `shares` clients, it keeps to that share of each limit.

    >>> client = Client(settings)  # doctest: +SKIP
    >>> target = await client.catalog.resolve("bot")  # doctest: +SKIP
    >>> reply = await client.send(target, Request([{"role": "user", "content": "Hello"}]))  # doctest: +SKIP
    """

    def __init__(self, settings: Settings, shares: int = 1, activity: Activity | None = None) -> None:
        self.settings = settings
        self.shares = shares
        self._transport = Transport(settings.max_reply_bytes)
        self.catalog = Catalog(settings, self._transport)
        self._activity = activity or Activity()
        self._budget = Budget(settings.max_calls, settings.max_tokens, settings.max_cost)
        self._batcher = Batcher()
        self._lanes: dict[Target, Lane] = {}

    async def send(self, target: Target, request: Request, caller: Caller | None = None) -> Reply:
        """The reply, which may report a `problem`. An agent is never sent a request that it may have run."""
        try:
            lane, caller = self._lanes.get(target) or self._open_lane(target), caller or Caller()
            request = target.with_defaults(request)
            if target.batches:
                return await self._batcher.send(lane, request, caller)
            warming = None
            if target.quirks.caching and target.kind == "model":
                request, warming = await lane.shared_parts.marked(request)
            if not (scouts := _scouts_for(lane, request, warming)):
                return await _send_alone(lane, request, caller)
            async with contextlib.AsyncExitStack() as stack:
                for scout, seconds in scouts:
                    await stack.enter_async_context(scout.ahead(seconds))
                return await _send_alone(lane, request, caller)
        except SetupError as error:
            raise SetupError(f"Endpoint '{target.name}': {error}") from None

    def in_flight(self) -> int:
        return sum(len(lane.health.open_requests) for lane in self._lanes.values())

    async def close(self) -> None:
        self.catalog.close()
        await self._transport.close()

    def _open_lane(self, target: Target) -> Lane:
        lane = Lane(target, self.settings, self.shares, self._transport, self._budget, self._activity)
        self._lanes[target] = lane
        return lane


def _scouts_for(lane: Lane, request: Request, warming: Scout | None) -> list[tuple[Scout, float]]:
    """Whom the request follows and for how long, unless it is the first of its kind."""
    quirks, scouts = lane.target.quirks, [(warming, SECONDS_FOR_AN_ANSWER)] if warming else []
    if lane.budget.max_cost is not None:
        scouts.append((lane.scouts["cost"], SECONDS_FOR_AN_ANSWER))
    may_be_refused = (
        request.response_format or request.actor or (request.parameters and request.parameters.keys() & CAPS)
    )
    if may_be_refused and lane.target.kind == "model":
        has_format = bool(request.response_format)
        # At a server that ignores schemas, each row that went too soon would be paid for twice.
        is_in_doubt = has_format and quirks.keeps_to_schemas is None
        scout = lane.scouts[has_format, *request.parameters.keys() & CAPS, bool(request.actor)]
        scouts.append((scout, SECONDS_FOR_A_SHORT_ANSWER if is_in_doubt else SECONDS_FOR_A_REFUSAL))
    return scouts and [(scout, seconds) for scout, seconds in scouts if not scout.is_back]


async def _send_alone(lane: Lane, request: Request, caller: Caller) -> Reply:
    if not lane.take_back_slot(caller.run_id):
        await lane.slots.acquire(caller.has_begun)
    try:
        if not caller.is_wanted():
            raise Abandoned
        reply = await attempts.send(lane, request, [caller])
    except BaseException as error:
        if lane.may_be_running(error):
            lane.leave_slot_taken(caller.run_id)
        else:
            # The caller stops its statement first, if it is going to, so that no other request starts.
            asyncio.get_running_loop().call_soon(lane.slots.release)
        raise
    caller.keep_slot(lane.slots.release)
    return reply
