"""The agent loop: ask, run the tools that the reply calls, and ask again until there is an answer."""

import abc
import dataclasses

from aiquery.agents.tool import Tool, has_begun, run_once
from aiquery.agents.toolbox import Toolbox
from aiquery.endpoints.target import Target
from aiquery.errors import RowError
from aiquery.protocols.messages import Reply, Request, ToolCall
from aiquery.runtime.job import Job


class AgentLoop(abc.ABC):
    """Each request, decision and tool is a step of the job, so a replay repeats none of them.

    `OwnLoop` drives a model. `RemoteLoop` goes on with an agent that stops for approvals or for our functions.
    """

    _DECISION_STEP: str

    def __init__(self, job: Job, toolbox: Toolbox, target: Target) -> None:
        self._job, self._toolbox, self._target = job, toolbox, target

    @abc.abstractmethod
    async def _ask(self, step: str, request: Request) -> Reply | None:
        """A reply that calls tools, or None once the loop has ended."""

    @abc.abstractmethod
    async def _act(self, step: str, request: Request, reply: Reply, is_last: bool) -> Request | None:
        """Run the reply's calls. Returns the next request, or None to pause.

        After the last turn nothing would read their outputs, so then it only pauses, or runs nothing.
        """

    @abc.abstractmethod
    def _tool(self, call: ToolCall) -> Tool: ...

    async def _turns(self, below: str, request: Request) -> None:
        max_turns = self._job.settings.max_turns
        for turn in range(max_turns):
            step = f"{below}/{turn}"
            if (reply := await self._ask(step, request)) is None:
                return
            await self._job.keep(step, reply)
            if (following := await self._act(step, request, reply, turn + 1 == max_turns)) is None:
                return
            request = following
        raise RowError(f"No answer after max_turns={max_turns} turns. Raise that setting.")

    async def _may_run(self, step: str, number: int, call: ToolCall, needs_approval: bool) -> bool | None:
        """None while nobody has decided."""
        return has_begun(self._job, tool_step(step, number)) or await self._toolbox.decide(
            self._job,
            f"{step}/{self._DECISION_STEP}/{number}",
            call,
            default=None if needs_approval else True,
        )

    async def _finish(self, step: str, call: ToolCall, may_run: bool) -> ToolCall:
        """The call with its output."""
        if not may_run:
            return dataclasses.replace(call, output="The user rejected this tool call, so it did not run.")
        return await run_once(self._job, step, self._tool(call), call)


def tool_step(turn: str, number: int) -> str:
    return f"{turn}/tool/{number}"
