"""One request, carried on through approvals and tools until its endpoint answers."""

import dataclasses

from aiquery.agents.hosted_tools import check_required_names, gather_tools
from aiquery.agents.own_loop import OwnLoop
from aiquery.agents.remote_loop import RemoteLoop, so_far, wants_approval
from aiquery.agents.remote_tools import for_the_wire
from aiquery.agents.resume import Resume, read_decision
from aiquery.agents.toolbox import Toolbox
from aiquery.endpoints.target import Target
from aiquery.jsontext import Json
from aiquery.protocols import responses
from aiquery.protocols.messages import Reply, Request
from aiquery.protocols.supervisor import read_tools
from aiquery.runtime.job import Job
from aiquery.runtime.outcome import Paused


class Agents(Toolbox):
    async def converse(
        self, job: Job, target: Target, request: Request, step: str = "turn", resume: Resume | None = None
    ) -> Reply:
        """The final reply, with the tool calls of all turns. Its slot may still be held: see `Job.ask`."""
        if target.loop_over:
            return await self._supervise(job, target, target.loop_over, request, step, resume)
        protected: list[str] = []
        if request.tools:
            tools, protected = for_the_wire(job, self, target, request.tools)
            request = dataclasses.replace(request, tools=tools)
        if self.unmatched and (request.tools or target.kind == "agent"):
            await check_required_names(self)
        return await RemoteLoop(job, self, target, request, protected).run(step, resume)

    async def _supervise(
        self, job: Job, target: Target, model: Target, request: Request, step: str, resume: Resume | None
    ) -> Reply:
        """The reply that the Supervisor API would give, were the Python functions among its hosted tools."""
        functions, hosted = read_tools(request.tools)
        start, described = len(request.messages), list(map(self.described_as, functions))
        if resume:
            request = read_decision(job, target, request, resume.value).continuing(target, request, [])
        tools = await gather_tools(job, self, described, hosted)
        await check_required_names(self, hosted)
        output: list[Json] = []
        try:
            await OwnLoop(job, self, tools, model, step, output.append).run(request)
        finally:  # a row that fails still shows the tools that ran
            reply = responses.parse({"object": "response", "output": output})
            job.reply = reply = so_far(reply, [], request.messages[start:])
        if reply.approvals:
            raise Paused(wants_approval(reply.approvals[0]))
        return reply
