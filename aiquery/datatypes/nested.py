"""Arrays, maps and structs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from aiquery.datatypes.answer_text import preview
from aiquery.datatypes.result_type import Mismatch, ResultType, object_schema, quote_text
from aiquery.errors import SetupError


class ArrayType(ResultType):
    def __init__(self, element: ResultType, length: int | None = None) -> None:
        self._element, self._length = element, length
        self.ddl = f"ARRAY<{element.ddl}>" if length is None else f"{element.ddl}[{length}]"
        self.arrow = pa.list_(element.arrow)
        self.needs_conversion = element.needs_conversion
        self.nesting = element.nesting + 1

    def schema(self) -> dict[str, Any]:
        bounds = {} if self._length is None else {"minItems": self._length, "maxItems": self._length}
        return {"type": "array", "items": self._element.schema(), **bounds}

    def canonical(self, value: Any) -> list[Any]:
        if not isinstance(value, list) or self._length not in (None, len(value)):
            raise Mismatch("an array" if self._length is None else f"an array of {self._length}", value)
        canonical = self._element.canonical
        items: list[Any] = []
        try:
            for item in value:
                items.append(None if item is None else canonical(item))
        except Mismatch as mismatch:
            mismatch.path = f"[{len(items)}]{mismatch.path}"
            raise
        return items

    def to_python(self, value: list[Any]) -> list[Any]:
        return [None if item is None else self._element.to_python(item) for item in value]


class MapType(ResultType):
    def __init__(self, key: ResultType, item: ResultType) -> None:
        self._key, self._item = key, item
        self.ddl = f"MAP<{key.ddl}, {item.ddl}>"
        self.arrow = pa.map_(key.arrow, item.arrow)
        self.needs_conversion = not key.is_text or item.needs_conversion
        self.nesting = item.nesting + 1

    def schema(self) -> dict[str, Any]:
        keys = {} if self._key.is_text else {"description": f"Each key is a value of type {self._key.ddl}"}
        return {"type": "object", "additionalProperties": self._item.schema(), **keys}

    def is_wrapper(self, answer: dict[str, Any], key: str) -> bool:
        return len(answer) == 1 and isinstance(answer[key], dict | None)

    def canonical(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise Mismatch("an object", value)
        entries = {}
        for key, item in value.items():
            try:
                key_text = str(self._key.canonical(key))
                if key_text in entries:
                    raise Mismatch("each key once", key)
                entries[key_text] = None if item is None else self._item.canonical(item)
            except Mismatch as mismatch:
                mismatch.path = f"[{preview(key)}]{mismatch.path}"
                raise
        return entries

    def to_python(self, value: dict[str, Any]) -> dict[Any, Any]:
        return {
            self._key.to_python(self._key.canonical(key)): None
            if item is None
            else self._item.to_python(item)
            for key, item in value.items()
        }


class Field(NamedTuple):
    name: str
    type: ResultType
    nullable: bool = True
    comment: str | None = None

    @property
    def ddl(self) -> str:
        name = self.name.replace("`", "``")
        not_null = "" if self.nullable else " NOT NULL"
        comment = f" COMMENT {quote_text(self.comment)}" if self.comment else ""
        return f"`{name}`: {self.type.ddl}{not_null}{comment}"

    def schema(self) -> dict[str, Any]:
        schema = self.type.schema()
        if self.comment:
            schema["description"] = "\n".join(filter(None, [self.comment, schema.get("description")]))
        if self.nullable:  # a list of types, because Databricks refuses anyOf
            schema["type"] = [schema["type"], "null"]
            if "enum" in schema:
                schema["enum"].append(None)
        return schema


class StructType(ResultType):
    def __init__(self, members: Sequence[Field]) -> None:
        self._members = members
        self._folded_names = {member.name.lower() for member in members}
        if not members or "" in self._folded_names or len(self._folded_names) < len(members):
            raise SetupError(
                "A struct needs at least one field, and names that are not empty and differ in more than "
                f"letter case; got {preview([member.name for member in members])}."
            )
        self.fields = {member.name: member.type for member in members}
        self.ddl = f"STRUCT<{', '.join(member.ddl for member in members)}>"
        # NOT NULL is ours to enforce: in Arrow, the fields of a failed row's struct are null too.
        self.arrow = pa.struct([(member.name, member.type.arrow) for member in members])
        self.needs_conversion = any(member.type.needs_conversion for member in members)
        self.nesting = max(member.type.nesting for member in members) + 1

    def schema(self) -> dict[str, Any]:
        return object_schema({member.name: member.schema() for member in self._members})

    def is_wrapper(self, answer: dict[str, Any], key: str) -> bool:
        return len(answer) == 1 and key.lower() not in self._folded_names

    def canonical(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise Mismatch(f"an object with {preview([member.name for member in self._members])}", value)
        row = {}
        for name, type_, nullable, _ in self._members:
            try:
                item = value[name] if name in value else _in_other_case(value, name)
                row[name] = None if item is None and nullable else type_.canonical(item)
            except Mismatch as mismatch:
                mismatch.path = f".{name}{mismatch.path}"
                raise
        return row

    def to_python(self, value: dict[str, Any]) -> dict[str, Any]:
        return {
            name: None if value[name] is None else type_.to_python(value[name])
            for name, type_, _, _ in self._members
        }


def _in_other_case(answer: dict[str, Any], name: str) -> Any:
    matches = [item for key, item in answer.items() if key.lower() == name.lower()]
    if len(matches) != 1:
        raise Mismatch("this field once" if matches else "this field, which is missing", answer)
    return matches[0]


def array_of(element: ResultType) -> ResultType:
    """An array of `element`.

    >>> from aiquery.datatypes import STRING
    >>> array_of(STRING).read('["a", "b"]')
    ['a', 'b']
    """
    return ArrayType(element)


def struct_of(fields: Mapping[str, ResultType]) -> ResultType:
    """A struct whose fields may be null.

    >>> from aiquery.datatypes import STRING
    >>> struct_of({"city": STRING}).read('{"city": null}')
    {'city': None}
    """
    return StructType([Field(name, type_) for name, type_ in fields.items()])
