"""A stand-in for a long-running agent server: `/responses`, with background runs that it stores."""

import asyncio
import dataclasses
import json
import uuid

from aiohttp import web

from tests.stand_ins.durable import detail
from tests.stand_ins.workspace import App, Frames

TRACE_ID = "tr-" + "ab" * 16


@dataclasses.dataclass
class Run:
    id: str
    body: dict
    traced: bool
    state: dict
    frames: Frames = dataclasses.field(default_factory=Frames)
    task: asyncio.Task | None = None

    def emit(self, frame, last=False):
        number = len(self.frames.stored)
        frame = frame | {"sequence_number": number, "response_id": self.id}
        self.frames.add(number, f"data: {json.dumps(frame)}\n\n", last)


class LongRunningServer(App):
    """Echoes in two deltas. `failure` is the error with which every run ends instead."""

    def __init__(self, *, delay=0.0, **line):
        super().__init__(**line)
        self.delay, self.failure, self.held = delay, None, False
        self.streams_at_once = True
        """Whether a streamed background request gets its frames, or only the id to ask them by."""
        self.runs = {}

    @property
    def endpoint(self):
        return {"url": self.url, "protocol": "responses"}

    async def route(self, request):
        match request.method, request.rel_url.parts[1:]:
            case "POST", ("responses",):
                return await self._post(await request.json(), request.headers)
            case _, ("responses",):
                return detail(405, "Method Not Allowed")
            case "GET", ("responses", id_) if id_ in self.runs:
                run = self.runs[id_]
                if request.query.get("stream") == "true":
                    return run.frames.after(int(request.query.get("starting_after", 0)) or -1)
                return web.json_response(run.state)
        return detail(404, "Not Found")

    async def _post(self, body, headers):
        if not isinstance(body.get("input"), list):
            return detail(400, "input must be a list of messages")
        if not body.get("background"):
            return detail(400, "this stand-in has only background runs")
        id_, traced = f"resp_{uuid.uuid4().hex}", headers.get("x-mlflow-return-trace-id") == "true"
        run = self.runs[id_] = Run(id_, body, traced, {"id": id_, "status": "in_progress"})
        run.task = asyncio.create_task(self._work(run))
        streams = body.get("stream") and self.streams_at_once
        return run.frames.after(-1) if streams else web.json_response(run.state)

    async def _work(self, run):
        question = run.body["input"][-1]["content"]
        delta = {"type": "response.output_text.delta", "item_id": "m"}
        call = {"type": "function_call", "call_id": "c", "name": "search", "arguments": "{}"}
        run.emit({"type": "response.output_item.done", "item": call})
        await asyncio.sleep(self.delay)
        while self.held:
            await asyncio.sleep(0.01)
        result = {"type": "function_call_output", "call_id": "c", "output": "found"}
        run.emit({"type": "response.output_item.done", "item": result})
        run.emit(delta | {"delta": "echo: "})
        if self.failure:
            run.state |= {"status": "failed", "error": self.failure}
            run.emit({"type": "error", "error": self.failure}, last=True)
            return
        run.emit(delta | {"delta": question, "custom_outputs": {"length": len(question)}})
        parts = [{"type": "output_text", "text": f"echo: {question}"}]
        message = {"type": "message", "id": "m", "role": "assistant", "content": parts}
        run.state |= {"status": "completed", "output": [call, result, message]}
        if run.traced:
            run.emit({"trace_id": TRACE_ID})
            run.state["metadata"] = {"trace_id": TRACE_ID}
        run.frames.add(float("inf"), "data: [DONE]\n\n", last=True)
