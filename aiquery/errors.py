"""What can go wrong.

AiQueryError
├── SetupError        a mistake in set-up; stops the statement, whatever `failOnError` says
├── RowError          one row has no usable answer; data, or a stop when `failOnError` is true
├── UnavailableError  the endpoint serves nothing for longer than `outage_timeout`
├── BudgetError       `max_calls`, `max_tokens` or `max_cost` is spent
├── CancelledError    Ctrl-C or `ai.cancel()`
└── JournalError      the journal cannot be read or written
"""

import contextlib
import importlib.util
import re
from collections.abc import Iterator


class AiQueryError(Exception):
    """The base of every error that aiquery raises."""


class SetupError(AiQueryError):
    """An unknown endpoint, a bad argument, refused credentials or an address that never answers."""


class RowError(AiQueryError):
    """One row's call failed, or its answer was empty, cut off, refused or wrongly typed."""


class UnavailableError(AiQueryError):
    """The endpoint is down, or its quota is spent for now. The statement stops, and can be resumed later."""


class BudgetError(AiQueryError):
    """The registration's `max_calls`, `max_tokens` or `max_cost` is spent."""


class CancelledError(AiQueryError):
    """The statement was stopped by Ctrl-C or `ai.cancel()`."""


class JournalError(AiQueryError):
    """The journal is damaged, from a newer release, or on a full disk."""


# How a request ends without an answer. These stay inside the package.


class RequestError(RowError):
    """A request failed. Its `status` is None if no reply came."""

    def __init__(
        self,
        message: str,
        status: int | None = None,
        *,
        retry_after: float | None = None,
        timed_out: bool = False,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after
        self.timed_out = timed_out


class TransientError(RequestError):
    """Another attempt may succeed."""


class NotTaken(TransientError):
    """The server did not take the request, so sending it again is safe."""


class OutcomeUnknown(TransientError):
    """The server may have run the request, or may still be running it."""


class Refused(RequestError):
    """The server will not do this request."""


class Unauthorized(SetupError):
    """The server refused the credentials."""

    def __init__(self, message: str, forbidden: str | None = None) -> None:
        super().__init__(message)
        self.forbidden = forbidden
        """What a 403 said. That may be about one row, as from a firewall."""


class Abandoned(Exception):
    """Nobody wants the call any more, so it makes no further request."""


@contextlib.contextmanager
def disk_errors(doing: str, cure: str = "Free space on its disk.") -> Iterator[None]:
    """Report an OSError as a JournalError that says what could not be done."""
    try:
        yield
    except OSError as error:
        raise JournalError(f"Cannot {doing}: {error.strerror or error}. {cure}") from None


def require_extra(extra: str, *modules: str) -> None:
    """Raise a SetupError with the install command unless every module can be imported."""
    for module in modules:
        try:
            found = importlib.util.find_spec(module) is not None
        except ModuleNotFoundError:  # its parent package is missing
            found = False
        if not found:
            raise SetupError(
                f"This needs the '{extra}' extra ({module} is missing). "
                f'In the aiquery checkout, run: pip install ".[{extra}]"'
            )


def excerpt(text: object, length: int = 200) -> str:
    """The start of some text, on one printable line, for a message."""
    start = " ".join(str(text)[: 4 * length].split())
    start = "".join(character if character.isprintable() else "?" for character in start)
    return start if len(start) <= length else start[:length] + "..."


def sentence(text: object) -> str:
    """The text with one full stop at its end, so that another sentence can follow."""
    return str(text).rstrip(".") + "."


def own_error(error: BaseException) -> AiQueryError | None:
    """Our error, if `error` is one or is an engine's report of one. Engines keep only its text.

    >>> own_error(RuntimeError("Python exception in the UDF: BudgetError: max_calls is spent."))
    BudgetError('max_calls is spent.')
    """
    if isinstance(error, AiQueryError):
        return error
    kinds = {kind.__name__: kind for kind in AiQueryError.__subclasses__()} | {"UsageError": SetupError}
    found = re.search(rf"\b({'|'.join(kinds)}): (.+?)(?: SQLSTATE: .*)?$", str(error), re.MULTILINE)
    return kinds[found[1]](found[2]) if found else None
