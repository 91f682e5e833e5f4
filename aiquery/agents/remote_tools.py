"""Tools of a remote endpoint's request: what goes on the wire, and which calls are ours to run."""

from aiquery.agents.toolbox import Toolbox
from aiquery.endpoints.target import Target
from aiquery.errors import SetupError, excerpt
from aiquery.jsontext import Json
from aiquery.protocols.messages import Reply, Request, ToolCall
from aiquery.protocols.supervisor import HOSTED_TYPES, Hosted, read_tools, without_own_keys
from aiquery.runtime.job import Job


def for_the_wire(
    job: Job, toolbox: Toolbox, target: Target, tools: list[Json]
) -> tuple[list[Json], list[str]]:
    """The tool objects to send, and the functions that need approval. Mistakes show before a turn is paid for."""
    is_supervisor = target.protocol.hosts_tools
    ours = [tool for tool in tools if is_supervisor or not _is_the_servers(job, target, tool)]
    functions, hosted = read_tools(ours)
    for source in hosted:
        _check_hosted(job, target, source)
    protected = [toolbox.function(tool["name"]).name for tool in functions if toolbox.is_protected(tool)]

    def sent(tool: Json) -> Json:
        if tool not in ours:
            return tool
        if is_supervisor and tool["type"] == "function":
            return toolbox.described_as(tool).declaration
        return without_own_keys(tool)

    return list(map(sent, tools)), protected


def _is_the_servers(job: Job, target: Target, tool: Json) -> bool:
    """A Responses server has types of its own, such as `web_search`. They go as the user wrote them."""
    kind = str(tool.get("type"))
    if kind == "mcp":  # there, `require_approval` is the Responses API's own key
        if tool.keys().isdisjoint({"server_url", "connector_id"}) and (
            str(tool.get("server_label")) in job.settings.mcp_servers
        ):
            raise SetupError(
                f"'{target.name}' cannot reach the declared MCP server '{excerpt(tool['server_label'])}'. "
                f"Call 'supervisor/{target.name}', which runs its tools here."
            )
        return True
    if kind == "function" or kind in HOSTED_TYPES:
        return False
    if "require_approval" in tool:
        raise _cannot_hold(target, kind)
    return True


def _check_hosted(job: Job, target: Target, source: Hosted) -> None:
    is_named = not {source.key, str(source)}.isdisjoint(job.settings.require_approval)
    if (source.needs_approval or is_named) and source.type != "uc_connection":  # the API asks for those
        raise _cannot_hold(target, str(source))


def _cannot_hold(target: Target, tool: str) -> SetupError:
    return SetupError(
        f"'{target.name}' runs the tool {excerpt(tool)} itself, so require_approval cannot hold it back. "
        "Require the approval on that server, or run the loop here with 'supervisor/<model>'."
    )


def calls_for_us(request: Request, reply: Reply) -> list[ToolCall]:
    """Hosted tools appear as function calls too."""
    declared = {tool.get("name") for tool in request.tools if tool.get("type") == "function"}
    return [call for call in reply.tool_calls if call.output is None and call.name in declared]
