"""A stand-in for a workspace's managed MCP servers and knowledge assistants."""

import asyncio
import json

from aiohttp import web

from tests.stand_ins.workspace import Workspace, api_error

LOGIN_URL = "https://workspace.example/explore/connections/drive?o=1"


def _tool(name, *required):
    schema = {"type": "object", "properties": {key: {"type": "string"} for key in required}}
    return {"name": name, "description": f"About {name}.", "inputSchema": schema | {"required": [*required]}}


_SERVERS = {
    "functions/main/shop/flag": [_tool("main__shop__flag", "review")],
    "genie/sales": [
        _tool("query_space_sales", "query"),
        _tool("poll_response_sales", "conversation_id", "message_id"),
    ],
    "external/web": [_tool("search", "query")],
    "external/system_ai_agent_github_mcp": [_tool("search", "query")],
}


class ManagedWorkspace(Workspace):
    """It speaks the MCP version that has sessions, and wants each call inside one."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.sessions = set()
        self.opened = 0
        self.last_id = None
        self.is_stuck = False
        self.waiting = []
        self.assistants = {}
        self.genie_states = ["ASKING_AI", "EXECUTING_QUERY", "COMPLETED"]
        self.pages = None
        """If set, each cursor's tool names and next cursor. Any other cursor is refused."""
        self.before_a_call = lambda request: None
        """May give a response in place of the tool's."""

    async def api(self, request):
        assistant = request.path.removeprefix("/api/2.1/knowledge-assistants/")
        if request.method == "GET" and assistant in self.assistants:
            return web.json_response({"id": assistant, "endpoint_name": self.assistants[assistant]})
        server = request.path.removeprefix("/api/2.0/mcp/")
        if server == "external/drive":
            return api_error(401, "UNAUTHENTICATED", f"Please login first by visiting {LOGIN_URL}")
        if server not in _SERVERS:
            return await super().api(request)
        while self.is_stuck:
            self.waiting.append(request.method)
            await asyncio.sleep(0.01)
        if request.method != "POST":
            return web.Response(status=405)
        if "text/event-stream" not in request.headers["Accept"]:
            return web.Response(status=406)
        return self._rpc(request, await request.json(), _SERVERS[server])

    def _rpc(self, request, message, tools):
        def result(value, **headers):
            return web.json_response(
                {"jsonrpc": "2.0", "id": message["id"], "result": value}, headers=headers
            )

        if message["method"] == "initialize":
            self.opened += 1
            self.sessions.add(session := f"session-{self.opened}")
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "managed", "version": "1"}}
            return result(about | {"protocolVersion": "2025-06-18"}, **{"Mcp-Session-Id": session})
        if "Mcp-Session-Id" not in request.headers:
            return api_error(400, "BAD_REQUEST", "No session")
        if request.headers["Mcp-Session-Id"] not in self.sessions:
            return web.Response(status=404)
        if "id" not in message:
            return web.Response(status=202)
        if message["method"] == "tools/list" and self.pages:
            if (cursor := (message.get("params") or {}).get("cursor")) not in self.pages:
                error = {"code": -32602, "message": "Invalid cursor"}
                return web.json_response({"jsonrpc": "2.0", "id": message["id"], "error": error})
            names, cursor = self.pages[cursor]
            return result({"tools": list(map(_tool, names)), "nextCursor": cursor})
        if message["method"] == "tools/list":  # one a page
            page = int((message.get("params") or {}).get("cursor") or 0)
            return result(
                {"tools": [tools[page]]} | ({"nextCursor": str(page + 1)} if tools[page + 1 :] else {})
            )
        self.last_id = message["id"]
        if (instead := self.before_a_call(request)) is not None:
            return instead
        name, arguments = message["params"]["name"], message["params"]["arguments"]
        [tool] = [tool for tool in tools if tool["name"] == name]
        assert sorted(arguments) == sorted(tool["inputSchema"]["required"])
        self.calls.append((name, arguments))
        return result({"content": [{"type": "text", "text": self._output(name, arguments)}]})

    def _output(self, name, arguments):
        if not name.endswith("_sales"):
            return f"{name}: {next(iter(arguments.values()))}"
        assert name.startswith("query") or arguments == {"conversation_id": "c1", "message_id": "m1"}
        state = self.genie_states.pop(0) if self.genie_states[1:] else self.genie_states[0]
        content = {"textAttachments": ["42 orders"]} if state == "COMPLETED" else {}
        return json.dumps({"conversationId": "c1", "messageId": "m1", "status": state, "content": content})
