"""The scorers that run SQL or make calls, which are limited, traced and journalled like any other."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pydantic import Field

from aiquery.errors import SetupError, excerpt, own_error
from aiquery.evaluation.cases import text_of, texts, values
from aiquery.evaluation.runner import Runner
from aiquery.evaluation.scorer import ReferenceScorer, Score, Scorer, as_score

_CORRECT = "The response answers the request correctly, and agrees with the expected answer if there is one."
_SCORE_TYPES = (pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)


class Sql(Scorer):
    """A boolean or numeric SQL expression, in the engine's dialect, over the columns of `Evaluation.rows`.

    >>> Sql(name="short", expression="length(result) < 200").name
    'short'
    """

    kind, argument = "sql", "expression"
    expression: str

    def check(self, runner: Runner, rows: pa.Table) -> None:
        try:
            scores = runner.select(rows, self.expression)
        except Exception as error:
            cause = own_error(error) or excerpt(error, 400)
            raise SetupError(f"The SQL of the scorer '{self.name}' cannot run: {cause}") from None
        if not any(is_kind(scores.type) for is_kind in _SCORE_TYPES):
            raise SetupError(
                f"The SQL of the scorer '{self.name}' gives {scores.type}. Make it a boolean or a number."
            )

    def score(self, runner: Runner, rows: pa.Table) -> Iterator[Score]:
        for batch in runner.spill.batches(pa.table({"score": runner.select(rows, self.expression)})):
            yield from map(as_score, values(batch["score"]))


class Similarity(ReferenceScorer):
    """The cosine of the answer's and the expected text's embeddings. With `threshold`, whether it reaches that.

    >>> Similarity(endpoint="embed", threshold=0.8).threshold
    0.8
    """

    kind, argument = "similarity", "threshold"
    endpoint: str | None = None
    """By default the setting `default_embedding_endpoint`."""
    threshold: float | None = None

    def check(self, runner: Runner, rows: pa.Table) -> None:
        super().check(runner, rows)
        runner.check("ai_similarity", {"endpoint": self.endpoint}, ["expr1", "expr2"])

    def score(self, runner: Runner, rows: pa.Table) -> Iterator[Score]:
        pairs = (
            pa.record_batch({"expr1": batch["result"], "expr2": texts(self.references(batch))})
            for batch in runner.answered(rows)
        )
        constants = self.model_dump(include={"endpoint"}, exclude_none=True)
        for cosines in runner.call("ai_similarity", constants, pairs):
            yield from map(self._score, values(cosines))

    def _score(self, outcome: dict[str, Any] | None) -> Score:
        if outcome is None or outcome["result"] is None:
            return Score(None, outcome["errorMessage"] if outcome else "The expected value is NULL.")
        if self.threshold is None:
            return Score(outcome["result"])
        return Score(float(outcome["result"] >= self.threshold), f"The cosine is {outcome['result']:.3f}.")


class Judge(ReferenceScorer):
    """`ai_judge`'s verdict on the answer. The judge also sees the request, and the expected answer if any.

    >>> Judge(name="polite", endpoint="big", criteria="It is polite, and promises no refund.").name
    'polite'
    """

    kind, argument = "judge", "criteria"
    endpoint: str | None = None
    """By default the setting `default_endpoint`."""
    criteria: str = Field(default=_CORRECT, min_length=1)
    modelParameters: dict[str, Any] = Field(default_factory=dict)

    def needs_expected(self) -> bool:
        return False

    def check(self, runner: Runner, rows: pa.Table) -> None:
        super().check(runner, rows)
        runner.check("ai_judge", self._constants(runner), ["request", "response", "criteria"])

    def score(self, runner: Runner, rows: pa.Table) -> Iterator[Score]:
        cases = map(self._arguments, runner.answered(rows))
        for verdicts in runner.call("ai_judge", self._constants(runner), cases):
            yield from map(self._score, values(verdicts))

    def _arguments(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        return pa.record_batch(
            {
                "request": texts(rows["request"]),
                "response": rows["result"],
                "criteria": pa.repeat(self.criteria, len(rows)),
                "expected": texts(self.references(rows)),
                # With one rowKey, equal answers get one verdict, so the judge's noise shows as no difference.
                "rowKey": pa.repeat("judge", len(rows)),
            }
        )

    def _score(self, outcome: dict[str, Any] | None) -> Score:
        if outcome is None or outcome["result"] is None:
            return Score(None, outcome["errorMessage"] if outcome else "The request is NULL.")
        return Score(float(outcome["result"]["verdict"]), outcome["result"]["rationale"])

    def _constants(self, runner: Runner) -> dict[str, str]:
        endpoint = self.endpoint or runner.runtime.settings.default_endpoint
        if endpoint is None:
            raise SetupError(
                f"The scorer '{self.name}' has no endpoint. Write judge@name, or set default_endpoint."
            )
        return {"endpoint": endpoint, "modelParameters": text_of(self.modelParameters)}
