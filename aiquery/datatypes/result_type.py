"""What every result type can do. The kinds are in `scalars` and `nested`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from aiquery.datatypes.answer_text import NOT_JSON, find_answer, preview
from aiquery.errors import RowError

# Structured output has to be an object, so any other type is asked for as this member of one.
WRAPPER_KEY = "value"

# OpenAI refuses a strict schema beyond these.
_STRICT_MAX_NESTING = 10
_STRICT_MAX_LABELS = 1000
_STRICT_MAX_PROPERTIES = 5000
_LARGE_ENUM_LABELS, _LARGE_ENUM_MAX_CHARACTERS = 250, 15_000


class Mismatch(Exception):
    """A value is not of its type. Each enclosing type adds its step to `path` on the way out."""

    def __init__(self, expected: str, got: object) -> None:
        self.problem = f"expected {expected}, got {preview(got)}"
        self.path = ""


class ResultType(ABC):
    """The type of an answer, the same on every engine.

    A *canonical* value is one that passed the check, in a form that JSON keeps without loss.

    >>> from aiquery.datatypes import parse_type
    >>> price = parse_type("DECIMAL(5,2)")
    >>> price.read('{"value": 9.5}')
    '9.50'
    >>> price.to_arrow(["9.50", None]).to_pylist()
    [Decimal('9.50'), None]
    """

    arrow: pa.DataType
    ddl: str
    """One spelling of the type, which `parse_type` reads back."""
    nesting = 0
    """How many levels of arrays, maps and structs it has."""
    is_text = False
    """True for plain STRING, for which a model needs no schema."""
    fields: dict[str, ResultType] | None = None
    """A struct's fields; None for any other type."""
    needs_conversion = False
    """True where Arrow cannot take the canonical value as it is."""

    @abstractmethod
    def schema(self) -> dict[str, Any]:
        """The JSON schema of a value that is not null."""

    @abstractmethod
    def canonical(self, value: Any) -> Any:
        """The canonical form of a decoded JSON value. Raises Mismatch, also for null."""

    def to_python(self, value: Any) -> Any:
        """A canonical value that is not null, as the Python object that Arrow takes."""
        return value

    def json_schema(self) -> dict[str, Any]:
        """The `{name, schema, strict}` envelope that asks a model for this type."""
        schema = self.schema()
        if self.fields is None:
            schema = object_schema({WRAPPER_KEY: schema})
        return {"name": "result", "schema": schema, "strict": _can_be_strict(schema)}

    def check(self, value: Any) -> Any:
        """The canonical form of a decoded JSON value, or a RowError that names the field."""
        try:
            return self.canonical(value)
        except Mismatch as mismatch:
            place = f" at {mismatch.path.removeprefix('.')}" if mismatch.path else ""
            raise RowError(f"The answer does not fit its type{place}: {mismatch.problem}") from None

    def read(self, text: str) -> Any:
        """The canonical value in a model's answer, or a RowError. Plain STRING is the text itself."""
        return self.check(text) if self.is_text else self.read_json(text, WRAPPER_KEY)

    def read_json(self, text: str, wrapper_key: str) -> Any:
        """As `read`, for a model that was asked for JSON, whatever the type."""
        body, value = find_answer(text)
        if value is NOT_JSON or self.is_label(body):
            return self._read_bare(body, text)
        if isinstance(value, dict) and wrapper_key in value and self.is_wrapper(value, wrapper_key):
            value = value[wrapper_key]
        return self.check(value)

    def is_wrapper(self, answer: dict[str, Any], key: str) -> bool:
        """Whether an object that has `key` holds the value, rather than being the value."""
        return True

    def is_label(self, text: str) -> bool:
        """Whether the text is a value as it stands, though it may look like JSON."""
        return False

    def _read_bare(self, body: str, text: str) -> Any:
        """An answer that is not JSON, such as `**Yes.**`."""
        for candidate in (body, body.removesuffix(".").strip("*`'\"").removesuffix(".")):
            try:
                if candidate:
                    return self.canonical(candidate)
            except Mismatch:
                continue
        raise RowError(f"The answer cannot be read as {preview(self.ddl)[1:-1]}: {preview(text)}")

    def to_arrow(self, values: list[Any]) -> pa.Array:
        """Canonical values, with None for NULL, as an array of type `arrow`."""
        if self.needs_conversion:
            values = [None if value is None else self.to_python(value) for value in values]
        return pa.array(values, self.arrow)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ResultType) and self.ddl == other.ddl

    def __hash__(self) -> int:
        return hash(self.ddl)

    def __repr__(self) -> str:
        return f"ResultType({self.ddl!r})"


def object_schema(properties: dict[str, Any]) -> dict[str, Any]:
    """An object as strict mode wants it: every property required, and no others."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _walk(schema: dict[str, Any], depth: int) -> Iterator[tuple[dict[str, Any], int]]:
    yield schema, depth
    for child in [schema["items"]] if "items" in schema else schema.get("properties", {}).values():
        yield from _walk(child, depth + 1)


def _can_be_strict(schema: dict[str, Any]) -> bool:
    labels = properties = 0
    for node, depth in _walk(schema, 0):
        own = node.get("enum", ())
        labels, properties = labels + len(own), properties + len(node.get("properties", ()))
        if len(own) > _LARGE_ENUM_LABELS and sum(map(len, filter(None, own))) > _LARGE_ENUM_MAX_CHARACTERS:
            return False
        if node.get("additionalProperties") or depth > _STRICT_MAX_NESTING:
            return False
    return labels <= _STRICT_MAX_LABELS and properties <= _STRICT_MAX_PROPERTIES


def quote_text(text: str) -> str:
    """A string literal for DDL."""
    return "'" + text.replace("\\", "\\\\").replace("'", "''") + "'"
