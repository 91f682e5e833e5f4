"""Sends many rows in one request, for embeddings and custom models."""

import asyncio
import contextlib
import dataclasses
from collections import deque
from typing import NamedTuple

from aiquery.client import attempts
from aiquery.client.caller import Caller
from aiquery.client.limits import Lane
from aiquery.errors import Abandoned, AiQueryError, Refused, RowError, TransientError
from aiquery.jsontext import to_json
from aiquery.protocols.messages import Reply, Request

# Well under the 4 MB that Model Serving takes.
_BATCH_BYTES = 2**20
# Some servers answer 500 to a text that is too long. One such row fails at most this many parts in a row.
_SERVER_ERRORS_FROM_ONE_ROW = 2


class _Member(NamedTuple):
    caller: Caller
    request: Request
    reply: asyncio.Future[Reply]


@dataclasses.dataclass
class _Batch:
    members: list[_Member] = dataclasses.field(default_factory=list)
    records: int = 0
    size: int = 0


class Batcher:
    """A batch takes rows until it is full or gets a slot."""

    def __init__(self) -> None:
        self._open: dict[object, _Batch] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def send(self, lane: Lane, request: Request, caller: Caller) -> asyncio.Future[Reply]:
        options = request.parameters, request.extra_body
        group = (lane, caller.setup, any(options) and to_json(options))
        batch, records, size = self._open.get(group), len(request.records), len(to_json(request.records))
        most = lane.target.settings.batch_size
        if not batch or batch.records + records > most or batch.size + size > _BATCH_BYTES:
            batch = self._open[group] = _Batch()
            task = asyncio.create_task(self._run(group, batch, lane))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        batch.members.append(_Member(caller, request, asyncio.get_running_loop().create_future()))
        batch.records += records
        batch.size += size
        return batch.members[-1].reply

    async def _run(self, group: object, batch: _Batch, lane: Lane) -> None:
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
        while parts:
            part = parts.popleft()
            _fail([member for member in part if not member.caller.is_wanted()], Abandoned())
            if not (members := [member for member in part if not member.reply.done()]):
                continue
            try:
                _share(await _request(members, lane, bool(parts)), members)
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
                        parts.extendleft((members[half:], members[:half]))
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
    """Give each row its predictions, and an even part of the tokens."""
    start = 0
    for index, member in enumerate(members):
        end = start + len(member.request.records)
        part = Reply(reply.raw, predictions=(reply.predictions or [])[start:end])
        if reply.input_tokens is not None:
            part.input_tokens = (reply.input_tokens + index) // len(members)
        if not member.reply.done():
            member.reply.set_result(part)
        start = end


def _fail(members: list[_Member], error: Exception) -> None:
    for member in members:
        if not member.reply.done():
            member.reply.set_exception(error)
