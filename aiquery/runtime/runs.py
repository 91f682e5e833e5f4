"""A run: answers that can be reused. An error that stops a statement says how to resume it."""

import contextlib
import re
from dataclasses import dataclass, field

from aiquery.errors import AiQueryError, JournalError, SetupError
from aiquery.runtime.recorder import Recorder
from aiquery.settings import Settings

# Where one of our messages goes on from its cause to its cure.
_CURE = re.compile(
    r"(?<=\.) (?=(?:Raise|Register|Run the query|Shorten|Name|Reply|Free|Set|Check|If it|If running) )"
)


@dataclass(eq=False)
class Run:
    """While it is held, no other process may send its calls."""

    name: str
    generated: bool
    recorder: Recorder = field(repr=False)
    exclusive: bool = field(repr=False)
    reused: int = 0
    """Answers that earlier statements had stored."""
    has_answers: bool = field(default=False, repr=False)
    """Whether this process has stored or reused any."""
    id: int = field(default=0, repr=False)
    salt: bytes = field(default=b"", repr=False)
    _holders: int = field(default=0, repr=False)

    def report(self) -> str:
        return f"Run '{self.name}' reused {self.reused:,} stored answers."

    def hold(self) -> None:
        if not self._holders:
            self.id, self.salt = self.recorder.journal.open_run(self.name, self.generated, self.exclusive)
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            with contextlib.suppress(JournalError):  # then it stays ours until this process ends
                self.recorder.journal.release_run(self.id)


def advised(error: AiQueryError, run: Run, settings: Settings, cure: str = "") -> AiQueryError:
    """The error, with the run to resume ahead of any other advice, which alone would pay for every answer again."""
    cause, *cures = _CURE.split(str(error), maxsplit=1)
    parts = [cause, *cures, cure]
    if settings.placement != "executors" and (run.has_answers or not isinstance(error, SetupError)):
        parts.insert(
            1,
            f"The answers so far are kept: to resume, use ai.run({run.name!r}) or `aiquery sql --run`"
            + (", also for the following." if cures or cure else "."),
        )
    return type(error)(" ".join(filter(None, parts)))
