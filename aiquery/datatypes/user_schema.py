"""Validates answers against a JSON schema that the user wrote."""

from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from aiquery.datatypes.answer_text import preview
from aiquery.errors import RowError, SetupError, excerpt


class UserSchema:
    def __init__(self, schema: dict[str, Any], max_nesting: int) -> None:
        registry: Registry[Any] = Registry()  # empty, where jsonschema's default would fetch a $ref's URL
        try:
            validator = validator_for(schema, default=Draft202012Validator)
            validator.check_schema(schema)
            resource = Resource.from_contents(schema, default_specification=DRAFT202012)
            _check_parts(resource, registry.resolver_with_root(resource), max_nesting)
            self._validator = validator(schema, registry=registry)
            self._validator.is_valid({})  # finds a $ref that leads only to itself
        except SchemaError as error:
            raise SetupError(
                f"responseFormat's schema is wrong at {error.json_path}: {error.message}"
            ) from None
        except Unresolvable as error:
            raise SetupError(
                f"responseFormat's schema refers to {error.ref!r}, which is not in it. Put that under $defs."
            ) from None
        except (RecursionError, TypeError, AttributeError, ValueError) as error:
            raise SetupError(f"responseFormat's schema cannot be used: {error}.") from None

    def check(self, value: Any) -> None:
        try:
            error = best_match(self._validator.iter_errors(value))
        except (RecursionError, Unresolvable):
            raise RowError(f"The answer cannot be checked against the schema: {preview(value)}") from None
        if error is not None:
            raise RowError(
                f"The answer does not fit the schema at {excerpt(error.json_path)}: {excerpt(error.message, 300)}"
            )


def _check_parts(resource: Resource[Any], resolver: Any, levels_left: int) -> None:
    """Refuses deep nesting and dangling references before any answer is paid for."""
    if levels_left < 0:
        raise SetupError("responseFormat's schema is nested too deep; flatten it or raise max_type_nesting.")
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(resource.contents, dict) and keyword in resource.contents:
            resolver.lookup(resource.contents[keyword])
    for part in resource.subresources():
        _check_parts(part, resolver.in_subresource(part), levels_left - 1)
