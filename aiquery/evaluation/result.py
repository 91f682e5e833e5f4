"""What `ai.evaluate` returns."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from aiquery.errors import SetupError, excerpt
from aiquery.evaluation import report
from aiquery.evaluation.annotations import annotate
from aiquery.evaluation.answers import Answers
from aiquery.evaluation.cases import Cases, read
from aiquery.evaluation.comparison import Comparison, compare
from aiquery.evaluation.formats import summary_cells
from aiquery.evaluation.grid import Grid
from aiquery.evaluation.pages import render
from aiquery.evaluation.runner import Runner
from aiquery.evaluation.scorer import Scorer
from aiquery.evaluation.scoring import Scorers, check_scorers, named_scorers, note_column, with_scores
from aiquery.evaluation.variants import named_variants


class Evaluation:
    """Answers and their scores. Reading them makes no call.

    >>> result = ai.evaluate("questions", ["old", "new"])  # doctest: +SKIP
    >>> result.rows.filter("exact = 0").show()  # doctest: +SKIP
    """

    def __init__(
        self, runner: Runner, answers: pa.Table, variants: list[str], repeats: int, has_expected: bool
    ) -> None:
        self._runner = runner
        self._grid = Grid(runner.spill, answers, variants, repeats, [])
        self._has_expected = has_expected

    @property
    def run(self) -> str | None:
        """The name under which the answers are kept. None with `placement="executors"`."""
        return self._runner.run

    @property
    def variants(self) -> list[str]:
        return list(self._grid.variants)

    @property
    def scorers(self) -> list[str]:
        return list(self._grid.scorers)

    @property
    def rows(self) -> Any:
        """A DuckDB relation or a Spark DataFrame, with a row for each call and a column for each scorer."""
        return self._runner.engine.from_arrow(self._grid.rows)

    def to_arrow(self) -> pa.Table:
        """`rows` as an Arrow table, which outlives the connection."""
        return self._grid.rows

    def to_arrow_reader(self) -> pa.RecordBatchReader:
        """`rows` a batch at a time, of which only the one in hand stays in memory."""
        rows = self._grid.rows
        return pa.RecordBatchReader.from_batches(rows.schema, self._grid.spill.batches(rows))

    def summary(self) -> pa.Table:
        """A row for each variant and scorer: counts, the mean with its 95% interval, latency, tokens and cost."""
        return self._grid.summary()

    def compare(self, a: str | None = None, b: str | None = None, scorer: str | None = None) -> Comparison:
        """How `b` did against `a`, row by row. By default the first two variants, on the first scorer."""
        if len(self.variants) < 2:
            raise SetupError("A comparison needs two variants. Pass two in `endpoints`.")
        others = (name for name in self.variants if name not in (a, b))
        return compare(self._grid, a or next(others), b or next(others), scorer or self.scorers[0])

    def score(self, scorers: Scorers) -> Self:
        """Add scorers, without asking the variants again. They may read the earlier scores."""
        named = named_scorers(scorers)
        with self._runner.running():
            check_scorers(self._runner, named, self._grid.rows, self._has_expected)
            self._add(named)
        return self

    def report(self, path: str | Path = "report.html") -> Path:
        """Write one self-contained page, in which the first variant is the baseline."""
        return report.write(Path(path), self._grid, self._runner, self._comparisons())

    def __repr__(self) -> str:
        lines = self._lines()
        cells = [list(lines[0]), *(list(map(excerpt, line.values())) for line in lines)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
        return "\n".join([*table, *self._remarks()])

    def _repr_html_(self) -> str:
        return render("summary.html", lines=self._lines(), remarks=self._remarks())

    def _add(self, scorers: Mapping[str, Scorer]) -> None:
        rows = with_scores(self._runner, self._grid.rows, scorers)
        self._grid = dataclasses.replace(self._grid, rows=rows, scorers=[*self.scorers, *scorers])
        annotate(self._runner, rows, scorers)

    def _lines(self) -> list[dict[str, str]]:
        return [
            summary_cells(line, self._grid.is_pass_or_fail(line["scorer"]))
            for line in self.summary().to_pylist()
        ]

    def _remarks(self) -> list[str]:
        """The comparisons, and a first cause for each kind of missing score."""
        rows, remarks = self._grid.rows, list(map(repr, self._comparisons()))
        failed = self._grid.spill.compute(rows.select(["errorMessage"]), lambda batch: batch[0].is_valid())
        causes = [("The first failed call", failed, "errorMessage")] + [
            (f"The first call that {name} left unscored", rows[name].is_null(), note_column(name))
            for name in self.scorers
        ]
        for kind, applies, column in causes:
            if (first := pc.index(applies, True).as_py()) >= 0:
                remarks.append(f"{kind}: {excerpt(rows[column][first].as_py(), 300)}")
        return remarks

    def _comparisons(self) -> list[Comparison]:
        baseline, *others = self.variants
        return [compare(self._grid, baseline, other, scorer) for other in others for scorer in self.scorers]


def evaluated(
    runner: Runner,
    data: Any,
    endpoints: Any,
    request: str,
    expected: str | None,
    key: str | None,
    scorers: Scorers,
    repeats: int,
) -> Evaluation:
    """Checks all that it can before the first call."""
    if not isinstance(repeats, int) or repeats < 1:
        raise SetupError(f"repeats must be a whole number of at least 1, not {excerpt(repeats)}.")
    variants, named = named_variants(endpoints), named_scorers(scorers)
    with runner.running():
        for variant in variants.values():
            variant.check(runner)
        table = read(runner.engine, runner.spill, data, at_once=runner.on_executors)
        cases = Cases(runner.spill, table, request, expected, key)
        answers = Answers(runner, cases, variants, repeats)
        check_scorers(runner, named, answers.empty(), cases.expected is not None)
        result = Evaluation(runner, answers.fetch(), list(variants), repeats, cases.expected is not None)
        result._add(named)
    return result
