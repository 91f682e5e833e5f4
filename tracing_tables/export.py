"""Sends spans to an OTLP collector from a thread of its own."""

import random
import re
import ssl
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from tracing_tables.records import SERVICE_NAME
from tracing_tables.web import is_loopback, seconds_until

if TYPE_CHECKING:
    import httpx

_MAX_WAITING_BYTES = 64 * 2**20
# MLflow takes up to 10,000 spans a request, but needs longer for them than a request may last.
_BATCH_SPANS = 500
_BATCH_DELAY_SECONDS = 0.5
_TIMEOUT_SECONDS = dict.fromkeys(("connect", "write", "read"), 30)
_MAX_REPLY_BYTES = 2**16
_RETRY_SECONDS = (0.25, 1.0, 4.0, 8.0, 16.0, *[30.0] * 12)
_RETRIES_WHILE_CLOSING = 3
_RETRYABLE = (429, 502, 503, 504)  # the OTLP specification forbids retrying any other status
_WEB_PAGE = re.compile(rb"\s*<(!doctype|html)", re.IGNORECASE)
_HINTS = {
    3: "Redirects are not followed, so give the final address",
    4: "Check the address, the headers and the credentials, and that the tables or the experiment exist",
    5: "Look at the collector's log",
}


class _Failure(Exception):
    """Why a request failed, in words that hold nothing from its headers or from the reply's body."""

    def __init__(self, cause: str, retry: bool = False, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry = retry
        self.retry_after = retry_after


class OtlpExporter:
    """Sends a `TraceWriter`'s spans to `url` as OTLP protobuf. `headers` is called for each request.

    `close` waits for at most `drain_seconds`.

    >>> exporter = OtlpExporter("http://127.0.0.1:5000/v1/traces", lambda: {"x-mlflow-experiment-id": "0"})
    >>> writer = TraceWriter("warehouse", destination, exporter, on_export_error=print)  # doctest: +SKIP
    """

    def __init__(
        self, url: str, headers: Callable[[], dict[str, str]] = dict, drain_seconds: float = 30
    ) -> None:
        address = urlsplit(url)
        if address.scheme not in ("http", "https") or not address.hostname or "@" in address.netloc:
            raise ValueError(
                "The export address has to be an http:// or https:// URL without a user or a password, "
                "such as http://127.0.0.1:4318/v1/traces. Give credentials as headers."
            )
        try:
            from tracing_tables import otlp
        except ImportError as error:
            raise ImportError('Exporting traces needs an extra: pip install ".[otlp]"') from error
        self._otlp = otlp
        self._url, self._host, self._headers = url, address.netloc, headers
        self._drain_seconds = drain_seconds
        self._drained_by = 0.0
        is_direct = is_loopback(address.hostname) or proxy_bypass(address.netloc)
        self._proxy = None if is_direct else getproxies().get(address.scheme)
        self._lock = threading.Lock()
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = self._submitted = self._delivered = 0
        self._reported: set[str] = set()
        self._closing, self._abandoned = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="otlp-export", daemon=True)

    def start(self, on_error: Callable[[str], object]) -> None:
        self._on_error = on_error
        self._thread.start()

    def submit(self, lines: Sequence[bytes]) -> None:
        """Queue encoded spans, or leave them out if too many are waiting. This never waits."""
        size = sum(map(len, lines))
        with self._lock:
            self._submitted += len(lines)
            if self._waiting_bytes + size <= _MAX_WAITING_BYTES:
                self._waiting.extend(lines)
                self._waiting_bytes += size
                return
        self._report_cause("it takes spans more slowly than they are made, so some are left out")

    def close(self) -> None:
        """Send what is waiting, and report how many spans did not arrive in all."""
        if self._closing.is_set() or not self._thread.is_alive():
            return
        self._drained_by = time.monotonic() + self._drain_seconds
        self._closing.set()
        self._thread.join(self._drain_seconds)
        if self._thread.is_alive():
            self._report_cause(f"it had not taken every span {self._drain_seconds:g} s after closing")
        self._abandoned.set()
        if missing := self._submitted - self._delivered:
            self._report(f"{missing:,} of {self._submitted:,} spans were not exported to {self._host}.")

    def _run(self) -> None:
        is_last_round = False
        while not is_last_round:
            is_last_round = self._closing.wait(_BATCH_DELAY_SECONDS)
            while batch := self._take_batch():
                try:
                    for body, count in self._otlp.requests(batch):
                        self._deliver(body, count)
                except Exception as error:  # its text could quote a header
                    self._report_cause(f"a request could not be made ({type(error).__name__})")

    def _take_batch(self) -> list[bytes]:
        with self._lock:
            count = 0 if self._abandoned.is_set() else min(_BATCH_SPANS, len(self._waiting))
            batch = [self._waiting.popleft() for _ in range(count)]
            self._waiting_bytes -= sum(map(len, batch))
        return batch

    def _deliver(self, body: bytes, count: int) -> None:
        for retries in range(len(_RETRY_SECONDS) + 1):
            if self._abandoned.is_set():
                return None
            try:
                rejected = self._otlp.rejected_spans(self._post(body), count)
            except _Failure as failure:
                if not (self._is_worth_retrying(failure, retries) and self._back_off(failure, retries)):
                    return self._report_cause(str(failure))
            else:
                self._delivered += count - rejected
                return self._report_cause("it rejected some spans") if rejected else None

    def _is_worth_retrying(self, failure: _Failure, retries: int) -> bool:
        if not failure.retry or retries == len(_RETRY_SECONDS):
            return False
        if not self._closing.is_set() or failure.retry_after:
            return True
        # A collector that keeps failing, and names no time, is not worth holding up the exit for.
        return retries < _RETRIES_WHILE_CLOSING and str(failure) not in self._reported

    def _back_off(self, failure: _Failure, retries: int) -> bool:
        """Wait for the next attempt, and tell whether there is still time for it."""
        now, delay = time.monotonic(), _RETRY_SECONDS[retries] * random.uniform(0.5, 1)
        if not self._closing.wait(min(max(delay, failure.retry_after), threading.TIMEOUT_MAX)):
            return True
        # Closing shortens our own long delays, but never the collector's.
        due = now + max(min(delay, _RETRY_SECONDS[_RETRIES_WHILE_CLOSING - 1]), failure.retry_after)
        if due > self._drained_by:
            self._report_cause(str(failure))
            self._abandoned.set()
            return False
        return not self._abandoned.wait(due - time.monotonic())

    @cached_property
    def _transport(self) -> "httpx.HTTPTransport":
        """Used without an `httpx.Client`, which would keep cookies and log the address with its query."""
        import httpx

        proxy = self._proxy if not self._proxy or "://" in self._proxy else f"http://{self._proxy}"
        no_idle_connections = httpx.Limits(max_keepalive_connections=0)
        return httpx.HTTPTransport(ssl.create_default_context(), proxy=proxy, limits=no_idle_connections)

    def _post(self, body: bytes) -> bytes:
        import httpx

        headers = httpx.Headers(
            {name: value.strip(" ") for name, value in self._headers().items()}, "latin-1"
        )
        headers["Content-Type"] = "application/x-protobuf"
        headers.setdefault("User-Agent", SERVICE_NAME)
        request = httpx.Request("POST", self._url, content=body, headers=headers)
        request.extensions["timeout"] = _TIMEOUT_SECONDS
        try:
            with closing(self._transport.handle_request(request)) as reply:
                if not reply.is_success:
                    code, wait = reply.status_code, seconds_until(reply.headers.get("Retry-After"))
                    cause = f"it answered HTTP {code}. {_HINTS.get(code // 100, _HINTS[5])}"
                    raise _Failure(cause, retry=code in _RETRYABLE, retry_after=wait or 0)
                receipt = b""
                with suppress(httpx.RemoteProtocolError):  # the spans were taken, even so
                    receipt = next(reply.iter_bytes(_MAX_REPLY_BYTES), b"")
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.WriteTimeout, httpx.ProxyError) as error:
            raise _Failure(f"it could not be reached ({error})", retry=True) from None
        except (httpx.NetworkError, httpx.ReadTimeout, httpx.RemoteProtocolError) as error:
            hung_up = isinstance(error, httpx.NetworkError) or "Server disconnected" in str(error)
            raise _Failure(f"it gave no answer ({type(error).__name__})", retry=hung_up) from None
        if _WEB_PAGE.match(receipt):
            raise _Failure("it answered with a web page. Check the address and the credentials")
        return receipt

    def _report_cause(self, cause: str) -> None:
        with self._lock:
            if cause in self._reported or self._abandoned.is_set():
                return
            self._reported.add(cause)
        self._report(f"Exporting spans to {self._host} failed: {cause}.")

    def _report(self, message: str) -> None:
        with suppress(Exception):
            self._on_error(f"{message} The local trace tables are complete.")
