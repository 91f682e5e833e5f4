"""From a request's hosted tools to the functions that the model is shown."""

import asyncio
import collections
import dataclasses
import hashlib
import importlib
import logging
import re
from collections.abc import Iterable

from aiquery.agents.sub_agents import sub_agent
from aiquery.agents.tool import Tool
from aiquery.agents.toolbox import Toolbox
from aiquery.errors import RowError, SetupError, excerpt, require_extra
from aiquery.protocols.supervisor import Hosted
from aiquery.runtime.job import Job

logger = logging.getLogger("aiquery")

_LONGEST_NAME = 64


async def gather_tools(
    job: Job, toolbox: Toolbox, functions: Iterable[Tool], hosted: Iterable[Hosted]
) -> dict[str, Tool]:
    """By the name that the model uses. Hosted tools that would share one get their source's in front."""
    tools = {tool.name: tool for tool in functions}
    required = job.settings.require_approval
    offered = []
    for source in hosted:
        job.check_wanted()
        offered += [(source, tool) for tool in await _offered_by(toolbox, source)]
    uses = collections.Counter([*tools, *(_safe(tool.name) for _, tool in offered)])
    for source, tool in offered:
        name = _safe(tool.name if uses[_safe(tool.name)] == 1 else f"{source.key}__{tool.name}")
        if name in tools:
            raise SetupError(f"Two tools would both be called {name}. Leave one out.")
        description = "\n\n".join(filter(None, (source.description, tool.declaration["description"])))
        shown = tool.declaration | {"name": name, "description": description}
        is_protected = source.needs_approval or (
            required and not _names_of(source, tool).isdisjoint(required)
        )
        label = source.key if is_protected else tool.server_label
        tools[name] = dataclasses.replace(tool, declaration=shown, server_label=label, is_hosted=True)
    return tools


async def check_required_names(toolbox: Toolbox, hosted: Iterable[Hosted] = ()) -> None:
    """A misspelt name would let its tool run unasked. Servers are opened only for a name that is not found."""
    settings, unmatched = toolbox.settings, toolbox.unmatched
    unreachable = None
    for source in (*hosted, *(Hosted("uc_connection", name) for name in settings.mcp_servers)):
        if not unmatched:
            return
        try:
            tools = await _offered_by(toolbox, source)
            unmatched.difference_update(*(_names_of(source, tool) for tool in tools))
        except (SetupError, RowError) as error:
            unreachable = error
    if unmatched and unreachable:
        logger.warning("Cannot tell whether require_approval's %s is a tool. %s", min(unmatched), unreachable)
        unmatched.clear()
    if unmatched:
        raise SetupError(
            f"require_approval names '{excerpt(min(unmatched))}', which is no tool that aiquery runs here, "
            "so it would protect nothing. Check its spelling. Write a workspace's tool as type:name, as in "
            "uc_function:main.shop.refund. A remote agent decides for itself which of its own tools wait."
        )


def _names_of(source: Hosted, tool: Tool) -> set[str]:
    """All by which `require_approval` may name it, whichever tools stand beside it."""
    return {tool.name, _safe(tool.name), _safe(f"{source.key}__{tool.name}"), source.key, str(source)}


async def _offered_by(toolbox: Toolbox, source: Hosted) -> list[Tool]:
    if source.is_declared and source.key not in (declared := toolbox.settings.mcp_servers):
        raise SetupError(
            f"Unknown MCP server '{excerpt(source.key)}'. The mcp_servers are: {', '.join(declared) or 'none'}."
        )
    return await toolbox.hosted.get(lambda: _find(toolbox, source), source[:2])


async def _find(toolbox: Toolbox, source: Hosted) -> list[Tool]:
    if source.type in ("app", "knowledge_assistant"):
        return [await sub_agent(toolbox, source)]
    require_extra("supervisor", "mcp")
    await asyncio.to_thread(importlib.import_module, "mcp")  # it takes over a second
    from aiquery.agents.mcp_tools import mcp_tools

    return await mcp_tools(toolbox, source)


def _safe(name: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if len(safe) <= _LONGEST_NAME:
        return safe
    return f"{safe[: _LONGEST_NAME - 9]}_{hashlib.blake2b(name.encode(), digest_size=4).hexdigest()}"
