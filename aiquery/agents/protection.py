"""Checks that each name in the setting `require_approval` protects a tool."""

import logging
from collections.abc import Iterable

from aiquery.agents.toolset import names_of, offered_by
from aiquery.errors import RowError, SetupError, excerpt
from aiquery.functions.tools import Toolbox
from aiquery.protocols.supervisor import Hosted
from aiquery.runtime.job import Services

logger = logging.getLogger("aiquery")


async def check_required_names(services: Services, toolbox: Toolbox, hosted: Iterable[Hosted] = ()) -> None:
    """A misspelt name would let its tool run unasked. Servers are opened only for a name that is not found."""
    settings, unmatched = services.settings, toolbox.unmatched
    unreachable = None
    for source in (*hosted, *(Hosted("uc_connection", name) for name in settings.mcp_servers)):
        if not unmatched:
            return
        try:
            tools = await offered_by(services, toolbox, source)
            unmatched.difference_update(*(names_of(source, tool) for tool in tools))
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
