"""What the client needs to know of those who use it, and what it tells them. The defaults keep no record."""

import contextlib
import logging
import uuid
from collections.abc import Callable, Mapping

from aiquery.errors import TransientError
from aiquery.jsontext import Json
from aiquery.protocols.messages import Reply

logger = logging.getLogger("aiquery")


class Caller:
    """Whoever wants one reply. Override what is to be journalled, traced or cancelled."""

    setup: object = object
    """The same for requests with the same model parameters, which a server would refuse alike."""
    has_begun = False
    """If so, it gets a slot before those that have not."""
    has_failed_before = False
    run_id: str | None = None
    """The server's id of a run that this request started earlier, and that is to be followed."""
    trace_destination: Json | None = None
    """For an endpoint that writes its own spans."""
    _seed: uuid.UUID | None = None

    def is_wanted(self) -> bool:
        return True

    def group(self) -> object:
        """Requests that are given up together. One group's failures are not held against the next."""
        return object

    def has_stored_answers(self) -> bool:
        """If so the endpoint has worked before, even if it has not answered this process."""
        return False

    def unique_id(self, purpose: str) -> str:
        """A UUID, which has to be the same for each attempt."""
        self._seed = self._seed or uuid.uuid4()
        return str(uuid.uuid5(self._seed, purpose))

    def has_met(self, status: int | None) -> bool:
        """Whether `met` was told this status when the request was last tried."""
        return False

    async def met(self, status: int | None) -> None:
        """The request failed in a way that may be its own fault."""

    async def attached(self, run_id: str) -> None:
        """The server knows the request by this id."""

    async def sending(self) -> None:
        """A request that must not run twice leaves when this returns."""

    async def not_taken(self) -> None:
        """The server has turned that request away, so it has not run."""

    async def stored(self) -> None:
        """Return once the replies given so far are safe. A batch keeps its slot until then."""

    def got_slot(self) -> None: ...

    def keep_slot(self, release: Callable[[], None]) -> None:
        """The reply has come. Its slot stays taken until `release` is called."""
        release()

    def waiting(self, rows: int) -> contextlib.AbstractContextManager[None]:
        """Entered while the request waits without a slot, so that more rows can be read meanwhile."""
        return contextlib.nullcontext()

    def attempting(self) -> None: ...

    def request_began(self, method: str) -> Mapping[str, str]:
        """Returns the headers to add."""
        return {}

    def request_ended(self, status: int | None, error: BaseException | None) -> None: ...

    def replied(self, reply: Reply) -> None:
        """Told of each reply, even one that reports a failure and is asked for again."""

    def will_retry(self, error: TransientError, delay: float) -> None: ...


class Activity:
    """What all of a client's requests add up to, for a progress line."""

    tokens = 0
    retried = 0
    cost: float | None = None

    def outage_began(self, name: str, since: str, cause: str) -> None:
        logger.warning(
            "Endpoint '%s' is down since %s, and the statement waits for it: %s.", name, since, cause
        )

    def outage_ended(self, name: str, is_back: bool) -> None:
        if is_back:
            logger.info("Endpoint '%s' is back.", name)
