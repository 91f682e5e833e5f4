"""The SQL functions. Each is declared once, here, and runs on every engine."""

import json
from collections.abc import Callable

from aiquery.endpoints.target import Target
from aiquery.functions import judge, query, tasks
from aiquery.functions.declaration import Arguments, Function
from aiquery.functions.tools import Toolbox
from aiquery.runtime.operation import Operation
from aiquery.settings import Settings
from aiquery.udfs import Usage

FUNCTIONS: dict[str, Function] = {
    function.signature.name: function for function in (*query.FUNCTIONS, *tasks.FUNCTIONS, judge.ai_judge)
}
SIGNATURES = {name: function.signature for name, function in FUNCTIONS.items()}


def make_operation(
    settings: Settings, toolbox: Toolbox, usage: Usage, resolve: Callable[[str], Target]
) -> Operation:
    constants = {name: value for name, value in json.loads(usage.constants).items() if value is not None}
    arguments = Arguments(usage.function, constants, frozenset(usage.columns), settings, toolbox, resolve)
    return FUNCTIONS[usage.function].bind(arguments)
