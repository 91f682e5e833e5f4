"""A stand-in for a durable agent server (`/api/invocations`). It refuses what the real one refuses."""

import asyncio
import collections
import dataclasses
import inspect
import itertools
import json
import math
import time
import uuid
from urllib.parse import unquote

from aiohttp import web

from tests.stand_ins.workspace import App, Frames

_FIELDS = {"id", "session_id", "input", "stream", "background"}


@dataclasses.dataclass
class Run:
    """One run of the agent."""

    id: str
    session_id: str
    input: object
    history: list = dataclasses.field(default_factory=list)
    """The session's earlier runs."""
    status: str = "queued"
    output: object = None
    error: str | None = None
    frames: Frames = dataclasses.field(default_factory=Frames)
    task: asyncio.Task | None = None

    @property
    def fields(self):
        return self.input if isinstance(self.input, dict) else {"messages": self.input}

    @property
    def text(self):
        messages = self.fields.get("messages")
        return messages[-1]["content"] if messages else None

    @property
    def decisions(self):
        return self.fields.get("resume", {}).get("decisions")

    def state(self):
        ending = {"completed": {"output": self.output}, "failed": {"error": self.error}}
        return {"id": self.id, "status": self.status} | ending.get(self.status, {})


def answered(text, *earlier):
    """A template agent's output."""
    message = {"type": "ai", "content": text, "usage_metadata": {"input_tokens": 10, "output_tokens": 5}}
    return {"status": "completed", "output": [*earlier, message]}


def paused(*tools):
    """The output of a template agent that wants these tools approved."""
    calls = [{"name": name, "args": {"order": 7}, "id": f"call-{name}"} for name in tools]
    asked = [{"name": call["name"], "args": call["args"], "call_id": call["id"]} for call in calls]
    interrupt = {"type": "interrupt", "id": "pause-1", "value": {"action_requests": asked}}
    return {
        "status": "interrupted",
        "output": [{"type": "ai", "content": "One moment.", "tool_calls": calls}, interrupt],
    }


def echo(run):
    return answered(f"echo: {run.text}")


def cautious(run):
    """Pauses for the tools that the question lists, as in 'refund,delete', and then reports each decision."""
    if run.decisions is None:
        return paused(*run.text.split(","))
    if not run.history or (run.history[-1].output or {}).get("status") != "interrupted":
        raise ValueError("this session is not paused")
    asked = run.history[-1].output["output"][-1]["value"]["action_requests"]
    results = []
    for action, decision in zip(asked, run.decisions, strict=True):
        if decision.get("call_id", action["call_id"]) != action["call_id"]:
            raise ValueError("a decision is for another call")
        done = {"approve": "done", "reject": "skipped"}[decision["type"]]
        results.append(
            {"type": "tool", "tool_call_id": action["call_id"], "content": f"{action['name']} {done}"}
        )
    return answered(", ".join(result["content"] for result in results), *results)


def detail(status, message):
    return web.json_response({"detail": message}, status=status)


class DurableServer(App):
    """`agent` gets a `Run` and gives its output, or raises. `runs` holds every run that started.

    >>> with DurableServer(delay=0.1, cut_share=0.2, seed=1) as server:
    ...     aiquery.register(con, endpoints={"durable": server.endpoint})
    """

    def __init__(self, agent=echo, *, delay=0.0, **line):
        super().__init__(**line)
        self.agent, self.delay = agent, delay
        self.held = False
        """While true, no run ends."""
        self.invocations, self.runs = {}, []
        self.in_flight = self.peak = 0
        """Invocations that are queued or active."""
        self._sessions = collections.defaultdict(list)
        self._event_ids = itertools.count(1)  # shared, so each run's ids rise with gaps

    @property
    def endpoint(self):
        return {"url": self.url, "protocol": "invocations"}

    def wait_for(self, count, seconds=120):
        deadline = time.monotonic() + seconds
        while len(self.runs) < count:
            assert time.monotonic() < deadline, f"only {len(self.runs)} of {count} runs started"
            time.sleep(0.005)

    async def route(self, request):
        routing_key = unquote(request.headers.get("X-Routing-Key", ""))
        match request.method, request.rel_url.parts[1:]:
            case "POST", ("api", "invocations"):
                return await self._post(await request.json(), routing_key)
            case _, ("api", "invocations"):
                return detail(405, "Method Not Allowed")
            case "GET", ("api", "invocations", id_, *rest) if id_ in self.invocations:
                run = self.invocations[id_]
                if routing_key != run.session_id:
                    return detail(404, "Another instance has this invocation")
                if rest == ["events"]:
                    return run.frames.after(int(request.query.get("after", 0)))
                if not rest:
                    return web.json_response(run.state())
        return detail(404, "Not Found")

    async def _post(self, body, routing_key):
        if problem := _problem(body, routing_key):
            return detail(422, [{"loc": ["body"], "msg": problem}])
        if _has_nul(body):
            return web.Response(status=500, text="Internal Server Error")
        run = self.invocations.get(body["id"]) or self._accept(body)
        if (run.session_id, run.input) != (body["session_id"], body["input"]):
            return detail(409, "This id belongs to another request")
        if body.get("background"):
            urls = {"status_url": f"/api/invocations/{run.id}"}
            urls |= {"events_url": f"/api/invocations/{run.id}/events"} if body.get("stream") else {}
            return web.json_response({"id": run.id, "status": run.status} | urls, status=202)
        if body.get("stream"):
            return run.frames.after(0)
        if not run.task.done():
            started = time.monotonic()
            await asyncio.shield(run.task)
            waited = time.monotonic() - started
            await asyncio.sleep(math.ceil(waited) - waited)
        return detail(500, run.error) if run.status == "failed" else web.json_response(run.state())

    def _accept(self, body):
        session = self._sessions[body["session_id"]]
        run = self.invocations[body["id"]] = Run(body["id"], body["session_id"], body["input"], list(session))
        session.append(run)
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        run.task = asyncio.create_task(self._work(run))
        return run

    async def _work(self, run):
        if run.history:
            await run.history[-1].task
        run.status = "active"
        self.runs.append(run)
        self._emit(run, "run.started")
        self._emit(run, "delta", content="Thinking")
        await asyncio.sleep(self.delay)
        while self.held:
            await asyncio.sleep(0.01)
        try:
            if isinstance(run.input, str):
                raise TypeError("input must be a list of messages or an object")
            output = self.agent(run)
            run.output, run.status = await output if inspect.isawaitable(output) else output, "completed"
        except Exception as error:
            run.error, run.status = str(error), "failed"
        self.in_flight -= 1
        self._emit(run, f"run.{run.status}")

    def _emit(self, run, name, **data):
        number = next(self._event_ids)
        frame = f"id: {number}\nevent: {name}\ndata: {json.dumps({'type': name, **data})}\n\n"
        run.frames.add(number, frame, last=run.status != "active")


def _problem(body, routing_key):
    if unknown := body.keys() - _FIELDS:
        return f"Extra inputs are not permitted: {sorted(unknown)}"
    if missing := {"id", "session_id", "input"} - body.keys():
        return f"Field required: {sorted(missing)}"
    try:
        uuid.UUID(body["id"])
    except ValueError:
        return "id must be a UUID"
    if not body["session_id"]:
        return "session_id is empty"
    return None if routing_key == body["session_id"] else "X-Routing-Key is not the session's id"


def _has_nul(value):
    if isinstance(value, dict | list):
        return any(map(_has_nul, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and "\0" in value
