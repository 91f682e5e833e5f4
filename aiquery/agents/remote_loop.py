"""The loop with a remote agent, which stops for approvals and for functions that run here."""

import dataclasses
from typing import Any

from aiquery.agents import approvals
from aiquery.agents.decisions import WAITING_FUNCTIONS, send_once, step_of
from aiquery.agents.loop import AgentLoop, tool_step
from aiquery.agents.remote_tools import calls_for_us
from aiquery.agents.resume import Decision, Pause, Resume, identify_pause, read_decision, session_of
from aiquery.agents.tool import Tool, side_by_side
from aiquery.agents.toolbox import Toolbox
from aiquery.endpoints.target import Target
from aiquery.errors import excerpt
from aiquery.protocols.messages import Reply, Request, ToolCall
from aiquery.runtime.job import Job
from aiquery.runtime.outcome import Paused


class RemoteLoop(AgentLoop):
    """`protected` names the functions that need approval."""

    _DECISION_STEP = "may run"
    _reply: Reply
    """The latest, with the tool calls of all turns."""
    _waits_for: str | None = None
    _is_approving = False
    _is_resumed = False

    def __init__(
        self, job: Job, toolbox: Toolbox, target: Target, first: Request, protected: list[str]
    ) -> None:
        super().__init__(job, toolbox, target)
        self._first, self._protected = first, protected
        self._earlier_calls: list[ToolCall] = []

    async def run(self, step: str, resume: Resume | None) -> Reply:
        await (self._resume(step, resume) if resume else self._turns(step, self._first))
        self._job.reply = self._reply
        if self._waits_for:
            raise Paused(self._waits_for)
        return self._reply

    async def _ask(self, step: str, request: Request) -> Reply | None:
        job, target = self._job, self._target
        reply = await (
            send_once(job, step, target, request) if self._is_approving else job.ask(step, target, request)
        )
        history = [] if target.protocol.keeps_history else request.messages[len(self._first.messages) :]
        job.reply = self._reply = so_far(reply, self._earlier_calls, history)
        if reply.question is not None:
            await self._pause(
                step, f"The agent is paused: it asks {excerpt(reply.question)!r}. Reply with resume =>."
            )
            return None
        return (
            reply if target.protocol.follow_up and (reply.approvals or calls_for_us(request, reply)) else None
        )

    async def _act(self, step: str, request: Request, reply: Reply, is_last: bool) -> Request | None:
        wanted, follow_up = calls_for_us(request, reply), self._target.protocol.follow_up
        granted = [
            await self._toolbox.decide(self._job, f"{step}/may/{number}", call, default=None)
            for number, call in enumerate(reply.approvals)
        ]
        allowed = await self._decide(step, wanted)
        for call, decision in zip([*reply.approvals, *wanted], granted + allowed, strict=True):
            if decision is None:  # then no function runs, and no decision is sent
                pause = Pause(await self._pause(step, wants_approval(call)), granted, allowed)
                self._reply = pause.added_to(self._reply)
                return None
        if is_last or not follow_up:
            return request
        finished = await self._run_functions(step, wanted, list(map(bool, allowed)))
        self._earlier_calls += [call for call in reply.tool_calls if call not in wanted] + finished
        self._is_approving = any(granted)
        return follow_up(request, reply, list(map(bool, granted)), finished)

    def _tool(self, call: ToolCall) -> Tool:
        return self._toolbox.function(call.name)

    async def _resume(self, step: str, resume: Resume) -> None:
        job, self._is_resumed = self._job, True
        decision = read_decision(job, self._target, self._first, resume.value)
        if job.steps.has_any_below(step):  # 0.2.0 began it
            return await self._carry_out(step, f"{step}/resumed", decision)
        pause = await identify_pause(job, self._target, self._first, decision, resume.given_at)
        async with approvals.journalled_under(job, pause):
            use = await step_of(job, self._target, decision)
            if job.steps.recall(f"{use}/result") is None:
                await self._carry_out(use, WAITING_FUNCTIONS, decision)
                await job.steps.note(f"{use}/result", [self._reply, self._waits_for])
                job.release_slots()
            reply, self._waits_for = job.steps.recall(f"{use}/result")
        self._reply = Reply.from_json(reply)

    async def _carry_out(self, step: str, functions_step: str, decision: Decision) -> None:
        waiting = calls_for_us(self._first, decision.paused)
        earlier = decision.pause.functions if decision.pause else await self._decide(functions_step, waiting)
        allowed = [bool(decision.approves if may is None else may) for may in earlier]
        self._earlier_calls = await self._run_functions(functions_step, waiting, allowed)
        self._is_approving = self._target.protocol.keeps_history or any(decision.for_approvals)
        await self._turns(step, decision.continuing(self._target, self._first, self._earlier_calls))

    async def _decide(self, step: str, calls: list[ToolCall]) -> list[bool | None]:
        return [
            await self._may_run(step, n, call, call.name in self._protected) for n, call in enumerate(calls)
        ]

    async def _run_functions(self, step: str, calls: list[ToolCall], allowed: list[bool]) -> list[ToolCall]:
        for call in calls:
            self._tool(call)  # none runs if one is unknown
        return await side_by_side(
            self._finish(tool_step(step, n), call, allowed[n]) for n, call in enumerate(calls)
        )

    async def _pause(self, step: str, waits_for: str) -> str:
        """Returns the pause's id."""
        self._waits_for, pause = waits_for, self._job.steps.unique_id(f"pause {step}")
        if self._target.protocol.keeps_history:
            session = session_of(self._target, self._reply.session_id)
            await approvals.note_session_pause(self._job, session, pause, self._is_resumed)
        return pause


def so_far(reply: Reply, earlier: list[ToolCall], history: list[Any]) -> Reply:
    """A server that keeps no state needs the history again, so `raw` holds it for a later `resume`."""
    if not earlier and not history:
        return reply
    repeated = {call.id for call in reply.tool_calls if call.id}
    calls = [
        call for call in earlier if call.output is not None or call.id not in repeated
    ] + reply.tool_calls
    raw = reply.raw | {"output": [*history, *reply.raw["output"]]} if history else reply.raw
    return dataclasses.replace(reply, tool_calls=calls, raw=raw)


def wants_approval(call: ToolCall) -> str:
    return (
        f"The agent is paused: it wants approval for {excerpt(call.name)}({excerpt(call.arguments)}). "
        "Continue it with resume =>. To approve such calls as they come, name the tool in register(approve=...)."
    )
