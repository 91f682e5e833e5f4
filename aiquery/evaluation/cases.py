"""Reads the table to evaluate on, once. Each of its rows is a case."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aiquery.errors import SetupError, excerpt
from aiquery.evaluation.spill import Spill
from aiquery.jsontext import to_json
from aiquery.runtime.numbers import NumberStore
from aiquery.udfs import Engine, read_batches

_OCCURRENCE = pa.schema({"occurrence": pa.int64()})
_KEY_ADVICE = "Pass as `key` a column that tells every row apart."


class Cases:
    """The data, checked, with the names of its request, expected and key columns."""

    def __init__(
        self, spill: Spill, table: pa.Table, request: str, expected: str | None, key: str | None
    ) -> None:
        names = table.column_names
        if twice := repeated([name.lower() for name in names]):
            raise SetupError(f"The data has two columns named '{excerpt(twice[0])}'. Rename one.")
        if not len(table):
            raise SetupError("The data has no rows, so there is nothing to evaluate.")
        _check_types(table)

        def chosen(name: str | None, usual: str, purpose: str) -> str | None:
            if name is None and usual not in map(str.lower, names):
                return None
            return column_name(names, usual if name is None else name, purpose)

        self.table = table
        self.request = column_name(names, request, "request")
        self.expected = chosen(expected, "answer", "expected")
        self.key = chosen(key, "id", "key")
        self.keys = table.select([self.key]) if self.key else pa.table({"key": np.arange(1, len(table) + 1)})
        self.identities = (
            _checked_keys(spill, self.keys)
            if self.key
            else spill.table(_OCCURRENCE, _occurrences(spill, table.select([self.request])))
        )
        """For a call's rowKey: the key, or else a count among equal requests, so that the rows may be reordered."""

    def column(self, name: str, purpose: str) -> pa.Table:
        return self.table.select([column_name(self.table.column_names, name, purpose)])


def _check_types(table: pa.Table) -> None:
    """Refuse now a type that Arrow cannot filter, or scoring would fail once the calls are paid for."""
    for name, column in zip(table.column_names, table[:1].columns, strict=True):
        try:
            column.take([0])
        except pa.ArrowNotImplementedError:
            raise SetupError(
                f"Arrow cannot pick rows of '{excerpt(name)}', whose type is {excerpt(column.type)}. "
                "Cast that column, or leave it out."
            ) from None


def _checked_keys(spill: Spill, keys: pa.Table) -> pa.Table:
    name = keys.column_names[0]
    if nulls := keys[0].null_count:
        raise SetupError(f"The key '{name}' is NULL in {nulls:,} of the rows. {_KEY_ADVICE}")
    with counter() as count:
        for batch in spill.batches(keys):
            listed = values(batch[0])
            for key, earlier in zip(listed, count(listed), strict=True):
                if earlier:
                    shown = excerpt(to_json(key).decode())
                    raise SetupError(f"The key '{name}' is {shown} in several rows. {_KEY_ADVICE}")
    return keys


def _occurrences(spill: Spill, requests: pa.Table) -> Iterator[pa.RecordBatch]:
    with counter() as count:
        for batch in spill.batches(requests):
            yield pa.record_batch([np.add(count(values(batch[0])), 1)], _OCCURRENCE)


@contextlib.contextmanager
def counter() -> Iterator[Callable[[Iterable[Any]], list[int]]]:
    """A function that tells, for each value, how many equal ones it has seen before. It counts on disk."""

    def count(given: Iterable[Any]) -> list[int]:
        earlier = [seen.next(hashlib.sha256(to_json(value)).digest()) for value in given]
        numbers.count_rows(len(earlier))
        return earlier

    with contextlib.closing(NumberStore()) as numbers:
        seen = numbers.table()
        yield count


def column_name(names: Sequence[str], wanted: str, purpose: str) -> str:
    """The column's own spelling. As in SQL, letter case does not matter."""
    for name in names:
        if isinstance(wanted, str) and name.lower() == wanted.lower():
            return name
    raise SetupError(
        f"There is no column '{excerpt(wanted)}' for {purpose}. The columns are: {excerpt(', '.join(names), 600)}."
    )


def repeated(items: Sequence[Any]) -> list[Any]:
    return [item for item, count in Counter(items).items() if count > 1]


def retyped(kind: pa.DataType, old: pa.DataType, new: pa.DataType) -> pa.DataType:
    """The type, with `new` in place of `old` at any depth."""

    def inner(field: pa.Field) -> pa.Field:
        return field.with_type(retyped(field.type, old, new))

    if pa.types.is_struct(kind):
        return pa.struct(list(map(inner, kind)))
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field))
    if pa.types.is_list(kind):
        return pa.list_(inner(kind.value_field))
    if pa.types.is_large_list(kind):
        return pa.large_list(inner(kind.value_field))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(inner(kind.value_field), kind.list_size)
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, retyped(kind.value_type, old, new), kind.ordered)
    return new if kind == old else kind


def values(column: Any) -> list[Any]:
    found: list[Any] = column.to_pylist(maps_as_pydicts="lossy")
    return found


def nan_as_null(column: Any) -> Any:
    """NaN is how a column of floats often says that a value is missing."""
    return pc.if_else(pc.is_nan(column), None, column) if pa.types.is_floating(column.type) else column


def is_answered(rows: pa.RecordBatch) -> pa.BooleanArray:
    return pc.equal(rows["status"], "completed")


def texts(column: Any) -> pa.Array:
    return pa.array([None if value is None else text_of(value) for value in values(column)], pa.string())


def text_of(value: Any) -> str:
    """A cell as a prompt, a scorer or a report reads it."""
    if isinstance(value, dict | list | bool):
        return to_json(value).decode()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def read(engine: Engine, spill: Spill, data: Any, at_once: bool) -> pa.Table:
    if isinstance(data, str):
        data = engine.table(data)
    data = read_batches(data, at_once) or data
    if isinstance(data, pa.RecordBatchReader):
        schema = _without_views(data.schema)
        return spill.table(schema, (batch.cast(schema) for batch in data))
    if not hasattr(data, "__arrow_c_stream__"):
        raise SetupError(
            f"The data must be a table's name, a relation, a DataFrame or an Arrow table, "
            f"not {type(data).__name__}."
        )
    table = pa.table(data)
    return table.cast(_without_views(table.schema))


def _without_views(schema: pa.Schema) -> pa.Schema:
    """Polars gives text and bytes as views, from which Arrow can neither take nor filter rows."""
    fields = retyped(pa.struct(schema), pa.string_view(), pa.large_string())
    return pa.schema(retyped(fields, pa.binary_view(), pa.large_binary()), schema.metadata)
