"""From what the user passed to checked scorers, and from answers to score columns."""

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from aiquery.errors import SetupError, excerpt, own_error
from aiquery.evaluation.cases import is_answered, repeated, values
from aiquery.evaluation.engine_scorers import Judge, Similarity, Sql
from aiquery.evaluation.python_scorer import Python
from aiquery.evaluation.runner import Runner
from aiquery.evaluation.scorer import Score, Scorer, stops_the_evaluation
from aiquery.evaluation.scorers import Contains, Exact, JsonFields, Normalized, Numeric, Regex, Tools

logger = logging.getLogger("aiquery")

ScorerLike = str | Scorer | Callable[..., Any]
Scorers = ScorerLike | Iterable[ScorerLike] | Mapping[str, ScorerLike]

_KINDS: dict[str, type[Scorer]] = {
    scorer.kind: scorer
    for scorer in (Exact, Normalized, Contains, Regex, Numeric, JsonFields, Tools, Similarity, Judge, Sql)
}
_SHORTHAND = re.compile(
    r"(?:(?P<name>[\w-]+)=)?(?P<kind>\w+)(?:@(?P<endpoint>[^:]+))?(?::(?!:)(?P<argument>.*))?", re.DOTALL
)
_SCORES = pa.schema({"value": pa.float64(), "note": pa.string()})
_FAILED = Score(0.0)


def note_column(scorer: str) -> str:
    return f"{scorer}_note"


def named_scorers(given: Scorers) -> dict[str, Scorer]:
    if isinstance(given, Mapping):
        listed = [_scorer(item).model_copy(update={"name": str(name)}) for name, item in given.items()]
    else:
        listed = list(map(_scorer, [given] if isinstance(given, str | Scorer) or callable(given) else given))
    if not listed:
        raise SetupError('There is no scorer. Pass scorers=["exact"], for example.')
    names = [scorer.name or scorer.kind for scorer in listed]
    _refuse_taken(names)
    return {
        name: scorer.model_copy(update={"name": name}) for name, scorer in zip(names, listed, strict=True)
    }


def check_scorers(runner: Runner, scorers: Mapping[str, Scorer], rows: pa.Table, has_expected: bool) -> None:
    """`rows` has the columns that the scorers will see."""
    _refuse_taken([*rows.column_names, *scorers, *map(note_column, scorers)])
    for name, scorer in scorers.items():
        if scorer.needs_expected() and not has_expected:
            raise SetupError(f"The scorer '{name}' needs expected answers. Pass their column as `expected`.")
        scorer.check(runner, rows.slice(0, 0))


def _refuse_taken(columns: list[str]) -> None:
    if twice := repeated([column.lower() for column in columns]):
        raise SetupError(
            f"A scorer needs the name '{excerpt(twice[0])}', which another scorer or a column has. "
            'Name the scorers, as in scorers={"mine": ...} or "mine=exact".'
        )


def with_scores(runner: Runner, rows: pa.Table, scorers: Mapping[str, Scorer]) -> pa.Table:
    """`rows`, with a score and a note for each scorer."""
    scored = rows
    for name, scorer in scorers.items():
        points, notes = _scores(runner, rows, scorer).columns
        # A failed call must not beat any answer, even where scores are negative.
        if miss := min(0.0, pc.min(points).as_py() or 0.0):
            points = pc.if_else(runner.spill.compute(rows.select(["status"]), is_answered), points, miss)
        scored = scored.append_column(name, points).append_column(note_column(name), notes)
    return scored


def _scores(runner: Runner, rows: pa.Table, scorer: Scorer) -> pa.Table:
    """A value and a note for each row. If the scorer raises, its scores are NULL and the evaluation goes on."""

    def beside_the_rows(scores: Iterator[Score]) -> Iterator[pa.RecordBatch]:
        for batch in runner.spill.batches(rows.select(["status"])):
            listed = [next(scores) if answered else _FAILED for answered in values(is_answered(batch))]
            yield pa.record_batch(list(map(list, zip(*listed, strict=True))), _SCORES)

    try:
        return runner.spill.table(_SCORES, beside_the_rows(scorer.score(runner, rows)))
    except Exception as error:
        if stops_the_evaluation(error) or runner.runtime.last_cancellation():
            raise
        cause = excerpt(own_error(error) or error, 500)
        logger.warning("The scorer '%s' failed, so its scores are NULL: %s", scorer.name, cause)
        return runner.spill.table(_SCORES, beside_the_rows(itertools.repeat(Score(None, cause))))


def _scorer(given: ScorerLike) -> Scorer:
    if isinstance(given, Scorer):
        return given
    if isinstance(given, type) and issubclass(given, Scorer):
        return given()
    if callable(given):
        name = getattr(given, "__name__", "")
        return Python(function=given, name=name if name.isidentifier() else None)
    if not isinstance(given, str):
        raise SetupError(f"A scorer is a name, a SQL expression or a function, not {excerpt(given)}.")
    found = _SHORTHAND.fullmatch(given)
    if found is None:
        return Sql(expression=given)
    fields = {name: text for name, text in found.groupdict().items() if text is not None}
    kind = _KINDS.get(fields.pop("kind").lower().replace("normalised", "normalized"))
    if kind is None:
        raise SetupError(
            f"Unknown scorer '{excerpt(given)}'. The scorers are: {', '.join(_KINDS)}. "
            "If it is an expression, put sql: before it."
        )
    if "argument" in fields:
        if kind.argument is None:
            raise SetupError(f"The scorer '{kind.kind}' takes nothing after a colon.")
        fields[kind.argument] = fields.pop("argument")
    return kind(**fields)
