"""Follows a run that the server knows by an id. Only the server's own word ends it, never a fault on the line."""

from collections.abc import Container

from aiquery.errors import OutcomeUnknown, Refused, RowError, TransientError, excerpt
from aiquery.jsontext import Json, json_text
from aiquery.protocols.base import Exchange


class Forgotten(RowError):
    """The server has no run of this id."""


async def look_up(exchange: Exchange, path: str, headers: Json | None) -> Json:
    """The run's state. A reply that tells nothing leaves the row unfinished, so that a resume asks again."""
    try:
        run = await exchange.fetch(path, headers=headers)
    except TransientError:
        raise
    except RowError as error:
        status = error.status if isinstance(error, Refused) else 200
        if status == 404:
            raise Forgotten(
                "The server no longer knows this run, as after a restart. It may have run, "
                "so it is sent again only on a resume."
            ) from None
        raise OutcomeUnknown(str(error), status=status) from None
    if not isinstance(run, dict) or not (isinstance(run.get("status"), str) or "output" in run):
        raise OutcomeUnknown(f"The reply is not the state of a run: {excerpt(json_text(run))}", status=200)
    return run


async def poll(
    exchange: Exchange, path: str, headers: Json | None, run: Json, unfinished: Container[object]
) -> Json:
    """The run's last state."""
    while run.get("status") in unfinished:
        await exchange.pause()
        run = await look_up(exchange, path, headers)
    return run


def is_unreadable(error: RowError) -> bool:
    """Whether a stream failed for what it held, so that asking for it again would not help."""
    return not isinstance(error, TransientError)
