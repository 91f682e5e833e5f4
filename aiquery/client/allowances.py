"""The limits that a server announces in the headers of its replies."""

import datetime
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 0.001, "": 1}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)(ms|h|m|s|)")
# After this long one request goes anyway. If it is refused, its `Retry-After` says more.
_LONGEST_WAIT_SECONDS = 60
# Some servers allow only a second's share of a minute's limit at once. Spacing finds that with few refusals.
_BURST_TIMES_THE_RATE = 10
_SLOWEST_BURST = 200
_UNDER_THE_RATE = 0.99


class Size(NamedTuple):
    """Of one request, or of all that have been sent."""

    requests: int = 0
    tokens: float = 0
    """An estimate."""
    reserved: float = 0
    """That or the cap on the answer, whichever is more, as OpenAI counts."""


_NOTHING = Size()


@dataclass
class Allowance:
    """Mirrors one limit: what the server last said was left, less what has been sent since."""

    header: str
    """With `{}` in place of `limit`, `remaining` and `reset`."""
    measure: Callable[[Size], float]
    limit: float = 0
    is_spaced: bool = False
    """After a refusal nothing is sent in bursts any more."""
    _remaining: float = math.inf
    _rate: float = math.inf
    """The slowest refill that the headers have shown. Where it all comes back at once, that is very slow."""
    _then: Size = _NOTHING
    _sent_at: float = 0
    _heard_at: float = -math.inf
    _full_at: float = -math.inf

    def hear(self, headers: Mapping[str, str], total: Size, sent_at: float, now: float) -> None:
        """`total` is what had been sent, up to the request that these headers answer."""
        limit = _number(headers.get(self.header.format("limit")))
        if not limit or total.requests < self._then.requests:
            return
        remaining = _number(headers.get(self.header.format("remaining")))
        reset = _seconds(headers.get(self.header.format("reset")))
        if now > self._full_at or limit != self.limit:
            self._rate = limit / 60
        if remaining is None:
            self.is_spaced = True
        elif reset and remaining < limit:
            self._rate = min(self._rate, (limit - remaining) / reset)
        self.limit, self._remaining = limit, math.inf if remaining is None else remaining
        self._then, self._sent_at, self._heard_at = total, sent_at, now
        self._full_at = now + (60 if reset is None else reset)

    def refused(self) -> bool:
        """Returns whether the headers account for the 429."""
        is_used_up = self._remaining < 1
        if self.is_spaced and is_used_up:
            self._rate /= 2
        is_accounted_for, self.is_spaced = is_used_up or not self.is_spaced, True
        return is_accounted_for

    def due(self, total: Size, last: Size, last_at: float, following: Size) -> float:
        """When the following request may leave."""
        rate = self.limit / 60
        if self.is_spaced:
            spaced = last_at + min(self.measure(last) / (_UNDER_THE_RATE * rate), _LONGEST_WAIT_SECONDS)
        else:
            spaced = last_at + min(self.measure(last) / (_BURST_TIMES_THE_RATE * rate), 1 / _SLOWEST_BURST)
        wanted = self.measure(total) - self.measure(self._then) + min(self.measure(following), self.limit)
        if wanted <= self._remaining:
            return spaced
        refilled = self._sent_at + (wanted - self._remaining) / max(self._rate, 1e-9)
        full = self._full_at if wanted <= self.limit else math.inf
        return max(spaced, min(refilled, full, self._heard_at + _LONGEST_WAIT_SECONDS))


def announced_in(headers: Mapping[str, str]) -> list[Allowance]:
    known = [
        Allowance("x-ratelimit-{}-requests", lambda size: size.requests),
        Allowance("x-ratelimit-{}-tokens", lambda size: size.reserved),
        Allowance("anthropic-ratelimit-requests-{}", lambda size: size.requests),
        Allowance("anthropic-ratelimit-input-tokens-{}", lambda size: size.tokens),
        # An answer's length is not known ahead, so this one only holds requests back once it is used up.
        Allowance("anthropic-ratelimit-output-tokens-{}", lambda size: size.requests),
    ]
    return [allowance for allowance in known if _number(headers.get(allowance.header.format("limit")))]


def announces_limits(headers: Mapping[str, str]) -> bool:
    """Quick, since it is asked of every reply from a server that announces none."""
    return (
        "x-ratelimit-limit-requests" in headers
        or "x-ratelimit-limit-tokens" in headers
        or "anthropic-ratelimit-requests-limit" in headers
    )


def _number(text: str | None) -> float | None:
    """Azure writes -1 for a limit that it does not know."""
    return float(text) if text and re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?", text) else None


def _seconds(text: str | None) -> float | None:
    """From `6m0s`, `20ms`, a number of seconds or a time."""
    if not text:
        return None
    if not _DURATION.sub("", text):
        return sum(float(count) * _SECONDS[unit] for count, unit in _DURATION.findall(text))
    try:
        return max(
            0, (datetime.datetime.fromisoformat(text) - datetime.datetime.now(datetime.UTC)).total_seconds()
        )
    except (ValueError, TypeError):
        return None
