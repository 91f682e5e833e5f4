"""Builds runtimes: the one on the driver, or one for each of Spark's workers."""

import os
import re
import secrets
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aiquery import forks
from aiquery.errors import SetupError
from aiquery.recipe import Recipe
from aiquery.runtime.runtime import Runtime
from aiquery.settings import ONLY_ON_THE_DRIVER

# A reused Python worker keeps the runtime of the registration that it last served.
_worker_runtimes: dict[str, Runtime] = {}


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


def executor_host(recipe: Recipe, spark: Any, is_connect: bool) -> ExecutorHost:
    settings = recipe.settings
    if settings.max_calls is not None or settings.max_tokens is not None:
        raise SetupError(
            f'A budget cannot hold with placement="executors". Bound the rows with LIMIT. Or: {ONLY_ON_THE_DRIVER}'
        )
    slots = settings.task_slots or (None if is_connect else _task_slots(spark.sparkContext))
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


def _task_slots(context: Any) -> int | None:
    """Known only where the cluster's size is fixed."""
    conf = context.getConf()
    if cluster := re.match(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)", context.master):
        cores = int(cluster[1]) * int(cluster[2])
    elif context.master.partition("[")[0] == "local":
        cores = _local_cores(context.master)
    elif conf.get("spark.dynamicAllocation.enabled", "false").lower() == "true" or context.master.startswith(
        "spark:"
    ):
        cores = int(conf.get("spark.cores.max", "0"))
    else:
        cores = int(conf.get("spark.executor.instances", "0")) * int(conf.get("spark.executor.cores", "0"))
    return int(cores // float(conf.get("spark.task.cpus", "1"))) or None


def _local_cores(master: str) -> int:
    threads = re.match(r"local(?:\[\s*(\d+|\*))?", master)
    count = threads and threads[1]
    return (os.cpu_count() or 1) if count == "*" else int(count or 1)
