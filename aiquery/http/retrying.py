"""The one retry loop, and how long it waits."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiquery.errors import NotTaken, TransientError, sentence

T = TypeVar("T")

LONGEST_DELAY_SECONDS = 60
_jitter = random.Random()


async def retrying(attempt: Callable[[], Awaitable[T]], recover: Callable[[Exception], Awaitable[None]]) -> T:
    """`recover` gets each error. It returns when the next attempt is due, or raises to end them."""
    while True:
        try:
            return await attempt()
        except Exception as error:
            await recover(error)


def cannot_connect(error: Exception) -> bool:
    return isinstance(error, NotTaken) and error.status is None


def _if_busy(error: Exception) -> Exception | None:
    """An address where nothing listens is a mistake in set-up."""
    return None if cannot_connect(error) else error


def backing_off(
    first_delay: float,
    attempts: int,
    seconds: float,
    cause_of: Callable[[Exception], Exception | None] = _if_busy,
) -> Callable[[Exception], Awaitable[None]]:
    """A `recover` that waits out each error whose cause is a `TransientError`, within these attempts and seconds."""
    deadline, counts = time.monotonic() + seconds, itertools.count(1)

    async def recover(error: Exception) -> None:
        cause, count = cause_of(error), next(counts)
        if not isinstance(cause, TransientError):
            raise error
        delay = retry_delay(cause, count, first_delay)
        if count >= attempts or time.monotonic() + delay > deadline:
            raise given_up(error, count) if cause is error else error
        await asyncio.sleep(delay)

    return recover


def retry_delay(error: TransientError, attempts: int, first: float) -> float:
    if error.retry_after:
        return error.retry_after * _jitter.uniform(1, 1.1)
    # Rate limits often count by the minute, so a 429's attempts have to last about that long.
    scale = 4 if error.status == 429 and attempts else 1
    delay = min(scale * first * 2.0 ** max(0, attempts - 1), LONGEST_DELAY_SECONDS)
    return delay * _jitter.uniform(0.75, 1.25)


def given_up(error: Exception, attempts: int) -> Exception:
    error.args = (f"{sentence(error)} Gave up after {attempts} attempts.",)
    return error
