"""The scorers that compare an answer with what was expected, and need no call."""

import math
import re
from decimal import Decimal
from typing import Any, ClassVar

import pyarrow as pa
from pydantic import Field

from aiquery.datatypes.answer_text import find_answer
from aiquery.errors import RowError, SetupError, excerpt
from aiquery.evaluation.cases import retyped, text_of, values
from aiquery.evaluation.plain_forms import last_number, normalized, number
from aiquery.evaluation.runner import Runner
from aiquery.evaluation.scorer import ReferenceScorer, Score, Unscorable, score_each


class _Matcher(ReferenceScorer):
    column: ClassVar[str] = "result"
    """The part of the answer that is scored."""

    def score_batch(self, rows: pa.RecordBatch) -> list[Score]:
        return score_each(self._score, zip(values(rows[self.column]), self._wanted(rows), strict=True))

    def matches(self, answer: Any, expected: Any) -> bool | tuple[bool, str]:
        raise NotImplementedError

    def needs_expected(self) -> bool:
        return self.fixed() is None and super().needs_expected()

    def fixed(self) -> Any:
        """What every row is expected to have, if the scorer itself says so."""

    def _wanted(self, rows: pa.RecordBatch) -> list[Any]:
        if self.fixed() is not None:
            return [self.fixed()] * len(rows)
        column = self.references(rows)
        # By way of its digits, or a FLOAT's 0.1 would be 0.10000000149.
        digits, doubles = (retyped(column.type, pa.float32(), new) for new in (pa.string(), pa.float64()))
        return values(column.cast(digits).cast(doubles))

    def _score(self, answer: Any, expected: Any) -> bool | tuple[bool, str]:
        if expected is None:
            raise Unscorable("The expected value is NULL.")
        return self.matches(answer, expected)


class Exact(_Matcher):
    """The answer is the expected text, or one of an array of them.

    >>> Exact(expected="label").expected
    'label'
    """

    kind = "exact"

    def matches(self, answer: str, expected: Any) -> bool:
        return answer in _accepted(expected)


class Normalized(_Matcher):
    """As `Exact`, whatever the letter case, spacing and punctuation.

    >>> Normalized().matches("**Paris.**", "paris")
    True
    """

    kind = "normalized"

    def matches(self, answer: str, expected: Any) -> bool:
        return normalized(answer) in map(normalized, _accepted(expected))


class Contains(_Matcher):
    """The answer contains `text`, or else the expected text, in any letter case.

    >>> Contains().matches("It is Paris.", "paris")
    True
    """

    kind, argument = "contains", "text"
    text: str | None = Field(default=None, min_length=1)

    def fixed(self) -> str | None:
        return self.text

    def matches(self, answer: str, expected: Any) -> bool:
        return any(text.casefold() in answer.casefold() for text in _accepted(expected))


class Regex(_Matcher):
    r"""Python's `re.search` finds `pattern`, or else the expected pattern, in the answer.

    >>> Regex(pattern=r"#\d+").pattern
    '#\\d+'
    """

    kind, argument = "regex", "pattern"
    pattern: str | None = Field(default=None, min_length=1)

    def fixed(self) -> str | None:
        return self.pattern

    def check(self, runner: Runner, rows: pa.Table) -> None:
        super().check(runner, rows)
        try:
            re.compile(self.pattern or "")
        except re.error as error:
            raise SetupError(f"The pattern of the scorer '{self.name}' is not valid: {error}.") from None

    def matches(self, answer: str, expected: Any) -> bool:
        return any(re.search(pattern, answer) for pattern in _accepted(expected))


class Numeric(_Matcher):
    """The answer's last number is within `tolerance` of the expected one, or within the `relative` share of it.

    >>> Numeric(tolerance=0.5).matches("3 at 400.10 make $1,200.30.", 1200)
    True
    """

    kind, argument = "numeric", "tolerance"
    tolerance: float = Field(default=0, ge=0)
    relative: float = Field(default=0, ge=0)

    def matches(self, answer: str, expected: Any) -> bool | tuple[bool, str]:
        wanted = number(text_of(expected))
        if wanted is None:
            raise Unscorable(f"The expected value '{excerpt(expected, 80)}' is not a number like 1234.5.")
        got = last_number(answer)
        if got is None:
            return False, "The answer's last number is missing or unreadable."
        # A float's last digits are noise: 0.1 + 0.2 is expected to be 0.3.
        relative = max(self.relative, 1e-14 if isinstance(expected, float) else 0)
        return abs(got - wanted) <= max(Decimal(str(self.tolerance)), Decimal(str(relative)) * abs(wanted))


