"""The runs in progress, and the stored ones. Lives on the runtime's event loop."""

import asyncio
import logging

from aiquery.agents.conversation import Agents
from aiquery.agents.hosted_tools import check_required_names
from aiquery.endpoints.target import Target
from aiquery.errors import AiQueryError, JournalError, SetupError
from aiquery.jsontext import Json
from aiquery.protocols.supervisor import Hosted
from aiquery.server.guard import HttpError
from aiquery.server.requests import CheckedRequest, Offer
from aiquery.server.run import CANCELLED, ServedRun, failure, new_response
from aiquery.server.store import ResponseStore
from aiquery.server.traces import TraceTables

logger = logging.getLogger("aiquery")


class Runs:
    def __init__(self, agents: Agents, offer: Offer) -> None:
        self._agents = agents
        self._services = services = agents.services
        self._offer = offer
        self._store = ResponseStore(services.settings.state_dir)
        self._tables = TraceTables(services.settings, services.tracer)
        self._active: dict[str, ServedRun] = {}
        # Responses that the disk refused. They are served from here for as long as we live.
        self._unsaved: dict[str, Json] = {}
        self._closing = False

    async def check_required_names(self) -> None:
        offered = [Hosted(*tool.partition(":")[::2]) for tool in self._offer.tools]
        await check_required_names(self._agents, offered)

    async def resume(self) -> None:
        """Go on with the background runs that the last server left. Their steps are in the journal."""
        unfinished, journal = self._store.unfinished(), self._services.recorder.journal
        for leftover in {run.name for run in journal.runs()} - {response["id"] for response, _ in unfinished}:
            journal.delete_run(leftover)
        for response, stored in unfinished:
            try:
                request = self._offer.check(stored["body"], stored["traceparent"])
                self._launch(
                    ServedRun(self._agents, request, await self._resolve(request), response, self._save)
                )
            except SetupError as error:
                self._store.save(response | failure("server_error", f"Cannot go on after a restart. {error}"))

    async def start(self, body: Json, traceparent: str) -> ServedRun:
        request = self._offer.check(body, traceparent)
        target, limit = await self._resolve(request), self._services.settings.server.max_runs
        if self._closing or len(self._active) >= limit:
            reason = "is stopping" if self._closing else f"has max_runs={limit} runs"
            raise HttpError(429, f"The server {reason}. Ask again later.", {"Retry-After": "1"})
        run = ServedRun(self._agents, request, target, new_response(request), self._save)
        if request.body.background:
            valid = traceparent if request.parent_span else ""  # another may not even be UTF-8
            self._store.add(run.response, {"body": body, "traceparent": valid})
        self._launch(run)
        return run

    def get(self, response_id: str) -> Json | None:
        run = self._active.get(response_id)
        return run.response if run else self._unsaved.get(response_id) or self._store.get(response_id)

    def cancel(self, response_id: str) -> Json | None:
        if run := self._active.get(response_id):
            run.stop(CANCELLED)
        elif (response := self.get(response_id)) and response["status"] == "in_progress":
            self._save(response | CANCELLED)  # it was waiting for a restart
        if response_id in self._unsaved:
            self._store.save(self._unsaved[response_id])  # or raises: a restart would undo the cancellation
        return self.get(response_id)

    async def wind_down(self) -> None:
        """Background runs stop at their next step, and go on after a restart. The others run to their end."""
        self._closing = True
        for run in self._active.values():
            if run.request.body.background:
                run.stop(None)
        await asyncio.gather(*(run.task for run in self._active.values()))

    async def close(self) -> None:
        tasks = [run.task for run in self._active.values()]
        stopped = failure("server_error", "The server was stopped. A tool in progress may have taken effect.")
        for run in self._active.values():
            if not run.request.body.background:
                run.stop(stopped)
            run.task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._store.close()
        self._tables.close()

    async def _resolve(self, request: CheckedRequest) -> Target:
        return await self._services.client.catalog.resolve(f"supervisor/{request.body.model}")

    def _launch(self, run: ServedRun) -> None:
        self._active[run.response["id"]] = run
        run.task = asyncio.create_task(self._work(run))
        run.task.add_done_callback(lambda task: run.changed.set())

    async def _work(self, run: ServedRun) -> None:
        response_id = run.response["id"]
        try:
            await run.work(self._tables)
            if run.request.body.background and run.has_ended and response_id not in self._unsaved:
                self._services.recorder.journal.delete_run(response_id)
        except AiQueryError as error:
            logger.error("%s", error)
        finally:
            del self._active[response_id]

    def _save(self, response: Json) -> None:
        try:
            self._store.save(response)
            self._unsaved.pop(response["id"], None)
        except JournalError as error:
            self._unsaved[response["id"]] = response
            logger.error("%s", error)
