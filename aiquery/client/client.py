"""`send(target, request)`."""

import asyncio

from aiquery.client import attempts
from aiquery.client.batching import Batcher
from aiquery.client.caller import Activity, Caller
from aiquery.client.limits import Budget, Lane
from aiquery.endpoints.catalog import Catalog
from aiquery.endpoints.target import Target
from aiquery.errors import Abandoned, SetupError
from aiquery.http.transport import Transport
from aiquery.protocols.messages import Reply, Request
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
        self._budget = Budget(settings.max_calls, settings.max_tokens)
        self._batcher = Batcher()
        self._lanes: dict[Target, Lane] = {}

    async def send(self, target: Target, request: Request, caller: Caller | None = None) -> Reply:
        """The reply, which may report a `problem`. An agent is never sent a request that it may have run."""
        if target not in self._lanes:
            self._lanes[target] = Lane(
                target, self.settings, self.shares, self._transport, self._budget, self._activity
            )
        send = self._batcher.send if target.batches else _send_alone
        try:
            return await send(self._lanes[target], request, caller or Caller())
        except SetupError as error:
            raise SetupError(f"Endpoint '{target.name}': {error}") from None

    def in_flight(self) -> int:
        return sum(len(lane.health.open_requests) for lane in self._lanes.values())

    async def close(self) -> None:
        self.catalog.close()
        await self._transport.close()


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
