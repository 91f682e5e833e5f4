"""Gets a result of any type out of a UDF, whose own type is fixed.

The UDF returns a struct with one field filled. The macro casts it to a struct of that field alone.
"""

import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import orjson
import pyarrow as pa

from ..joining import joined

_ROWS_AS_PYTHON_VALUES = 256
_VECTOR = pa.list_(pa.float32())
# These types travel as they are. Any other travels as JSON text.
_NATIVE = {
    "text": pa.string(),
    "text_or_error": pa.struct([("result", pa.string()), ("errorMessage", pa.string())]),
    "vector": _VECTOR,
    "vector_or_error": pa.struct([("result", _VECTOR), ("errorMessage", pa.string())]),
}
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


CARRIER_SQL = f"STRUCT(json JSON, {', '.join(f'{name} {type_sql(t)}' for name, t in _NATIVE.items())})"


def shape(kind: pa.DataType) -> str:
    """The `from_json` structure of the struct that holds just this type's field."""
    return json.dumps({_field(kind): type_sql(kind)})


def carry(results: pa.Array) -> pa.StructArray:
    types = {"json": pa.string(), **_NATIVE}
    fields = {name: pa.nulls(len(results), kind) for name, kind in types.items()}
    name = _field(results.type)
    fields[name] = results if name in _NATIVE else joined(_as_json(results))
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def _field(kind: pa.DataType) -> str:
    return next((name for name, native in _NATIVE.items() if native == kind), "json")


def _as_json(results: pa.Array) -> Iterator[pa.Array]:
    for start in range(0, len(results) or 1, _ROWS_AS_PYTHON_VALUES):
        values = results.slice(start, _ROWS_AS_PYTHON_VALUES).to_pylist(maps_as_pydicts="strict")
        yield pa.array(map(_json, values), pa.string())


def _json(value: Any) -> bytes | None:
    return None if value is None else orjson.dumps(value, default=_literal, option=orjson.OPT_NON_STR_KEYS)


def _literal(value: bytes | Decimal) -> str:
    """The text from which DuckDB casts the same value."""
    return "".join(f"\\x{byte:02x}" for byte in value) if isinstance(value, bytes) else f"{value:f}"
