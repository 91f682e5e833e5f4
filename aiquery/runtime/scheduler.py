"""Decides which calls are still to be made, runs them, and stores how they end."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

from aiquery.errors import AiQueryError, JournalError, RowError, SetupError, excerpt
from aiquery.protocols.base import NotTaken, OutcomeUnknown
from aiquery.runtime import collector
from aiquery.runtime.batching import Abandoned
from aiquery.runtime.job import Job, Services
from aiquery.runtime.journal import ANSWER, Entry
from aiquery.runtime.plan import Call, Outcome, Paused
from aiquery.runtime.slots import Slots
from aiquery.runtime.statements import Claim, Run, Statement

logger = logging.getLogger("aiquery")


def failure_name(statement: Statement) -> str:
    """A failure stands for its own statement only, so that a resume sends the row again."""
    return f"failure/{statement.id}"


class Scheduler:
    """Lives on the event loop. From reading the journal to starting a job it never yields, so no call is doubled."""

    def __init__(self, services: Services, slots: Slots) -> None:
        self._services = services
        self._slots = slots
        self._jobs: dict[tuple[Run, bytes], Job] = {}

    def submit(self, claim: Claim, keys: Sequence[bytes], calls: Sequence[Call]) -> None:
        """Start the calls that are neither stored nor under way."""
        run, statement = claim.run, claim.statement
        wanted = dict(zip(keys, calls, strict=True))
        reused = []
        run.hold()
        try:
            stored = self._services.recorder.read(run.id, list(wanted))
            for key, call in wanted.items():
                entries = stored.get(key, {})
                if entries and (entry := _ending(entries, statement)):
                    reused += [key] if entry.statement != statement.id else []
                    self._stop_on_failure(claim, call, entry)
                else:
                    self._join(claim, key, call, entries)
        finally:
            run.release()
        if reused:
            first_seen = self._slots.count(statement.id, "reused", reused).count(0)
            run.reused += first_seen
            self._services.progress.reused += first_seen

    def is_running(self, claim: Claim, key: bytes | None) -> bool:
        job = self._jobs.get((claim.run, key or b""))
        return job is not None and claim in job.claims

    def results(self, claim: Claim, keys: Sequence[bytes | None]) -> list[Entry | None]:
        """How finished calls ended, read back from the journal."""
        stored = self._services.recorder.read(claim.run.id, list({key for key in keys if key}))
        entries = [_ending(stored.get(key, {}), claim.statement) if key else None for key in keys]
        if entries.count(None) != keys.count(None):
            raise JournalError(
                f"Answers of the run '{claim.run.name}' were deleted while a statement used them."
            )
        return entries

    def in_flight(self) -> int:
        return sum(len(lane.open_requests) for lane in self._services.lanes.values())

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
                while jobs := [job for job in jobs if job.busy and not job.wanted]:
                    await asyncio.sleep(0.01)

    async def abort(self) -> None:
        await asyncio.sleep(0)  # a task that is cancelled before its first step would never finish its job
        tasks = [job.task for job in self._jobs.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def advice(self, run: Run) -> str:
        if self._services.settings.placement == "executors":
            return ""
        return f" The answers so far are kept: to resume, use ai.run({run.name!r}) or `aiquery sql --run`."

    def _join(self, claim: Claim, key: bytes, call: Call, stored: dict[str, Entry]) -> None:
        job = self._jobs.get((claim.run, key))
        if job is None:
            claim.run.hold()
            if not self._jobs:
                collector.relax()
            job = self._jobs[claim.run, key] = Job(self._services, key, call, claim, stored)
            job.task = asyncio.create_task(self._work(job))
        elif claim in job.claims:
            return
        else:
            job.claims.append(claim)
        claim.unfinished += 1
        claim.unfinished_bytes += job.call.size

    async def _work(self, job: Job) -> None:
        outcome, entries = None, []
        try:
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

    async def _outcome(self, job: Job) -> Outcome:
        while True:
            try:
                return Outcome("completed", await job.plan.answer(job, job.call.target, job.call.row))
            except Paused as error:
                return Outcome("interrupted", error=str(error))
            except (NotTaken, OutcomeUnknown) as error:
                return Outcome("unfinished", error=str(error))
            except RowError as error:
                return Outcome("failed", error=str(error))
            except Abandoned:
                if not job.wanted:  # a new statement may have joined while the job wound down
                    raise
                job.release_slots()

    def _entries(self, job: Job, outcome: Outcome) -> list[Entry]:
        value = job.plan.result.pack(outcome, job)
        if outcome.status in ("completed", "interrupted"):
            places = {ANSWER: job.claims[0].statement}
        else:
            places = {failure_name(claim.statement): claim.statement for claim in job.claims}
        return [Entry(job.run.id, job.key, name, outcome.status, s.id, value) for name, s in places.items()]

    def _finish(self, job: Job, outcome: Outcome | None, entries: list[Entry]) -> None:
        def committed(error: AiQueryError | None) -> None:
            if error:
                self._stop(job, error)
            job.release_slots()
            job.run.release()

        del self._jobs[job.run, job.key]
        if not self._jobs:
            collector.restore()
        self._services.tracer.finish(job, outcome)
        self._services.recorder.append(entries, committed)
        if outcome:
            self._services.progress.count(outcome.status == "completed")
        for claim in job.claims:
            claim.unfinished -= 1
            claim.unfinished_bytes -= job.call.size
            claim.changed.set()
            if entries:
                self._stop_on_failure(claim, job.call, entries[0])

    def _stop_on_failure(self, claim: Claim, call: Call, entry: Entry) -> None:
        if entry.status != "completed" and claim.plan.result.fail_on_error and claim.alive:
            request = excerpt(next(iter(call.row.values()), ""), 80)
            cause = entry.value.decode().rstrip(".")
            claim.statement.stop(
                RowError(
                    f"Endpoint '{call.target.name}' failed on the request {request!r}: {cause}. "
                    f"Pass failOnError => false to get such errors as data.{self.advice(claim.run)}"
                )
            )

    def _stop(self, job: Job, error: AiQueryError) -> None:
        answered = any(lane.last_success > 0 for lane in self._services.lanes.values())
        advice = self.advice(job.run) if answered or not isinstance(error, SetupError) else ""
        for claim in job.claims:
            claim.statement.stop(type(error)(f"{error}{advice}"))


def _ending(entries: dict[str, Entry], statement: Statement) -> Entry | None:
    return entries.get(failure_name(statement)) or entries.get(ANSWER)
