"""A run: answers that can be reused."""

import contextlib
from dataclasses import dataclass, field

from aiquery.errors import JournalError
from aiquery.runtime.recorder import Recorder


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
