"""Means with 95% intervals. The sample is the cases: the repeats of one are averaged first."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

Scores = NDArray[np.float64]
"""NaN stands for a missing score."""

_TAIL = 0.025


class Estimate(NamedTuple):
    mean: float | None
    low: float | None
    high: float | None


def case_means(scores: Scores) -> Scores:
    """Each case's mean over its repeats, which are the rows of `scores`."""
    with np.errstate(invalid="ignore"):
        means: Scores = np.nansum(scores, axis=0) / (~np.isnan(scores)).sum(axis=0)
    return means


def is_pass_or_fail(scores: Scores) -> bool:
    return bool(np.isin(_present(scores), (0, 1)).all())


def mean_of(means: Scores, pass_or_fail: bool) -> Estimate:
    sample = _present(means)
    return _wilson(sample) if pass_or_fail and sample.size else _student(sample)


def difference_of(differences: Scores, pass_or_fail: bool) -> Estimate:
    sample = _present(differences)
    mean, low, high = _student(sample)
    if mean is not None and pass_or_fail:
        if low is None or high is None or math.isclose(low, high, abs_tol=1e-9):
            # Equal differences leave t no width. Cases unlike them may still be this share of all.
            unseen = 1 - _TAIL ** (1 / sample.size)
            low, high = mean - unseen * (1 + mean), mean + unseen * (1 - mean)
        low, high = max(low, -1.0), min(high, 1.0)
    # So few changes all go one way by chance too often, whatever t says.
    if low is not None and high is not None and 0.5 ** np.count_nonzero(sample) > _TAIL:
        low, high = min(low, 0.0), max(high, 0.0)
    return Estimate(mean, low, high)


def _present(scores: Scores) -> Scores:
    return scores[~np.isnan(scores)]


def _wilson(sample: Scores) -> Estimate:
    share, weight = float(sample.mean()), float(special.ndtri(_TAIL)) ** 2 / sample.size
    centre, margin = share + weight / 2, math.sqrt(weight * share * (1 - share) + weight**2 / 4)
    low, high = (centre - margin) / (1 + weight), (centre + margin) / (1 + weight)
    return Estimate(share, min(max(low, 0.0), share), max(min(high, 1.0), share))


def _student(sample: Scores) -> Estimate:
    if sample.size < 2:
        return Estimate(float(sample[0]) if sample.size else None, None, None)
    mean, error = float(sample.mean()), float(sample.std(ddof=1)) / math.sqrt(sample.size)
    margin = float(special.stdtrit(sample.size - 1, 1 - _TAIL)) * error
    return Estimate(mean, mean - margin, mean + margin)
