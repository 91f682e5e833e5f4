"""What the child process tells its parent: one JSON object a line."""

import json
import threading
from typing import IO


class Reporter:
    """Sends the progress of a download, and at last the address of the server or an error."""

    def __init__(self, pipe: IO[str]) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()

    def send(self, **message: object) -> None:
        with self._lock:
            print(json.dumps(message), file=self._pipe, flush=True)

    def begin(self, step: str, total: int | None = None) -> None:
        self.send(step=step, total=total)

    def update(self, done: int) -> None:
        self.send(done=done)
