"""`ai.run`: the block whose statements are in a named run."""

import threading
from collections.abc import Callable

from aiquery import forks
from aiquery.errors import SetupError
from aiquery.runtime.runs import Run
from aiquery.runtime.runtime import Runtime
from aiquery.runtime.samples import Block
from aiquery.settings import ONLY_ON_THE_DRIVER

_LONGEST_NAME = 200
_lock = threading.Lock()


def _unlock() -> None:
    global _lock
    _lock = threading.Lock()


forks.in_child(_unlock)


class RunBlock:
    """What `ai.run` returns. `at_its_edges` is called when it opens, and when it ends."""

    def __init__(
        self, runtime: Runtime, name: str, retry_unknown: bool, at_its_edges: Callable[[], None]
    ) -> None:
        if runtime.settings.placement == "executors":
            raise SetupError(
                f'A named run cannot hold with placement="executors". Write the results to a table, and send only '
                f"the rows that it lacks. Or: {ONLY_ON_THE_DRIVER}"
            )
        if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= _LONGEST_NAME):
            raise SetupError(f"A run's name must be 1 to {_LONGEST_NAME} printable characters on one line.")
        self._runtime, self._name, self._retry_unknown = runtime, name, retry_unknown
        self._at_its_edges = at_its_edges
        self._opened: list[tuple[int, Block]] = []
        runtime.statements.never_entered.append(name)

    def __enter__(self) -> Run:
        statements, thread = self._runtime.statements, threading.get_ident()
        with _lock:
            statements.never_entered = [name for name in statements.never_entered if name != self._name]
            for its_thread, other in statements.open_blocks:
                if other.run.name != self._name and its_thread != thread:
                    raise SetupError(
                        f"Another thread is inside the run '{other.run.name}'. A registration has one run at a time."
                    )
            block = self._runtime.loop.call(self._enter)
            self._opened.append((thread, block))
            statements.open_blocks.append((thread, block))
            self._at_its_edges()
        return block.run

    def __exit__(self, *exception: object) -> None:
        open_blocks, opened = self._runtime.statements.open_blocks, self._opened.pop()
        with _lock:
            open_blocks.pop(max(index for index, other in enumerate(open_blocks) if other == opened))
            self._at_its_edges()
        run = opened[1].run
        self._runtime.loop.post(run.release)
        if run.reused:
            self._runtime.services.progress.say(run.report())

    def __repr__(self) -> str:
        return f"<the run {self._name!r}, to be used as `with ai.run({self._name!r}):`>"

    def _enter(self) -> Block:
        """A block within another of the same run goes on with that one. Any other starts the run from its start."""
        statements = self._runtime.statements
        around = next((block for _, block in statements.open_blocks if block.run.name == self._name), None)
        block = around or statements.enter(self._name)
        block.run.hold()
        block.run.reused = block.run.reused if around else 0
        block.retry_unknown |= self._retry_unknown
        return block
