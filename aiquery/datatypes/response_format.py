"""Databricks' `responseFormat`: what to ask for, and the JSON text that comes of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import orjson

from aiquery.datatypes.answer_text import find_answer, preview
from aiquery.datatypes.ddl import parse_type
from aiquery.datatypes.result_type import WRAPPER_KEY, ResultType
from aiquery.datatypes.scalars import STRING
from aiquery.errors import RowError, SetupError
from aiquery.jsontext import to_json


@dataclass(frozen=True)
class ResponseFormat:
    """A parsed `responseFormat`."""

    wire: dict[str, Any] | None
    """The chat request's `response_format`; None to send none."""
    read: Callable[[str], str]
    """From a model's answer to the result, or a RowError."""


@lru_cache(maxsize=256)
def parse_response_format(text: str, max_nesting: int = 32) -> ResponseFormat:
    """Parse DDL, or JSON whose `type` is `text`, `json_object` or `json_schema`.

    >>> parse_response_format("STRUCT<review: STRUCT<stars: INT>>").read('{"stars": 4}')
    '{"stars":4}'
    """
    if not text.lstrip().startswith("{"):
        return _from_type(parse_type(text, max_nesting))
    try:
        options = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise SetupError(f"responseFormat is not valid JSON: {error}.") from None
    match options:
        case {"type": "text"}:
            return ResponseFormat(None, STRING.read)
        case {"type": "json_object"}:
            return ResponseFormat({"type": "json_object"}, _read_object)
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)} as envelope}:
            from aiquery.datatypes.user_schema import UserSchema  # jsonschema is slow to import

            wire = _wire({"name": "result", "strict": False, **envelope})
            return ResponseFormat(wire, partial(_read_to_schema, UserSchema(schema, max_nesting).check))
    raise SetupError(
        'responseFormat must be DDL, {"type": "text"}, {"type": "json_object"} or '
        f'{{"type": "json_schema", "json_schema": {{"schema": {{...}}}}}}; got {preview(text)}.'
    )


def _wire(envelope: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": envelope}


def _from_type(type_: ResultType) -> ResponseFormat:
    """As on Databricks, `STRUCT<name: STRUCT<...>>` stands for the inner struct."""
    wrapper_key = WRAPPER_KEY
    if type_.fields and len(type_.fields) == 1:
        [(name, inner)] = type_.fields.items()
        if inner.fields:
            wrapper_key, type_ = name, inner
    return ResponseFormat(_wire(type_.json_schema()), partial(_read_typed, type_, wrapper_key))


def _read_typed(type_: ResultType, wrapper_key: str, text: str) -> str:
    return to_json(type_.to_python(type_.read_json(text, wrapper_key)), is_answer=True).decode()


def _strict_json(text: str) -> tuple[str, Any]:
    """The JSON as the model wrote it, so that every digit stays, and its value."""
    body, _ = find_answer(text)
    try:
        return body, orjson.loads(body)
    except orjson.JSONDecodeError:
        raise RowError(f"The answer is not valid JSON: {preview(text)}") from None


def _read_object(text: str) -> str:
    body, value = _strict_json(text)
    if not isinstance(value, dict):
        raise RowError(f"The answer is not a JSON object: {preview(text)}")
    return body


def _read_to_schema(check: Callable[[Any], None], text: str) -> str:
    body, value = _strict_json(text)
    check(value)
    return body
