"""Decides which calls are still to be made, runs them, and stores how they end."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Sequence

from aiquery.errors import (
    Abandoned,
    AiQueryError,
    JournalError,
    RowError,
    SetupError,
    TransientError,
    excerpt,
)
from aiquery.runtime import collector
from aiquery.runtime.journal import ANSWER, Entry
from aiquery.runtime.keys import Elsewhere, Keyed
from aiquery.runtime.operation import Call
from aiquery.runtime.outcome import Outcome, Paused
from aiquery.runtime.row_job import RowJob
from aiquery.runtime.runs import Run, advised
from aiquery.runtime.services import Services
from aiquery.runtime.statements import Claim

logger = logging.getLogger("aiquery")


def failure_name(claim: Claim) -> str:
    """A failure stands for its own statement only, so that a resume sends the row again."""
    return f"failure/{claim.statement_id}"


class Scheduler:
    """Lives on the event loop. From reading the journal to starting a job it never yields, so no call is doubled."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._jobs: dict[tuple[Run, bytes], RowJob] = {}
        self._session_locks: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()

    def submit(self, claim: Claim, rows: Keyed) -> None:
        """Start the calls that are neither stored nor under way."""
        run = claim.run
        wanted = dict(zip(rows.keys, rows.calls, strict=True))
        reused, summary = [], claim.execution.summary
        summary.rows += len(rows.keys)
        is_read_again = claim.statement.rows.looks > 1
        run.hold()
        try:
            stored = self._services.recorder.read(run.id, list(wanted))
            still_running: dict[bytes, Elsewhere] = {}
            for place in rows.elsewhere:
                missing = [key for key in place.keys if key not in stored and (run, key) not in self._jobs]
                still_running |= {key: place for key in missing if (place.run, place.keys[key]) in self._jobs}
                stored |= self._take_over(run, place, [key for key in missing if key not in still_running])
            for key, call in wanted.items():
                entries = stored.get(key, {})
                if entries and (entry := _ending(entries, claim)):
                    run.has_answers = True
                    reused += [key] if entry.statement != claim.statement_id else []
                    summary.reused += is_read_again and entry.statement == claim.statement_id
                    self._stop_on_failure(claim, call, entry)
                else:
                    self._join(claim, key, call, entries, still_running.get(key))
        finally:
            run.release()
        if reused:
            counted = claim.statement.rows.numbers
            counted.store.count_rows(len(reused))
            first_seen = sum(not counted.next(key + b" reused") for key in reused)
            run.reused += first_seen
            summary.reused += len(reused) if is_read_again else first_seen
            summary.is_news |= bool(first_seen)
            self._services.progress.reused += first_seen

    def is_running(self, claim: Claim, key: bytes | None) -> bool:
        job = self._jobs.get((claim.run, key or b""))
        return job is not None and claim in job.claims

    def results(self, claim: Claim, keys: Sequence[bytes | None]) -> list[Entry | None]:
        """How finished calls ended, read back from the journal."""
        stored = self._services.recorder.read(claim.run.id, list({key for key in keys if key}))
        entries = [_ending(stored.get(key, {}), claim) if key else None for key in keys]
        if entries.count(None) != keys.count(None):
            raise JournalError(
                f"Answers of the run '{claim.run.name}' were deleted while a statement used them."
            )
        return entries

    @property
    def idle(self) -> bool:
        return not self._jobs

    async def drain(self, seconds: float | None = None) -> None:
        """Let the requests and tools in progress finish, since they are paid for.

        A job that follows a run is waited for only until its next pause: a resume can follow that run too.
        """
        jobs = list(self._jobs.values())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while jobs := [job for job in jobs if job.busy and not job.is_wanted()]:
                    await asyncio.sleep(0.01)

    async def abort(self) -> None:
        await asyncio.sleep(0)  # a task that is cancelled before its first step would never finish its job
        tasks = [job.task for job in self._jobs.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _take_over(self, run: Run, place: Elsewhere, keys: list[bytes]) -> dict[bytes, dict[str, Entry]]:
        recorder, taken = self._services.recorder, {}
        there = recorder.read(place.run.id, [place.keys[key] for key in keys]) if keys else {}
        for key in keys:
            entries = there.get(place.keys[key], {})
            if place.may_take:
                entries = {ANSWER: entries[ANSWER]} if ANSWER in entries and place.may_take(key) else {}
            if entries:
                taken[key] = {name: entry._replace(run=run.id, key=key) for name, entry in entries.items()}
                recorder.append(list(taken[key].values()))
        return taken

    def _join(
        self, claim: Claim, key: bytes, call: Call, stored: dict[str, Entry], running: Elsewhere | None
    ) -> None:
        job = self._jobs.get((claim.run, key))
        if job is None:
            claim.run.hold()
            claim.execution.summary.started += 1
            if not self._jobs:
                collector.relax()
            job = self._jobs[claim.run, key] = RowJob(
                self._services, key, call, claim, stored, self._session_locks
            )
            job.task = asyncio.create_task(self._work(job, running))
        elif claim in job.claims:
            return
        else:
            job.claims.append(claim)
        claim.unfinished += 1
        claim.unfinished_bytes += job.call.size

    async def _work(self, job: RowJob, running: Elsewhere | None) -> None:
        outcome, entries = None, []
        try:
            if running and (ending := await self._wait_for(job, running)):
                entries = [ending]
                return
            outcome = await self._outcome(job)
            job.begin()  # a row that needed no request is traced too
            entries = self._entries(job, outcome)
        except Abandoned:
            pass
        except AiQueryError as error:
            self._stop(job, error)
        except Exception as error:
            logger.exception("Unexpected error in a call")
            self._stop(job, SetupError(f"Unexpected {type(error).__name__} in aiquery: {excerpt(error)}."))
        finally:
            self._finish(job, outcome, entries)

    async def _wait_for(self, job: RowJob, place: Elsewhere) -> Entry | None:
        """How the same call ends in the other run."""
        if other := self._jobs.get((place.run, place.keys[job.key])):
            await asyncio.wait([other.task])
        stored = self._take_over(job.run, place, [job.key]).get(job.key, {})
        job.steps = job.steps_from(self._services, stored)
        return _ending(stored, job.claims[0])

    async def _outcome(self, job: RowJob) -> Outcome:
        while True:
            try:
                return Outcome("completed", await job.operation.answer(job, job.target, job.row))
            except Paused as error:
                return Outcome("interrupted", error=str(error))
            except TransientError as error:
                return Outcome("unfinished", error=str(error))
            except RowError as error:
                return Outcome("failed", error=str(error))
            except Abandoned:
                if not job.is_wanted():  # a new statement may have joined while the job wound down
                    raise
                job.release_slots()

    def _entries(self, job: RowJob, outcome: Outcome) -> list[Entry]:
        value = job.operation.result.pack(outcome, job)
        if outcome.status in ("completed", "interrupted"):
            places = {ANSWER: job.claims[0].statement_id}
        else:
            places = {failure_name(claim): claim.statement_id for claim in job.claims}
        return [Entry(job.run.id, job.key, name, outcome.status, s, value) for name, s in places.items()]

    def _finish(self, job: RowJob, outcome: Outcome | None, entries: list[Entry]) -> None:
        def committed(error: AiQueryError | None) -> None:
            if error:
                self._stop(job, error)
            job.release_slots()
            job.run.release()

        del self._jobs[job.run, job.key]
        if not self._jobs:
            collector.restore()
        self._services.tracer.finish(job.trace, job, outcome)
        is_answered = bool(entries) and entries[0].name == ANSWER
        job.run.has_answers |= is_answered
        self._services.recorder.append(
            entries if is_answered else entries + job.steps.if_not_answered, committed
        )
        if outcome:
            self._services.progress.count(outcome.status == "completed")
        job.claims[0].execution.summary.add(job, bool(outcome and outcome.status != "completed"))
        for claim in job.claims:
            claim.unfinished -= 1
            claim.unfinished_bytes -= job.call.size
            claim.changed.set()
            if entries:
                self._stop_on_failure(claim, job.call, entries[0])

    def _stop_on_failure(self, claim: Claim, call: Call, entry: Entry) -> None:
        if entry.status != "completed" and claim.operation.result.fail_on_error and claim.alive:
            request = excerpt(next(iter(call.row.values()), ""), 80)
            cause = entry.value.decode().rstrip(".")
            error = RowError(f"Endpoint '{call.target.name}' failed on the request {request!r}: {cause}.")
            advice = "With failOnError => false, such errors are data."
            claim.execution.stop(advised(error, claim.run, self._services.settings, advice))

    def _stop(self, job: RowJob, error: AiQueryError) -> None:
        for claim in job.claims:
            claim.execution.stop(advised(error, job.run, self._services.settings))


def _ending(entries: dict[str, Entry], claim: Claim) -> Entry | None:
    return entries.get(failure_name(claim)) or entries.get(ANSWER)
