"""What a scorer is."""

import decimal
import math
import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from aiquery.errors import (
    BudgetError,
    CancelledError,
    JournalError,
    SetupError,
    UnavailableError,
    excerpt,
    own_error,
)
from aiquery.evaluation.answers import OWN_COLUMNS
from aiquery.evaluation.cases import column_name, nan_as_null
from aiquery.evaluation.runner import Runner
from aiquery.evaluation.spec import Spec


class Score(NamedTuple):
    value: float | None
    note: str | None = None
    """The rationale, or why there is no value."""


class Unscorable(Exception):
    """The case gives the scorer nothing to go by. That is no fault of the answer."""


class Scorer(Spec):
    kind: ClassVar[str]
    argument: ClassVar[str | None] = None
    """The field that `kind:text` sets."""

    name: str | None = None
    """The score's column. By default the scorer's kind."""

    def check(self, runner: Runner, rows: pa.Table) -> None:
        """Raise a SetupError for any mistake that shows without answers. `rows` is empty."""

    def score(self, runner: Runner, rows: pa.Table) -> Iterator[Score]:
        """A score for each row that has an answer."""
        for batch in runner.answered(rows):
            yield from self.score_batch(batch)

    def score_batch(self, rows: pa.RecordBatch) -> list[Score]:
        raise NotImplementedError

    def needs_expected(self) -> bool:
        return False


class ReferenceScorer(Scorer):
    expected: str = "expected"
    """The column to score against, where it is not the evaluation's `expected`."""

    def needs_expected(self) -> bool:
        return self.expected == "expected"

    def check(self, runner: Runner, rows: pa.Table) -> None:
        self.references(rows)
        renamed = f"data_{self.expected}".lower() in map(str.lower, rows.column_names)
        if renamed and self.expected.lower() in OWN_COLUMNS - {"expected"}:
            raise SetupError(
                f"'{self.expected}' is a column of the evaluation. To score against the data's, "
                f"give the scorer '{self.name}' expected='data_{self.expected}'."
            )

    def references(self, rows: pa.RecordBatch) -> pa.Array:
        return nan_as_null(rows[column_name(rows.column_names, self.expected, f"the scorer '{self.name}'")])


def stops_the_evaluation(error: Exception) -> bool:
    return isinstance(own_error(error), BudgetError | CancelledError | JournalError | UnavailableError)


def score_each(function: Callable[..., Any], rows: Iterable[Iterable[Any]]) -> list[Score]:
    """Call `function` on each row. An exception leaves that row unscored, with its message as the note."""
    scores = []
    for row in rows:
        try:
            scores.append(as_score(function(*row)))
        except (Unscorable, SetupError) as error:
            scores.append(Score(None, str(error)))
        except Exception as error:
            if stops_the_evaluation(error):
                raise
            scores.append(Score(None, f"{type(error).__name__}: {excerpt(error, 500)}"))
    return scores


def as_score(value: Any) -> Score:
    note = None
    if isinstance(value, tuple) and len(value) == 2:
        value, note = value[0], None if value[1] is None else str(value[1]).encode(errors="replace").decode()
    if value is None:
        return Score(None, note or "The scorer gave no value.")
    if isinstance(value, bool | np.bool_ | numbers.Real | decimal.Decimal) and math.isfinite(value):
        return Score(float(value), note)
    return Score(None, f"A score must be a boolean or a finite number, not {excerpt(repr(value), 80)}.")
