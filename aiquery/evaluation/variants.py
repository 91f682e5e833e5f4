"""The things that are compared, and the calls that each makes."""

import string
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from aiquery.errors import SetupError, excerpt
from aiquery.evaluation.cases import column_name, repeated, text_of, values
from aiquery.evaluation.runner import Runner
from aiquery.evaluation.spec import Spec
from aiquery.jsontext import json_text

_CONSTANTS = {"returnType", "responseFormat", "modelParameters"}
_COLUMNS = {"instructions", "tools", "customInputs", "extraBody"}


class Variant(Spec):
    """One way to answer the cases. A dict with these keys does as well.

    >>> Variant(name="terse", endpoint="bot", prompt="In one word: {question}").name
    'terse'
    """

    name: str | None = None
    """By default the endpoint's."""
    endpoint: str | None = None
    response: str | None = None
    """In place of an endpoint, a column that holds answers already."""
    prompt: str | None = None
    """Sent in place of the request, with each `{column}` filled in. `{{` and `}}` are braces."""
    instructions: str | None = None
    """This and the rest are the `ai_query` options of the same name."""
    returnType: str | None = None
    responseFormat: str | dict[str, Any] | None = None
    modelParameters: dict[str, Any] | None = None
    tools: list[str | dict[str, Any]] | None = None
    customInputs: dict[str, Any] | None = None
    extraBody: dict[str, Any] | None = None

    def check(self, runner: Runner) -> None:
        """Raise now what `ai_invoke` would raise at its first row, after other variants have been paid for."""
        if self.response is not None:
            if extra := self.model_dump(exclude={"name", "response"}, exclude_none=True):
                raise SetupError(f"A variant with `response` makes no call. Leave out {', '.join(extra)}.")
            return
        if self.endpoint is None:
            raise SetupError("A variant needs an `endpoint`, or a column of stored answers as `response`.")
        constants = self.constants | {"endpoint": self.endpoint}
        operation = runner.check("ai_query", constants, ["request", *self._options(_COLUMNS)])
        if self.tools:
            operation.check({"request": "", "tools": self.tools})

    @property
    def constants(self) -> dict[str, str]:
        return self._options(_CONSTANTS)

    def arguments(self, data: pa.RecordBatch, request: str, row_keys: pa.ChunkedArray) -> pa.RecordBatch:
        """The arguments of `ai_invoke` that are columns, for these cases."""
        options = self._options(_COLUMNS | {"endpoint"})
        columns = {name: pa.repeat(value, len(data)) for name, value in options.items()}
        requests = data[request] if self.prompt is None else _fill(self.prompt, data)
        # Variants take turns only if their arguments have the same types.
        columns["request"] = requests.cast(pa.string()) if requests.type == pa.large_string() else requests
        columns["rowKey"] = row_keys.combine_chunks()
        return pa.record_batch(columns)

    def _options(self, names: set[str]) -> dict[str, str]:
        given = self.model_dump(include=names, exclude_none=True)
        return {name: json_text(value) for name, value in given.items()}


VariantLike = str | Mapping[str, Any] | Variant


def named_variants(
    given: str | Variant | Iterable[VariantLike] | Mapping[str, VariantLike],
) -> dict[str, Variant]:
    if isinstance(given, Mapping):
        variants = [_variant(item).model_copy(update={"name": str(name)}) for name, item in given.items()]
    else:
        variants = list(map(_variant, [given] if isinstance(given, str | Variant) else given))
    if not variants:
        raise SetupError('There is nothing to evaluate. Pass endpoints=["name"].')
    seen: Counter[str] = Counter()
    names = []
    for variant in variants:
        source = variant.endpoint or variant.response or ""
        seen[source] += not variant.name
        names.append(variant.name or (source if seen[source] == 1 else f"{source} {seen[source]}"))
    if twice := repeated(names):
        raise SetupError(f"Two variants are named '{excerpt(twice[0])}'. Give each its own `name`.")
    return dict(zip(names, variants, strict=True))


def _variant(given: VariantLike) -> Variant:
    if isinstance(given, Variant):
        return given
    return Variant(**given) if isinstance(given, Mapping) else Variant(endpoint=given)


def _fill(prompt: str, data: pa.RecordBatch) -> pa.Array:
    """As with `||` in SQL, a NULL makes the whole prompt NULL."""
    braces = "write a column as {name}, and a brace as {{ or }}"
    try:
        parts = list(string.Formatter().parse(prompt))
    except ValueError:
        raise SetupError(f"The prompt '{excerpt(prompt, 80)}' has a lone brace: {braces}.") from None
    fields = [f"{name}:{spec}" if spec else name for _, name, spec, _ in parts if name is not None]
    if not fields:
        raise SetupError(f"The prompt '{excerpt(prompt, 80)}' would be the same for every row: {braces}.")
    columns = [
        values(data[column_name(data.column_names, field, f"the prompt ({braces})")]) for field in fields
    ]
    template = "".join(
        text.replace("{", "{{").replace("}", "}}") + ("" if name is None else "{}")
        for text, name, _, _ in parts
    )
    filled = [
        None if None in row else template.format(*map(text_of, row)) for row in zip(*columns, strict=True)
    ]
    return pa.array(filled, pa.string())
