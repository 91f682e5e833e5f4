"""The tools that a registration has, and who approves them."""

import asyncio
import dataclasses
import json
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from aiquery.agents.python_tools import in_a_thread, python_tool
from aiquery.agents.tool import Tool
from aiquery.errors import SetupError, excerpt
from aiquery.jsontext import Json
from aiquery.protocols.base import ToolCall
from aiquery.protocols.supervisor import HOSTED_TYPES, mcp_tool, needs_approval, without_own_keys
from aiquery.runtime.job import Job
from aiquery.settings import Settings

if TYPE_CHECKING:
    from aiquery.agents.mcp_session import Session

Approver = Callable[[ToolCall], bool | None]
"""Gets a tool's `name` and `arguments`. True approves, False rejects, and None leaves the tool's default."""


class Toolbox:
    def __init__(
        self, settings: Settings, tools: Iterable[Callable[..., Any]], approver: Approver | None
    ) -> None:
        self._functions: dict[str, Tool] = {}
        for tool in map(python_tool, tools):
            if self._functions.setdefault(tool.name, tool) is not tool:
                raise SetupError(f"Two tools are named {tool.name}. Rename one.")
        self.found: dict[tuple[str, str], asyncio.Task[list[Tool]]] = {}
        """Hosted tools by type and key. Rows share one look-up."""
        self.sessions: dict[tuple[str, str], Session] = {}
        """The MCP sessions behind them."""
        known = {*self._functions, *settings.mcp_servers, *settings.endpoints}
        self.unmatched = {
            name
            for name in set(settings.require_approval) - known
            if name.partition(":")[0] not in HOSTED_TYPES
        }
        """The names in `require_approval` that no tool is known to have yet."""
        self._settings = settings
        self._approver = approver
        self._one_question = asyncio.Lock()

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
                f"The mcp_servers are: {', '.join(self._settings.mcp_servers) or 'none'}."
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
        return needs_approval(function) or function["name"] in self._settings.require_approval

    async def decide(self, job: Job, step: str, call: ToolCall, default: bool | None) -> bool | None:
        """A decision is journalled, so that nobody is asked twice. None leaves the call open."""
        decision: bool | None = job.recall(step)
        if decision is None:
            decision = True if call.name in self._settings.approve else await self._ask(job, call)
            if decision is not None:
                await job.note(step, decision)
        return default if decision is None else decision

    async def close(self) -> None:
        await asyncio.gather(*(session.close() for session in self.sessions.values()))

    def _named(self, name: Any) -> Json:
        if isinstance(name, str) and name in self._settings.mcp_servers and name not in self._functions:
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
