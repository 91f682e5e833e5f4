"""The summary and the comparison, against scipy."""

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

import aiquery
from tests.stand_ins.counting import echo, status


def stored(ai, a, b, **options):
    """An evaluation whose variants `a` and `b` have these scores. NaN is unscored."""
    data = pa.table({"question": ["q"] * len(a), "a": a, "b": b})
    variants = [{"response": "a"}, {"response": "b"}]
    return ai.evaluate(data, variants, scorers=lambda result: float(result), **options)


def bounds(line):
    return line["ci_low"], line["ci_high"]


@pytest.mark.parametrize("repeats", [1, 5])
def test_pass_rates_and_their_difference_do_not_narrow_with_repeats(ai, repeats):
    a, b = (np.random.default_rng(seed).random(200) < share for seed, share in ((1, 0.5), (2, 0.8)))
    result = stored(ai, a * 1, b * 1, repeats=repeats)
    for line, passes in zip(result.summary().to_pylist(), (a, b), strict=True):
        assert line["mean"] == pytest.approx(passes.mean())
        assert bounds(line) == pytest.approx(
            stats.binomtest(passes.sum(), 200).proportion_ci(method="wilson")
        )

    comparison = result.compare("a", "b")
    assert comparison.difference == pytest.approx(b.mean() - a.mean())
    assert (comparison.ci_low, comparison.ci_high) == pytest.approx(
        stats.ttest_rel(b * 1, a * 1).confidence_interval()
    )
    assert comparison.improved["key"].to_pylist() == (np.flatnonzero(b & ~a) + 1).tolist()
    assert comparison.regressed["key"].to_pylist() == (np.flatnonzero(a & ~b) + 1).tolist()
    assert (comparison.verdict, result.compare("b").verdict, result.compare(b="a").verdict) == (
        "better",
        "worse",
        "worse",
    )


def test_graded_scores_pair_only_where_both_are_scored(ai):
    a, b = np.random.default_rng(3).normal(3, 1, (2, 40))
    a[0] = b[1] = np.nan
    result = stored(ai, a, b)
    assert bounds(result.summary().to_pylist()[0]) == pytest.approx(
        stats.ttest_1samp(a[1:], 0).confidence_interval()
    )
    comparison = result.compare()
    assert (comparison.pairs, comparison.unpaired) == (38, 2)
    assert (comparison.ci_low, comparison.ci_high) == pytest.approx(
        stats.ttest_rel(b[2:], a[2:]).confidence_interval()
    )
    worst = comparison.regressed.to_pylist()[0]
    assert worst["score_b"] - worst["score_a"] == pytest.approx(np.nanmin(b - a))


@pytest.mark.parametrize(("rows", "verdict"), [(1, "inconclusive"), (3, "inconclusive"), (6, "better")])
def test_a_few_rows_that_all_flip_prove_as_little_as_a_sign_test(ai, rows, verdict):
    assert stored(ai, [0] * rows, [1] * rows).compare().verdict == verdict
    assert (stats.binomtest(rows, rows).pvalue < 0.05) == (verdict == "better")


@pytest.mark.parametrize(("before", "after"), [(0, 1), (2, 4)])
@pytest.mark.parametrize(("changed", "same"), [(2, 0), (4, 1), (5, 95), (6, 94)])
def test_no_verdict_rests_on_fewer_changes_than_a_sign_test_needs(ai, before, after, changed, same):
    comparison = stored(ai, [before] * (changed + same), [after] * changed + [before] * same).compare()
    assert (comparison.verdict == "better") == (stats.binomtest(changed, changed).pvalue < 0.05)


def test_no_flips_still_leave_an_interval(ai):
    comparison = stored(ai, [0, 1] * 5, [0, 1] * 5).compare()
    assert (
        comparison.ci_high == -comparison.ci_low == pytest.approx(stats.binomtest(0, 10).proportion_ci().high)
    )


def test_a_regression_shows_the_repeat_that_failed(ai, server, questions):
    server.answer = lambda call: "wrong" if "chat" in call.path and call.number % 3 == 1 else echo(call)
    with ai.run("r"):
        ai.evaluate(questions[:1], ["model"], repeats=3)
        (row,) = ai.evaluate(questions[:1], ["bot", "model"], repeats=3).compare().regressed.to_pylist()
    assert (row["score_a"], row["score_b"], row["result_b"]) == (1, pytest.approx(2 / 3), "wrong")


def test_latency_is_that_of_answers(ai, server, questions):
    server.answer = lambda call: echo(call) if call.text < "q4" else status(400)
    server.delay = lambda call: 0.1 * (call.text < "q4")
    result = ai.evaluate(questions, ["bot"])
    (line,) = result.summary().to_pylist()
    expected = np.percentile(result.to_arrow()["latency_ms"][:4], [50, 95])
    assert [line["latency_p50_ms"], line["latency_p95_ms"]] == pytest.approx(expected)


def test_unknown_names_are_refused_with_the_known_ones(ai):
    result = stored(ai, [1], [1])
    with pytest.raises(aiquery.SetupError, match=r"no variant 'c'\. This evaluation has: a, b"):
        result.compare("a", "c")
    with pytest.raises(aiquery.SetupError, match="no scorer 'c'"):
        result.compare(scorer="c")


def test_almost_all_is_never_shown_as_all(ai):
    assert "100.0%" not in repr(stored(ai, [0] + [1] * 4999, [0] * 5000)).splitlines()[1]
