"""An approval is used once: what follows it is journalled under the approval, and not under the row.

Each pause that gets a decision has a run of its own in the journal. Whoever brings that decision again,
from any statement, run or process, finds the steps that were taken and replays them.
"""

import asyncio
import contextlib
import hashlib
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

import orjson

from aiquery.errors import RowError, TransientError
from aiquery.jsontext import to_json
from aiquery.runtime.job import Job
from aiquery.runtime.journal import APPROVAL_DAYS, APPROVAL_PREFIX, PAUSES_RUN, Entry
from aiquery.runtime.steps import Steps

_KEY = b"approval"
_FIRST_WAIT_SECONDS = 0.01
_LONGEST_WAIT_SECONDS = 0.5


class UsedUp(RowError):
    """The pause was decided before, and this use cannot be given that result."""


def digest(value: Any) -> str:
    return hashlib.blake2b(to_json(value), digest_size=16).hexdigest()


@contextlib.asynccontextmanager
async def journalled_under(job: Job, pause: Any) -> AsyncIterator[None]:
    """Within the block, the job's steps are those of this pause, and no other job has them."""
    recorder, own = job.services.recorder, job.steps
    run_id, salt = await _take(job, APPROVAL_PREFIX + digest(pause))
    try:
        if not salt:
            raise UsedUp(
                f"This pause was decided over {APPROVAL_DAYS} days ago, and its result is no longer kept. "
                "Nothing is run again."
            )
        stored = recorder.read(run_id, [_KEY]).get(_KEY, {})
        job.steps = Steps(recorder, run_id, salt, _KEY, own.statement, stored)
        try:
            yield
        finally:
            recorder.append(job.steps.if_not_answered)
            job.steps = own
    except RowError as error:
        if not isinstance(error, UsedUp | TransientError):
            # As for a row: the next use starts the failed request anew, and does not follow its old id.
            failure = Entry(run_id, _KEY, f"failure/{secrets.token_hex(6)}", "failed", "", b"")
            await recorder.save([failure])
        raise
    finally:
        recorder.commit()  # before the next holder reads
        recorder.journal.give_back(run_id)


async def _take(job: Job, name: str) -> tuple[int, bytes]:
    seconds = _FIRST_WAIT_SECONDS
    while (taken := job.services.recorder.journal.take(name)) is None:
        await asyncio.sleep(seconds)
        job.check_wanted()
        seconds = min(2 * seconds, _LONGEST_WAIT_SECONDS)
    return taken


async def note_session_pause(job: Job, session: Any, pause: str, follows_a_decision: bool) -> None:
    """Remember where a session stands, since `resume => 'approve'` names the session alone."""
    run_id, key, known = _session_pauses(job, session)
    value = to_json([len(known), time.time(), follows_a_decision])
    await job.services.recorder.save([Entry(run_id, key, pause, "step", job.steps.statement, value)])


def session_pause(job: Job, session: Any, decided_at: float) -> str | None:
    """The session's latest pause that a decision of that time can have meant.

    If the same decision comes twice at once, the second must not grant what the first one led to.
    """
    _, _, pauses = _session_pauses(job, session)
    for entry in sorted(pauses, key=lambda entry: orjson.loads(entry.value), reverse=True):
        _, paused_at, follows_a_decision = orjson.loads(entry.value)
        is_unseen = paused_at > decided_at or entry.statement == job.steps.statement
        if not (follows_a_decision and is_unseen):
            return entry.name
    return None


def _session_pauses(job: Job, session: Any) -> tuple[int, bytes, list[Entry]]:
    recorder, key = job.services.recorder, bytes.fromhex(digest(session))
    run_id, _ = recorder.journal.open_run(PAUSES_RUN, generated=False, exclusive=False)
    return run_id, key, list(recorder.read(run_id, [key]).get(key, {}).values())
