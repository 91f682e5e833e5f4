"""The connection to one MCP server. Rows share it, and it is opened again when it is lost."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable

import mcp
import mcp.types
from mcp.client.stdio import stdio_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from yarl import URL

from aiquery.agents import mcp_http
from aiquery.agents.tool import MAY_HAVE_RUN, SignInNeeded, ToolFailure
from aiquery.errors import NotTaken, SetupError, excerpt
from aiquery.http.auth import Credentials
from aiquery.http.redaction import redact
from aiquery.http.retrying import backing_off, retrying
from aiquery.jsontext import Json
from aiquery.runtime.services import Services
from aiquery.settings import McpServer

_MOST_PAGES = 100
_CONNECTS_TO_OPEN = 3
_NOT_RUN = (mcp.types.INVALID_PARAMS, mcp.types.METHOD_NOT_FOUND)


class _Opening:
    """One opening of the connection. Once it is lost it takes no new calls, and ends after those in flight."""

    def __init__(self) -> None:
        self.client: asyncio.Future[mcp.Client] = asyncio.get_running_loop().create_future()
        self.lost = asyncio.Event()
        self.users = 0


class McpConnection:
    def __init__(self, name: str, server: McpServer, credentials: Credentials, services: Services) -> None:
        settings = services.settings
        self.slots = asyncio.Semaphore(
            max(1, (server.max_concurrency or settings.max_concurrency) // services.client.shares)
        )
        self._name = excerpt(name)
        self._server = server
        self._credentials = credentials
        self._settings = settings
        self._opening: _Opening | None = None
        self._holders: set[asyncio.Task[None]] = set()
        self._tools: list[mcp.types.Tool] = []
        services.on_close.append(self.close)

    async def list_tools(self) -> list[mcp.types.Tool]:
        await asyncio.shield(self._open().client)
        return self._tools

    async def call(self, name: str, arguments: Json) -> mcp.types.CallToolResult:
        """The call is sent again only where the server says that it did not take it."""
        try:
            return await retrying(
                lambda: self._send(name, arguments), self._recover(self._settings.max_attempts)
            )
        except MCPError as error:
            raise await self._explained(error) from None

    async def redacted(self, text: str) -> str:
        secrets = {name: os.environ.get(name, "") for name in self._server.pass_env}
        with contextlib.suppress(SetupError):  # then none were sent
            secrets |= await self._credentials.headers()
        return redact(text, secrets, URL(self._server.url or "").query)

    async def close(self) -> None:
        if self._opening:
            self._opening.lost.set()
            for holder in () if self._opening.client.done() else self._holders:
                holder.cancel()
        await asyncio.gather(*self._holders, return_exceptions=True)

    async def _send(self, name: str, arguments: Json) -> mcp.types.CallToolResult:
        opening = self._open()
        opening.users += 1
        try:
            return await (await asyncio.shield(opening.client)).call_tool(name, arguments)
        except MCPError as error:
            if isinstance(error, SessionNotFoundError if self._server.url else ConnectionClosedError):
                opening.lost.set()  # the server has forgotten us, or the program has ended
            raise
        finally:
            opening.users -= 1

    def _recover(self, attempts: int) -> Callable[[Exception], Awaitable[None]]:
        return backing_off(self._settings.retry_delay, attempts, self._settings.tool_timeout, _not_taken)

    def _open(self) -> _Opening:
        if self._opening is None or self._opening.lost.is_set():
            self._opening = _Opening()
            holder = asyncio.create_task(self._hold(self._opening))
            self._holders.add(holder)
            holder.add_done_callback(self._holders.discard)
        return self._opening

    async def _hold(self, opening: _Opening) -> None:
        """The library wants its client to end in the task that began it."""
        try:
            await retrying(lambda: self._open_until_lost(opening), self._recover(_CONNECTS_TO_OPEN))
        except Exception as error:
            opening.client.set_exception(await self._not_opened(_first(error)))
        finally:
            opening.lost.set()
            opening.client.cancel()

    async def _open_until_lost(self, opening: _Opening) -> None:
        try:
            async with asyncio.timeout(self._settings.tool_timeout) as timeout, self._connect() as client:
                self._tools = await _all_tools(client)
                timeout.reschedule(None)
                opening.client.set_result(client)
                await opening.lost.wait()
                while opening.users:
                    await asyncio.sleep(0.01)
        except Exception:
            if not opening.client.done():  # otherwise its calls have their own errors
                raise

    @contextlib.asynccontextmanager
    async def _connect(self) -> AsyncIterator[mcp.Client]:
        server = self._server
        if server.command:
            program = mcp.StdioServerParameters(
                command=server.command[0], args=server.command[1:], env=self._env()
            )
            # A notebook's sys.stderr is no file that a program could write to.
            transport = stdio_client(program, sys.__stderr__ or sys.stderr)
        else:
            transport = mcp_http.transport(server.url or "", self._credentials, self._settings)
        # A result that misses its own schema is still what the tool did, so the model gets it.
        async with mcp.Client(transport, cache=None, validate_tool_results=False) as client:
            yield client

    def _env(self) -> dict[str, str]:
        if missing := [name for name in self._server.pass_env if name not in os.environ]:
            raise SetupError(f"Its pass_env names {excerpt(', '.join(missing))}, which is not set.")
        return {name: os.environ[name] for name in self._server.pass_env}

    async def _not_opened(self, error: BaseException) -> Exception:
        if isinstance(error, TimeoutError):
            reason = f"It did not answer within tool_timeout={self._settings.tool_timeout:g} seconds."
        elif isinstance(error, MCPError) and isinstance(ours := await self._explained(error), SignInNeeded):
            return ours
        else:
            reason = await self.redacted(mcp_http.explain(error))
        return SetupError(
            f"Cannot open the MCP server '{self._name}': {excerpt(reason, 500).rstrip('.')}. "
            "Check its name, its address or command, and that it runs."
        )

    async def _explained(self, error: MCPError) -> Exception:
        refusal = mcp_http.refusal(error)
        message = await self.redacted(mcp_http.explain(error))
        wants_browser = error.code == mcp.types.URL_ELICITATION_REQUIRED
        if url := mcp_http.sign_in_url(f"sign in {error.data}" if wants_browser else message):
            return SignInNeeded(f"Failed request to {self._name}. Please login first at {url}.")
        if isinstance(refusal, SetupError):
            return SetupError(f"MCP server '{self._name}': {message}")
        if refusal or isinstance(error, SessionNotFoundError) or error.code in _NOT_RUN:
            return ToolFailure(message)
        return ToolFailure(f"{message.rstrip('.')}. {MAY_HAVE_RUN}")


def _not_taken(error: Exception) -> Exception | None:
    cause = _first(error)
    return NotTaken(str(cause)) if isinstance(cause, SessionNotFoundError) else mcp_http.refusal(cause)


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _all_tools(client: mcp.Client) -> list[mcp.types.Tool]:
    """Only a missing cursor ends the list. But some servers do write "" for that, and then refuse or repeat."""
    tools: dict[str, mcp.types.Tool] = {}
    cursor = None
    for _ in range(_MOST_PAGES):
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if cursor == "" and error.code == mcp.types.INVALID_PARAMS:
                return list(tools.values())
            raise
        is_repeat = cursor == "" and all(tool.name in tools for tool in page.tools)
        tools |= {tool.name: tool for tool in page.tools}
        if page.next_cursor is None or (is_repeat and (page.tools or not page.next_cursor)):
            return list(tools.values())
        cursor = page.next_cursor
    raise SetupError(f"Its list of tools has more than {_MOST_PAGES} pages.")
