"""JSON, read from servers and written for them, for the journal and for messages."""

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


def to_json(value: Any) -> bytes:
    """Anything that Arrow gives for a SQL value, as JSON."""
    return orjson.dumps(value, default=_encodable, option=orjson.OPT_NON_STR_KEYS)


def _encodable(value: Any) -> Any:
    if isinstance(value, decimal.Decimal):
        return orjson.Fragment(f"{value:f}")
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def json_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    try:
        return value if isinstance(value, str) else orjson.dumps(value).decode()
    except orjson.JSONEncodeError:
        raise RowError("The reply is nested too deeply.") from None


def check_depth(value: Any) -> None:
    """orjson reads deeper than it writes, and the journal puts a reply a few levels down."""
    json_text([[[[value]]]])


def optional_text(value: Any) -> str | None:
    return None if value is None else json_text(value)
