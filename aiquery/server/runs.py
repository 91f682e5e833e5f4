"""The runs in progress, and the stored ones. Lives on the runtime's event loop."""

import asyncio
import dataclasses
import logging
from collections.abc import Sequence

from aiquery.agents.protection import check_required_names
from aiquery.endpoints.target import Target
from aiquery.errors import AiQueryError, JournalError, SetupError
from aiquery.functions.tools import Toolbox
from aiquery.jsontext import Json
from aiquery.protocols.supervisor import Hosted
from aiquery.runtime.job import Services
from aiquery.runtime.journal import Entry
from aiquery.runtime.recorder import Recorder
from aiquery.server.guard import Refusal
from aiquery.server.orders import Menu, Order
from aiquery.server.run import CANCELLED, ServedRun, failure, new_response
from aiquery.server.store import Store
from aiquery.server.traces import Tables

logger = logging.getLogger("aiquery")


class Runs:
    def __init__(self, services: Services, toolbox: Toolbox, menu: Menu) -> None:
        self._services = services
        unrecorded = _NoRecorder(services.settings.state_dir, services.tracer.spool)
        self._unrecorded = dataclasses.replace(services, recorder=unrecorded)
        self._toolbox = toolbox
        self._menu = menu
        self._store = Store(services.settings.state_dir)
        self._tables = Tables(services.settings, services.tracer)
        self._active: dict[str, ServedRun] = {}
        # Responses that the disk refused. They are served from here for as long as we live.
        self._unsaved: dict[str, Json] = {}
        self._closing = False

    async def check_required_names(self) -> None:
        offered = [Hosted(*tool.partition(":")[::2]) for tool in self._menu.tools]
        await check_required_names(self._services, self._toolbox, offered)

    async def resume(self) -> None:
        """Go on with the background runs that the last server left. Their steps are in the journal."""
        unfinished, journal = self._store.unfinished(), self._services.recorder.journal
        for leftover in {run.name for run in journal.runs()} - {response["id"] for response, _ in unfinished}:
            journal.delete_run(leftover)
        for response, request in unfinished:
            try:
                order = self._menu.order(request["body"], request["traceparent"])
                self._launch(self._prepare(order, await self._resolve(order), response))
            except SetupError as error:
                self._store.save(response | failure("server_error", f"Cannot go on after a restart. {error}"))

    async def start(self, body: Json, traceparent: str) -> ServedRun:
        order = self._menu.order(body, traceparent)
        target, limit = await self._resolve(order), self._services.settings.server.max_runs
        if self._closing or len(self._active) >= limit:
            reason = "is stopping" if self._closing else f"has max_runs={limit} runs"
            raise Refusal(429, f"The server {reason}. Ask again later.", {"Retry-After": "1"})
        run = self._prepare(order, target, new_response(order))
        if order.body.background:
            valid = traceparent if order.parent_span else ""  # another may not even be UTF-8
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
            if run.order.body.background:
                run.stop(None)
        await asyncio.gather(*(run.task for run in self._active.values()))

    async def close(self) -> None:
        tasks = [run.task for run in self._active.values()]
        for run in self._active.values():
            if not run.order.body.background:
                run.stop(
                    failure(
                        "server_error", "The server was stopped. A tool in progress may have taken effect."
                    )
                )
            run.task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._store.close()
        self._tables.close()

    async def _resolve(self, order: Order) -> Target:
        return await self._services.catalog.resolve(f"supervisor/{order.body.model}")

    def _prepare(self, order: Order, target: Target, response: Json) -> ServedRun:
        services = self._services if order.body.background or order.decided else self._unrecorded
        return ServedRun(services, self._toolbox, order, target, response, self._save)

    def _launch(self, run: ServedRun) -> None:
        self._active[run.response["id"]] = run
        run.task = asyncio.create_task(self._work(run))
        run.task.add_done_callback(lambda task: run.changed.set())

    async def _work(self, run: ServedRun) -> None:
        response_id = run.response["id"]
        try:
            await run.work(self._tables)
            if run.order.body.background and run.has_ended and response_id not in self._unsaved:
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


class _NoRecorder(Recorder):
    """Only a background run is ever resumed, and only what follows an approval is replayed."""

    async def save(self, entries: Sequence[Entry]) -> None:
        pass
