"""MCP over HTTP: signs each request, and tells a request that was not taken from one that may have run."""

import contextlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any, cast

import httpx2
from mcp.client.streamable_http import streamable_http_client

from aiquery.errors import AiQueryError, NotTaken, SetupError, Unauthorized, excerpt
from aiquery.http.auth import Credentials, renewed
from aiquery.http.redaction import redact
from aiquery.http.transport import CONNECT_SECONDS, IDLE_SECONDS
from aiquery.settings import Settings
from tracing_tables import is_loopback, seconds_until

_GOODBYE_SECONDS = 2.0


@contextlib.asynccontextmanager
async def transport(url: str, credentials: Credentials, settings: Settings) -> AsyncIterator[Any]:
    """The library follows a redirect only within the URL's origin, so the credentials stay there."""

    async def limit_goodbye(request: httpx2.Request) -> None:
        if request.method == "DELETE":  # closing waits for it
            request.extensions["timeout"] = httpx2.Timeout(_GOODBYE_SECONDS).as_dict()

    async def limit_reply(response: httpx2.Response) -> None:
        """The library limits only the events of a stream."""
        if response.is_error or not response.headers.get("Content-Type", "").lower().startswith(
            "text/event-stream"
        ):
            response.stream = _Limited(
                cast(httpx2.AsyncByteStream, response.stream), settings.max_reply_bytes
            )

    client = httpx2.AsyncClient(
        auth=_Signing(credentials),
        headers={"Accept-Encoding": "identity"},  # so that the bytes which we count are the reply's
        event_hooks={"request": [limit_goodbye], "response": [limit_reply]},
        timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
        limits=httpx2.Limits(
            max_connections=None, max_keepalive_connections=None, keepalive_expiry=IDLE_SECONDS
        ),
        trust_env=not is_loopback(httpx2.URL(url).host),
    )
    streams = streamable_http_client(
        url, http_client=client, max_sse_event_size=settings.max_reply_bytes, keep_open_on_network_error=True
    )
    async with client, streams as opened:
        yield opened


def refusal(error: BaseException) -> AiQueryError | None:
    """Why the request behind the library's error was not taken. None if it may have been."""
    cause = error.__cause__
    if not isinstance(cause, httpx2.RequestError) or cause.request.method != "POST":
        return None  # a GET takes up the cut reply of a call that is already running
    if isinstance(cause, _Refusal):
        return cause.reason
    if isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout):
        return NotTaken(f"Cannot connect to the server ({excerpt(cause) or type(cause).__name__}).")
    return None


def explain(error: BaseException) -> str:
    """The library's own message names no more than the type of its cause."""
    return str(error.__cause__ if isinstance(error.__cause__, _TooLarge) else refusal(error) or error)


def sign_in_url(message: str) -> str | None:
    """The page to which an error sends a connector's user."""
    found = re.search(r"\b(?:log|sign)[ -]?in\b.{0,300}?(https?://[^\s\"'<>\\]+)", message, re.IGNORECASE)
    return found[1].rstrip(".,)") if found else None


class _TooLarge(httpx2.RequestError):
    """A reply of more than `max_reply_bytes`."""


class _Refusal(httpx2.RequestError):
    """The library hides HTTP statuses, but hands a RequestError to the caller as its own error's cause."""

    def __init__(self, reason: AiQueryError, request: httpx2.Request) -> None:
        super().__init__(str(reason), request=request)
        self.reason = reason


class _Limited(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, limit: int) -> None:
        self._stream = stream
        self._limit = limit

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._stream:
            if (size := size + len(chunk)) > self._limit:
                raise _TooLarge(f"The reply is larger than max_reply_bytes={self._limit}.")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


class _Signing(httpx2.Auth):
    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        try:
            headers = await self._credentials.headers()
            request.headers.update(headers)
            response = yield request
            is_refused = response.status_code in (401, 403) and not sign_in_url(
                await _message(response, headers)
            )
            if is_refused and (fresh := await renewed(self._credentials, headers)):
                request.headers.update(headers := fresh)
                response = yield request
            if response.status_code >= 400 and request.method == "POST":
                _raise_if_not_taken(response, await _message(response, headers))
        except (SetupError, NotTaken) as error:
            raise _Refusal(error, request) from None


def _raise_if_not_taken(response: httpx2.Response, message: str) -> None:
    """The library reads every other status itself."""
    status = response.status_code
    if status in (401, 403) or (status < 500 and sign_in_url(message)):
        raise Unauthorized(f"The credentials were refused. {message}")
    if status in (429, 503):
        raise NotTaken(message, status, retry_after=seconds_until(response.headers.get("Retry-After")))


async def _message(response: httpx2.Response, headers: Mapping[str, str]) -> str:
    await response.aread()
    return (
        f"HTTP {response.status_code}: {excerpt(redact(response.text, headers, response.url.params), 2000)}"
    )
