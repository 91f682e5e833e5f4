"""The Supervisor API: a Responses request whose server runs the agent loop."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from aiquery.errors import SetupError, excerpt
from aiquery.jsontext import Json
from aiquery.protocols import responses
from aiquery.protocols.base import Exchange, Protocol
from aiquery.protocols.messages import Reply, Request

FUNCTION_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
"""What models accept as a tool's name."""

# The field that says which one is meant, in each of its spellings.
_HOSTED_KEYS = {
    "uc_function": ("name",),
    "genie_space": ("space_id", "id"),
    "uc_connection": ("name",),
    "knowledge_assistant": ("knowledge_assistant_id",),
    "app": ("name",),
}
HOSTED_TYPES = frozenset(_HOSTED_KEYS)
_FUNCTION_KEYS = (
    "name",
    "description",
    "parameters",
    "strict",
    "allowed_callers",
    "defer_loading",
    "output_schema",
)
_INFERENCE_PARAMETERS = frozenset(
    {"temperature", "top_p", "top_k", "max_tokens", "max_output_tokens", "max_completion_tokens", "n", "seed",
     "stop", "frequency_penalty", "presence_penalty"}
)  # fmt: skip


class Hosted(NamedTuple):
    """A tool that the server runs."""

    type: str
    key: str
    description: str | None = None
    needs_approval: bool = False
    """Whether its object says so."""
    is_declared: bool = False
    """Written as an `mcp` tool, which never stands for a workspace's connection."""

    def __str__(self) -> str:
        return f"{self.type}:{self.key}"


def read_tools(tools: Any) -> tuple[list[Json], list[Hosted]]:
    """The function tools and the hosted ones, or a SetupError for what the API refuses."""
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise SetupError(f"`tools` must be an array of tool objects, not {excerpt(tools)}.")
    functions = [_function(tool) for tool in tools if tool.get("type") == "function"]
    hosted = [_hosted(tool) for tool in tools if tool.get("type") != "function"]
    names = [*(tool["name"] for tool in functions), *map(str, hosted)]
    if len(set(names)) < len(names):
        raise SetupError(
            f"The tool {excerpt(Counter(names).most_common(1)[0][0])} is named twice. Name it once."
        )
    return functions, hosted


def _function(tool: Json) -> Json:
    if not isinstance(tool.get("name"), str) or not FUNCTION_NAME.fullmatch(tool["name"]):
        raise SetupError(
            f"A function tool needs a `name` of 1 to 64 letters, digits, _ and -, beside its `type`: {excerpt(tool)}"
        )
    if not isinstance(tool.get("parameters") or {}, dict):
        raise SetupError(f"The `parameters` of the tool {tool['name']} must be a JSON Schema object.")
    _check_keys(tool, tool["name"], _FUNCTION_KEYS)
    return tool


def _hosted(tool: Json) -> Hosted:
    kind = str(tool.get("type"))
    if kind == "mcp":
        return _mcp(tool)
    if kind not in _HOSTED_KEYS:
        raise SetupError(
            f"Unknown tool type '{excerpt(kind)}'. Use function, mcp, {', '.join(_HOSTED_KEYS)}."
        )
    fields = tool[kind] if isinstance(tool.get(kind), dict) else {}
    key = next(filter(None, map(fields.get, _HOSTED_KEYS[kind])), None)
    if not isinstance(key, str) or not key.strip(" .") or not key.isprintable():
        raise SetupError(
            f'A tool of this type is written {{"type": "{kind}", "{kind}": {{"{_HOSTED_KEYS[kind][0]}": "..."}}}}, '
            f"not {excerpt(tool)}."
        )
    if kind == "uc_function" and not re.fullmatch(r"[^.]+\.[^.]+\.[^.]+", key):
        raise SetupError(f"A uc_function's name is catalog.schema.function, not '{excerpt(key)}'.")
    if not isinstance(fields.get("description") or "", str):
        raise SetupError(f"The `description` of the tool {excerpt(key)} must be a string.")
    _check_keys(tool, key, (kind,))
    _refuse_unknown(fields, f"`{kind}` of the tool {excerpt(key)}", (*_HOSTED_KEYS[kind], "description"))
    return Hosted(kind, key, fields.get("description"), needs_approval(tool))


