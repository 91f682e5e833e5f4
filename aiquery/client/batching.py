"""Sends many rows in one request, for embeddings and custom models."""

import asyncio
import contextlib
import dataclasses
import re
from collections import deque
from typing import NamedTuple

from aiquery.client import attempts
from aiquery.client.caller import Caller
from aiquery.client.limits import Lane
from aiquery.client.scouts import SECONDS_FOR_A_REFUSAL, SECONDS_FOR_AN_ANSWER
from aiquery.errors import Abandoned, AiQueryError, Refused, RowError, TransientError
from aiquery.jsontext import to_json
from aiquery.protocols.messages import Reply, Request
from aiquery.protocols.quirks import Quirks

# Some servers answer 500 to a text that is too long. One such row fails at most this many parts in a row.
_SERVER_ERRORS_FROM_ONE_ROW = 2
_NAMED_LIMIT = re.compile(r"(?:at most|maximum|max|limit|than|up to)\D{0,30}([0-9]{1,5})\b", re.IGNORECASE)


class _Member(NamedTuple):
    caller: Caller
    request: Request
    reply: asyncio.Future[Reply]
    size: int


@dataclasses.dataclass
class _Batch:
    members: list[_Member] = dataclasses.field(default_factory=list)
    records: int = 0
    size: int = 0


class _Sizes:
    """Learns how much a server takes at once. A part was too large if all its rows pass in smaller parts."""

    def __init__(self, quirks: Quirks) -> None:
        self._quirks = quirks
        self._refused: list[tuple[list[_Member], bool]] = []
        self._most_records = self._most_bytes = 0

    def fitting(self, members: list[_Member]) -> int:
        """How many of the first go into one request."""
        records = size = 0
        for count, member in enumerate(members):
            records, size = records + len(member.request.records), size + member.size
            if count and (records > self._quirks.batch_size or size > self._quirks.batch_bytes):
                return count
        return len(members)

    def refused(self, members: list[_Member], error: Refused) -> int | None:
        """Returns the number of rows to try, if the refusal names one."""
        is_about_bytes = error.status in (413, 500) or "token" in str(error).lower()
        self._refused.append((members, is_about_bytes))
        named = None if is_about_bytes else _NAMED_LIMIT.search(str(error))
        rows = int(named[1]) // len(members[0].request.records) if named else 0
        return rows if 0 < rows < len(members) else None

    def served(self, members: list[_Member]) -> None:
        if not self._refused:
            return
        self._most_records = max(self._most_records, sum(len(member.request.records) for member in members))
        self._most_bytes = max(self._most_bytes, sum(member.size for member in members))
        for part, is_about_bytes in self._refused:
            if all(member.reply.done() and not member.reply.exception() for member in part):
                if is_about_bytes:
                    self._quirks.batch_bytes = min(self._quirks.batch_bytes, self._most_bytes)
                else:
                    self._quirks.batch_size = min(self._quirks.batch_size, self._most_records)


class Batcher:
    """A batch takes rows until it is full or gets a slot."""

    def __init__(self) -> None:
        self._open: dict[object, _Batch] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def send(self, lane: Lane, request: Request, caller: Caller) -> asyncio.Future[Reply]:
        options = request.parameters, request.extra_body
        group = (lane, caller.setup, any(options) and to_json(options))
        batch, records, size = self._open.get(group), len(request.records), len(to_json(request.records))
        most, most_bytes = lane.target.quirks.batch_size, lane.target.quirks.batch_bytes
        if not batch or batch.records + records > most or batch.size + size > most_bytes:
            batch = self._open[group] = _Batch()
            task = asyncio.create_task(self._run(group, batch, lane))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        batch.members.append(_Member(caller, request, asyncio.get_running_loop().create_future(), size))
        batch.records += records
        batch.size += size
        return batch.members[-1].reply

    async def _run(self, group: object, batch: _Batch, lane: Lane) -> None:
        seconds = SECONDS_FOR_A_REFUSAL if lane.budget.max_cost is None else SECONDS_FOR_AN_ANSWER
        async with lane.scouts["batch"].ahead(seconds):
            await self._run_in_a_slot(group, batch, lane)

    async def _run_in_a_slot(self, group: object, batch: _Batch, lane: Lane) -> None:
        await lane.slots.acquire()
        if self._open.get(group) is batch:
            del self._open[group]
        try:
            await self._send(batch.members, lane)
            await asyncio.sleep(0)  # the rows hand their answers to the journal
            with contextlib.suppress(AiQueryError):  # each row reports it
                await batch.members[0].caller.stored()
        finally:
            lane.slots.release()

    async def _send(self, batch: list[_Member], lane: Lane) -> None:
        """A batch that one row may have failed goes again in halves, until that row is alone."""
        parts, server_errors = deque([batch]), 0
        refused: list[tuple[list[_Member], Exception]] = []
        sizes = _Sizes(lane.target.quirks)
        while parts:
            part = parts.popleft()
            _fail([member for member in part if not member.caller.is_wanted()], Abandoned())
            if not (members := [member for member in part if not member.reply.done()]):
                continue
            if (fitting := sizes.fitting(members)) < len(members):
                parts.extendleft((members[fitting:], members[:fitting]))
                continue
            try:
                _share(await _request(members, lane, bool(parts)), members)
                sizes.served(members)
                server_errors = 0
            except Exception as error:
                if isinstance(error, TransientError):
                    server_errors += 1
                    blames_a_row = error.status == 500 and server_errors <= _SERVER_ERRORS_FROM_ONE_ROW
                else:
                    blames_a_row = isinstance(error, RowError)
                if blames_a_row and (half := len(members) // 2):
                    if isinstance(error, Refused):
                        # Only single rows show whether every row is refused, so get to them soon.
                        size = sizes.refused(members, error) or len(members) - half
                        parts.extendleft(
                            members[i : i + size] for i in reversed(range(0, len(members), size))
                        )
                    else:
                        parts += members[:half], members[half:]
                elif isinstance(error, Refused):
                    refused.append((members, error))  # the other parts may yet show that it is not the row's
                else:
                    _fail(members if isinstance(error, RowError) else batch, error)
        for members, refusal in refused:
            _fail(members, refusal)


async def _request(members: list[_Member], lane: Lane, more_to_try: bool) -> Reply:
    records = [record for member in members for record in member.request.records]
    whole = dataclasses.replace(members[0].request, records=records)
    reply = await attempts.send(lane, whole, [member.caller for member in members], more_to_try)
    if reply.problem:
        raise RowError(reply.problem)
    return reply


def _share(reply: Reply, members: list[_Member]) -> None:
    """Give each row its predictions, and an even part of the tokens and the cost."""
    start = 0
    for index, member in enumerate(members):
        end = start + len(member.request.records)
        part = Reply(reply.raw, predictions=(reply.predictions or [])[start:end])
        if reply.input_tokens is not None:
            part.input_tokens = (reply.input_tokens + index) // len(members)
        if reply.cost is not None:
            part.cost = reply.cost / len(members)
        if not member.reply.done():
            member.reply.set_result(part)
        start = end


def _fail(members: list[_Member], error: Exception) -> None:
    for member in members:
        if not member.reply.done():
            member.reply.set_exception(error)
