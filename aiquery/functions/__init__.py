"""The SQL functions. Each is declared once, here, and runs on every engine."""

import json

from aiquery.agents.conversation import Agents
from aiquery.functions import query, tasks
from aiquery.functions.declaration import BINDERS, SIGNATURES, Arguments
from aiquery.runtime.operation import Operation
from aiquery.udfs import Usage

__all__ = ["SIGNATURES", "make_operation", "query", "tasks"]


def make_operation(agents: Agents, usage: Usage) -> Operation:
    constants = {name: value for name, value in json.loads(usage.constants).items() if value is not None}
    arguments = Arguments(usage.function, constants, frozenset(usage.columns), agents)
    return BINDERS[usage.function](arguments)
