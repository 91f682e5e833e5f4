"""One call's requests. Each is paced, charged and signed here."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Mapping, Sequence
from typing import Any

from yarl import URL

from aiquery.client import echoes
from aiquery.client.caller import Caller
from aiquery.client.limits import Lane
from aiquery.client.pacing import Sent
from aiquery.errors import (
    Abandoned,
    AiQueryError,
    NotTaken,
    OutcomeUnknown,
    Refused,
    RowError,
    SetupError,
    Unauthorized,
)
from aiquery.http.auth import signed
from aiquery.http.redaction import redact
from aiquery.http.transport import Response
from aiquery.jsontext import Json, decode, to_json
from aiquery.protocols.messages import Event, Reply

_FIRST_POLL_SECONDS = 0.05
_LONGEST_POLL_SECONDS = 5.0
_parsed_url = functools.lru_cache(maxsize=256)(URL)


class LiveExchange:
    """Implements `protocols.base.Exchange`. A batch has several `callers`, and the first stands for them all."""

    charged = False
    """Whether the budget has counted the next POST already."""
    taken = False
    """Whether the server may bill that POST."""
    deadline: float | None = None
    estimated_tokens = 0.0
    sent = Sent(0, 0.0)
    """The last request's place in the pacer."""
    posted = False
    """Whether that request was a POST."""
    body: Json | None = None
    cap = 0
    """The user's limit on the answer's tokens."""
    expected_cost = 0.0
    """What the budget holds for it until its cost is known."""
    _got_reply = False
    _poll_seconds = _FIRST_POLL_SECONDS

    def __init__(self, lane: Lane, url: str, callers: Sequence[Caller]) -> None:
        self.lane, self.callers, self.caller = lane, callers, callers[0]
        self.model, self.mode = lane.target.model, lane.target.mode
        self.quirks = lane.target.quirks
        self.is_agent = lane.target.kind == "agent"
        self.trace_destination = self.caller.trace_destination
        self.state: dict[str, Any] = {}
        self.may_have_started = self.run_id is not None
        self._url = _parsed_url(url)
        # All that were sent, since a long run may quote the token that it began with.
        self._credentials: list[Mapping[str, str]] = []

    @property
    def run_id(self) -> str | None:
        return self.caller.run_id

    @property
    def is_following(self) -> bool:
        return self.run_id is not None and (self.taken or self.may_have_started)

    def unique_id(self, purpose: str) -> str:
        return self.caller.unique_id(purpose)

    async def attach(self, run_id: str) -> None:
        if self.run_id != run_id:
            self.caller.run_id = run_id
            await self.caller.attached(run_id)

    async def fetch(
        self, path: str = "", body: Json | None = None, headers: Mapping[str, str] | None = None
    ) -> Any:
        response = await self._open(path, body, headers)
        try:
            data = await response.read()
        except BaseException as error:
            self._end(response, error)
            raise
        self._end(response, None)
        return decode(data)

    async def events(
        self, path: str = "", body: Json | None = None, headers: Mapping[str, str] | None = None
    ) -> AsyncGenerator[Event, None]:
        response = await self._open(path, body, headers)
        failure = None
        try:
            async with contextlib.aclosing(response.events()) as events:
                async for event in events:
                    yield Event(*event)
        except Exception as error:
            failure = error
            raise
        finally:
            self._end(response, failure)

    async def pause(self) -> None:
        self.count_as_served()
        self.check_deadline()
        await asyncio.sleep(self._poll_seconds)
        self._poll_seconds = min(1.3 * self._poll_seconds, _LONGEST_POLL_SECONDS)

    def check_wanted(self) -> None:
        for caller in self.callers:
            if caller.is_wanted():
                return
        raise Abandoned

    def check_wanted_or_running(self) -> None:
        """A run on the server is paid for and takes a slot there, so it is followed to its end."""
        if not self.is_following:
            self.check_wanted()

    @contextlib.asynccontextmanager
    async def without_slot(self, take_again: bool = True, after: float = 0) -> AsyncIterator[None]:
        """Let another request go meanwhile: it need not wait, and it shows whether the endpoint works."""
        slots, has_slot = self.lane.slots, False
        asyncio.get_running_loop().call_later(after, slots.release)
        try:
            with self.caller.waiting(len(self.callers)):
                yield
                if take_again:
                    await slots.acquire(begun=True)
                    has_slot = True
        finally:
            if not has_slot:
                slots.overdraw()  # one is given back however the call ends

    def count_as_served(self) -> None:
        """A 200 counts for the endpoint only once its body is known not to report a failure."""
        if self._got_reply:
            self._got_reply = False
            self.lane.health.served(self.sent.time, self.caller.setup)
            self.lane.pacer.found.answered()

    def failed_after_all(self, error: AiQueryError) -> AiQueryError:
        """Treat the last reply as the failure that its body reports."""
        self._got_reply = False
        self.taken = not isinstance(error, NotTaken | SetupError)
        if isinstance(error, Unauthorized) and error.forbidden:
            error.forbidden = self.redact(error.forbidden)
        error.args = (self.redact(str(error)),)
        return error

    def redact(self, text: str) -> str:
        return redact(text, *self._credentials, self._url.query)

    def without_secrets(self, reply: Reply) -> Reply:
        if reply.agent_trace or reply.problem:
            echoes.redact_reports(reply, self.redact)
        if self._credentials or self._url.raw_query_string:
            return echoes.without_keys(reply, *self._credentials, self._url.query)
        return reply

    def check_deadline(self) -> None:
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise OutcomeUnknown(
                f"The run is not done after background_timeout={self.lane.settings.background_timeout:g} "
                "seconds. Resuming follows it again.",
                timed_out=True,
            )

    async def _open(self, path: str, body: Json | None, extra_headers: Mapping[str, str] | None) -> Response:
        lane, most_bytes = self.lane, self.lane.settings.max_request_bytes
        self.count_as_served()
        data = None if body is None else to_json(body)
        self.posted, self.body = data is not None, body
        if data and len(data) > most_bytes:
            raise RowError(
                f"The request has {len(data)} bytes, over max_request_bytes={most_bytes}. "
                "Shorten it, or raise that setting."
            )
        tokens = lane.pacer.estimate(len(data)) if data and not self.charged else 0
        check_wanted = self.check_wanted if data else self.check_wanted_or_running
        cap = self.cap if data else 0
        self.sent = lane.pacer.pass_now(tokens, cap) or await lane.pacer.wait(tokens, cap, check_wanted)

        def send(credentials: Mapping[str, str]) -> Awaitable[Response]:
            if credentials and credentials not in self._credentials:
                self._credentials.append(credentials)
                if key := credentials.get(lane.target.settings.api_key_header or ""):
                    self._credentials.append({"key": key})  # the header's own name may not show what it is
            check_wanted()
            if data and not self.charged:
                expected = 0 if lane.budget.max_cost is None else lane.expected_cost(tokens)
                lane.budget.charge(expected)
                self.expected_cost += expected
                self.charged, self.estimated_tokens = True, tokens
            return self._send(self._below(path), data, {**(extra_headers or {}), **credentials})

        return await signed(lane.target.credentials, send)

    async def _send(self, url: URL, data: bytes | None, headers: dict[str, str]) -> Response:
        lane, target, is_post = self.lane, self.lane.target, data is not None
        if is_post and target.runs_once:
            await self.caller.sending()
        headers.update(self.caller.request_began("POST" if is_post else "GET"))
        now = lane.health.open_requests[self] = time.monotonic()
        self.deadline = self.deadline or now + lane.settings.background_timeout
        try:
            hear = functools.partial(lane.pacer.hear, self.sent)
            response = await lane.transport.open(
                url, data, headers, lane.timeout, target.protocol.failure_of, hear
            )
        except BaseException as error:
            self._end(None, error)
            if is_post and isinstance(error, NotTaken | Refused | SetupError):
                await self.caller.not_taken()
            is_not_found = isinstance(error, Refused) and error.status in (404, 405)
            if is_not_found and data and lane.health.last_success < 0:
                raise SetupError(f"{error} Check its url ({target.shown_url}), protocol and model.") from None
            self.taken |= is_post and not isinstance(error, NotTaken | SetupError)
            raise
        self.taken |= is_post
        return response

    def _end(self, response: Response | None, error: BaseException | None) -> None:
        del self.lane.health.open_requests[self]
        if response:
            response.close()
        status = response.status if response else getattr(error, "status", None)
        self._got_reply = error is None
        if status is not None or not isinstance(error, NotTaken):
            self.lane.health.reached = True
        self.caller.request_ended(status, error)

    def _below(self, path: str) -> URL:
        """Only our own paths are ever requested, never a URL from a reply."""
        if not path:
            return self._url
        tail, _, query = path.partition("?")
        url = self._url
        query = "&".join(filter(None, (url.raw_query_string, query)))
        return URL.build(
            scheme=url.scheme,
            authority=url.raw_authority,
            path=url.raw_path + tail,
            query_string=query,
            encoded=True,
        )
