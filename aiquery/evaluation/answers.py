"""Gets every variant's answers, as one table in the order variant, repeat, case."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aiquery.datatypes.reasoning import without_reasoning
from aiquery.evaluation.cases import Cases, nan_as_null, texts, values
from aiquery.evaluation.runner import Runner
from aiquery.evaluation.variants import Variant
from aiquery.functions.results import Invocation
from aiquery.jsontext import to_json

_OUTCOME = pa.schema([field for field in Invocation.type if field.name != "raw"])
_LABELS = pa.schema({"variant": pa.string(), "repeat": pa.int32(), "row_key": pa.string()})
OWN_COLUMNS = {name.lower() for name in ("key", "request", "expected", *_LABELS.names, *_OUTCOME.names)}


class Answers:
    """Making one checks the variants against the data. No call is sent until `fetch`."""

    def __init__(self, runner: Runner, cases: Cases, variants: Mapping[str, Variant], repeats: int) -> None:
        self._runner = runner
        self._cases = cases
        self._variants = variants
        self._repeats = repeats
        self._data = pa.concat_tables([cases.table] * repeats)
        self._labels = {name: runner.spill.table(_LABELS, self._labelled(name)) for name in variants}
        # Variants with the same constants and argument types share a statement.
        self._groups: defaultdict[object, list[str]] = defaultdict(list)
        no_rows = next(runner.spill.batches(cases.table))[:0]
        for name, variant in variants.items():
            if variant.response is None:
                columns = variant.arguments(no_rows, cases.request, self._labels[name]["row_key"][:0])
                self._groups[tuple(variant.constants.items()), columns.schema].append(name)
            else:
                cases.column(variant.response, "response")

    def empty(self) -> pa.Table:
        """The columns that `fetch` will give, for checking the scorers."""
        return self._rows(next(iter(self._variants)), _OUTCOME.empty_table())

    def fetch(self) -> pa.Table:
        spill = self._runner.spill
        outcomes: dict[str, pa.Table] = {}
        for names in self._groups.values():
            tables = spill.tables(_OUTCOME, len(names), self._outcomes_of(names))
            outcomes |= dict(zip(names, tables, strict=True))
        for name, variant in self._variants.items():
            if variant.response is not None:
                answers = spill.batches(self._cases.column(variant.response, "response"))
                outcomes[name] = pa.concat_tables(
                    [spill.table(_OUTCOME, map(_stored_outcomes, answers))] * self._repeats
                )
        return pa.concat_tables(self._rows(name, outcomes[name]) for name in self._variants)

    def _labelled(self, name: str) -> Iterator[pa.RecordBatch]:
        for repeat in range(1, self._repeats + 1):
            for batch in self._runner.spill.batches(self._cases.identities):
                row_keys = [
                    to_json({"key": key, "variant": name, "repeat": repeat}) for key in values(batch[0])
                ]
                yield pa.record_batch([[name] * len(batch), [repeat] * len(batch), row_keys], _LABELS)

    def _outcomes_of(self, names: list[str]) -> Iterator[list[pa.RecordBatch]]:
        """The variants take turns row by row, so that they meet the same load, and a dead endpoint shows at once."""
        variants = [self._variants[name] for name in names]
        for results in self._runner.call(
            "ai_invoke", variants[0].constants, self._interleaved_arguments(names)
        ):
            called = _call_columns(results)
            yield [
                self._with_costs(variant, called.take(np.arange(i, len(called), len(names))))
                for i, variant in enumerate(variants)
            ]

    def _interleaved_arguments(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        start = 0
        for data in self._runner.spill.batches(self._data):
            each = [
                self._variants[name].arguments(
                    data, self._cases.request, self._labels[name]["row_key"].slice(start, len(data))
                )
                for name in names
            ]
            order = np.arange(len(names) * len(data)).reshape(len(names), -1).T.ravel()
            yield pa.concat_batches(each).take(order) if len(each) > 1 else each[0]
            start += len(data)

    def _with_costs(self, variant: Variant, calls: pa.RecordBatch) -> pa.RecordBatch:
        """An answer that was stored before its endpoint had a price gets one by its tokens."""
        target = self._runner.runtime.resolve(variant.endpoint or "")
        tokens = values(calls["input_tokens"]), values(calls["output_tokens"])
        if calls["cost"].null_count == 0 or (
            target.loop_over and variant.tools
        ):  # a tool may have its own price
            return calls
        costs = pa.array(map((target.loop_over or target).price.of_tokens, *tokens), pa.float64())
        return calls.drop_columns("cost").append_column("cost", pc.coalesce(calls["cost"], costs))

    def _rows(self, name: str, outcomes: pa.Table) -> pa.Table:
        cases, count = self._cases, len(outcomes)
        data, labels = self._data[:count], self._labels[name][:count]
        columns = {
            "key": pa.concat_tables([cases.keys] * self._repeats)[0][:count],
            "variant": labels["variant"],
            "repeat": labels["repeat"],
            "request": data[cases.request],
            "expected": nan_as_null(data[cases.expected]) if cases.expected else pa.nulls(count, pa.string()),
            **dict(zip(outcomes.column_names, outcomes.columns, strict=True)),
            "row_key": labels["row_key"],
        }
        taken = {name.lower() for name in data.column_names}
        roles = {"key": cases.key, "request": cases.request, "expected": cases.expected}
        for column in data.column_names:
            if roles.get(column.lower()) != column:
                shown = column
                while shown.lower() in (OWN_COLUMNS if shown == column else taken):
                    shown = f"data_{shown}"
                columns[shown] = data[column]
        # `pa.table` would check the columns, and so read a part of each batch from the disk.
        return functools.reduce(
            lambda rows, item: rows.append_column(*item), columns.items(), data.select([])
        )


def _call_columns(results: pa.StructArray) -> pa.RecordBatch:
    columns = dict(zip(results.type.names, results.flatten(), strict=True))
    columns["status"] = pc.fill_null(columns["status"], "failed")
    not_sent = "The request is NULL, so nothing was sent."
    columns["errorMessage"] = pc.if_else(results.is_null(), not_sent, columns["errorMessage"])
    return pa.record_batch(columns).select(_OUTCOME.names).cast(_OUTCOME)


def _stored_outcomes(answers: pa.RecordBatch) -> pa.RecordBatch:
    columns = {field.name: pa.nulls(len(answers), field.type) for field in _OUTCOME}
    stored = values(texts(answers[0]))
    columns["result"] = pa.array([text and without_reasoning(text) for text in stored], pa.string())
    missing = columns["result"].is_null()
    columns["status"] = pc.if_else(missing, "failed", "completed")
    columns["errorMessage"] = pc.if_else(missing, "The stored answer is NULL.", columns["errorMessage"])
    return pa.record_batch(columns)
