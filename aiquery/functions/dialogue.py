"""One request, carried on through approvals and client-side tools until the endpoint answers."""

import dataclasses
from typing import Any

from aiquery.agents.loop import AgentLoop, out_of_turns
from aiquery.agents.protection import check_required_names
from aiquery.agents.tool import has_begun
from aiquery.agents.toolset import gather_tools
from aiquery.endpoints.target import Target
from aiquery.errors import excerpt
from aiquery.functions.decisions import WAITING_FUNCTIONS, send_once, step_of
from aiquery.functions.remote_tools import calls_for_us, for_the_wire, run_functions
from aiquery.functions.resume import Decision, Pause, Resume, identify_pause, read_decision, session_of
from aiquery.functions.tools import Toolbox
from aiquery.jsontext import Json
from aiquery.protocols import responses
from aiquery.protocols.base import Reply, Request, ToolCall
from aiquery.protocols.supervisor import read_tools
from aiquery.runtime import approvals
from aiquery.runtime.job import Job
from aiquery.runtime.operation import Paused


async def converse(
    job: Job,
    toolbox: Toolbox,
    target: Target,
    request: Request,
    step: str = "turn",
    resume: Resume | None = None,
) -> Reply:
    """The final reply, with the tool calls of all turns. Its slot may still be held: see `Job.ask`."""
    if target.loop_over:
        return await _own_loop(job, toolbox, target, request, step, resume)
    protected: list[str] = []
    if request.tools:
        tools, protected = for_the_wire(job, toolbox, target, request.tools)
        request = dataclasses.replace(request, tools=tools)
    if toolbox.unmatched and (request.tools or target.kind == "agent"):
        await check_required_names(job.services, toolbox)
    dialogue = _Dialogue(job, toolbox, target, request, protected)
    job.reply, waiting = await (
        dialogue.resumed(step, resume) if resume else dialogue.turns(step, request, [])
    )
    if waiting:
        raise Paused(waiting)
    return job.reply


async def _own_loop(
    job: Job, toolbox: Toolbox, target: Target, request: Request, step: str, resume: Resume | None
) -> Reply:
    """The reply that the Supervisor API would give, were the Python functions among its hosted tools."""
    assert target.loop_over
    functions, hosted = read_tools(request.tools)
    start, described = len(request.messages), list(map(toolbox.described_as, functions))
    if resume:
        request = read_decision(job, target, request, resume.value).continuing(target, request, [])
    tools = await gather_tools(job, toolbox, described, hosted)
    await check_required_names(job.services, toolbox, hosted)
    output: list[Json] = []
    try:
        await AgentLoop(job, toolbox, target.loop_over, tools, step, output.append).run(request)
    finally:  # a row that fails still shows the tools that ran
        reply = responses.parse({"object": "response", "output": output})
        job.reply = reply = _so_far(reply, [], request.messages[start:])
    if reply.approvals:
        raise Paused(_wants_approval(reply.approvals[0]))
    return reply