class JsonFields(_Matcher):
    """The answer is a JSON object with the expected value in each of `fields`, or else in each expected field.

    >>> JsonFields().matches('{"city": "Oslo", "days": 2}', {"city": "Oslo", "days": 3})
    (False, 'These fields differ: days.')
    """

    kind, argument = "json", "fields"
    fields: list[str] | str | None = Field(default=None, min_length=1)

    def matches(self, answer: str, expected: Any) -> bool | tuple[bool, str]:
        wanted, got = _json(text_of(expected)), _json(answer)
        if not isinstance(wanted, dict) or not wanted:
            raise Unscorable("The expected value is not a STRUCT or a JSON object with fields.")
        fields = _names(self.fields) if self.fields else list(wanted)
        if lacking := [name for name in fields if name not in wanted]:
            raise Unscorable(f"The expected value has no field '{lacking[0]}'.")
        if not isinstance(got, dict):
            return False, "The answer is not a JSON object."
        differing = [name for name in fields if not _same(wanted[name], got.get(name))]
        return not differing or (False, f"These fields differ: {', '.join(differing)}.")


class Tools(_Matcher):
    """The agent called each of `names`, or else each expected tool. With `only`, or if none is expected, no other.

    >>> Tools(names=["get_order", "refund"], ordered=True).ordered
    True
    """

    kind, argument = "tools", "names"
    column = "tool_calls"
    names: list[str] | str | None = None
    only: bool = False
    ordered: bool = False

    def fixed(self) -> list[str] | str | None:
        return self.names

    def matches(self, answer: list[dict[str, str]] | None, expected: Any) -> bool | tuple[bool, str]:
        if answer is None:
            raise Unscorable("A stored answer does not say which tools were called.")
        wanted, called = _names(expected), [call["name"] for call in answer]
        pool = iter(called) if self.ordered else called
        has_all = all(name in pool for name in wanted)
        has_others = (self.only or not wanted) and not set(called) <= set(wanted)
        return (has_all and not has_others) or (False, f"Called: {', '.join(called) or 'no tool'}.")


def _accepted(expected: Any) -> list[str]:
    given = expected if isinstance(expected, list) else [expected]
    listed = [value for value in given if not (isinstance(value, float) and math.isnan(value))]
    # Every answer contains the empty text.
    texts = [text for value in listed if value is not None and (text := text_of(value)).strip()]
    if not texts:
        raise Unscorable("The expected value is empty.")
    # A column's type may write 4 as 4.0, and 1.5 as 1.50, so the short form is accepted too.
    numbers = (f"{Decimal(str(value)):f}" for value in listed if isinstance(value, float | Decimal))
    return texts + [text.rstrip("0").rstrip(".") if "." in text else text for text in numbers]


def _json(text: str) -> Any:
    try:
        return find_answer(text)[1]
    except RowError:
        return None


def _same(wanted: Any, got: Any) -> bool:
    """Equal as JSON, where an absent field is null and true is not 1."""
    if isinstance(wanted, dict) and isinstance(got, dict):
        return all(_same(value, got.get(name)) for name, value in wanted.items())
    if isinstance(wanted, list) and isinstance(got, list):
        return len(wanted) == len(got) and all(map(_same, wanted, got))
    return isinstance(wanted, bool) == isinstance(got, bool) and bool(wanted == got)


def _names(given: Any) -> list[str]:
    """From an array, its JSON text, or text with commas."""
    if isinstance(given, str):
        given = _json(given) if given.lstrip().startswith("[") else given.split(",")
    if not isinstance(given, list) or not all(isinstance(name, str) for name in given):
        raise Unscorable("The expected value is not a list of names.")
    return [name.strip() for name in given if name.strip()]
