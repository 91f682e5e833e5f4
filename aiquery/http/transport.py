"""HTTP: one request, and what its failure means. It never retries and never follows a redirect."""

import asyncio
import contextlib
import functools
import socket
import ssl
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping

import aiohttp
from yarl import URL

from aiquery.errors import AiQueryError, NotTaken, OutcomeUnknown, RowError, SetupError, excerpt
from aiquery.http.redaction import redact
from aiquery.http.reply_memory import ReplyMemory
from tracing_tables import is_loopback

# A request on a connection that the server has just dropped has an unknown outcome, so we drop idle
# ones first. gunicorn keeps them for 2 seconds and uvicorn for 5.
IDLE_SECONDS = 1.0
CONNECT_SECONDS = 10.0
_PROBE_SECONDS = 60
_STREAM_END_SECONDS = 0.1
_ERROR_BODY_BYTES = 64 * 1024

FailureOf = Callable[[int, str, str | None], AiQueryError]
"""What a reply with an error status means, from that status, its text and its `Retry-After`."""


class Response:
    """A successful response, whose body is still to be read. Close it."""

    def __init__(self, response: aiohttp.ClientResponse, memory: ReplyMemory) -> None:
        self.status = response.status
        self.close = response.release
        self._response = response
        self._memory = memory

    async def read(self) -> bytes:
        content = self._response.content
        if content.is_eof() and not content.exception() and "Content-Encoding" not in self._response.headers:
            body = content.read_nowait()
            self._check_size(len(body))
            return body
        try:
            return b"".join([chunk async for chunk in self._chunks()])
        finally:
            self._memory.release(self)

    async def events(self) -> AsyncGenerator[tuple[str, str, str], None]:
        """The id, name and data of each server-sent event. Any other body comes as one event, named `body`."""
        if self._response.content_type != "text/event-stream":
            yield "", "body", (await self.read()).decode(errors="replace")
            return
        import httpx
        import httpx_sse

        stream = httpx.Response(200, headers={"Content-Type": "text/event-stream"}, content=self._chunks())
        events = httpx_sse.EventSource(stream).aiter_sse()
        try:
            async for event in events:
                if event.data or event.event != "message":
                    yield event.id, event.event, event.data
        except GeneratorExit:
            # The body ends just after its last event. Unless that is read, the connection cannot be used again.
            with contextlib.suppress(TimeoutError, AiQueryError):
                async with asyncio.timeout(_STREAM_END_SECONDS):
                    async for _ in events:
                        pass
            raise
        finally:
            self._memory.release(self)

    async def _chunks(self) -> AsyncIterator[bytes]:
        self._check_size(self._response.content_length or 0)
        size = 0
        try:
            while chunk := await self._response.content.readany():
                size += len(chunk)
                self._check_size(size)
                yield chunk
                await self._memory.grow(self, size)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _broken(error, self._response.url) from None

    def _check_size(self, size: int) -> None:
        if size > self._memory.max_reply_bytes:
            raise RowError(
                f"The reply is larger than max_reply_bytes={self._memory.max_reply_bytes}. Raise that setting."
            )


class Transport:
    def __init__(self, max_reply_bytes: int) -> None:
        self._memory = ReplyMemory(max_reply_bytes)
        self._proxies: dict[tuple[str, str | None], str | None] = {}

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0,
                keepalive_timeout=IDLE_SECONDS,
                ssl=ssl.create_default_context(),
                socket_factory=_socket,
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            max_field_size=64 * 1024,
        )

    async def open(
        self,
        url: URL,
        data: bytes | None,
        headers: Mapping[str, str],
        timeout: float,
        failure_of: FailureOf,
        hear: Callable[[Mapping[str, str]], None] = lambda headers: None,
    ) -> Response:
        """POST the data, or GET without any. `hear` gets the reply's headers, whatever its status."""
        try:
            response = await self._session.request(
                "GET" if data is None else "POST",
                url,
                data=data and aiohttp.BytesPayload(data, content_type="application/json"),
                headers=headers,
                timeout=_timeouts(timeout),
                allow_redirects=False,
                proxy=self._proxy(url),
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _broken(error, url) from None
        hear(response.headers)
        if response.status < 300:
            return Response(response, self._memory)
        body = b""
        async with response:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                while len(body) < _ERROR_BODY_BYTES and (chunk := await response.content.readany()):
                    body += chunk
        text = redact(body.decode(errors="replace"), headers, url.query)
        raise failure_of(
            response.status, text.strip() or response.reason or "", _retry_after(response.headers)
        )

    async def close(self) -> None:
        if "_session" in self.__dict__:
            await self._session.close()

    def _proxy(self, url: URL) -> str | None:
        """aiohttp would read the environment for each request, and send ~/.netrc's passwords."""
        origin = (url.scheme, url.raw_host)
        if origin not in self._proxies:
            host = url.raw_host or ""
            direct = is_loopback(host) or urllib.request.proxy_bypass(host)
            proxies = {} if direct else urllib.request.getproxies()
            proxy = proxies.get(url.scheme) or proxies.get("all")
            self._proxies[origin] = proxy if not proxy or "://" in proxy else f"http://{proxy}"
        return self._proxies[origin]


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """With keep-alive probes, since routers drop a connection that is silent while a model thinks."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):  # the first two are one, by platform
        if hasattr(socket, option):
            made.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _PROBE_SECONDS)
    return made


def _retry_after(headers: Mapping[str, str]) -> str | None:
    milliseconds = headers.get("retry-after-ms")
    is_number = milliseconds and milliseconds.replace(".", "", 1).isdecimal()
    return f"{milliseconds}e-3" if is_number else headers.get("Retry-After")


@functools.cache
def _timeouts(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=seconds, connect=min(CONNECT_SECONDS, 0.9 * seconds))


def _broken(error: BaseException, url: URL) -> AiQueryError:
    """The messages of aiohttp's own errors may hold the whole URL, so they are not repeated."""
    place = f"{url.host}:{url.port}"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return SetupError(
            f"The certificate of {place} is not trusted. Set SSL_CERT_FILE to your authority's file."
        )
    if isinstance(error, aiohttp.ClientConnectorError):
        return NotTaken(f"Cannot connect to {place} ({excerpt(error.os_error)}).")
    if isinstance(error, aiohttp.ConnectionTimeoutError | aiohttp.ClientHttpProxyError):
        return NotTaken(f"Cannot connect to {place} ({type(error).__name__}).")
    if isinstance(error, TimeoutError):
        return OutcomeUnknown(
            "The request timed out. Raise `timeout` if the endpoint needs longer.", timed_out=True
        )
    return OutcomeUnknown(f"The connection broke before the reply was whole ({type(error).__name__}).")