@dataclasses.dataclass(slots=True)
class _Dialogue:
    """The turns with a remote endpoint. They end in a reply, and for a paused row in what it waits for."""

    job: Job
    toolbox: Toolbox
    target: Target
    first: Request
    protected: list[str]
    """The functions that need approval."""
    is_resumed: bool = False

    async def turns(
        self, step: str, request: Request, calls: list[ToolCall], approving: bool = False
    ) -> tuple[Reply, str | None]:
        job, protocol = self.job, self.target.protocol
        max_turns = job.services.settings.max_turns
        for turn in range(max_turns):
            here = f"{step}/{turn}"
            if approving:
                reply = await send_once(job, here, self.target, request)
            else:
                reply = await job.ask(here, self.target, request)
            wanted = calls_for_us(request, reply)
            history = [] if protocol.keeps_history else request.messages[len(self.first.messages) :]
            job.reply = so_far = _so_far(reply, calls, history)
            if reply.question is not None:
                asks = f"The agent is paused: it asks {excerpt(reply.question)!r}. Reply with resume =>."
                return await self._paused(here, so_far, [], []), asks
            if protocol.follow_up is None or not (wanted or reply.approvals):
                return so_far, None

            await job.keep(here, reply)
            granted = [
                await self.toolbox.decide(job, f"{here}/may/{number}", call, default=None)
                for number, call in enumerate(reply.approvals)
            ]
            allowed = await self._may_run(here, wanted)
            for call, decision in zip([*reply.approvals, *wanted], granted + allowed, strict=True):
                if decision is None:  # then no function runs, and no decision is sent
                    return await self._paused(here, so_far, granted, allowed), _wants_approval(call)
            if turn + 1 < max_turns:  # otherwise no turn is left to read the outputs
                finished = await run_functions(job, self.toolbox, here, wanted, list(map(bool, allowed)))
                calls += [call for call in reply.tool_calls if call not in wanted] + finished
                request = protocol.follow_up(request, reply, list(map(bool, granted)), finished)
                approving = any(granted)
        raise out_of_turns(job)

    async def resumed(self, step: str, resume: Resume) -> tuple[Reply, str | None]:
        job, self.is_resumed = self.job, True
        decision = read_decision(job, self.target, self.first, resume.value)
        if job.has_steps(step):  # 0.2.0 began it
            return await self._carry_out(step, f"{step}/resumed", decision)
        pause = await identify_pause(job, self.target, self.first, decision, resume.given_at)
        async with approvals.journalled_under(job, pause):
            use = await step_of(job, self.target, decision)
            if job.recall(f"{use}/result") is None:
                await job.note(f"{use}/result", await self._carry_out(use, WAITING_FUNCTIONS, decision))
                job.release_slots()
            reply, waiting = job.recall(f"{use}/result")
        return Reply.from_json(reply), waiting

    async def _carry_out(
        self, step: str, functions_step: str, decision: Decision
    ) -> tuple[Reply, str | None]:
        waiting = calls_for_us(self.first, decision.paused)
        earlier = decision.pause.functions if decision.pause else await self._may_run(functions_step, waiting)
        allowed = [bool(decision.approves if may is None else may) for may in earlier]
        finished = await run_functions(self.job, self.toolbox, functions_step, waiting, allowed)
        request = decision.continuing(self.target, self.first, finished)
        approving = self.target.protocol.keeps_history or any(decision.for_approvals)
        return await self.turns(step, request, finished, approving)

    async def _may_run(self, step: str, calls: list[ToolCall]) -> list[bool | None]:
        return [
            has_begun(self.job, f"{step}/tool/{number}")
            or await self.toolbox.decide(
                self.job,
                f"{step}/may run/{number}",
                call,
                default=None if call.name in self.protected else True,
            )
            for number, call in enumerate(calls)
        ]

    async def _paused(
        self, step: str, reply: Reply, granted: list[bool | None], allowed: list[bool | None]
    ) -> Reply:
        pause = Pause(self.job.unique_id(f"pause {step}"), granted, allowed)
        if self.target.protocol.keeps_history:
            session = session_of(self.target, reply.session_id)
            await approvals.note_session_pause(self.job, session, pause.id, self.is_resumed)
        return reply if reply.question is not None else pause.added_to(reply)


def _so_far(reply: Reply, earlier: list[ToolCall], history: list[Any]) -> Reply:
    """A server that keeps no state needs the history again, so `raw` holds it for a later `resume`."""
    if not earlier and not history:
        return reply
    repeated = {call.id for call in reply.tool_calls if call.id}
    calls = [
        call for call in earlier if call.output is not None or call.id not in repeated
    ] + reply.tool_calls
    raw = reply.raw | {"output": [*history, *reply.raw["output"]]} if history else reply.raw
    return dataclasses.replace(reply, tool_calls=calls, raw=raw)


def _wants_approval(call: ToolCall) -> str:
    return (
        f"The agent is paused: it wants approval for {excerpt(call.name)}({excerpt(call.arguments)}). "
        "Continue it with resume =>. To approve such calls as they come, name the tool in register(approve=...)."
    )
