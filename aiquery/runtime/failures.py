"""What a failed request says by itself, before `health.py` compares it with the other rows."""

import email.utils
import enum
import math
import re
import time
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
from aiquery.protocols.base import Reply

_NOT_TAKEN = (429, 498, 503, 529)
_UNAVAILABLE = (498, 502, 503, 529)
_STATUS_OF_CODE = {
    "server_error": 500,
    "api_error": 500,
    "overloaded_error": 529,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
}
_SPENT = re.compile("insufficient_quota|credit_balance_exhausted")
_NEVER_FITS = re.compile("request too large", re.IGNORECASE)
_FILTERED = re.compile(r"moderation|flagged|guardrail|content.?(filter|policy|management)", re.IGNORECASE)
_ABOUT_THE_INPUT = re.compile(
    r"too (long|large)|context.(length|window|size)|empty|token count", re.IGNORECASE
)
_ABOUT_THE_ACCOUNT = re.compile(
    r"api.?key.{0,12}(not valid|invalid|expired|revoked)|(invalid|incorrect).api.?key|credit.balance"
    r"|billing.hard.limit|insufficient.(credit|balance|funds)|does not have permission",
    re.IGNORECASE,
)
_ABOUT_THE_TOKEN = re.compile(r"token.{0,12}(expired|invalid|revoked)|invalid.{0,8}token", re.IGNORECASE)


class Suspect(enum.Enum):
    """Whose fault a refusal seems to be."""

    ROW = enum.auto()
    SET_UP = enum.auto()
    """It does not say. It may be a parameter that every row has."""
    ACCESS = enum.auto()
    """A bare 403, which a revoked key gets, and so does a prompt that a firewall dislikes."""
    ACCOUNT = enum.auto()


def suspect(error: Refused | Unauthorized) -> Suspect:
    text = str(error)
    if _ABOUT_THE_ACCOUNT.search(text):
        return Suspect.ACCOUNT
    if isinstance(error, Unauthorized):
        return Suspect.ACCOUNT if _ABOUT_THE_TOKEN.search(text) else Suspect.ACCESS
    if error.status in (409, 413, 429) or _FILTERED.search(text) or _ABOUT_THE_INPUT.search(text):
        return Suspect.ROW
    return Suspect.SET_UP


def cannot_connect(error: NotTaken | OutcomeUnknown) -> bool:
    return isinstance(error, NotTaken) and error.status is None


def says_unavailable(error: NotTaken | OutcomeUnknown) -> bool:
    """Whether it speaks of the endpoint. A 500, a 429 or a timeout may as well come from what the row holds."""
    return error.status in _UNAVAILABLE or cannot_connect(error)


def of_response(status: int, text: str, reason: str | None, retry_after: str | None) -> AiQueryError:
    try:
        body = decode(text)
    except RowError:
        body = excerpt(text) or reason or ""
    return _of_status(status, body, text, retry_after)


def within(reply: Reply, is_agent: bool) -> AiQueryError | None:
    """The status that a reply reports under HTTP 200, as a gateway must once it has begun to answer."""
    error = _reported(reply.raw)
    code = str(error.get("code") or error.get("type"))
    status = int(code) if re.fullmatch("[45][0-9][0-9]", code) else None
    if is_agent:
        # Its own model may have been refused after a tool ran, so this never means that it has not run.
        if status and (status in (408, *_NOT_TAKEN) or status >= 500):
            return OutcomeUnknown(f"HTTP {status}: {reading.error_text(error)}", status=status)
        return None
    status = status or _STATUS_OF_CODE.get(code)
    if status is None:
        return None
    failure = _of_status(status, {"error": error}, json_text(error), None)
    return None if isinstance(failure, Refused) and status != 409 else failure


def _reported(body: Any) -> dict[str, Any]:
    if not isinstance(body, dict):
        return {}
    choices = body.get("choices")
    for holder in (body, *(choices[:1] if isinstance(choices, list) else ())):
        if isinstance(holder, dict) and isinstance(error := holder.get("error"), dict):
            return error
    return {}


def _of_status(status: int, body: Any, text: str, retry_after: str | None) -> AiQueryError:
    message = f"HTTP {status}: {reading.error_text(body)}"
    if status < 400:
        return Unauthorized(
            f"HTTP {status}: the server redirects, and redirects are not followed. A Databricks App does so when "
            "it needs OAuth and gets a personal token: sign in with OAuth. Otherwise, declare the final URL."
        )
    if status == 401 or (status == 403 and not _FILTERED.search(message)):
        return Unauthorized(f"The credentials were refused. {message}", message if status == 403 else None)
    if status == 402 or (status == 429 and _SPENT.search(text)):
        return SetupError(f"The account's quota is spent. {message}")
    if status in _NOT_TAKEN and not (status == 429 and _NEVER_FITS.search(message)):
        return NotTaken(message, status=status, retry_after=_seconds_to_wait(retry_after, body))
    if status >= 500 or status == 408:
        return OutcomeUnknown(message, status=status)
    return Refused(message, status=status)


def _seconds_to_wait(header: str | None, body: Any) -> float | None:
    given = str(header or _reported(body).get("retry_after"))
    try:
        seconds = float(given)
    except ValueError:
        try:
            date = email.utils.parsedate_tz(given)
            seconds = email.utils.mktime_tz(date) - time.time() if date else math.nan
        except (ValueError, OverflowError):
            return None
    return max(0.0, seconds) if math.isfinite(seconds) else None
