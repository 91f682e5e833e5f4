"""The report: one page that needs no network. The rows are JSON, which its script shows a screen at a time."""

import base64
import hashlib
import os
import tempfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from aiquery.evaluation.cases import values
from aiquery.evaluation.comparison import Comparison, changes
from aiquery.evaluation.formats import clipped, summary_cells
from aiquery.evaluation.grid import Grid
from aiquery.evaluation.pages import render
from aiquery.evaluation.runner import Runner
from aiquery.evaluation.scoring import note_column
from aiquery.evaluation.waterfalls import waterfalls

_LONGEST_TEXT = 20_000
_LATENCY_BINS = 40


def write(path: Path, grid: Grid, runner: Runner, comparisons: Sequence[Comparison]) -> Path:
    """Write the page. If that fails, an earlier file at `path` is left as it was."""
    summary = grid.summary().to_pylist()
    script = resources.files(__package__).joinpath("templates", "report.js").read_text("utf-8")
    page = render(
        "report.html",
        run=runner.run,
        grid=grid,
        lines=[summary_cells(line, grid.is_pass_or_fail(line["scorer"])) for line in summary],
        comparisons=sorted(comparisons, key=lambda comparison: comparison.verdict != "worse"),
        scores=[_score_chart(grid, scorer, summary) for scorer in grid.scorers],
        latency=_latency_chart(grid, summary),
        # Without "<", no answer can end the element that holds the data.
        data=orjson.dumps(_data(grid, runner), option=orjson.OPT_SERIALIZE_NUMPY)
        .decode()
        .replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".aiquery-") as folder:
        draft = Path(folder, "report.html")
        draft.write_bytes(page.encode())
        os.replace(draft, path)
    return path


def _score_chart(grid: Grid, scorer: str, summary: list[dict[str, Any]]) -> dict[str, Any]:
    """Positions are percentages of an axis that has 0 and 1 on it."""
    lines = [line for line in summary if line["scorer"] == scorer]
    marks = [line[name] for line in lines for name in ("mean", "ci_low", "ci_high") if line[name] is not None]
    low, high = min([0, *marks]), max([1, *marks])

    def position(value: float | None) -> float:
        return round(float(100 * ((value or 0) - low) / (high - low)), 2)

    bars = [
        {
            "cells": summary_cells(line, grid.is_pass_or_fail(scorer)),
            "bar": sorted([position(0), position(line["mean"])]),
            "whisker": None
            if line["ci_low"] is None
            else [position(line["ci_low"]), position(line["ci_high"])],
        }
        for line in lines
    ]
    return {"scorer": scorer, "bars": bars}


def _latency_chart(grid: Grid, summary: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Histograms on one logarithmic axis, so that a slow tail does not squeeze the rest into one bin."""
    samples = [np.log(np.maximum(np.asarray(grid.latencies(variant)), 0.1)) for variant in grid.variants]
    everything = np.concatenate(samples)
    if not everything.size:
        return None
    edges = np.histogram_bin_edges(everything, _LATENCY_BINS)
    counts = [np.histogram(sample, edges)[0] for sample in samples]
    tallest = max(count.max() for count in counts)
    return {
        "ticks": np.exp(edges[:: _LATENCY_BINS // 4]).tolist(),
        "variants": [
            {"line": line, "heights": np.ceil(100 * count / tallest).tolist()}
            for line, count in zip(summary[:: len(grid.scorers)], counts, strict=True)
        ],
    }


def _data(grid: Grid, runner: Runner) -> dict[str, Any]:
    """Each list under `calls` is in the order variant, repeat, case."""
    rows, baseline = grid.rows, grid.variants[0]

    def texts(column: str, count: int | None = None) -> list[str | None]:
        batches = grid.spill.batches(rows.select([column])[:count])
        return [clipped(value, _LONGEST_TEXT) for batch in batches for value in values(batch[0])]

    return {
        "variants": grid.variants,
        "repeats": grid.repeats,
        "passOrFail": [grid.is_pass_or_fail(scorer) for scorer in grid.scorers],
        "scorers": grid.scorers,
        "cases": {name: texts(name, grid.cases) for name in ("key", "request", "expected")},
        "changes": [
            [changes(grid, baseline, variant, scorer) for scorer in grid.scorers] for variant in grid.variants
        ],
        "calls": {
            "result": texts("result"),
            "error": texts("errorMessage"),
            "latency": np.asarray(rows["latency_ms"]).round(1),
            "trace": values(rows["trace_id"]),
            "spans": waterfalls(rows, runner.runtime.settings),
            "scores": [values(rows[scorer]) for scorer in grid.scorers],
            "notes": [texts(note_column(scorer)) for scorer in grid.scorers],
        },
    }
