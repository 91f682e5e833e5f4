"""An evaluation's way to the runtime and the engine: Arrow goes in, and Arrow comes back."""

import contextlib
import json
import re
import secrets
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from aiquery.errors import AiQueryError, SetupError, own_error
from aiquery.evaluation.cases import is_answered
from aiquery.evaluation.store import ROWS_A_BATCH, Store
from aiquery.planner import running
from aiquery.planner.session import Session as PlannerSession
from aiquery.runtime.operation import Operation
from aiquery.runtime.samples import Block
from aiquery.udfs import Task, Usage

if TYPE_CHECKING:
    from aiquery.registration import Registration

_POSITION = "__aiquery_position"
# Calls start this far ahead of the rows that wait, so that a slow one does not leave slots empty.
_ROWS_AHEAD = 2 * ROWS_A_BATCH


class Session:
    """All calls of an evaluation are in one run, so that one name resumes the answers and the verdicts."""

    def __init__(self, ai: "Registration", run: str | None) -> None:
        self.ai = ai
        self._on_duckdb = ai.engine_kind == "duckdb"
        self.on_executors = ai.settings.placement == "executors"
        # Beside the journal, since the folder for temporary files may be in memory.
        self.store = Store(None if self.on_executors else ai.settings.state_dir)
        self._has_called = False
        statements = ai.runtime.statements
        around = statements.open_block
        self._named = around.run.name if run is None and around else run
        self._generated = None if self._named is not None else ai.runtime.loop.call(statements.generate)
        self.run = self._generated.run.name if self._generated and not self.on_executors else self._named

    @property
    def _block(self) -> Block | None:
        return self._generated or self.ai.runtime.statements.open_block

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._named is not None:
                stack.enter_context(self.ai.run(self._named))
            try:
                yield
            except BaseException as error:
                raised = own_error(error) or error
                if self._has_called and self.run and self.run not in str(raised):
                    raised.add_note(f"The answers so far are kept: to resume, pass run={self.run!r}.")
                if raised is error:
                    raise
                raise raised from None

    def native(self, table: pa.Table) -> Any:
        connection = self.ai.connection
        if self._on_duckdb:
            return connection.from_arrow(table)
        from pyspark.sql.pandas.types import from_arrow_schema

        # Spark Connect does not read an empty table's schema.
        return connection.createDataFrame(table, None if len(table) else from_arrow_schema(table.schema))

    def check(self, function: str, constants: Mapping[str, Any], columns: Sequence[str]) -> Operation:
        """Raise what the call's set-up would, without calling."""
        return self.ai.runtime.operation(Usage(function, json.dumps(constants), tuple(columns)))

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
        runtime = self.ai.runtime
        result = runtime.loop.call(runtime.statements.add_result, None, self._block)
        runtime.statements.result(result).retry_unknown = True  # an evaluation repeats its questions anyway
        task = Task(f"evaluation {result}", result, reading="once")
        waiting: deque[list[bytes | None]] = deque()
        usage, sent, received = None, 0, 0
        try:
            for batch in batches:
                if usage is None:
                    # The order of the arguments is a part of a call's key.
                    order = runtime.signatures[function].parameters
                    columns = tuple(p.name for p in order if p.name in batch.column_names)
                    usage = Usage(function, json.dumps(constants), columns)
                    runtime.bind(usage)
                sent += len(batch)
                waiting.append(runtime.submit(usage, task, batch.select(usage.columns), False))
                while sent - received - len(waiting[0]) >= _ROWS_AHEAD:
                    received += len(waiting[0])
                    yield runtime.collect(usage, task.execution, waiting.popleft())
            while usage and waiting:
                yield runtime.collect(usage, task.execution, waiting.popleft())
        except BaseException:
            stopped = AiQueryError("The evaluation has stopped.")
            runtime.loop.post(lambda: runtime.statements.stop(lambda _: stopped, task.execution))
            raise

    def _call_on_executors(
        self, function: str, constants: dict[str, Any], batches: Iterable[pa.RecordBatch]
    ) -> Iterator[pa.Array]:
        listed = list(batches)
        table = pa.Table.from_batches(listed)
        # A Column, because on Spark Connect a function in SQL text has one fixed type.
        frame = self.native(_numbered(table))
        engine: Any = self.ai.engine
        column = engine.column(function, constants | {name: frame[name] for name in table.column_names})
        results = frame.select(_POSITION, column.alias("result")).toArrow().sort_by(_POSITION)["result"]
        for batch in listed:
            yield results[: len(batch)].combine_chunks()
            results = results[len(batch) :]

    def answered(self, rows: pa.Table) -> Iterator[pa.RecordBatch]:
        """The rows that have an answer."""
        for batch in self.store.batches(rows):
            completed = is_answered(batch)
            if completed.true_count:
                yield batch.filter(completed) if completed.false_count else batch

    def select(self, rows: pa.Table, expression: str) -> pa.ChunkedArray:
        """A SQL expression's value for each row that has an answer. A window function sees all of those."""
        connection, view = self.ai.connection, f"aiquery_evaluation_{secrets.token_hex(6)}"
        if self._on_duckdb:
            connection.register(view, _numbered(rows))
        else:
            self.native(_numbered(_mentioned(rows, expression))).createOrReplaceTempView(view)
        query = f"SELECT {_POSITION}, ({expression}\n) AS __result FROM {view} WHERE status = 'completed'"
        try:
            selected = running.result(PlannerSession(self.ai, {}, self._block), query, None)
            result = selected.to_arrow_table() if self._on_duckdb else selected.toArrow()
        except BaseException:
            with contextlib.suppress(Exception):  # a failed transaction refuses this too
                self._drop(view)
            raise
        self._drop(view)
        result = result.sort_by(_POSITION)
        answered = self.store.compute(rows.select(["status"]), is_answered) if len(rows) else []
        if not np.array_equal(result[_POSITION], np.flatnonzero(answered)):
            raise SetupError("A SQL scorer must give one value for each row.")
        return result.column(1)

    def _drop(self, view: str) -> None:
        connection = self.ai.connection
        connection.unregister(view) if self._on_duckdb else connection.catalog.dropTempView(view)


def _mentioned(rows: pa.Table, expression: str) -> pa.Table:
    """The columns that the expression may use, since Spark copies all that it is given into memory."""
    text = expression.lower().replace("``", "`")
    if re.search(r"[(,.]\s*\*", re.sub(r"count\(\*", "", text)):
        return rows
    return rows.select([name for name in rows.column_names if name == "status" or name.lower() in text])


def _numbered(table: pa.Table) -> pa.Table:
    return table.append_column(_POSITION, pa.array(np.arange(len(table))))
