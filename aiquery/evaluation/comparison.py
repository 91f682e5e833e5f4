"""Two variants on the same cases."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from aiquery.evaluation.formats import interval, number
from aiquery.evaluation.grid import Grid
from aiquery.evaluation.pages import render
from aiquery.evaluation.statistics import Scores, case_means, difference_of

# Means of the same scores, added in another order, may differ by this.
_ROUNDING = 1e-9
_SHOWN = 5


@dataclass(frozen=True, repr=False)
class Comparison:
    """How `b` did against `a`. Made by `Evaluation.compare`.

    >>> result.compare("old", "new").regressed["request"]  # doctest: +SKIP
    """

    a: str
    b: str
    scorer: str
    pairs: int
    """The cases that have a score under both."""
    unpaired: int
    difference: float | None
    """The mean of b's score minus a's, so above 0 is better."""
    ci_low: float | None
    ci_high: float | None
    pass_or_fail: bool
    improvements: int
    regressions: int
    _grid: Grid = field(compare=False)

    @cached_property
    def improved(self) -> pa.Table:
        """key, request, expected, score_a, score_b, and an answer or error of each. The largest change is first."""
        return self._changed_cases(1)

    @cached_property
    def regressed(self) -> pa.Table:
        return self._changed_cases(-1)

    @property
    def verdict(self) -> str:
        """`better` or `worse` where the whole interval is on one side of 0, and otherwise `inconclusive`."""
        if self.ci_low is not None and self.ci_low > 0:
            return "better"
        return "worse" if self.ci_high is not None and self.ci_high < 0 else "inconclusive"

    def __repr__(self) -> str:
        change = number(self.difference, self.pass_or_fail, change=True)
        bounds = interval(self.ci_low, self.ci_high, self.pass_or_fail, change=True)
        unpaired = f", {self.unpaired:,} more without a score" if self.unpaired else ""
        return (
            f"{self.b} against {self.a} on {self.scorer}: {self.verdict}, {change} (95% interval {bounds}). "
            f"{self.improvements:,} improved and {self.regressions:,} regressed of {self.pairs:,} rows{unpaired}."
        )

    def _repr_html_(self) -> str:
        shown = [
            ("Regressed", self.regressions, self._changed_cases(-1, _SHOWN).to_pylist()),
            ("Improved", self.improvements, self._changed_cases(1, _SHOWN).to_pylist()),
        ]
        return render("comparison.html", comparison=self, shown=shown)

    def _changed_cases(self, sign: int, most: int | None = None) -> pa.Table:
        grid, sizes = self._grid, sign * changes(self._grid, self.a, self.b, self.scorer)
        cases = np.flatnonzero(sizes > 0)
        cases = cases[np.argsort(-sizes[cases], kind="stable")][:most]
        table = grid.spill.take(grid.rows.select(["key", "request", "expected"])[: grid.cases], cases)
        for side, variant, towards in ("a", self.a, -sign), ("b", self.b, sign):
            scores = grid.scores(variant, self.scorer)[:, cases]
            # Of several repeats, the one that shows the change.
            repeats = np.nanargmax(towards * scores, axis=0)
            calls = grid.of(variant).select(["result", "errorMessage", "trace_id"])
            calls = grid.spill.take(calls, repeats * grid.cases + cases)
            table = table.append_column(f"score_{side}", pa.array(case_means(scores)))
            for name in calls.column_names:
                table = table.append_column(f"{name}_{side}", calls[name])
        return table


def changes(grid: Grid, a: str, b: str, scorer: str) -> Scores:
    """Each case's score under b minus that under a."""
    before, after = (case_means(grid.scores(variant, scorer)) for variant in (a, b))
    return np.where(abs(after - before) < _ROUNDING, 0.0, after - before)


def compare(grid: Grid, a: str, b: str, scorer: str) -> Comparison:
    differences, pass_or_fail = changes(grid, a, b, scorer), grid.is_pass_or_fail(scorer)
    unpaired = int(np.isnan(differences).sum())
    return Comparison(
        a,
        b,
        scorer,
        grid.cases - unpaired,
        unpaired,
        *difference_of(differences, pass_or_fail),
        pass_or_fail,
        int((differences > 0).sum()),
        int((differences < 0).sum()),
        grid,
    )
