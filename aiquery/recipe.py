"""Puts a runtime together: in this process, or in each worker where `placement` is "executors"."""

import functools
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiquery import forks, udfs
from aiquery.agents.conversation import Agents
from aiquery.agents.python_tools import python_tools
from aiquery.agents.toolbox import Approver
from aiquery.errors import SetupError
from aiquery.functions import SIGNATURES, make_operation
from aiquery.runtime.runtime import Runtime
from aiquery.runtime.services import Services
from aiquery.settings import ONLY_ON_THE_DRIVER, Settings

_NOT_POSSIBLE = {
    "executors": 'placement="executors" is for Spark. Leave it out on DuckDB.',
    "driver": 'Spark Connect\'s workers cannot reach this process. Use placement="executors", with task_slots.',
}

# A reused Python worker keeps the runtime of the registration that it last served.
_worker_runtimes: dict[str, Runtime] = {}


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


def _forget_the_parents() -> None:
    forks.never_free(dict(_worker_runtimes))
    _worker_runtimes.clear()


forks.in_child(_forget_the_parents)


@dataclass(frozen=True)
class ExecutorHost:
    """Gives a worker its runtime, which has one task slot's share of each limit."""

    recipe: Recipe
    shares: int
    namespace: str = field(default_factory=secrets.token_hex)

    def __call__(self, scratch: Path) -> Runtime:
        if self.namespace not in _worker_runtimes:
            while _worker_runtimes:
                _worker_runtimes.popitem()[1].close()
            # The workers of one executor share a journal, so a task replayed there calls nothing again.
            local = {"state_dir": scratch / f"aiquery-{self.namespace[:16]}", "progress": False}
            recipe = Recipe(
                self.recipe.settings.model_copy(update=local), self.recipe.tools, self.recipe.approver
            )
            _worker_runtimes[self.namespace] = recipe.build(self.shares, self.namespace)
        return _worker_runtimes[self.namespace]


def executor_host(recipe: Recipe, engine: udfs.Engine) -> ExecutorHost | None:
    """None if the calls are made in this process."""
    settings = recipe.settings
    if settings.placement not in engine.placements:
        raise SetupError(_NOT_POSSIBLE[settings.placement])
    if settings.placement == "driver":
        return None
    if (settings.max_calls, settings.max_tokens, settings.max_cost) != (None, None, None):
        raise SetupError(
            f'A budget cannot hold with placement="executors". Bound the rows with LIMIT. Or: {ONLY_ON_THE_DRIVER}'
        )
    slots = settings.task_slots or engine.task_slots()
    if slots is None:
        raise SetupError(
            'placement="executors" gives each task a share of every limit. '
            "Set task_slots to the most tasks that this cluster runs at once."
        )
    limits = [
        settings.max_concurrency,
        *(e.max_concurrency for e in settings.endpoints.values() if e.max_concurrency),
    ]
    if min(limits) < slots:
        raise SetupError(
            f"{slots} task slots cannot share max_concurrency={min(limits)}. Raise it. Or: {ONLY_ON_THE_DRIVER}"
        )
    return ExecutorHost(recipe, slots)
