"""What it takes to declare a SQL function."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from aiquery.agents.conversation import Agents
from aiquery.endpoints.target import Target
from aiquery.errors import SetupError, excerpt
from aiquery.functions.results import Codec, Values
from aiquery.jsontext import Json, json_object
from aiquery.runtime.job import Job
from aiquery.runtime.operation import RESULT, Operation, Result
from aiquery.runtime.outcome import Row
from aiquery.udfs import LABEL, PLACE, Parameter, Signature

_NUMERIC_PARAMETERS = ("temperature", "top_p", "top_k", "max_tokens", "max_output_tokens", "max_completion_tokens",
                       "n", "seed", "frequency_penalty", "presence_penalty", "dimensions")  # fmt: skip
# These say how a call is awaited or reported, and not what is asked.
_OUTSIDE_THE_KEY = ("endpoint", "failOnError", "_mark")


@dataclass(frozen=True)
class Arguments:
    """A written call: its constants that are not NULL, and the names of its other arguments."""

    function: str
    constants: Json
    columns: frozenset[str]
    agents: Agents

    def text(self, name: str) -> str | None:
        value = self.constants.get(name)
        if value is not None and not isinstance(value, str):
            raise SetupError(
                f"The argument '{name}' of {self.function} must be a string, not {excerpt(value)}."
            )
        return value

    def target(self, default: str | None = None) -> Target:
        """The endpoint. `default` names the setting that stands in for the argument."""
        name = self.text("endpoint") or (default and getattr(self.agents.settings, default))
        if not name:
            setting = f", or set {default}" if default else ""
            raise SetupError(f"{self.function} has no endpoint. Pass endpoint => 'name'{setting}.")
        return self.agents.services.resolve(name)

    @cached_property
    def parameters(self) -> Json:
        """`modelParameters`. A SQL map has one value type, so 100 may arrive as 100.0 or as '100'."""
        parameters = json_object("modelParameters", self.constants.get("modelParameters"), SetupError)
        if refused := parameters.keys() & {"stream", "background"}:
            raise SetupError(
                f"modelParameters cannot set {refused.pop()}. Set the endpoint's `mode` instead."
            )
        numbers = {
            name: _number(name, parameters[name]) for name in _NUMERIC_PARAMETERS if name in parameters
        }
        return parameters | numbers

    @property
    def fail_on_error(self) -> bool:
        value = self.constants.get("failOnError", True)
        if not isinstance(value, bool):
            raise SetupError(f"The argument 'failOnError' of {self.function} must be true or false.")
        return value

    def values(self, codec: Codec) -> Result:
        return Values(codec, self.fail_on_error)

    def operation(
        self,
        target: Target | None,
        answer: Callable[[Job, Target, Row], Awaitable[Any]],
        result: Result,
        required: tuple[str, ...],
        always_per_row: bool = False,
    ) -> Operation:
        defaults: Json = target.settings.model_parameters if target else {}
        sampled = (
            always_per_row
            or (target is not None and target.kind == "agent")
            or bool(self.columns & {"tools", "sessionId"})
            or (defaults | self.parameters).get("temperature", 0) > 0
        )
        options = {name: value for name, value in self.constants.items() if name not in _OUTSIDE_THE_KEY}
        options["modelParameters"] = sorted(self.parameters.items())
        per_row = sampled and "rowKey" not in self.columns
        return Operation(
            self.function, target, answer, result, per_row, required, options, self.text("_mark")
        )


Binder = Callable[[Arguments], Operation]
SIGNATURES: dict[str, Signature] = {}
BINDERS: dict[str, Binder] = {}


def function(*parameters: Parameter, plain_type: pa.DataType | None = None) -> Callable[[Binder], Binder]:
    """Declare a SQL function of the same name. Each also takes the arguments that `ai.sql` and `ai.estimate` add."""

    def declare(bind: Binder) -> Binder:
        name, hidden = bind.__name__, (constant("_mark"), column(RESULT), column(LABEL), column(PLACE))
        SIGNATURES[name] = Signature(name, (*parameters, *hidden), plain_type or pa.string())
        BINDERS[name] = bind
        return bind

    return declare


def column(name: str, required: bool = False) -> Parameter:
    return Parameter(name, required)


def constant(name: str, required: bool = False) -> Parameter:
    return Parameter(name, required, constant=True)


def _number(name: str, value: Any) -> int | float | None:
    try:
        number = float(value) if not isinstance(value, int) else value
    except (TypeError, ValueError):
        raise SetupError(f"{name} in modelParameters must be a number, not {excerpt(value)}.") from None
    return int(number) if isinstance(number, float) and number.is_integer() else number
