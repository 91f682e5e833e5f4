"""Who wants a call: a claim, within a statement, within a run."""

import asyncio
import contextlib
import hashlib
import secrets
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from aiquery.endpoints.target import Target
from aiquery.errors import AiQueryError, JournalError
from aiquery.runtime.plan import Plan
from aiquery.runtime.recorder import Recorder
from aiquery.runtime.slots import Slots

# No engine says when a statement has ended, so we forget one that has been idle for long.
_IDLE_SECONDS = 24 * 3600
_MOST_STATEMENTS = 10_000


@dataclass(eq=False)
class Run:
    """Answers that can be reused. While it is held, no other process may send its calls."""

    name: str
    generated: bool
    recorder: Recorder = field(repr=False)
    exclusive: bool = field(repr=False)
    reused: int = 0
    """Answers that earlier statements had stored."""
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


@dataclass(eq=False)
class Statement:
    id: str
    run: Run
    used: float = 0
    stopped: AiQueryError | None = None
    claims: dict[object, "Claim"] = field(default_factory=dict)

    def stop(self, error: AiQueryError) -> None:
        """No new request is made for it. Those in flight still finish, and are stored."""
        if self.stopped is None:
            self.stopped = error
            for claim in self.claims.values():
                claim.changed.set()


@dataclass(eq=False)
class Claim:
    """The interest of one written call, or of one stream of its rows, in some jobs."""

    statement: Statement
    plan: Plan
    run: Run
    closed: bool = False
    unfinished: int = 0
    unfinished_bytes: int = 0
    behind_in_session: int = 0
    """Unfinished rows that cannot take a slot yet."""
    targets: set[Target] = field(default_factory=set)
    """Those that its rows have named so far."""
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def alive(self) -> bool:
        return not self.closed and self.statement.stopped is None

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Wait for the condition, the time limit, or the statement to stop."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.statement.stopped is None and not condition():
                    self.changed.clear()
                    await self.changed.wait()


class Statements:
    def __init__(self, recorder: Recorder, slots: Slots, namespace: str, exclusive: bool) -> None:
        self.open_runs: list[tuple[int, Run]] = []
        """The `ai.run` blocks that are open, each with its thread."""
        self._recorder = recorder
        self._slots = slots
        self._namespace = namespace
        self._exclusive = exclusive
        self._statements: OrderedDict[str, Statement] = OrderedDict()
        self._runs: dict[str, Run] = {}

    @property
    def current_run(self) -> Run | None:
        """The named run that new statements join."""
        return next((run for _, run in reversed(self.open_runs)), None)

    def claim(self, engine_id: str, plan: Plan, owner: object) -> Claim:
        statement = self._statement(engine_id)
        if owner not in statement.claims:
            run = statement.run if plan.run is None else self._runs.get(plan.run) or self.named(plan.run)
            statement.claims[owner] = Claim(statement, plan, run)
        return statement.claims[owner]

    def touch(self, statement: Statement) -> None:
        statement.used = time.monotonic()

    def named(self, name: str) -> Run:
        run = self._runs.setdefault(name, Run(name, False, self._recorder, self._exclusive))
        run.generated = False
        return run

    def generate(self) -> Run:
        """A run for several statements, which expires like that of a single one."""
        name = f"auto-{secrets.token_hex(6)}"
        return self._runs.setdefault(name, Run(name, True, self._recorder, self._exclusive))

    def stop(self, error: Callable[[Statement], AiQueryError], engine_id: str | None = None) -> None:
        """One statement, or all."""
        for statement in self._statements.values() if engine_id is None else [self._statement(engine_id)]:
            statement.stop(error(statement))

    def latest(self) -> Statement | None:
        return next(reversed(self._statements.values()), None)

    def _statement(self, engine_id: str) -> Statement:
        statement = self._statements.get(engine_id) or self._begin(engine_id)
        self.touch(statement)
        self._statements.move_to_end(engine_id)
        return statement

    def _begin(self, engine_id: str) -> Statement:
        self._forget_old()
        identifier = hashlib.blake2b(f"{self._namespace} {engine_id}".encode(), digest_size=6).hexdigest()
        run = self.current_run
        if run is None:
            run = Run(f"auto-{identifier}", True, self._recorder, self._exclusive)
            self._runs[run.name] = run
        statement = self._statements[engine_id] = Statement(identifier, run)
        return statement

    def _forget_old(self) -> None:
        for _ in range(len(self._statements)):
            engine_id, oldest = next(iter(self._statements.items()))
            if any(claim.unfinished for claim in oldest.claims.values()):
                self._statements.move_to_end(engine_id)
            elif len(self._statements) >= _MOST_STATEMENTS or time.monotonic() - oldest.used > _IDLE_SECONDS:
                del self._statements[engine_id]
                self._slots.forget(oldest.id)
                if oldest.run.generated:
                    self._runs.pop(oldest.run.name, None)
            else:
                return
