"""A user's function as a scorer."""

import inspect
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from aiquery.errors import SetupError
from aiquery.evaluation.cases import column_name, values
from aiquery.evaluation.runner import Runner
from aiquery.evaluation.scorer import Score, Scorer, score_each


class Python(Scorer):
    """Each parameter gets the column of its name, and `row` gets them all, as a dict."""

    kind = "python"
    function: Callable[..., Any]

    def needs_expected(self) -> bool:
        parameter = inspect.signature(self.function).parameters.get("expected")
        return parameter is not None and parameter.default is parameter.empty

    def check(self, runner: Runner, rows: pa.Table) -> None:
        if inspect.iscoroutinefunction(self.function):
            raise SetupError(f"The scorer '{self.name}' is async. Pass a plain function.")
        self._arguments(rows)

    def score_batch(self, rows: pa.RecordBatch) -> list[Score]:
        arguments = self._arguments(rows)

        def call(*row: Any) -> Any:
            return self.function(**dict(zip(arguments, row, strict=True)))

        return score_each(call, zip(*arguments.values(), strict=True))

    def _arguments(self, rows: pa.RecordBatch) -> dict[str, list[Any]]:
        arguments, names = {}, rows.column_names
        for name, parameter in inspect.signature(self.function).parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if name == "row":
                arguments[name] = values(rows)
            elif parameter.default is parameter.empty or name.lower() in map(str.lower, names):
                arguments[name] = values(
                    rows[column_name(names, name, f"a parameter of the scorer '{self.name}'")]
                )
        if not arguments:
            raise SetupError(
                f"The scorer '{self.name}' needs a parameter such as `result`, `expected` or `row`."
            )
        return arguments
