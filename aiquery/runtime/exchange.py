"""One call's requests: each is paced, charged, signed and traced here."""

import asyncio
import functools
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import aiohttp
from yarl import URL

from aiquery.endpoints.credentials import redact
from aiquery.errors import AiQueryError, NotTaken, OutcomeUnknown, Refused, RowError, SetupError, Unauthorized
from aiquery.jsontext import Json, decode, to_json
from aiquery.protocols.base import Event, Reply
from aiquery.runtime import echoes
from aiquery.runtime.limits import Lane
from aiquery.runtime.pacing import Sent

if TYPE_CHECKING:
    from aiquery.runtime.job import Job

_FIRST_POLL_SECONDS = 0.05
_LONGEST_POLL_SECONDS = 5.0
_NOT_SENT = Sent(0, 0.0)
_parsed_url = functools.lru_cache(maxsize=256)(URL)


class LiveExchange:
    """Implements `protocols.base.Exchange`."""

    def __init__(self, job: "Job", lane: Lane, step: str, url: str, check_wanted: Callable[[], None]) -> None:
        self.model = lane.target.model
        self.mode = lane.target.mode
        self.is_agent = lane.target.kind == "agent"
        self.trace_destination = job.services.tracer.forwarded_destination
        self.state: dict[str, Any] = {}
        self.runs_once = lane.target.runs_once
        self._step = step
        self._id_step = job.id_step(step)
        self.run_id: str | None = job.recall(self._id_step)
        self.may_have_started = self.run_id is not None
        self.charged = False
        """Whether the budget has counted the next POST already."""
        self.taken = False
        """Whether the server may bill that POST."""
        self.deadline: float | None = None
        self.estimated_tokens = 0.0
        self.credentials: Mapping[str, str] = {}
        self.span_id: str | None = None
        """The last request's span."""
        self.sent = _NOT_SENT
        """The last request's place in the pacer."""
        self.posted = False
        """Whether that request was a POST."""
        self._got_reply = False
        self._earlier_credentials: tuple[Mapping[str, str], ...] = ()
        self._job = job
        self._lane = lane
        self._url = _parsed_url(url)
        self._check_wanted = check_wanted
        self._poll_seconds = _FIRST_POLL_SECONDS
        self._request_span: Any = None

    def unique_id(self, purpose: str) -> str:
        return self._job.unique_id(f"{purpose} {self._id_step}")

    async def attach(self, run_id: str) -> None:
        if self.run_id != run_id:
            self.run_id = run_id
            await self._job.note(self._id_step, run_id)

    async def fetch(
        self, path: str = "", body: Json | None = None, headers: Mapping[str, str] | None = None
    ) -> Any:
        response = await self._open(path, body, headers)
        try:
            data = await self._job.services.transport.read(response)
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
            async with aclosing(self._job.services.transport.events(response)) as events:
                async for event in events:
                    yield event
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

    async def back_off(self, seconds: float) -> None:
        """Wait before a retry, but give the slot up as soon as nobody wants a call that has not started."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self.check_wanted_or_running()
            await asyncio.sleep(min(left, 0.1))

    @property
    def is_following(self) -> bool:
        return self.run_id is not None and (self.taken or self.may_have_started)

    def check_wanted_or_running(self) -> None:
        """A run on the server is paid for and takes a slot there, so it is followed to its end."""
        if not self.is_following:
            self._check_wanted()

    def count_as_served(self) -> None:
        """A 200 counts for the endpoint only once its body is known not to report a failure."""
        if self._got_reply:
            self._got_reply = False
            self._lane.health.served(self.sent.time, self._job.operation)
            self._lane.pacer.found.answered()

    def failed_after_all(self, error: AiQueryError) -> AiQueryError:
        """Treat the last reply as the failure that its body reports."""
        self._got_reply = False
        error = self._as_meant(error)
        self.taken = not isinstance(error, NotTaken | SetupError)
        if isinstance(error, Unauthorized) and error.forbidden:
            error.forbidden = self.redact(error.forbidden)
        error.args = (self.redact(str(error)),)
        return error

    def redact(self, text: str) -> str:
        return redact(text, self.credentials, *self._earlier_credentials, self._url.query)

    def without_secrets(self, reply: Reply) -> Reply:
        if reply.agent_trace or reply.problem:
            echoes.redact_reports(reply, self.redact)
        if self.credentials or self._url.raw_query_string:
            return echoes.without_keys(reply, self.credentials, *self._earlier_credentials, self._url.query)
        return reply

    def check_deadline(self) -> None:
        if self.deadline is not None and time.monotonic() > self.deadline:
            raise OutcomeUnknown(
                f"The run is not done after background_timeout={self._job.services.settings.background_timeout:g} "
                "seconds. Resuming follows it again.",
                timed_out=True,
            )

    async def _open(
        self, path: str, body: Json | None, headers: Mapping[str, str] | None
    ) -> aiohttp.ClientResponse:
        services, lane = self._job.services, self._lane
        self.count_as_served()
        data = None if body is None else to_json(body)
        self.posted = data is not None
        if data and len(data) > services.settings.max_request_bytes:
            raise RowError(
                f"The request has {len(data)} bytes, over max_request_bytes={services.settings.max_request_bytes}. "
                "Shorten it, or raise that setting."
            )
        tokens = lane.pacer.estimate(len(data)) if data and not self.charged else 0
        check_wanted = self._check_wanted if data else self.check_wanted_or_running
        self.sent = lane.pacer.pass_now(tokens) or await lane.pacer.wait(tokens, check_wanted)
        self._sign_with(await lane.target.credentials.headers())
        check_wanted()
        if data and not self.charged:
            services.budget.charge()
            self.charged, self.estimated_tokens = True, tokens
        try:
            return await self._send(path, data, headers)
        except Unauthorized:
            refused = self.credentials
            await lane.target.credentials.refresh(refused)
            self._sign_with(await lane.target.credentials.headers())
            if self.credentials == refused:
                raise
        check_wanted()
        return await self._send(path, data, headers)

    def _sign_with(self, credentials: Mapping[str, str]) -> None:
        if self.credentials and self.credentials != credentials:
            self._earlier_credentials += (self.credentials,)  # a long run may quote the token it began with
        self.credentials = credentials

    def _as_meant(self, error: AiQueryError) -> AiQueryError:
        """A 409 is a lock that will pass, except from a durable agent, which means: same id, other input."""
        if (
            isinstance(error, Refused)
            and error.status == 409
            and self._lane.target.protocol_name != "invocations"
        ):
            return NotTaken(str(error), status=409)
        return error

    async def _send(
        self, path: str, data: bytes | None, extra: Mapping[str, str] | None
    ) -> aiohttp.ClientResponse:
        job, lane = self._job, self._lane
        headers = {**(extra or {}), **self.credentials}
        if data is not None and self.runs_once:
            await job.sending(self._step)
        if job.trace:
            self._request_span = job.trace.begin_request("GET" if data is None else "POST", lane.target)
            self.span_id = self._request_span.span_id
            headers["traceparent"] = f"00-{job.trace.trace_id}-{self.span_id}-01"
        now = lane.open_requests[self] = time.monotonic()
        self.deadline = self.deadline or now + job.services.settings.background_timeout
        job.busy += 1
        try:
            response = await job.services.transport.open(self._below(path), data, headers, lane.timeout)
        except BaseException as error:
            self._end(None, error)
            if data is not None and isinstance(error, NotTaken | Refused | SetupError):
                await job.not_taken(self._step)
            if isinstance(error, Refused) and error.status in (404, 405) and data and lane.last_success < 0:
                raise SetupError(
                    f"{error} Check its url ({lane.target.shown_url}), protocol and model."
                ) from None
            if isinstance(error, Refused) and (meant := self._as_meant(error)) is not error:
                raise meant from None
            self.taken |= data is not None and not isinstance(error, NotTaken | SetupError)
            raise
        self.taken |= data is not None
        return response

    def _end(self, response: aiohttp.ClientResponse | None, error: BaseException | None) -> None:
        job, lane = self._job, self._lane
        job.busy -= 1
        del lane.open_requests[self]
        if response is not None:
            response.release()
        status = response.status if response is not None else getattr(error, "status", None)
        self._got_reply = error is None
        if status is not None or not isinstance(error, NotTaken):
            lane.health.reached = True
        if job.trace:
            job.trace.end_request(self._request_span, status, error)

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
