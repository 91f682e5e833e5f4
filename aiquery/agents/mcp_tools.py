"""`uc_connection`, `uc_function` and `genie_space`: the tools of MCP servers."""

import asyncio
from collections.abc import Awaitable, Callable
from urllib.parse import quote

import mcp.types
import orjson

from aiquery.agents.mcp_connection import McpConnection
from aiquery.agents.tool import Tool, ToolFailure, declaration, read_arguments, time_limit
from aiquery.agents.toolbox import Toolbox
from aiquery.endpoints.workspace import NOT_CONFIGURED
from aiquery.errors import SetupError, excerpt
from aiquery.http.auth import Declared
from aiquery.jsontext import Json, json_text
from aiquery.protocols.supervisor import Hosted
from aiquery.runtime.job import Job
from aiquery.settings import McpServer

_WORKSPACE_PATHS = {"uc_connection": "external", "uc_function": "functions", "genie_space": "genie"}
_GENIE_FAILURES = ("FAILED", "CANCELLED", "QUERY_RESULT_EXPIRED")
_FIRST_POLL_SECONDS = 0.2
_LONGEST_POLL_SECONDS = 5.0


async def mcp_tools(toolbox: Toolbox, source: Hosted) -> list[Tool]:
    if source[:2] not in toolbox.connections:
        server = await _server(toolbox, source)
        credentials = Declared(server, toolbox.services.client.catalog.workspace if server.auth else None)
        toolbox.connections[source[:2]] = McpConnection(source.key, server, credentials, toolbox.services)
    connection = toolbox.connections[source[:2]]
    listed = await connection.list_tools()

    async def call(name: str, arguments: Json) -> str:
        return await _text(connection, await connection.call(name, arguments))

    if source.type == "uc_connection":
        return [_tool(connection, tool, call, source.key) for tool in listed]
    if source.type == "uc_function":
        name = source.key.replace(".", "__").lower()
        # The server shortens a long name. It then lists that function alone.
        return [_tool(connection, listed[0] if len(listed) == 1 else _find(listed, name, source), call)]

    asking, polling = (
        _find(listed, f"{name}_{source.key}", source) for name in ("query_space", "poll_response")
    )
    return [
        _tool(
            connection, asking, lambda name, arguments: _ask_genie(connection, name, polling.name, arguments)
        )
    ]


async def _server(toolbox: Toolbox, source: Hosted) -> McpServer:
    declared, workspace = toolbox.settings.mcp_servers, toolbox.services.client.catalog.workspace
    if source.type == "uc_connection" and source.key in declared:
        return declared[source.key]
    if not workspace.is_configured:
        others = f" The declared mcp_servers are: {', '.join(declared) or 'none'}."
        raise SetupError(
            f"The tool {excerpt(source)} needs a Databricks workspace. {NOT_CONFIGURED}"
            + (others if source.type == "uc_connection" else "")
        )
    parts = source.key.split(".") if source.type == "uc_function" else [source.key]
    path = "/".join([_WORKSPACE_PATHS[source.type], *(quote(part, safe="") for part in parts)])
    return McpServer(url=f"{await workspace.host()}/api/2.0/mcp/{path}", auth="databricks")


def _find(listed: list[mcp.types.Tool], name: str, source: Hosted) -> mcp.types.Tool:
    for tool in listed:
        if tool.name.lower() == name.lower():
            return tool
    raise SetupError(
        f"The workspace does not offer {excerpt(source)}. Check its name, and your right to use it."
    )


def _tool(
    connection: McpConnection,
    listed: mcp.types.Tool,
    call: Callable[[str, Json], Awaitable[str]],
    server_label: str | None = None,
) -> Tool:
    async def run(job: Job, step: str, arguments: str) -> str:
        given = read_arguments(arguments)
        async with connection.slots:
            job.check_wanted()
            async with time_limit(job):
                return await call(listed.name, given)

    return Tool(declaration(listed.name, listed.description, listed.input_schema), run, server_label)


async def _ask_genie(connection: McpConnection, asking: str, polling: str, arguments: Json) -> str:
    """We poll, and not the model, for which each poll would be a paid turn."""
    result, delay = await connection.call(asking, arguments), _FIRST_POLL_SECONDS
    while True:
        text = await _text(connection, result)
        state = result.structured_content if isinstance(result.structured_content, dict) else _object(text)
        if state.get("status") in _GENIE_FAILURES:
            raise ToolFailure(f"Genie ended as {state['status']}: {text}")
        if state.get("status") in ("COMPLETED", None):
            return text
        await asyncio.sleep(delay)
        delay = min(1.5 * delay, _LONGEST_POLL_SECONDS)
        ids = {"conversation_id": state["conversationId"], "message_id": state["messageId"]}
        result = await connection.call(polling, ids)


def _object(text: str) -> Json:
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        return {}
    return value if isinstance(value, dict) else {}


async def _text(connection: McpConnection, result: mcp.types.CallToolResult) -> str:
    text = "\n".join(map(_part_text, result.content))
    if not text and result.structured_content is not None:
        text = json_text(result.structured_content)
    if result.is_error:
        raise ToolFailure(await connection.redacted(text) or "the tool failed, and gave no reason.")
    return text


def _part_text(part: mcp.types.ContentBlock) -> str:
    match part:
        case mcp.types.TextContent(text=text):
            return text
        case mcp.types.EmbeddedResource(resource=mcp.types.TextResourceContents(text=text)):
            return text
        case mcp.types.ResourceLink(uri=uri):
            return str(uri)
    return f"[The tool also returned {part.type} content, which is not shown.]"
