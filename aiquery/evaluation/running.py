"""`ai.evaluate`."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from aiquery.errors import SetupError, excerpt

if TYPE_CHECKING:
    from aiquery.evaluation.result import Evaluation
    from aiquery.evaluation.scoring import Scorers
    from aiquery.evaluation.variants import Variant, VariantLike
    from aiquery.registration import Registration


def evaluate(
    ai: "Registration",
    data: Any,
    endpoints: "str | Variant | Iterable[VariantLike] | Mapping[str, VariantLike]",
    request: str = "question",
    expected: str | None = None,
    key: str | None = None,
    scorers: "Scorers" = ("exact",),
    repeats: int = 1,
    run: str | None = None,
) -> "Evaluation":
    """Send every row to every variant, and score the answers. All calls are made before this returns.

    Args:
        data: A table's name, a DuckDB relation, a DataFrame or an Arrow table.
        endpoints: The variants: endpoint names, or dicts with the fields of `aiquery.evaluation.Variant`.
        request: The column to send.
        expected: The column of right answers. By default `answer`, if there is one.
        key: The column that tells rows apart. By default `id`, if there is one, or else the row's number.
        scorers: Names such as "exact", scorers of `aiquery.evaluation`, SQL expressions or functions.
        repeats: The calls that each row gets from each variant.
        run: Names the run. Do it again, and only what is missing is sent.

    >>> result = ai.evaluate("questions", ["bot-v1", "bot-v2"], scorers=["normalized"])  # doctest: +SKIP
    >>> result.compare("bot-v1", "bot-v2").difference  # doctest: +SKIP
    0.08
    """
    # Imported here, so that `aiquery.register` does not wait for them.
    from aiquery.evaluation.answers import Answers
    from aiquery.evaluation.cases import Cases
    from aiquery.evaluation.result import Evaluation
    from aiquery.evaluation.runner import Runner
    from aiquery.evaluation.scoring import check_scorers, named_scorers
    from aiquery.evaluation.sources import read
    from aiquery.evaluation.variants import named_variants

    if not isinstance(repeats, int) or repeats < 1:
        raise SetupError(f"repeats must be a whole number of at least 1, not {excerpt(repeats)}.")
    variants, named = named_variants(endpoints), named_scorers(scorers)
    runner = Runner(ai, run)
    with runner.running():
        for variant in variants.values():
            variant.check(runner)
        cases = Cases(runner.spill, read(runner, data), request, expected, key)
        answers = Answers(runner, cases, variants, repeats)
        check_scorers(runner, named, answers.empty(), cases.expected is not None)
        result = Evaluation(runner, answers.fetch(), list(variants), repeats, cases.expected is not None)
        result._add(named)
    return result
