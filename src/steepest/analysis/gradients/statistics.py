"""What samples of a gradient say, with 95% intervals from a jackknife over their batches.

A noisy mean is longer than the true one, and in many dimensions far longer. Every squared length here
therefore leaves out each group's product with itself, which makes it unbiased.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from steepest.analysis.gradients.sampling import Sample
from steepest.core.statistics import Interval
from steepest.core.trees import Array

MIN_BATCHES = 4


class Products(NamedTuple):
    """Unbiased estimates for two independent samples with means a and b."""

    aa: float
    ab: float
    bb: float
    along: float  # The mean over a's batches of (unit vector of the batch) · b.
    noise: float  # The total variance of one group of a, times its steps.
    raw: float  # The squared length of a's sample mean, noise and all.


class Pair:
    """Two independent samples, such as an estimator's and its reference."""

    def __init__(self, a: Sample, b: Sample) -> None:
        self._a, self._b = a, b
        self._aa, self._ab, self._bb = a.sums @ a.sums.T, a.sums @ b.sums.T, b.sums @ b.sums.T

    def interval(self, statistic: Callable[[Products], float]) -> Interval:
        from scipy.special import stdtrit

        every_a, every_b = np.ones(len(self._aa)), np.ones(len(self._bb))
        with np.errstate(all="ignore"):
            value = statistic(self._products(every_a, every_b))
            without = [[statistic(self._products(kept, every_b)) for kept in _each_left_out(len(every_a))]]
            without += [[statistic(self._products(every_a, kept)) for kept in _each_left_out(len(every_b))]]
            half = math.hypot(*(stdtrit(len(v) - 1, 0.975) * np.std(v) * math.sqrt(len(v) - 1) for v in without if v))
        if not math.isfinite(half):
            return Interval(float(value), -math.inf, math.inf)
        return Interval(float(value), float(value - half), float(value + half))

    def _products(self, u: Array, v: Array) -> Products:
        """Over the batches that the masks `u` and `v` keep."""
        a, b = self._a, self._b
        n, m = u @ a.groups, v @ b.groups
        aa, dots = _squared_mean(a, self._aa, u), self._ab @ v / m
        lengths = np.sqrt(np.diag(self._aa))
        along = u @ (dots / np.where(lengths > 0, lengths, 1)) / u.sum()
        noise = max(u @ a.squares / n - aa, 0.0) * (u @ a.steps) / n
        return Products(aa, u @ dots / n, _squared_mean(b, self._bb, v), along, noise, u @ self._aa @ u / n**2)


class Quality(NamedTuple):
    """Each is None when the data cannot tell."""

    noise: Interval  # Variance times steps.
    cosine: Interval | None  # Of one batch's estimate with the true gradient.
    limit: Interval | None  # The cosine that endless steps would give.
    steps: Interval | None  # That bring the estimate within 45°. Its value may be NaN beside a lower bound.
    signal: float | None = None  # The squared length of the estimator's true mean.

    def cosine_after(self, steps: Array) -> Array | None:
        if not (self.limit and self.signal):
            return None
        return self.limit.value / np.sqrt(1 + self.noise.value / (self.signal * steps))


def squared_length(reference: Sample) -> Interval:
    """Of the true gradient. Unless its `low` is above zero, the sample shows no direction."""
    return _alone(reference).interval(lambda p: p.aa)


def accuracy(reference: Sample) -> Interval | None:
    """The cosine between a reference's mean and the true gradient."""
    if squared_length(reference).low <= 0:
        return None
    return _cosine(_alone(reference).interval(lambda p: np.sqrt(p.aa / p.raw)))


def agreement(a: Sample, b: Sample) -> Interval | None:
    """The cosine between the true means of two samples."""
    if min(squared_length(a).low, squared_length(b).low) <= 0:
        return None
    return _cosine(Pair(a, b).interval(lambda p: p.ab / np.sqrt(p.aa) / np.sqrt(p.bb)))


def quality(sample: Sample, reference: Sample, unbiased: bool) -> Quality:
    """After n steps an estimate has cos² ≈ (a·b)² / |b|² / (|a|² + noise / n); 45° is where that is ½."""
    pair, length = Pair(sample, reference), squared_length(reference)
    with np.errstate(over="ignore"):
        noise = pair.interval(lambda p: np.log(max(p.noise, 1e-300))).map(np.exp)
    noise = noise if noise.value > 1e-299 else Interval(0.0, 0.0, 0.0)
    if length.low <= 0:
        bounded = unbiased and length.high > 0 and noise.low > 0
        return Quality(noise, None, None, Interval(math.nan, noise.low / length.high, math.inf) if bounded else None)
    cosine = _cosine(pair.interval(lambda p: p.along / np.sqrt(p.bb)))
    if unbiased:
        limit: Interval | None = Interval(1.0, 1.0, 1.0)
        signal, useful = length.value, length
    else:
        limit, signal = agreement(sample, reference), squared_length(sample).value
        useful = pair.interval(lambda p: 2 * p.ab * abs(p.ab) / p.bb - p.aa)
    ends = ((noise.value, useful.value), (noise.low, useful.high), (noise.high, useful.low))
    steps = Interval(*(top / bottom if bottom > 0 else math.inf for top, bottom in ends))
    if useful.low <= 0 < useful.high:
        steps = steps._replace(value=math.nan)
    return Quality(noise, cosine, limit, steps, signal)


def _alone(sample: Sample) -> Pair:
    return Pair(sample, Sample.of_rows(sample.sums[:1]))


def _squared_mean(sample: Sample, gram: Array, kept: Array) -> float:
    count, total = kept @ sample.groups, kept @ gram @ kept
    squared: float = total if count == 1 else (total - kept @ sample.squares) / (count * (count - 1))
    return squared


def _each_left_out(count: int) -> Array:
    return 1 - np.eye(count) if count > 1 else np.empty((0, 1))


def _cosine(interval: Interval) -> Interval | None:
    return interval.map(lambda end: np.clip(end, -1, 1)) if math.isfinite(interval.value) else None
