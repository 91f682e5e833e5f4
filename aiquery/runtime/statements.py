"""Who wants a call: a claim, of a statement, in one of its executions."""

import asyncio
import contextlib
import hashlib
import secrets
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from aiquery.endpoints.target import Target
from aiquery.errors import AiQueryError, SetupError
from aiquery.runtime.journal import GENERATED_RUN_SECONDS
from aiquery.runtime.numbers import NumberStore
from aiquery.runtime.operation import Operation
from aiquery.runtime.recorder import Recorder
from aiquery.runtime.rows import KnownRows, Look
from aiquery.runtime.runs import Run
from aiquery.runtime.samples import Block, Samples
from aiquery.runtime.summary import Summary
from aiquery.udfs import Task

# No engine says when an execution has ended, so we forget one that has been idle for long.
_IDLE_SECONDS = 24 * 3600
_MOST_EXECUTIONS = 10_000
_MOST_FAILED_STATEMENTS = 8
_ENTERING_SECONDS = 0.05


class Statement:
    """A query with its answers and its failures. A result is one statement, however often it is read."""

    def __init__(self, name: str, block: Block, text: str | None, is_pinned: bool = False) -> None:
        self.id = name
        """Its failures are stored under this."""
        self.rows = KnownRows(block.numbers.store.table())
        self.samples = Samples(block, self.rows, text)
        self.earlier_samples: list[Samples] = []
        """From the blocks that it was read in before."""
        self.is_pinned = is_pinned
        """If so it stays in its block, wherever it is read."""
        self.retry_unknown = block.retry_unknown
        self.calls: set[str] = set()
        self.used = time.monotonic()
        self._text = text

    @property
    def block(self) -> Block:
        return self.samples.block

    def move_to(self, block: Block) -> None:
        """It takes along what it has. Its failures are sent again if this resumes it."""
        if self.samples.has_failed or block.run is self.block.run:
            self.id = secrets.token_hex(6)
        self.earlier_samples.insert(0, self.samples)
        self.samples = Samples(block, self.rows, self._text)
        self.retry_unknown = block.retry_unknown


@dataclass(eq=False)
class Execution:
    """One run of a query by the engine."""

    id: str
    block: Block | None = None
    """The `ai.run` that was open when it began, or the one made for it."""
    used: float = 0
    stopped: AiQueryError | None = None
    claims: dict[object, "Claim"] = field(default_factory=dict)
    own: dict[str, Statement] = field(default_factory=dict)
    """The statements that began with it."""
    looks: dict[Statement, Look] = field(default_factory=dict)
    taken_before: dict[Statement, int] = field(default_factory=dict)
    summary: Summary = field(default_factory=Summary)

    def stop(self, error: AiQueryError) -> None:
        """No new request is made for it. Those in flight still finish, and are stored."""
        if self.stopped is None:
            self.stopped = error
            for claim in self.claims.values():
                claim.changed.set()


@dataclass(eq=False)
class Claim:
    """The interest of one written call, or of one stream of its rows, in some jobs."""

    execution: Execution
    statement: Statement
    operation: Operation
    closed: bool = False
    unfinished: int = 0
    unfinished_bytes: int = 0
    waiting: int = 0
    """Unfinished rows that cannot use a slot for now: they wait for a retry, or for their session's turn."""
    targets: set[Target] = field(default_factory=set)
    """Those that its rows have named so far."""
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        # Another execution may move the statement meanwhile.
        self.statement_id, self.samples = self.statement.id, self.statement.samples
        self.run = self.samples.block.run

    @property
    def alive(self) -> bool:
        return not self.closed and self.execution.stopped is None

    def withdraw(self) -> None:
        self.closed = True
        self.execution.claims = {
            owner: claim for owner, claim in self.execution.claims.items() if claim is not self
        }

    @contextlib.contextmanager
    def set_aside(self, rows: int) -> Iterator[None]:
        """Meanwhile there is room to read as many others."""
        self.waiting += rows
        self.changed.set()
        try:
            yield
        finally:
            self.waiting -= rows

    async def until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Wait for the condition, the time limit, or the execution to stop."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.execution.stopped is None and not condition():
                    self.changed.clear()
                    await self.changed.wait()


