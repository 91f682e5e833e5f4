"""A stand-in for the runtime, which counts the calls that it is asked for and answers NULL."""

import dataclasses
from collections.abc import Mapping, Sequence

import pyarrow as pa

from aiquery.jsontext import to_json
from aiquery.planner.estimate.bounds import EVERY_ROW, LEFT_OUT
from aiquery.runtime.journal import ANSWER
from aiquery.runtime.keys import keyed
from aiquery.runtime.operation import Call, Operation
from aiquery.runtime.rows import Batch, Look
from aiquery.runtime.runtime import Runtime
from aiquery.runtime.statements import Claim, Execution, Statement
from aiquery.udfs import Binding, Signature, Task, Usage

PREFIX = "__rehearsed_"

_BYTES_A_TOKEN = 4
_ROWS_AN_EXCHANGE = 8192
_NOT_READ_BY_A_MODEL = ("rowKey", "files", "sessionId", "actor")


class CallCounter:
    """Implements `udfs.Host`, for the functions named, under `PREFIX`."""

    def __init__(self, runtime: Runtime, functions: set[str], text: str | None) -> None:
        self.signatures: Mapping[str, Signature] = {
            PREFIX + name: dataclasses.replace(runtime.signatures[name], name=PREFIX + name)
            for name in functions
        }
        self.calls = self.reused = 0
        self.input_tokens = 0.0
        self.cost = 0.0
        self.unpriced: set[str] = set()
        self._runtime = runtime
        self._text = text
        self._execution = Execution("rehearsal")

    def bind(self, usage: Usage) -> Binding:
        operation = self._operation(usage)
        per_row = operation.per_row or operation.mark == EVERY_ROW
        return Binding(operation.result.type, per_row, operation.call + (operation.mark or ""))

    def submit(self, usage: Usage, task: Task, rows: pa.RecordBatch, last: bool) -> list[bytes | None]:
        operation = self._operation(usage)
        if operation.mark != LEFT_OUT:
            operation = dataclasses.replace(operation, per_row=self.bind(usage).per_row)
            self._runtime.loop.call(self._count, operation, self._runtime.batch(operation, task, rows, last))
        return [None] * len(rows)

    def collect(self, usage: Usage, execution: str, tickets: Sequence[bytes | None]) -> pa.Array:
        return pa.nulls(len(tickets), self.bind(usage).result_type)

    def open_stream(self, usage: Usage, task: Task) -> "_Stream":
        return _Stream(self, usage, task)

    def cancel(self, execution: str | None = None) -> None:
        """Nothing is under way."""

    def _operation(self, usage: Usage) -> Operation:
        return self._runtime.operation(
            dataclasses.replace(usage, function=usage.function.removeprefix(PREFIX))
        )

    def _count(self, operation: Operation, batch: Batch) -> None:
        statement = self._statement(operation.mark or "")
        if batch.task.doubt:  # `ai.sql` would tell these rows apart
            if batch.task.doubt == "copy":
                return
            batch = batch._replace(task=dataclasses.replace(batch.task, doubt=None))
        rows = keyed(Claim(self._execution, statement, operation), batch)
        counted, run = statement.rows.numbers, statement.block.run
        counted.store.count_rows(len(rows.keys))
        new = {
            key: call
            for key, call in zip(rows.keys, rows.calls, strict=True)
            if not counted.next(key + b" counted")
        }
        entries = self._runtime.services.recorder.read(run.id, list(new)) if statement.block.is_named else {}
        for key, call in new.items():
            if ANSWER in entries.get(key, ()):
                self.reused += 1
            else:
                self._add(call)

    def _statement(self, mark: str) -> Statement:
        if mark not in self._execution.own:
            statements = self._runtime.statements
            block = statements.open_block.rehearsal() if statements.open_block else statements.generate()
            statement = self._execution.own[mark] = Statement("rehearsal", block, self._text)
            self._execution.looks[statement] = Look(statement.rows)
        return self._execution.own[mark]

    def _add(self, call: Call) -> None:
        values = (value for name, value in call.row.items() if name not in _NOT_READ_BY_A_MODEL)
        tokens = sum(len(v.encode() if isinstance(v, str) else to_json(v)) for v in values) / _BYTES_A_TOKEN
        price = (call.target.loop_over or call.target).price.rates(round(tokens)).input
        self.calls += 1
        self.input_tokens += tokens
        self.cost += tokens * (price or 0) / 1e6
        if price is None:
            self.unpriced.add(call.target.name)


@dataclasses.dataclass
class _Stream:
    counter: CallCounter
    usage: Usage
    task: Task

    def exchange(self, rows: pa.RecordBatch | None, last: bool) -> tuple[pa.Array, int]:
        if rows is not None:
            self.counter.submit(self.usage, self.task, rows, last)
        return self.counter.collect(self.usage, "", [None] * len(rows or ())), _ROWS_AN_EXCHANGE

    def close(self) -> None:
        """Nothing is under way."""
