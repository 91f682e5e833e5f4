"""JSON schemas in the forms that servers take. What a form leaves out is still checked when the answer comes."""

from collections.abc import Callable
from typing import Any

from aiquery.jsontext import Json

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf")
_HOLD_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_NOT_FOR_CLAUDE = (
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength", "maxItems",
)  # fmt: skip
_CLAUDES_MOST_UNIONS = 16


class _NoSuchForm(Exception):
    pass


def for_claude(schema: Json) -> Json | None:
    """Claude takes no map, no bounds, few unions, and no list of types beside an enum.

    >>> for_claude({"type": ["string", "null"], "enum": ["a", None]})
    {'enum': ['a', None]}
    """
    unions = 0

    def change(node: Json) -> Json:
        nonlocal unions
        kinds = node.get("type")
        unions += isinstance(kinds, list) or "anyOf" in node
        node = {key: value for key, value in node.items() if key not in _NOT_FOR_CLAUDE}
        if node.get("minItems", 0) > 1:
            node["minItems"] = 1
        if isinstance(kinds, list) and "enum" in node:
            del node["type"]
        if "object" in (kinds if isinstance(kinds, list) else [kinds]):
            if node.get("additionalProperties") or "properties" not in node:
                raise _NoSuchForm
            node["additionalProperties"] = False
        return node

    changed = _throughout(schema, change)
    return changed if unions <= _CLAUDES_MOST_UNIONS else None


def for_databricks(schema: Json) -> Json | None:
    """Databricks takes no `anyOf`, `$ref` or `pattern`.

    >>> for_databricks({"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None})
    {'type': ['integer', 'null'], 'default': None}
    """

    def change(node: Json) -> Json:
        node = {key: value for key, value in node.items() if key not in ("pattern", "$defs", "definitions")}
        if reference := node.pop("$ref", None):
            _, place, name = reference.split("/")
            return change(schema[place][name] | node)
        choices = list(map(change, node.pop("anyOf", ())))
        filled = [choice for choice in choices if choice.get("type") != "null"]
        if len(filled) != 1:  # then any value passes here
            return node
        (only,) = filled
        if len(choices) > 1 and isinstance(only.get("type"), str):
            only |= {"type": [only["type"], "null"]} | (
                {"enum": [*only["enum"], None]} if "enum" in only else {}
            )
        return only | node

    return _throughout(schema, change)


def _throughout(schema: Json, change: Callable[[Json], Json]) -> Json | None:
    """The schema with each of its parts changed, from the outside in. None for one that holds itself."""

    def changed(part: Any) -> Any:
        if not isinstance(part, dict):
            return list(map(changed, part)) if isinstance(part, list) else part
        node = change(part)
        inner = {key: changed(node[key]) for key in _HOLD_SCHEMAS if key in node}
        for key in node.keys() & _HOLD_NAMED_SCHEMAS:
            inner[key] = {name: changed(value) for name, value in node[key].items()}
        return node | inner

    try:
        return dict(changed(schema))
    except (_NoSuchForm, RecursionError, LookupError, ValueError):
        return None
