"""A real MCP server, on the official package. Run as a program, it serves over stdio."""

import asyncio
import contextlib
import os
import socket
import threading

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError


class Shop:
    def __init__(self):
        self.refunded = []
        self.may_finish = threading.Event()
        self.authorizations = set()
        self.mcp = mcp = MCPServer("shop", log_level="CRITICAL")

        @mcp.tool()
        async def refund(order: int) -> str:
            """Refund an order."""
            self.refunded.append(order)
            return f"refunded {order}"

        @mcp.tool()
        async def slow_refund(order: int) -> str:
            self.refunded.append(order)
            while not self.may_finish.is_set():
                await asyncio.sleep(0.01)
            return f"refunded {order}"

        @mcp.tool()
        async def broken() -> str:
            raise ToolError("the till is shut")

        @mcp.tool()
        async def variable(name: str) -> str:
            return os.environ.get(name, "unset")

        @mcp.tool()
        async def pid() -> str:
            return str(os.getpid())

    @contextlib.contextmanager
    def over_http(self):
        inner = self.mcp.streamable_http_app()

        async def app(scope, receive, send):
            if scope["type"] == "http":
                self.authorizations.add(dict(scope["headers"]).get(b"authorization"))
            await inner(scope, receive, send)

        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1, ws="none"))
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                yield self
            finally:
                self.may_finish.set()
                server.should_exit = True
                thread.join()


if __name__ == "__main__":
    shop = Shop()
    shop.mcp.tool(name="crash")(lambda: os._exit(1))
    shop.mcp.run()
