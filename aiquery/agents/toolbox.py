"""The tools that a registration has, and who approves them."""

import abc
import asyncio
import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from aiquery.agents.python_tools import in_a_thread
from aiquery.agents.tool import Tool
from aiquery.endpoints.target import Target
from aiquery.errors import SetupError, excerpt
from aiquery.jsontext import Json
from aiquery.protocols.messages import Reply, Request, ToolCall
from aiquery.protocols.supervisor import HOSTED_TYPES, mcp_tool, needs_approval, without_own_keys
from aiquery.runtime.job import Job
from aiquery.runtime.services import Services
from aiquery.sharing import SharedLookUps

if TYPE_CHECKING:
    from aiquery.agents.mcp_connection import McpConnection

Approver = Callable[[ToolCall], bool | None]
"""Gets a tool's `name` and `arguments`. True approves, False rejects, and None leaves the tool's default."""


class Toolbox(abc.ABC):
    def __init__(self, services: Services, functions: Mapping[str, Tool], approver: Approver | None) -> None:
        self.services = services
        self.settings = settings = services.settings
        self.hosted = SharedLookUps[list[Tool]]()
        """The tools that each hosted one offers, by its type and key."""
        self.connections: dict[tuple[str, str], McpConnection] = {}
        """The MCP servers behind them."""
        self._functions = functions
        known = {*self._functions, *settings.mcp_servers, *settings.endpoints}
        self.unmatched = {
            name
            for name in set(settings.require_approval) - known
            if name.partition(":")[0] not in HOSTED_TYPES
        }
        """The names in `require_approval` that no tool is known to have yet."""
        self._approver = approver
        self._one_question = asyncio.Lock()

    @abc.abstractmethod
    async def converse(self, job: Job, target: Target, request: Request, step: str) -> Reply:
        """How a tool that is itself an agent gets its answer."""

    def declare(self, tools: Any) -> list[Json]:
        """The `tools` argument as the API's tool objects."""
        try:
            listed = json.loads(tools) if isinstance(tools, str) else tools
        except (ValueError, RecursionError):
            listed = None
        if not isinstance(listed, list):
            raise SetupError(
                f"The argument 'tools' must be a JSON array of tool objects or names, not {excerpt(tools)}."
            )
        objects = (tool if isinstance(tool, dict) else self._named(tool) for tool in listed)
        # In an array of STRUCTs, each tool has the others' fields as NULL.
        return [{name: value for name, value in tool.items() if value is not None} for tool in objects]

    def function(self, name: Any) -> Tool:
        if not isinstance(name, str) or name not in self._functions:
            known = ", ".join(self._functions) or "none"
            raise SetupError(
                f"Unknown tool '{excerpt(name)}'. Pass it to register(tools=[...]), which has: {known}. "
                f"The mcp_servers are: {', '.join(self.settings.mcp_servers) or 'none'}."
            )
        return self._functions[name]

    def described_as(self, declaration: Json) -> Tool:
        """The function that a tool object names. What the object says wins over the function's own words."""
        tool = self.function(declaration.get("name"))
        return dataclasses.replace(
            tool,
            declaration=tool.declaration | without_own_keys(declaration),
            server_label="python" if self.is_protected(declaration) else None,
        )

    def is_protected(self, function: Json) -> bool:
        return needs_approval(function) or function["name"] in self.settings.require_approval

    async def decide(self, job: Job, step: str, call: ToolCall, default: bool | None) -> bool | None:
        """A decision is journalled, so that nobody is asked twice. None leaves the call open."""
        decision: bool | None = job.steps.recall(step)
        if decision is None:
            decision = True if call.name in self.settings.approve else await self._ask(job, call)
            if decision is not None:
                await job.steps.note(step, decision)
        return default if decision is None else decision

    def _named(self, name: Any) -> Json:
        if isinstance(name, str) and name in self.settings.mcp_servers and name not in self._functions:
            return mcp_tool(name)
        return self.function(name).declaration

    async def _ask(self, job: Job, call: ToolCall) -> bool | None:
        if self._approver is None:
            return None
        async with self._one_question:  # it may ask a person
            job.check_wanted()
            try:
                decision = await in_a_thread(self._approver, dataclasses.replace(call))
            except (Exception, SystemExit) as error:
                raise SetupError(
                    f"The approve callable raised {type(error).__name__}: {excerpt(error)}"
                ) from None
        # A 0 or numpy's False must not pass for "no opinion", and let the tool run.
        if decision is not None and decision not in (True, False):
            raise SetupError(
                f"The approve callable must return True, False or None, not {excerpt(decision)}."
            )
        return None if decision is None else bool(decision)
