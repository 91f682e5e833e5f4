"""Finds the answer in what a model wrote, and reads JSON without losing digits."""

import json
import re
import reprlib
from decimal import Decimal
from typing import Any

from aiquery.datatypes.reasoning import without_reasoning
from aiquery.errors import RowError

NOT_JSON = object()

_FENCE_LINE = re.compile(r"^[ \t]*```[^`\n]*$", re.MULTILINE)
_FENCED_WHOLE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)


class _Preview(reprlib.Repr):
    def repr1(self, x: Any, level: int) -> str:
        if x is None or isinstance(x, bool):
            return json.dumps(x)
        if isinstance(x, int | Decimal):
            return _cut(str(Decimal(x)))  # str() refuses an int of thousands of digits
        if isinstance(x, str):
            return repr(_cut(x))
        return super().repr1(x, level)


def _cut(text: str) -> str:
    return text if len(text) <= 120 else text[:120] + "..."


def preview(value: object) -> str:
    """The start of a value, on one line and safe to put in a message."""
    return _Preview().repr1(value, 2)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise RowError(f"The answer repeats a key, so it is ambiguous: {preview(pairs)}")
    return members


_decoder = json.JSONDecoder(
    parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=_unique_keys, strict=False
)


def _decode(text: str) -> Any:
    try:
        return _decoder.decode(text)
    except (ValueError, ArithmeticError, RecursionError):
        return NOT_JSON


def find_answer(text: str) -> tuple[str, Any]:
    """The text without its reasoning and code fence, and its JSON value or `NOT_JSON`."""
    body = text.strip()
    value = _decode(body)
    if value is not NOT_JSON:
        return body, value
    body = without_reasoning(body).strip()
    parts = _FENCE_LINE.split(body)
    if len(parts) == 3:
        body = parts[1].strip()
    elif len(parts) < 3 and (fenced := _FENCED_WHOLE.fullmatch(body)):
        body = fenced[1].strip()
    return body, _decode(body)
