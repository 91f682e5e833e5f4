"""One served response, from its order to its end."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from typing import cast

from aiquery.agents.loop import AgentLoop, tokens_used
from aiquery.agents.tool import SignInNeeded, Tool, declaration
from aiquery.agents.toolset import gather_tools
from aiquery.endpoints.target import Target
from aiquery.errors import Abandoned, AiQueryError, CancelledError, excerpt
from aiquery.functions.results import TEXT, Values
from aiquery.functions.tools import Toolbox
from aiquery.jsontext import Json
from aiquery.protocols import responses
from aiquery.protocols.base import Reply, Request
from aiquery.runtime.job import Job, Services
from aiquery.runtime.operation import Call, Operation, Outcome, Row
from aiquery.runtime.runs import Run
from aiquery.runtime.samples import Block
from aiquery.runtime.spans import CallTrace
from aiquery.runtime.statements import Claim, Execution, Statement
from aiquery.server.orders import Order
from aiquery.server.traces import Tables, mlflow_trace
from tracing_tables import Span

logger = logging.getLogger("aiquery")

CANCELLED = {"status": "cancelled"}

# A background response is a run of the journal, with this one call in it.
_KEY = b"response"
_TEXT = Values(TEXT, False)
_NO_PARAMETERS = {"type": "object", "properties": {}}


def new_response(order: Order) -> Json:
    body = order.body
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
    """Its job refers to it, so it keeps no job: a cycle would hold every request until the collector runs."""

    task: asyncio.Task[None]

    def __init__(
        self,
        services: Services,
        toolbox: Toolbox,
        order: Order,
        target: Target,
        response: Json,
        save: Callable[[Json], None],
    ) -> None:
        self.order = order
        self.response = response
        self.changed = asyncio.Event()
        """Set when the response has a new item."""
        self._services = services
        self._toolbox = toolbox
        self._target = target
        self._save = save
        self._ending: Json | None = None
        self._replayed: list[Reply] = []
        self._shown_before = {item["id"] for item in response["output"]}
        run = Run(response["id"], False, services.recorder, exclusive=False, salt=secrets.token_bytes(16))
        self._execution = Execution(response["id"])
        self._statement = Statement(response["id"], Block(run, services.numbers.table()), None)
        self._steps = {}
        if order.body.background:
            run.hold()
            self._steps = services.recorder.read(run.id, [_KEY]).get(_KEY, {})
        self._destination = order.body.trace_destination or services.settings.trace_destination
        self._trace = None
        if self._destination or order.body.databricks_options.return_trace:
            self._trace = CallTrace(order.parent_span, services.settings.trace_content)
            response["metadata"] = {**response["metadata"], "trace_id": f"tr-{self._trace.trace_id}"}

    @property
    def has_ended(self) -> bool:
        return bool(self.response["status"] != "in_progress")

    def stop(self, ending: Json | None) -> None:
        """Start no more turns or tools. Those in progress finish. Without an ending, a restart goes on."""
        self._execution.stop(CancelledError())
        if ending and self._ending is None:
            self._ending = ending
            self._update(ending)

    async def work(self, tables: Tables) -> None:
        job, seconds = self._job(), self._services.settings.background_timeout
        too_long = failure("timeout", f"The run took more than background_timeout={seconds:g} seconds.")
        deadline = asyncio.get_running_loop().call_later(seconds, self.stop, too_long)
        try:
            outcome = await self._outcome(job)
            ending = self._ending = self._ending or outcome
            traced = await self._write_trace(job, ending, tables)
            if ending:
                self._update(ending | traced | {"usage": self._usage(job)})
        finally:
            deadline.cancel()
            job.release_slots()

    def _job(self) -> Job:
        body, operation = (
            self.order.body,
            Operation("responses", self._target, self._answer, _TEXT, True, (), {}),
        )
        claim = Claim(self._execution, self._statement, operation)
        row = {"request": body.input, "instructions": body.instructions, "tools": body.tools}
        job = Job(self._services, _KEY, Call(_KEY, self._target, row, 0), claim, self._steps)
        job.trace = self._trace
        return job

    async def _outcome(self, job: Job) -> Json | None:
        try:
            await self._answer(job, self._target, job.call.row)
        except Abandoned:
            return None
        except AiQueryError as error:
            return failure("oauth" if isinstance(error, SignInNeeded) else "server_error", error)
        except Exception as error:
            logger.exception("Unexpected error in a run")
            return failure("server_error", f"Unexpected {type(error).__name__} in aiquery: {excerpt(error)}.")
        return {"status": "completed"}

    async def _answer(self, job: Job, target: Target, row: Row) -> None:
        order = self.order
        functions = [Tool(declaration(f["name"], None, _NO_PARAMETERS) | f, None) for f in order.functions]
        tools = await gather_tools(job, self._toolbox, functions, order.hosted)
        loop = AgentLoop(job, self._toolbox, cast(Target, target.loop_over), tools, "turn", self._add)
        self._replayed = loop.replayed
        await loop.run(Request(order.body.input, instructions=order.body.instructions, decided=order.decided))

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
        if self.order.body.background:
            self._save(self.response)

    def _usage(self, job: Job) -> Json:
        used = tokens_used(job, self._replayed)
        return used | {"total_tokens": sum(used.values())}

    async def _write_trace(self, job: Job, ending: Json | None, tables: Tables) -> Json:
        """Write the spans, and give the response's field for them if it asked for that."""
        if job.trace is None:
            return {}
        job.begin()
        job.reply = responses.parse({"output": self.response["output"]})
        records = job.trace.finish(job, _as_outcome(ending, job.reply) if ending else None)
        if self.order.parent_span:
            # The caller's own span stands for this call in `ai_calls`.
            del cast(Span, records[0]).attributes["aiquery.run"]
        if self._destination:
            try:
                await tables.write(self._destination, records)
            except Exception as error:  # the answer is paid for, and goes out all the same
                logger.error("Cannot write spans to %s: %s", self._destination, error)
        wanted = self.order.body.databricks_options.return_trace
        return {"databricks_output": {"trace": mlflow_trace(records)}} if wanted else {}


def _as_outcome(ending: Json, reply: Reply) -> Outcome:
    if ending["status"] != "completed":
        return Outcome("failed", error=ending["error"]["message"] if "error" in ending else "Cancelled.")
    return Outcome("interrupted" if reply.approvals else "completed", reply.text)
