"""HTTP: one request, and what its failure means. It never retries and never follows a redirect."""

import asyncio
import contextlib
import functools
import ssl
import urllib.request
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from typing import Any

import aiohttp
from yarl import URL

from aiquery.endpoints.credentials import Credentials, redact
from aiquery.errors import AiQueryError, NotTaken, OutcomeUnknown, RowError, SetupError, Unauthorized, excerpt
from aiquery.jsontext import decode
from aiquery.protocols.base import Event
from aiquery.runtime import failures
from aiquery.runtime.reply_memory import ReplyMemory
from tracing_tables import is_loopback

# A request on a connection that the server has just dropped has an unknown outcome, so we drop idle
# ones first. gunicorn keeps them for 2 seconds and uvicorn for 5.
_IDLE_SECONDS = 1.0
_CONNECT_SECONDS = 10.0
_STREAM_END_SECONDS = 0.1
_ERROR_BODY_BYTES = 64 * 1024


class Transport:
    def __init__(self, max_reply_bytes: int) -> None:
        self._max_reply_bytes = max_reply_bytes
        self._memory = ReplyMemory(max_reply_bytes)
        self._proxies: dict[tuple[str, str | None], str | None] = {}

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=ssl.create_default_context()
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            max_field_size=64 * 1024,
        )

    async def open(
        self, url: URL, data: bytes | None, headers: Mapping[str, str], timeout: float
    ) -> aiohttp.ClientResponse:
        """POST the data, or GET without any. Returns a successful response, whose body is still to read."""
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
        if response.status < 300:
            return response
        body = b""
        async with response:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                while len(body) < _ERROR_BODY_BYTES and (chunk := await response.content.readany()):
                    body += chunk
        text = redact(body.decode(errors="replace"), headers, url.query)
        raise failures.of_response(
            response.status, text, response.reason, response.headers.get("Retry-After")
        )

    async def read(self, response: aiohttp.ClientResponse) -> bytes:
        content = response.content
        if content.is_eof() and not content.exception() and "Content-Encoding" not in response.headers:
            body = content.read_nowait()
            self._check_size(len(body))
            return body
        try:
            return b"".join([chunk async for chunk in self._chunks(response)])
        finally:
            self._memory.release(response)

    async def events(self, response: aiohttp.ClientResponse) -> AsyncGenerator[Event, None]:
        if response.content_type != "text/event-stream":
            yield Event("", "body", (await self.read(response)).decode(errors="replace"))
            return
        import httpx
        import httpx_sse

        stream = httpx.Response(
            200, headers={"Content-Type": "text/event-stream"}, content=self._chunks(response)
        )
        events = httpx_sse.EventSource(stream).aiter_sse()
        try:
            async for event in events:
                if event.data or event.event != "message":
                    yield Event(event.id, event.event, event.data)
        except GeneratorExit:
            # The body ends just after its last event. Unless that is read, the connection cannot be used again.
            with contextlib.suppress(TimeoutError, AiQueryError):
                async with asyncio.timeout(_STREAM_END_SECONDS):
                    async for _ in events:
                        pass
            raise
        finally:
            self._memory.release(response)

    async def get_json(self, url: str, credentials: Credentials) -> Any:
        """One GET that is no part of a call, such as a look-up in the workspace."""
        headers = await credentials.headers()
        try:
            response = await self.open(URL(url, encoded=True), None, headers, 30)
        except Unauthorized:
            await credentials.refresh(headers)
            response = await self.open(URL(url, encoded=True), None, await credentials.headers(), 30)
        async with response:
            return decode(await self.read(response))

    async def close(self) -> None:
        if "_session" in self.__dict__:
            await self._session.close()

    async def _chunks(self, response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        self._check_size(response.content_length or 0)
        size = 0
        try:
            while chunk := await response.content.readany():
                size += len(chunk)
                self._check_size(size)
                yield chunk
                await self._memory.grow(response, size)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _broken(error, response.url) from None

    def _check_size(self, size: int) -> None:
        if size > self._max_reply_bytes:
            raise RowError(
                f"The reply is larger than max_reply_bytes={self._max_reply_bytes}. Raise that setting."
            )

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


@functools.cache
def _timeouts(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=seconds, connect=min(_CONNECT_SECONDS, 0.9 * seconds))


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
