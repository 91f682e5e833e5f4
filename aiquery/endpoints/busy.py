"""Waits out a busy workspace."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aiquery.errors import NotTaken, OutcomeUnknown
from aiquery.runtime.attempts import retry_delay
from aiquery.settings import Settings

T = TypeVar("T")


async def patiently(ask: Callable[[], Awaitable[T]], settings: Settings) -> T:
    """Repeat a request without side effects after a 429, a 5xx or a reset, within `max_attempts` and `timeout`."""
    deadline = time.monotonic() + settings.timeout
    attempts = 0
    while True:
        try:
            return await ask()
        except (NotTaken, OutcomeUnknown) as error:
            if isinstance(error, NotTaken) and error.status is None:
                raise  # nothing listens there, which is a mistake in set-up
            attempts += 1
            delay = retry_delay(error, attempts, settings.retry_delay)
            if attempts >= settings.max_attempts or time.monotonic() + delay > deadline:
                error.args = (f"{str(error).rstrip('.')}. Gave up after {attempts} attempts.",)
                raise
        await asyncio.sleep(delay)
