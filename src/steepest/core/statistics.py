"""Confidence intervals and tests, all at one level. Importing this does not import SciPy."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from steepest.core.trees import Array

LEVEL = 0.05
_RESAMPLES = 2000


class Interval(NamedTuple):
    """An estimate, and the ends of its 95% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def mean(self) -> float:
        """The estimate, where it is a mean."""
        return self.value

    def map(self, rising: Callable[[float], float]) -> "Interval":
        return Interval(*(float(rising(end)) for end in self))

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}

    def __format__(self, spec: str) -> str:
        spec = spec or "+.4g"
        return f"{self.value:{spec}} (95% interval {self.low:{spec}} to {self.high:{spec}})"

    def __str__(self) -> str:
        return format(self)


@functools.cache
def student_t(freedom: int) -> float:
    """The t that Student's |T| exceeds with probability `LEVEL`. SciPy's import would outlast a short run.

    With t = √ν tan θ, the density of θ is proportional to cos^(ν−1) θ. Newton's method inverts its integral,
    which is concave, so the steps from zero never overshoot.
    """
    nodes, weights = np.polynomial.legendre.leggauss(24)
    peak = 2 * math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(math.pi)
    angle = 0.0
    for _ in range(12):
        within = angle / 2 * float(weights @ np.cos(angle / 2 * (nodes + 1)) ** (freedom - 1))
        angle += ((1 - LEVEL) / peak - within) / math.cos(angle) ** (freedom - 1)
    return math.sqrt(freedom) * math.tan(angle)


def mean_interval(values: Array) -> Interval:
    """Student's, for the mean of independent values. It has no ends with fewer than two."""
    count = len(values)
    mean = float(np.mean(values)) if count else math.nan
    return _around(mean, student_t(count - 1) * np.std(values, ddof=1) / math.sqrt(count) if count > 1 else math.inf)


def jackknife_interval(value: float, *left_out: Sequence[float]) -> Interval:
    """For a statistic of independent samples: each of `left_out` has its values without each batch of one in turn."""
    margins = (student_t(len(each) - 1) * np.std(each) * math.sqrt(len(each) - 1) for each in left_out if each)
    return _around(value, math.hypot(*margins))


def middle_half(values: Array) -> Array:
    """Sorted along the last axis, without the lowest and the highest quarter, each rounded down."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4]


def iqm(values: Array) -> Array:
    """The interquartile mean over the last axis."""
    return np.asarray(middle_half(values).mean(-1))


def iqm_interval(scores: Array) -> Interval:
    """The IQM of `[strata, values]`, with a percentile bootstrap that resamples within each stratum."""
    draws = np.random.default_rng(0).integers(scores.shape[1], size=(_RESAMPLES, *scores.shape))
    resampled = iqm(np.take_along_axis(scores[None], draws, axis=2).reshape(_RESAMPLES, -1))
    low, high = np.quantile(resampled, [LEVEL / 2, 1 - LEVEL / 2], method="inverted_cdf")  # Safe with -inf.
    return Interval(float(iqm(scores.ravel())), float(low), float(high))


def sign_test(wins: int, losses: int) -> float:
    """The two-sided p-value of wins and losses being equally likely."""
    from scipy.special import bdtr

    return min(2 * float(bdtr(min(wins, losses), wins + losses, 0.5)), 1.0)


def rate_bound(count: int, trials: int) -> float:
    """The rate of an event that `count` in `trials` prove it to be under (Clopper and Pearson, one-sided)."""
    from scipy.special import betaincinv

    return 1.0 if count == trials else float(betaincinv(count + 1, trials - count, 1 - LEVEL))


def holm(p: Array) -> Array:
    """p-values raised so that the chance of any false rejection among them stays within the level."""
    order = np.argsort(p)
    adjusted = np.empty(len(p))
    adjusted[order] = np.maximum.accumulate(p[order] * np.arange(len(p), 0, -1))
    return np.minimum(adjusted, 1)


def _around(value: float, margin: float) -> Interval:
    ends = (value - margin, value + margin) if math.isfinite(margin) else (-math.inf, math.inf)
    return Interval(float(value), *map(float, ends))
