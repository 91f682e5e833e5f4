"""A request that the endpoint will not do: a row error if others are served, and otherwise a stop."""

import enum
import re
import time

from aiquery.client.exchange import LiveExchange
from aiquery.client.health import Refusal, Trial
from aiquery.errors import (
    AiQueryError,
    NotTaken,
    Refused,
    RowError,
    SetupError,
    Unauthorized,
    UnavailableError,
)
from aiquery.protocols.failures import FILTERED

# How many rows have to be refused alike. The less the refusal says, the more it takes.
_WHEN_IT_NAMES_THE_ACCOUNT = 3
_WHEN_IT_DOES_NOT = 32
_LAST_ROWS_WITH_A_403 = 8
_REQUEST_IDS = re.compile(r"[\w-]{20,}")
_YEAR_SECONDS = 365 * 24 * 3600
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


def _suspect(error: Refused | Unauthorized) -> Suspect:
    text = str(error)
    if _ABOUT_THE_ACCOUNT.search(text):
        return Suspect.ACCOUNT
    if isinstance(error, Unauthorized):
        return Suspect.ACCOUNT if _ABOUT_THE_TOKEN.search(text) else Suspect.ACCESS
    if error.status in (409, 413, 429) or FILTERED.search(text) or _ABOUT_THE_INPUT.search(text):
        return Suspect.ROW
    return Suspect.SET_UP


async def verdict(
    exchange: LiveExchange, trial: Trial, error: Refused | Unauthorized | NotTaken, more_to_try: bool
) -> AiQueryError:
    """The error that the call ends with. A `NotTaken` here asks for a longer wait than we give it."""
    lane, health, caller = exchange.lane, exchange.lane.health, exchange.caller
    suspected = Suspect.ACCOUNT if isinstance(error, NotTaken) else _suspect(error)
    own: RowError = Refused(str(error.forbidden), status=403) if isinstance(error, Unauthorized) else error
    many = max(_WHEN_IT_DOES_NOT, lane.concurrency)
    kind: object = suspected
    if suspected is Suspect.ACCOUNT:
        enough, at_the_end = _WHEN_IT_NAMES_THE_ACCOUNT, 1
    elif suspected is Suspect.ROW or len(exchange.callers) > 1:  # any row of a batch may be the cause
        return own
    elif suspected is Suspect.ACCESS:
        enough, at_the_end = many, _LAST_ROWS_WITH_A_403 if health.has_worked(caller) else 1
    elif caller.has_failed_before or _set_up_works(exchange):
        return own
    else:
        kind, enough, at_the_end = _REQUEST_IDS.sub("", str(error)), many, _WHEN_IT_DOES_NOT

    status = getattr(own, "status", None)
    refusal = Refusal(kind, exchange.sent.time, enough, at_the_end, not caller.has_met(status))
    if suspected is Suspect.ACCESS:
        await health.remember(caller, status)
    if health.refused(trial, refusal) or not more_to_try:
        async with exchange.without_slot(take_again=False):
            stops = await health.refuses_every_row(refusal, exchange.check_wanted_or_running)
        if stops and not (suspected is Suspect.SET_UP and _set_up_works(exchange)):
            return _stop(lane.target.name, error, suspected)
    if suspected is not Suspect.SET_UP:
        await health.remember(caller, status)
    return own


def _set_up_works(exchange: LiveExchange) -> bool:
    return exchange.lane.health.has_just_served(exchange.caller.setup) or exchange.caller.has_stored_answers()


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