class Statements:
    def __init__(self, recorder: Recorder, namespace: str | None) -> None:
        self.open_blocks: list[tuple[int, Block]] = []
        """The `ai.run` blocks that are open, each with its thread."""
        self.never_entered: list[str] = []
        """The names of the `ai.run` blocks that were made, and have not been opened."""
        self.numbers = NumberStore()
        self.failed: deque[Statement] = deque(maxlen=_MOST_FAILED_STATEMENTS)
        """The latest outside any named run. Their models' answers go to whoever asks next."""
        self._recorder = recorder
        self.is_shared = namespace is not None
        """Whether other processes, with the same namespace, have other rows of the same executions."""
        self._namespace = namespace or secrets.token_hex()
        self._executions: OrderedDict[str, Execution] = OrderedDict()
        self._results: OrderedDict[str, Statement] = OrderedDict()
        self._runs: weakref.WeakValueDictionary[str, Run] = weakref.WeakValueDictionary()

    @property
    def open_block(self) -> Block | None:
        """The one that new statements join."""
        return next((block for _, block in reversed(self.open_blocks)), None)

    def enter(self, name: str) -> Block:
        """The named run, from its start."""
        run = self._run(name)
        run.generated = False
        return Block(run, self.numbers.table())

    def generate(self, name: str | None = None) -> Block:
        """A run that expires, for statements outside any other."""
        return Block(self._run(f"auto-{name or secrets.token_hex(6)}"), self.numbers.table(), is_named=False)

    def add_result(self, text: str | None, block: Block | None) -> str:
        """Returns the name by which its rows say that they are this result's."""
        self.refuse_without_its_run()
        name = secrets.token_hex(6)
        self._keep(name, Statement(name, block or self.generate(name), text, is_pinned=block is not None))
        return name

    def refuse_without_its_run(self) -> None:
        """The statement after a bare `ai.run(name)` was meant to be in that run."""
        if self.never_entered:
            time.sleep(_ENTERING_SECONDS)  # another thread may be about to enter it
        if names := self.never_entered:
            self.never_entered = []
            raise SetupError(
                f"ai.run({names[-1]!r}) does nothing without `with`, so this statement was not sent. "
                f"Write `with ai.run({names[-1]!r}):`, or ai.sql(query, run={names[-1]!r})."
            )

    def result(self, name: str) -> Statement:
        return self._results[name]

    def claim(self, task: Task, operation: Operation, owner: object) -> Claim:
        execution = self.execution(task.execution)
        statement = self._results.get(task.result or "") or self._own_statement(execution, task)
        if task.result:
            self._keep(task.result, statement)
        if statement not in execution.looks:
            self._begin_look(execution, statement)
        statement.calls.add(operation.call)
        if (owner, statement) not in execution.claims:
            execution.claims[owner, statement] = Claim(execution, statement, operation)
        return execution.claims[owner, statement]

    def execution(self, engine_id: str) -> Execution:
        execution = self._executions.get(engine_id) or self._begin(engine_id)
        execution.used = time.monotonic()
        self._executions.move_to_end(engine_id)
        return execution

    def stop(self, error: Callable[[Execution], AiQueryError], engine_id: str | None = None) -> None:
        """One execution, or all."""
        for execution in self._executions.values() if engine_id is None else [self.execution(engine_id)]:
            execution.stop(error(execution))
            if any(claim.unfinished for claim in execution.claims.values()):
                self.fail(execution)

    def fail(self, execution: Execution) -> None:
        """Its error has reached the engine. A result that it only read again has lost nothing."""
        for statement, taken in execution.taken_before.items():
            if taken != statement.samples.taken or statement.rows.looks == 1:
                statement.samples.give_back()
                if not statement.block.is_named and statement not in self.failed:
                    self.failed.appendleft(statement)

    def latest(self, of: Statement | None = None) -> Execution | None:
        executions = reversed(self._executions.values())
        return next((execution for execution in executions if of is None or of in execution.looks), None)

    def _run(self, name: str) -> Run:
        return self._runs.setdefault(name, Run(name, True, self._recorder, not self.is_shared))

    def _own_statement(self, execution: Execution, task: Task) -> Statement:
        if task.query not in execution.own:
            execution.block = execution.block or self.generate(execution.id)
            execution.own[task.query] = Statement(execution.id + task.query, execution.block, task.text)
        return execution.own[task.query]

    def _begin_look(self, execution: Execution, statement: Statement) -> None:
        block = execution.block
        if block and block.is_named and block is not statement.block and not statement.is_pinned:
            statement.move_to(block)
        samples = statement.samples
        # If it fails again, it gives its samples back again.
        execution.taken_before[statement] = -1 if samples.has_failed else samples.taken
        execution.looks[statement] = Look(statement.rows)
        samples.keep()
        if statement in self.failed:
            self.failed.remove(statement)

    def _begin(self, engine_id: str) -> Execution:
        self._forget_old()
        identifier = hashlib.blake2b(f"{self._namespace} {engine_id}".encode(), digest_size=6).hexdigest()
        execution = self._executions[engine_id] = Execution(identifier, self.open_block)
        try:
            self.refuse_without_its_run()
        except SetupError as error:
            execution.stop(error)
        return execution

    def _keep(self, name: str, statement: Statement) -> None:
        """For as long as the journal keeps the answers of a run without a name."""
        self._results[name] = statement
        self._results.move_to_end(name)
        statement.used = time.monotonic()
        while statement.used - next(iter(self._results.values())).used > GENERATED_RUN_SECONDS:
            self._results.popitem(last=False)

    def _forget_old(self) -> None:
        for _ in range(len(self._executions)):
            engine_id, oldest = next(iter(self._executions.items()))
            if any(claim.unfinished for claim in oldest.claims.values()):
                self._executions.move_to_end(engine_id)
            elif len(self._executions) >= _MOST_EXECUTIONS or time.monotonic() - oldest.used > _IDLE_SECONDS:
                del self._executions[engine_id]
            else:
                return
