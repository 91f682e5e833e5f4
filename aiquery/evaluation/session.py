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
from aiquery.planner.statement import in_run
from aiquery.planner.syntax import Source, Unsure
from aiquery.udfs import Rows, Usage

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
        around = statements.current_run
        self._named = around.name if run is None and around else run
        self.run = self._named
        if self.run is None and not self.on_executors:
            self.run = ai.runtime.loop.call(statements.generate).name

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        around = self.ai.runtime.statements.current_run
        with contextlib.ExitStack() as stack:
            if self._named is not None and not (around and around.name == self._named):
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

    def check(self, function: str, constants: Mapping[str, Any], columns: Sequence[str]) -> None:
        """Raise what the call's set-up would, without calling."""
        self.ai.runtime.plan(Usage(function, json.dumps(constants), tuple(columns)))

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
        runtime, statement = self.ai.runtime, f"evaluation {secrets.token_hex()}"
        waiting: deque[list[bytes | None]] = deque()
        usage, sent, received = None, 0, 0
        try:
            for batch in batches:
                if usage is None:
                    # The order of the arguments is a part of a call's key.
                    order = runtime.signatures[function].parameters
                    columns = tuple(p.name for p in order if p.name in batch.column_names)
                    usage = Usage(function, json.dumps(constants | {"_run": self.run}), columns)
                    runtime.bind(usage)
                rows = Rows(range(sent, sent := sent + len(batch)))
                waiting.append(runtime.submit(usage, statement, batch.select(usage.columns), rows))
                while sent - received - len(waiting[0]) >= _ROWS_AHEAD:
                    received += len(waiting[0])
                    yield runtime.collect(usage, statement, waiting.popleft())
            while usage and waiting:
                yield runtime.collect(usage, statement, waiting.popleft())
        except BaseException:
            stopped = AiQueryError("The evaluation has stopped.")
            runtime.loop.post(lambda: runtime.statements.stop(lambda _: stopped, statement))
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
            selected = self.ai.sql(self._in_run(query))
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

    def _in_run(self, query: str) -> str:
        """`ai.sql` keeps calls in the `ai.run` around it, but a generated run has no such block."""
        prefix, dialect = self.ai.settings.prefix, "duckdb" if self._on_duckdb else "databricks"
        if self.run and not self._named:
            with contextlib.suppress(Unsure):
                names = [(prefix + name).lower() for name in self.ai.runtime.signatures]
                return in_run(Source(query, dialect), names, self.run).text
        return query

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
