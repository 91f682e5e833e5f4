"""From a request's hosted tools to the functions that the model is shown."""

import asyncio
import collections
import dataclasses
import hashlib
import importlib
import re
from collections.abc import Iterable

from aiquery.agents.tool import Tool
from aiquery.errors import SetupError, excerpt, require_extra
from aiquery.functions.tools import Toolbox
from aiquery.protocols.supervisor import Hosted
from aiquery.runtime.job import Job, Services

_LONGEST_NAME = 64


async def gather_tools(
    job: Job, toolbox: Toolbox, functions: Iterable[Tool], hosted: Iterable[Hosted]
) -> dict[str, Tool]:
    """By the name that the model uses. Hosted tools that would share one get their source's in front."""
    tools = {tool.name: tool for tool in functions}
    required = job.services.settings.require_approval
    offered = []
    for source in hosted:
        job.check_wanted()
        offered += [(source, tool) for tool in await offered_by(job.services, toolbox, source)]
    uses = collections.Counter([*tools, *(_safe(tool.name) for _, tool in offered)])
    for source, tool in offered:
        name = _safe(tool.name if uses[_safe(tool.name)] == 1 else f"{source.key}__{tool.name}")
        if name in tools:
            raise SetupError(f"Two tools would both be called {name}. Leave one out.")
        description = "\n\n".join(filter(None, (source.description, tool.declaration["description"])))
        shown = tool.declaration | {"name": name, "description": description}
        is_protected = source.needs_approval or (required and not names_of(source, tool).isdisjoint(required))
        label = source.key if is_protected else tool.server_label
        tools[name] = dataclasses.replace(tool, declaration=shown, server_label=label, is_hosted=True)
    return tools


def names_of(source: Hosted, tool: Tool) -> set[str]:
    """All by which `require_approval` may name it, whichever tools stand beside it."""
    return {tool.name, _safe(tool.name), _safe(f"{source.key}__{tool.name}"), source.key, str(source)}


async def offered_by(services: Services, toolbox: Toolbox, source: Hosted) -> list[Tool]:
    """Rows share one look-up. A failed one is not kept."""
    if source.is_declared and source.key not in (declared := services.settings.mcp_servers):
        raise SetupError(
            f"Unknown MCP server '{excerpt(source.key)}'. The mcp_servers are: {', '.join(declared) or 'none'}."
        )
    lookup = toolbox.found.get(source[:2])
    if lookup is None or (lookup.done() and lookup.exception()):
        lookup = toolbox.found[source[:2]] = asyncio.create_task(_find(services, toolbox, source))
    return await asyncio.shield(lookup)


async def _find(services: Services, toolbox: Toolbox, source: Hosted) -> list[Tool]:
    if source.type in ("app", "knowledge_assistant"):
        from aiquery.agents.sub_agents import sub_agent  # it calls the dialogue, which calls us

        return [await sub_agent(services, toolbox, source)]
    require_extra("supervisor", "mcp")
    await asyncio.to_thread(importlib.import_module, "mcp")  # it takes over a second
    from aiquery.agents.mcp_tools import mcp_tools

    return await mcp_tools(services, toolbox, source)


def _safe(name: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    if len(safe) <= _LONGEST_NAME:
        return safe
    return f"{safe[: _LONGEST_NAME - 9]}_{hashlib.blake2b(name.encode(), digest_size=4).hexdigest()}"
