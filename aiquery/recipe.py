"""Puts a runtime together from the settings, the SQL functions and the user's tools."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiquery.functions import SIGNATURES, make_operation
from aiquery.functions.tools import Approver, Toolbox
from aiquery.runtime.runtime import Runtime
from aiquery.settings import Settings

__all__ = ["Approver", "Recipe"]


@dataclass(frozen=True)
class Recipe:
    """All that a runtime is made from. It can be pickled."""

    settings: Settings
    tools: tuple[Callable[..., Any], ...] = ()
    approver: Approver | None = None

    def build(self, shares: int = 1, namespace: str | None = None) -> Runtime:
        toolbox = Toolbox(self.settings, self.tools, self.approver)
        operations = functools.partial(make_operation, self.settings, toolbox)
        runtime = Runtime(self.settings, SIGNATURES, operations, shares=shares, namespace=namespace)
        runtime.on_close.append(toolbox.close)
        return runtime
