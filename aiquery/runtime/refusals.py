"""A request that the endpoint will not do: a row error if others are served, and otherwise a stop."""

import re
import time
from typing import TYPE_CHECKING

from aiquery.errors import (
    AiQueryError,
    NotTaken,
    Refused,
    RowError,
    SetupError,
    Unauthorized,
    UnavailableError,
)
from aiquery.runtime.failures import Suspect, suspect
from aiquery.runtime.health import Refusal

if TYPE_CHECKING:
    from aiquery.runtime.attempts import Attempts

# How many rows have to be refused alike. The less the refusal says, the more it takes.
_WHEN_IT_NAMES_THE_ACCOUNT = 3
_WHEN_IT_DOES_NOT = 32
_LAST_ROWS_WITH_A_403 = 8
_REQUEST_IDS = re.compile(r"[\w-]{20,}")
_YEAR_SECONDS = 365 * 24 * 3600


async def verdict(call: "Attempts", error: Refused | Unauthorized | NotTaken) -> AiQueryError:
    """The error that the call ends with. A `NotTaken` here asks for a longer wait than we give it."""
    lane, health = call.lane, call.lane.health
    suspected = Suspect.ACCOUNT if isinstance(error, NotTaken) else suspect(error)
    own: RowError = Refused(str(error.forbidden), status=403) if isinstance(error, Unauthorized) else error
    many = max(_WHEN_IT_DOES_NOT, lane.concurrency)
    kind: object = suspected
    if suspected is Suspect.ACCOUNT:
        enough, at_the_end = _WHEN_IT_NAMES_THE_ACCOUNT, 1
    elif suspected is Suspect.ROW or call.rows > 1:  # any row of a batch may be the cause
        return own
    elif suspected is Suspect.ACCESS:
        enough, at_the_end = many, _LAST_ROWS_WITH_A_403 if call.has_worked else 1
    elif call.job.failures or _set_up_works(call):
        return own
    else:
        kind, enough, at_the_end = _REQUEST_IDS.sub("", str(error)), many, _WHEN_IT_DOES_NOT

    status = getattr(own, "status", None)
    refusal = Refusal(kind, call.exchange.sent.time, enough, at_the_end, not call.met_before(status))
    if suspected is Suspect.ACCESS:
        await call.remember(status)
    if health.refused(call.trial, refusal) or not call.more_to_try:
        async with call.without_slot(take_again=False):
            stops = await health.refuses_every_row(refusal, call.check_wanted)
        if stops and not (suspected is Suspect.SET_UP and _set_up_works(call)):
            return _stop(lane.target.name, error, suspected)
    if suspected is not Suspect.SET_UP:
        await call.remember(status)
    return own


def _set_up_works(call: "Attempts") -> bool:
    return call.lane.health.has_just_served(call.job.operation) or call.job.run.reused > 0


def _stop(name: str, error: Refused | Unauthorized | NotTaken, suspected: Suspect) -> AiQueryError:
    cause = str(error).rstrip(".")
    if isinstance(error, NotTaken):
        again = time.localtime(time.time() + min(error.retry_after or 0, _YEAR_SECONDS) + 59)
        return UnavailableError(
            f"Endpoint '{name}' takes no more requests for longer than outage_timeout: {cause}. "
            f"Resume after {time.strftime('%Y-%m-%d %H:%M %Z', again)}."
        )
    if isinstance(error, Unauthorized):
        return error
    if suspected is Suspect.ACCOUNT:
        return SetupError(f"The key or the account was refused. {cause}.")
    return SetupError(
        f"The first rows were all refused alike. {cause}. Check the key, the model and its parameters."
    )
