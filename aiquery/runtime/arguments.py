"""Reads an argument that holds an object."""

import json
from typing import Any

from aiquery.errors import excerpt
from aiquery.jsontext import Json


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
