"""Writes scores and expected answers beside their traces."""

import hashlib
import operator
from collections.abc import Callable, Iterator, Mapping

import pyarrow as pa

from aiquery.evaluation.cases import counter, values
from aiquery.evaluation.engine_scorers import Judge
from aiquery.evaluation.runner import Runner
from aiquery.evaluation.scorer import Scorer
from aiquery.evaluation.scoring import note_column
from tracing_tables import Annotation


def annotate(runner: Runner, rows: pa.Table, scorers: Mapping[str, Scorer]) -> None:
    tracer = runner.runtime.tracer
    if tracer.writer is None:
        return
    with counter() as count:
        for batch in runner.spill.batches(rows):
            traced = batch.filter(batch["trace_id"].is_valid())
            content = runner.runtime.settings.trace_content
            tracer.writer.append(_annotations(traced, _call_ids(traced, count), scorers, content))
    tracer.flush()


def _call_ids(rows: pa.RecordBatch, count: Callable[[list[str]], list[int]]) -> list[str]:
    """A stable id for each call. Two with the same trace and rowKey are told apart by their order."""
    calls = list(map(operator.add, values(rows["trace_id"]), values(rows["row_key"])))
    return [_digest(f"{call}{earlier or ''}") for call, earlier in zip(calls, count(calls), strict=True)]


def _annotations(
    rows: pa.RecordBatch, calls: list[str], scorers: Mapping[str, Scorer], content: bool
) -> Iterator[Annotation]:
    """An annotation's id depends only on its call and its name, so scoring again replaces it."""
    traces, errors = values(rows["trace_id"]), values(rows["errorMessage"])
    row_keys = values(rows["row_key"])
    metadata = [
        {"variant": variant, "row_key": row_key}
        for variant, row_key in zip(values(rows["variant"]), row_keys, strict=True)
    ]
    for i, expected in enumerate(values(rows["expected"]) if content else ()):
        if expected is not None:
            yield Annotation(
                traces[i], "EXPECTATION", "expected_response", expected, None, metadata[i], calls[i]
            )
    for name, scorer in scorers.items():
        suffix, is_judge = _digest(name), isinstance(scorer, Judge)
        for i, (score, note) in enumerate(
            zip(values(rows[name]), values(rows[note_column(name)]), strict=True)
        ):
            feedback = Annotation(traces[i], "FEEDBACK", name, score, None, metadata[i], calls[i] + suffix)
            # A note or an error may quote the answer.
            if score is None:
                feedback.error, feedback.error_code = note if content else "failed", "SCORER_ERROR"
            elif content:
                feedback.comment = note or errors[i]
            if is_judge:
                feedback.source_type = "LLM_JUDGE"
            yield feedback


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
