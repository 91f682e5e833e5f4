"""One served response, from its request to its end."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from typing import cast

from aiquery.agents.conversation import Agents
from aiquery.agents.hosted_tools import gather_tools
from aiquery.agents.own_loop import OwnLoop
from aiquery.agents.tool import SignInNeeded, Tool, declaration
from aiquery.endpoints.target import Target
from aiquery.errors import Abandoned, AiQueryError, excerpt
from aiquery.jsontext import Json
from aiquery.protocols import responses
from aiquery.protocols.messages import Reply, Request
from aiquery.runtime.job import Job
from aiquery.runtime.outcome import Outcome
from aiquery.runtime.recorder import Recorder
from aiquery.runtime.spans import CallTrace
from aiquery.runtime.steps import Steps
from aiquery.server.requests import CheckedRequest
from aiquery.server.traces import TraceTables, mlflow_trace
from tracing_tables import Span

logger = logging.getLogger("aiquery")

CANCELLED = {"status": "cancelled"}

_KEY = b"response"
_NO_PARAMETERS = {"type": "object", "properties": {}}


def new_response(request: CheckedRequest) -> Json:
    body = request.body
    return {
        "id": f"resp_{secrets.token_hex(24)}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "in_progress",
        "background": body.background,
        "model": body.model,
        "instructions": body.instructions,
        "tools": body.tools,
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "metadata": body.metadata,
        "output": [],
        "error": None,
        "usage": None,
    }


def failure(code: str, message: object) -> Json:
    return {"status": "failed", "error": {"code": code, "message": str(message)}}


class ServedRun:
    """A response that is being worked on. A background one is a run of the journal, with one job in it."""

    task: asyncio.Task[None]

    def __init__(
        self,
        agents: Agents,
        request: CheckedRequest,
        target: Target,
        response: Json,
        save: Callable[[Json], None],
    ) -> None:
        self.request = request
        self.response = response
        self.changed = asyncio.Event()
        """Set when the response has a new item."""
        self._agents = agents
        self._save = save
        self._ending: Json | None = None
        self._tokens = {"input_tokens": 0, "output_tokens": 0}
        self._shown_before = {item["id"] for item in response["output"]}
        body, name = request.body, response["id"]
        inputs = {"request": body.input, "instructions": body.instructions, "tools": body.tools}
        steps = _steps(agents.services.recorder if body.background else None, name)
        self._job = Job(agents.services, "responses", target, inputs, name, steps)
        self._destination = body.trace_destination or agents.settings.trace_destination
        if self._destination or body.databricks_options.return_trace:
            self._job.trace = CallTrace(request.parent_span, agents.settings.trace_content)
            response["metadata"] = {**response["metadata"], "trace_id": f"tr-{self._job.trace.trace_id}"}

    @property
    def has_ended(self) -> bool:
        return bool(self.response["status"] != "in_progress")

    def stop(self, ending: Json | None) -> None:
        """Start no more turns or tools. Those in progress finish. Without an ending, a restart goes on."""
        self._job.is_stopped = True
        if ending and self._ending is None:
            self._ending = ending
            self._update(ending)

    async def work(self, tables: TraceTables) -> None:
        job, seconds = self._job, self._agents.settings.background_timeout
        too_long = failure("timeout", f"The run took more than background_timeout={seconds:g} seconds.")
        deadline = asyncio.get_running_loop().call_later(seconds, self.stop, too_long)
        try:
            outcome = await self._outcome(job)
            ending = self._ending = self._ending or outcome
            traced = await self._write_trace(job, ending, tables)
            if ending:
                usage = self._tokens | {"total_tokens": sum(self._tokens.values())}
                self._update(ending | traced | {"usage": usage})
        finally:
            deadline.cancel()
            job.release_slots()

    async def _outcome(self, job: Job) -> Json | None:
        try:
            await self._answer(job)
        except Abandoned:
            return None
        except AiQueryError as error:
            return failure("oauth" if isinstance(error, SignInNeeded) else "server_error", error)
        except Exception as error:
            logger.exception("Unexpected error in a run")
            return failure("server_error", f"Unexpected {type(error).__name__} in aiquery: {excerpt(error)}.")
        return {"status": "completed"}

    async def _answer(self, job: Job) -> None:
        request = self.request
        functions = [Tool(declaration(f["name"], None, _NO_PARAMETERS) | f, None) for f in request.functions]
        tools = await gather_tools(job, self._agents, functions, request.hosted)
        loop = OwnLoop(job, self._agents, tools, cast(Target, job.target.loop_over), "turn", self._add)
        try:
            await loop.run(
                Request(request.body.input, instructions=request.body.instructions, decided=request.decided)
            )
        finally:
            self._tokens = loop.tokens_used()

    def _add(self, item: Json) -> None:
        """A tool's call is stored before it runs, so even a response that cannot be resumed shows it."""
        if item["id"] not in self._shown_before:
            self.response["output"].append(item)
            self.changed.set()
            if item["type"] in ("function_call", "function_call_output"):
                self._update({})

    def _update(self, fields: Json) -> None:
        """An end that a client has seen must not be undone by a crash."""
        self.response |= fields
        if self.request.body.background:
            self._save(self.response)

    async def _write_trace(self, job: Job, ending: Json | None, tables: TraceTables) -> Json:
        """Write the spans, and give the response's field for them if it asked for that."""
        if job.trace is None:
            return {}
        job.begin()
        job.reply = responses.parse({"output": self.response["output"]})
        records = job.trace.finish(job, _as_outcome(ending, job.reply) if ending else None)
        if self.request.parent_span:
            # The caller's own span stands for this call in `ai_calls`.
            del cast(Span, records[0]).attributes["aiquery.run"]
        if self._destination:
            try:
                await tables.write(self._destination, records)
            except Exception as error:  # the answer is paid for, and goes out all the same
                logger.error("Cannot write spans to %s: %s", self._destination, error)
        wanted = self.request.body.databricks_options.return_trace
        return {"databricks_output": {"trace": mlflow_trace(records)}} if wanted else {}


def _steps(recorder: Recorder | None, name: str) -> Steps:
    """Only a background response is ever resumed, so the others need no journal."""
    if recorder is None:
        return Steps(None, 0, secrets.token_bytes(16), _KEY, name, {})
    run, salt = recorder.journal.open_run(name, generated=False, exclusive=False)
    return Steps(recorder, run, salt, _KEY, name, recorder.read(run, [_KEY]).get(_KEY, {}))


def _as_outcome(ending: Json, reply: Reply) -> Outcome:
    if ending["status"] != "completed":
        return Outcome("failed", error=ending["error"]["message"] if "error" in ending else "Cancelled.")
    return Outcome("interrupted" if reply.approvals else "completed", reply.text)