def _mcp(tool: Json) -> Hosted:
    """A request names a server. Only the settings can give its address."""
    label, description = tool.get("server_label"), tool.get("server_description")
    if not isinstance(label, str) or not isinstance(description or "", str) or tool.get("server_url"):
        raise SetupError(
            'An MCP server is written {"type": "mcp", "server_label": "..."}, with no address. '
            "Declare that in mcp_servers."
        )
    _check_keys(tool, label, ("server_label", "server_description"))
    return Hosted("uc_connection", label, description, needs_approval(tool), is_declared=True)


def mcp_tool(name: str) -> Json:
    """What a declared server's bare name stands for."""
    return {"type": "mcp", "server_label": name}


def needs_approval(tool: Json) -> bool:
    return tool.get("require_approval") is not None


def without_own_keys(tool: Json) -> Json:
    """A checked tool object as every server of the API knows it."""
    if tool["type"] == "mcp":
        described = {"description": tool["server_description"]} if tool.get("server_description") else {}
        return {"type": "uc_connection", "uc_connection": {"name": tool["server_label"], **described}}
    return {name: value for name, value in tool.items() if name != "require_approval"}


def _check_keys(tool: Json, name: str, known: Iterable[str]) -> None:
    _refuse_unknown(tool, f"the tool {excerpt(name)}", ("type", *known, "require_approval"))
    if tool.get("require_approval") not in (None, "always"):
        raise SetupError(
            f'The `require_approval` of the tool {excerpt(name)} can only be "always". '
            "To let a tool run unasked, name it in `approve`."
        )


def _refuse_unknown(fields: Json, place: str, known: tuple[str, ...]) -> None:
    """A misspelt key may be the one that was to hold the tool back. NULL is how a STRUCT leaves one out."""
    for name, value in fields.items():
        if name not in known and value is not None:
            raise SetupError(f"Unknown key '{excerpt(name)}' in {place}. Its keys are: {', '.join(known)}.")


def check_body(body: Json) -> None:
    """Raise a SetupError for a request that the API refuses."""
    _refuse(body.keys() & _INFERENCE_PARAMETERS, "the request")
    if not isinstance(body.get("model"), str) or not body["model"]:
        raise SetupError("The Supervisor API needs a `model`. Set it on the endpoint, or in the request.")
    if body.get("stream") and body.get("background"):
        raise SetupError("The Supervisor API refuses `stream` together with `background`. Choose one.")
    if body.get("tools") == []:
        raise SetupError("The Supervisor API refuses an empty `tools`. Leave it out.")
    read_tools(body.get("tools", []))


def check(request: Request) -> None:
    _refuse(request.parameters.keys() - {"model"}, "modelParameters")


def _refuse(names: Iterable[str], place: str) -> None:
    if refused := sorted(names):
        raise SetupError(f"The Supervisor API refuses {', '.join(refused)}. Take it out of {place}.")


def build(request: Request, model: str | None, trace_destination: Json | None) -> Json:
    body = responses.build(
        dataclasses.replace(request, response_format=None, actor=None), model, is_agent=False
    )
    check_body(body)
    return {"trace_destination": trace_destination} | body if trace_destination else body


async def attempt(exchange: Exchange, request: Request) -> Reply:
    return await responses.send(exchange, build(request, exchange.model, exchange.trace_destination))


PROTOCOL = Protocol(
    "supervisor",
    "/responses",
    attempt,
    frozenset({"instructions", "files", "sessionId", "tools", "resume"}),
    modes=("sync", "stream", "background"),
    kind="agent",
    hosts_tools=True,
    check=check,
    follow_up=responses.follow_up,
    read=responses.parse,
)
