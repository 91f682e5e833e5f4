"""What a failed request means, unless its protocol says otherwise."""

import re
from typing import Any

from aiquery.errors import (
    AiQueryError,
    NotTaken,
    OutcomeUnknown,
    Refused,
    RowError,
    SetupError,
    Unauthorized,
    excerpt,
)
from aiquery.jsontext import decode, json_text
from aiquery.protocols import reading
from tracing_tables import seconds_until

_NOT_TAKEN = (429, 498, 503, 529)
_STATUS_OF_CODE = {
    "server_error": 500,
    "api_error": 500,
    "overloaded_error": 529,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
}
_SPENT = re.compile("insufficient_quota|credit_balance_exhausted|(spend|usage)_limit_exceeded")
_RETRY_DELAY = re.compile(r'"retryDelay":\s*"([0-9.]+)s"')
_NEVER_FITS = re.compile("request too large", re.IGNORECASE)
FILTERED = re.compile(r"moderation|flagged|guardrail|content.?(filter|policy|management)", re.IGNORECASE)


def of_status(status: int, text: str, retry_after: str | None = None) -> AiQueryError:
    """What nearly every server means by an error status."""
    try:
        body = decode(text)
    except RowError:
        body = excerpt(text)
    if isinstance(body, list) and len(body) == 1:  # as Gemini wraps it
        body = body[0]
    message = f"HTTP {status}: {reading.error_text(body)}"
    if status < 400:
        return Unauthorized(
            f"HTTP {status}: the server redirects, and redirects are not followed. A Databricks App does so when "
            "it needs OAuth and gets a personal token: sign in with OAuth. Otherwise, declare the final URL."
        )
    if status == 401 or (status == 403 and not FILTERED.search(message)):
        return Unauthorized(f"The credentials were refused. {message}", message if status == 403 else None)
    if status == 402 or (status == 429 and _SPENT.search(text)):
        return SetupError(f"The account's quota is spent. {message}")
    if status in _NOT_TAKEN and not (status == 429 and _NEVER_FITS.search(message)):
        delay = _RETRY_DELAY.search(text)
        wait = retry_after or _reported(body).get("retry_after") or (delay and delay[1])
        return NotTaken(message, status, retry_after=seconds_until(wait))
    return (OutcomeUnknown if status >= 500 or status == 408 else Refused)(message, status)


def of_call(status: int, text: str, retry_after: str | None = None) -> AiQueryError:
    """As `of_status`, but a 409 is a lock that will pass."""
    error = of_status(status, text, retry_after)
    return NotTaken(str(error), status) if status == 409 else error


def under_200(body: Any, is_agent: bool) -> AiQueryError | None:
    """The status that a body reports under HTTP 200, as a gateway must once it has begun to answer."""
    error = _reported(body)
    code = str(error.get("code") or error.get("type"))
    status = int(code) if re.fullmatch("[45][0-9][0-9]", code) else None
    if is_agent:
        # Its own model may have been refused after a tool ran, so this never means that it has not run.
        if status and (status in (408, *_NOT_TAKEN) or status >= 500):
            return OutcomeUnknown(f"HTTP {status}: {reading.error_text(error)}", status)
        return None
    status = status or _STATUS_OF_CODE.get(code)
    failure = None if status is None else of_call(status, json_text({"error": error}))
    return None if isinstance(failure, Refused) else failure


def _reported(body: Any) -> dict[str, Any]:
    if not isinstance(body, dict):
        return {}
    choices = body.get("choices")
    for holder in (body, *(choices[:1] if isinstance(choices, list) else ())):
        if isinstance(holder, dict) and isinstance(error := holder.get("error"), dict):
            return error
    return {}
