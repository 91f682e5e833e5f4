"""The SQL functions. Each is declared once, here, and runs on every engine."""

import json

from aiquery.agents.conversation import Agents
from aiquery.functions import judge, query, tasks
from aiquery.functions.declaration import Arguments, Function
from aiquery.runtime.operation import Operation
from aiquery.udfs import Usage

FUNCTIONS: dict[str, Function] = {
    function.signature.name: function for function in (*query.FUNCTIONS, *tasks.FUNCTIONS, judge.ai_judge)
}
SIGNATURES = {name: function.signature for name, function in FUNCTIONS.items()}


def make_operation(agents: Agents, usage: Usage) -> Operation:
    constants = {name: value for name, value in json.loads(usage.constants).items() if value is not None}
    arguments = Arguments(usage.function, constants, frozenset(usage.columns), agents)
    return FUNCTIONS[usage.function].bind(arguments)
