"""An evaluation's way to the runtime and the engine: Arrow goes in, and Arrow comes back."""

import contextlib
import itertools
import json
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from aiquery.errors import SetupError, own_error
from aiquery.evaluation.cases import is_answered
from aiquery.evaluation.spill import Spill
from aiquery.runtime.operation import Operation
from aiquery.runtime.runtime import Runtime
from aiquery.runtime.samples import Block
from aiquery.runtime.stream import with_answers
from aiquery.udfs import Engine, Task, Usage

_POSITION = "__aiquery_position"


class Runner:
    """All calls of an evaluation are in one run, so that one name resumes the answers and the verdicts."""

    def __init__(
        self,
        runtime: Runtime,
        engine: Engine,
        run: str | None,
        open_run: Callable[[str], contextlib.AbstractContextManager[object]],
        planned: Callable[[Runtime, Engine, str, None, Block | None], Any],
    ) -> None:
        """`open_run` is `ai.run`, and `planned` gives the planner's result for a query."""
        self.runtime, self.engine = runtime, engine
        self._open_run, self._planned = open_run, planned
        self.on_executors = runtime.settings.placement == "executors"
        # Beside the journal, since the folder for temporary files may be in memory.
        self.spill = Spill(None if self.on_executors else runtime.settings.state_dir)
        self._has_called = False
        statements = runtime.statements
        around = statements.open_block
        self._named = around.run.name if run is None and around else run
        self._generated = None if self._named is not None else runtime.loop.call(statements.generate)
        self.run = self._generated.run.name if self._generated and not self.on_executors else self._named

    @property
    def _block(self) -> Block | None:
        return self._generated or self.runtime.statements.open_block

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._named is not None:
                stack.enter_context(self._open_run(self._named))
            try:
                yield
            except BaseException as error:
                raised = own_error(error) or error
                if self._has_called and self.run and self.run not in str(raised):
                    raised.add_note(f"The answers so far are kept: to resume, pass run={self.run!r}.")
                if raised is error:
                    raise
                raise raised from None
            self.runtime.sum_up()

    def check(self, function: str, constants: Mapping[str, Any], columns: Sequence[str]) -> Operation:
        """Raise what the call's set-up would, without calling."""
        return self.runtime.operation(Usage(function, json.dumps(constants), tuple(columns)))

    def call(
        self, function: str, constants: Mapping[str, str], batches: Iterable[pa.RecordBatch]
    ) -> Iterator[pa.Array]:
        """A SQL function's results for each batch of its arguments, in one statement, with failures as data."""
        self._has_called = True
        calling = self._call_on_executors if self.on_executors else self._call_here
        return calling(function, {**constants, "failOnError": False}, batches)

    def _call_here(
        self, function: str, constants: dict[str, Any], batches: Iterable[pa.RecordBatch]
    ) -> Iterator[pa.Array]:
        runtime = self.runtime
        result = runtime.loop.call(runtime.statements.add_result, None, self._block)
        runtime.statements.result(result).retry_unknown = True  # an evaluation repeats its questions anyway
        batches = iter(batches)
        if (first := next(batches, None)) is None:
            return
        # The order of the arguments is a part of a call's key.
        order = [parameter.name for parameter in runtime.signatures[function].parameters]
        columns = tuple(name for name in order if name in first.column_names)
        usage = Usage(function, json.dumps(constants), columns)
        runtime.bind(usage)  # which notes the caller's span
        stream = runtime.open_stream(usage, Task(f"evaluation {result}", result, reading="once"))
        arguments = (batch.select(columns) for batch in itertools.chain([first], batches))
        for _, answers in with_answers(stream, arguments, whole=True):
            yield answers

    def _call_on_executors(
        self, function: str, constants: dict[str, Any], batches: Iterable[pa.RecordBatch]
    ) -> Iterator[pa.Array]:
        listed = list(batches)
        table = pa.Table.from_batches(listed)
        # A Column, because on Spark Connect a function in SQL text has one fixed type.
        frame = self.engine.from_arrow(_numbered(table))
        column = self.engine.column(function, constants | {name: frame[name] for name in table.column_names})
        results = self.engine.to_arrow(frame.select(_POSITION, column.alias("result"))).sort_by(_POSITION)[1]
        for batch in listed:
            yield results[: len(batch)].combine_chunks()
            results = results[len(batch) :]

    def answered(self, rows: pa.Table) -> Iterator[pa.RecordBatch]:
        """The rows that have an answer."""
        for batch in self.spill.batches(rows):
            completed = is_answered(batch)
            if completed.true_count:
                yield batch.filter(completed) if completed.false_count else batch

    def select(self, rows: pa.Table, expression: str) -> pa.ChunkedArray:
        """A SQL expression's value for each row that has an answer. A window function sees all of those."""
        view, numbered = f"aiquery_evaluation_{secrets.token_hex(6)}", _numbered(rows)
        query = f"SELECT {_POSITION}, ({expression}\n) AS __result FROM {view} WHERE status = 'completed'"
        with self.engine.temporary_view(view, numbered, _columns_used(numbered.column_names, expression)):
            selected = self._planned(self.runtime, self.engine, query, None, self._block)
            result = self.engine.to_arrow(selected).sort_by(_POSITION)
        answered = self.spill.compute(rows.select(["status"]), is_answered) if len(rows) else []
        if not np.array_equal(result[_POSITION], np.flatnonzero(answered)):
            raise SetupError("A SQL scorer must give one value for each row.")
        return result.column(1)


def _columns_used(names: list[str], expression: str) -> list[str]:
    """The columns that the query for this expression may read. With a `*`, that is all of them."""
    text = expression.lower().replace("``", "`")
    if re.search(r"[(,.]\s*\*", re.sub(r"count\(\*", "", text)):
        return names
    return [name for name in names if name in ("status", _POSITION) or name.lower() in text]


def _numbered(table: pa.Table) -> pa.Table:
    return table.append_column(_POSITION, pa.array(np.arange(len(table))))
