"""What a request asks for, checked against what this server offers."""

import re
from dataclasses import dataclass
from typing import Any

import pydantic

from aiquery.agents.history import read_history
from aiquery.errors import RowError, SetupError, excerpt
from aiquery.jsontext import Json
from aiquery.protocols.messages import ToolCall
from aiquery.protocols.supervisor import Hosted, check_body, mcp_tool, needs_approval, read_tools
from aiquery.protocols.table import PROTOCOLS
from aiquery.protocols.writing import user_message
from aiquery.settings import Model, Settings, describe
from tracing_tables import Destination


class _Options(Model):
    return_trace: pydantic.StrictBool = False


class Body(Model):
    model: str
    input: list[Any]
    instructions: str | None = None
    tools: list[Json] = pydantic.Field(default_factory=list)
    stream: pydantic.StrictBool = False
    background: pydantic.StrictBool = False
    trace_destination: Destination | None = None
    databricks_options: _Options = _Options()
    metadata: dict[str, str] = pydantic.Field(default_factory=dict)


@dataclass(frozen=True)
class CheckedRequest:
    body: Body
    functions: list[Json]
    hosted: list[Hosted]
    decided: list[ToolCall]
    """The calls that the input approves or rejects."""
    traceparent: str

    @property
    def parent_span(self) -> tuple[str, str] | None:
        """W3C says to ignore a header that is not valid, as one with an id of zeros is."""
        found = re.fullmatch(
            r"00-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-[0-9a-f]{2}", self.traceparent
        )
        return (found[1], found[2]) if found else None


@dataclass(frozen=True)
class Offer:
    """The models and the hosted tools that a request may name."""

    models: list[str]
    tools: list[str]

    @classmethod
    def of(cls, settings: Settings) -> "Offer":
        with_tools = [None, *(name for name, protocol in PROTOCOLS.items() if protocol.dialect)]
        speakers = [name for name, endpoint in settings.endpoints.items() if endpoint.protocol in with_tools]
        if not (models := settings.server.models or speakers):
            raise SetupError(
                "There is no model to serve. Declare one under [endpoints] in aiquery.toml, or pass --model."
            )
        return cls(
            models, [*(f"uc_connection:{name}" for name in settings.mcp_servers), *settings.server.tools]
        )

    def check(self, given: Any, traceparent: str) -> CheckedRequest:
        """Raises a SetupError for a request that cannot be run."""
        if not isinstance(given, dict):
            raise SetupError("The body must be a JSON object.")
        given = {name: value for name, value in given.items() if value is not None}
        if isinstance(given.get("tools"), list):
            given["tools"] = [mcp_tool(tool) if isinstance(tool, str) else tool for tool in given["tools"]]
        check_body(given)
        if isinstance(given.get("input"), str):
            given["input"] = [user_message(given["input"])]
        try:
            body = Body.model_validate(given)
            decided = [call for call, _ in read_history(body.input).decided]
        except pydantic.ValidationError as error:
            raise SetupError(f"Bad request: {excerpt(describe(error), 1000)}.") from None
        except RowError as error:
            raise SetupError(str(error)) from None
        if body.model not in self.models:
            raise SetupError(
                f"This server does not offer the model '{excerpt(body.model)}'. It has: {', '.join(self.models)}."
            )
        functions, hosted = read_tools(body.tools)
        for tool in hosted:
            if str(tool) not in self.tools:
                raise SetupError(
                    f"This server does not offer the tool {excerpt(tool)}. Add it to `tools` under [server]. "
                    f"It has: {', '.join(self.tools) or 'none'}."
                )
        for function in filter(needs_approval, functions):
            raise SetupError(
                f"The client runs the function {function['name']}, so this server cannot hold it back. "
                "Leave out require_approval, and ask before you run it."
            )
        functions = [{k: v for k, v in function.items() if v is not None} for function in functions]
        return CheckedRequest(body, functions, hosted, decided, traceparent)
