"""Gets a result of any type out of a UDF, whose own type is fixed.

The UDF returns a struct with one field filled. The macro casts it to a struct of that field alone.
"""

import json
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

import orjson
import pyarrow as pa

from ..joining import joined

_ROWS_AS_PYTHON_VALUES = 256
# These types travel as they are. Any other travels as JSON text.
_NATIVE = [
    kind
    for result in (pa.string(), pa.list_(pa.float32()))
    for kind in (result, pa.struct([("result", result), ("errorMessage", pa.string())]))
]
_SCALARS = {
    pa.bool_(): "BOOLEAN",
    pa.int8(): "TINYINT",
    pa.int16(): "SMALLINT",
    pa.int32(): "INTEGER",
    pa.int64(): "BIGINT",
    pa.float32(): "FLOAT",
    pa.float64(): "DOUBLE",
    pa.string(): "VARCHAR",
    pa.binary(): "BLOB",
    pa.date32(): "DATE",
    pa.timestamp("us"): "TIMESTAMP",
    pa.timestamp("us", "UTC"): "TIMESTAMPTZ",
}


def type_sql(kind: pa.DataType) -> str:
    if pa.types.is_struct(kind):
        fields = (f'"{f.name.replace(chr(34), 2 * chr(34))}" {type_sql(f.type)}' for f in kind)
        return f"STRUCT({', '.join(fields)})"
    if pa.types.is_map(kind):
        return f"MAP({type_sql(kind.key_type)}, {type_sql(kind.item_type)})"
    if pa.types.is_list(kind):
        return f"{type_sql(kind.value_type)}[]"
    if pa.types.is_decimal(kind):
        return f"DECIMAL({kind.precision}, {kind.scale})"
    return _SCALARS[kind]


class Carrier:
    """`fixed_types` are those of functions whose result always has one type. They travel as they are, too."""

    def __init__(self, fixed_types: Iterable[pa.DataType]) -> None:
        native = dict.fromkeys([*_NATIVE, *(kind for kind in fixed_types if pa.types.is_struct(kind))])
        self._fields = {kind: f"native{number}" for number, kind in enumerate(native)}
        self.sql = (
            f"STRUCT(json JSON, {', '.join(f'{name} {type_sql(t)}' for t, name in self._fields.items())})"
        )

    def shape(self, kind: pa.DataType) -> str:
        """The `from_json` structure of the struct that holds just this type's field."""
        return json.dumps({self._fields.get(kind, "json"): type_sql(kind)})

    def carry(self, results: pa.Array) -> pa.StructArray:
        fields = {name: pa.nulls(len(results), kind) for kind, name in self._fields.items()}
        fields = {"json": pa.nulls(len(results), pa.string()), **fields}
        name = self._fields.get(results.type, "json")
        fields[name] = joined(_as_json(results)) if name == "json" else results
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def _as_json(results: pa.Array) -> Iterator[pa.Array]:
    for start in range(0, len(results) or 1, _ROWS_AS_PYTHON_VALUES):
        values = results.slice(start, _ROWS_AS_PYTHON_VALUES).to_pylist(maps_as_pydicts="strict")
        yield pa.array(map(_json, values), pa.string())


def _json(value: Any) -> bytes | None:
    return None if value is None else orjson.dumps(value, default=_literal, option=orjson.OPT_NON_STR_KEYS)


def _literal(value: bytes | Decimal) -> str:
    """The text from which DuckDB casts the same value."""
    return "".join(f"\\x{byte:02x}" for byte in value) if isinstance(value, bytes) else f"{value:f}"
