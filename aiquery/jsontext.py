"""JSON, read from servers and from arguments, and written for servers, the journal and messages."""

import base64
import decimal
import json
from typing import Any

import orjson

from aiquery.errors import RowError, excerpt

Json = dict[str, Any]


def decode(data: bytes | str) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        pass
    try:
        # MLflow's servers write NaN, which JSON lacks. It becomes null.
        return orjson.loads(orjson.dumps(json.loads(data)))
    except (ValueError, TypeError, RecursionError):
        text = data if isinstance(data, str) else data[:1000].decode(errors="replace")
        raise RowError(f"The reply is not JSON: {excerpt(text) or 'it is empty'}") from None


def to_json(value: Any, *, is_answer: bool = False) -> bytes:
    """Anything that Arrow gives for a SQL value, as compact JSON. Decimals are numbers, with every digit.

    Journal keys are hashes of this text, so it must not change. With `is_answer`, the value came from a
    model and the text goes to the user: UTC is written `Z`, and a decimal may be of any size.
    """
    options = orjson.OPT_NON_STR_KEYS | (orjson.OPT_UTC_Z if is_answer else 0)
    return orjson.dumps(value, default=_encodable_answer if is_answer else _encodable, option=options)


def _encodable(value: Any) -> Any:
    if isinstance(value, decimal.Decimal):
        return orjson.Fragment(f"{value:f}")
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _encodable_answer(value: Any) -> Any:
    """JSON has no NaN, and 1e999999999 must not be written out."""
    if isinstance(value, decimal.Decimal) and value.is_finite():
        return orjson.Fragment(format(value, "f" if abs(value.adjusted()) <= 38 else "e"))
    if isinstance(value, bytes):
        return _encodable(value)
    raise TypeError


def json_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    try:
        return value if isinstance(value, str) else to_json(value).decode()
    except orjson.JSONEncodeError:
        raise RowError("The reply is nested too deeply.") from None


def check_depth(value: Any) -> None:
    """orjson reads deeper than it writes, and the journal puts a reply a few levels down."""
    json_text([[[[value]]]])


def optional_text(value: Any) -> str | None:
    return None if value is None else json_text(value)


def json_object(name: str, value: Any, error: type[Exception]) -> Json:
    """An argument that may be a STRUCT, a MAP or JSON text, without its NULL fields."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise error(f"The argument '{name}' is not valid JSON: {excerpt(value)}") from None
    elif isinstance(value, dict):
        value = without_nulls(value)
    if value is not None and not isinstance(value, dict):
        raise error(f"The argument '{name}' must be a STRUCT, a MAP or a JSON object, not {excerpt(value)}.")
    return value or {}


def without_nulls(fields: Json) -> Json:
    """A STRUCT has every field in every row, so NULL is how SQL leaves one out."""
    return {name: value for name, value in fields.items() if value is not None}
