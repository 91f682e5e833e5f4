"""The scored rows, seen as variants by repeats by cases."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from aiquery.errors import SetupError, excerpt
from aiquery.evaluation.cases import is_answered
from aiquery.evaluation.spill import Spill
from aiquery.evaluation.statistics import Scores, case_means, is_pass_or_fail, mean_of

_SUMMARY = pa.schema(
    [
        *((name, pa.string()) for name in ("variant", "scorer")),
        *((name, pa.int64()) for name in ("total", "scored", "failed", "unscored")),
        *((name, pa.float64()) for name in ("mean", "ci_low", "ci_high", "latency_p50_ms", "latency_p95_ms")),
        *((name, pa.int64()) for name in ("input_tokens", "output_tokens")),
        ("cost", pa.float64()),
    ]
)


@dataclass(frozen=True)
class Grid:
    spill: Spill
    rows: pa.Table
    variants: list[str]
    repeats: int
    scorers: list[str]

    @property
    def cases(self) -> int:
        return len(self.rows) // (len(self.variants) * self.repeats)

    def of(self, variant: str) -> pa.Table:
        size = self.repeats * self.cases
        return self.rows.slice(_index(self.variants, variant, "variant") * size, size)

    def scores(self, variant: str, scorer: str) -> Scores:
        """A row for each repeat, and a column for each case."""
        _index(self.scorers, scorer, "scorer")
        return np.asarray(self.of(variant)[scorer]).reshape(self.repeats, self.cases)

    def is_pass_or_fail(self, scorer: str) -> bool:
        return is_pass_or_fail(np.asarray(self.rows[scorer]))

    def latencies(self, variant: str) -> pa.ChunkedArray:
        """Of answered calls only, so that quick failures do not make a variant look fast."""
        calls = self.of(variant).select(["status", "latency_ms"])
        return self.spill.compute(
            calls, lambda rows: rows["latency_ms"].filter(is_answered(rows)).drop_null()
        )

    def total(self, variant: str, column: str) -> float | None:
        sums = self.spill.compute(
            self.of(variant).select([column]), lambda rows: pa.repeat(pc.sum(rows[0]), 1)
        )
        total: float | None = pc.sum(sums).as_py()
        return total

    def summary(self) -> pa.Table:
        lines = []
        for variant in self.variants:
            rows = self.of(variant)
            failed = len(rows) - pc.sum(self.spill.compute(rows.select(["status"]), is_answered)).as_py()
            latencies = pc.quantile(self.latencies(variant), q=[0.5, 0.95]).to_pylist()
            used = [self.total(variant, name) for name in ("input_tokens", "output_tokens", "cost")]
            for scorer in self.scorers:
                unscored = rows[scorer].null_count
                counts = len(rows), len(rows) - failed - unscored, failed, unscored
                means = case_means(self.scores(variant, scorer))
                estimate = mean_of(means, self.is_pass_or_fail(scorer))
                line = variant, scorer, *counts, *estimate, *latencies, *used
                lines.append(dict(zip(_SUMMARY.names, line, strict=True)))
        return pa.Table.from_pylist(lines, _SUMMARY)


def _index(names: list[str], name: str, what: str) -> int:
    if name not in names:
        raise SetupError(f"There is no {what} '{excerpt(name)}'. This evaluation has: {', '.join(names)}.")
    return names.index(name)
