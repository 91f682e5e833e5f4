"""Puts a runtime together from the settings, the SQL functions and the user's tools."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiquery.agents.conversation import Agents
from aiquery.agents.python_tools import python_tools
from aiquery.agents.toolbox import Approver
from aiquery.functions import SIGNATURES, make_operation
from aiquery.runtime.runtime import Runtime
from aiquery.runtime.services import Services
from aiquery.settings import Settings

__all__ = ["Approver", "Recipe"]


@dataclass(frozen=True)
class Recipe:
    """All that a runtime is made from. It can be pickled."""

    settings: Settings
    tools: tuple[Callable[..., Any], ...] = ()
    approver: Approver | None = None

    def build(self, shares: int = 1, namespace: str | None = None) -> Runtime:
        functions = python_tools(self.tools)  # a mistake shows before anything is started
        services = Services(self.settings, shares)
        agents = Agents(services, functions, self.approver)
        return Runtime(services, SIGNATURES, functools.partial(make_operation, agents), namespace)
