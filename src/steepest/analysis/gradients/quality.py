"""What samples of a gradient say, with 95% intervals from a jackknife over their batches.

A noisy mean is longer than the true one, and in many dimensions far longer. Every squared length here
therefore leaves out each group's product with itself, which makes it unbiased.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from steepest.analysis.gradients.sampling import Sample
from steepest.core.statistics import Interval, jackknife_interval
from steepest.core.trees import Array


class Products(NamedTuple):
    """Unbiased estimates for two independent samples with means a and b."""

    aa: float
    ab: float
    bb: float
    along: float  # The mean over a's batches of (unit vector of the batch) · b.
    noise: float  # The total variance of one group of a, times its steps.
    raw: float  # The squared length of a's sample mean, noise and all.


def jackknife(a: Sample, b: Sample) -> Callable[[Callable[[Products], float]], Interval]:
    """For two independent samples, such as an estimator's and its reference: the interval of any statistic."""
    gram_a, gram_ab, gram_b = a.sums @ a.sums.T, a.sums @ b.sums.T, b.sums @ b.sums.T
    lengths = np.sqrt(np.diag(gram_a))

    def products(u: Array, v: Array) -> Products:
        """Over the batches that the masks `u` and `v` keep."""
        n, aa, dots = u @ a.groups, _squared_mean(a, gram_a, u), gram_ab @ v / (v @ b.groups)
        along = u @ (dots / np.where(lengths > 0, lengths, 1)) / u.sum()
        noise = max(u @ a.squares / n - aa, 0.0) * (u @ a.steps) / n
        return Products(aa, u @ dots / n, _squared_mean(b, gram_b, v), along, noise, u @ gram_a @ u / n**2)

    @np.errstate(all="ignore")
    def interval(statistic: Callable[[Products], float]) -> Interval:
        every_a, every_b = np.ones(len(gram_a)), np.ones(len(gram_b))
        without_a = [statistic(products(kept, every_b)) for kept in 1 - np.eye(len(gram_a)) if kept.any()]
        without_b = [statistic(products(every_a, kept)) for kept in 1 - np.eye(len(gram_b)) if kept.any()]
        return jackknife_interval(statistic(products(every_a, every_b)), without_a, without_b)

    return interval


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
    return _alone(reference, lambda p: p.aa)


def accuracy(reference: Sample) -> Interval | None:
    """The cosine between a reference's mean and the true gradient."""
    if squared_length(reference).low <= 0:
        return None
    return _cosine(_alone(reference, lambda p: np.sqrt(p.aa / p.raw)))


def agreement(a: Sample, b: Sample) -> Interval | None:
    """The cosine between the true means of two samples."""
    if min(squared_length(a).low, squared_length(b).low) <= 0:
        return None
    return _cosine(jackknife(a, b)(lambda p: p.ab / np.sqrt(p.aa) / np.sqrt(p.bb)))


def quality(sample: Sample, reference: Sample, unbiased: bool) -> Quality:
    """After n steps an estimate has cos² ≈ (a·b)² / |b|² / (|a|² + noise / n); 45° is where that is ½."""
    interval, length = jackknife(sample, reference), squared_length(reference)
    with np.errstate(over="ignore"):
        noise = interval(lambda p: np.log(max(p.noise, 1e-300))).map(np.exp)
    noise = noise if noise.value > 1e-299 else Interval(0.0, 0.0, 0.0)
    if length.low <= 0:
        bounded = unbiased and length.high > 0 and noise.low > 0
        return Quality(noise, None, None, Interval(math.nan, noise.low / length.high, math.inf) if bounded else None)
    cosine = _cosine(interval(lambda p: p.along / np.sqrt(p.bb)))
    if not sample.squares.any():  # It met no change in the return, and a rare one could point anywhere.
        return Quality(noise, cosine, None, None)
    if unbiased:
        limit: Interval | None = Interval(1.0, 1.0, 1.0)
        signal, useful = length.value, length
    else:
        limit, signal = agreement(sample, reference), squared_length(sample).value
        useful = interval(lambda p: 2 * p.ab * abs(p.ab) / p.bb - p.aa)
    ends = ((noise.value, useful.value), (noise.low, useful.high), (noise.high, useful.low))
    steps = Interval(*(top / bottom if bottom > 0 else math.inf for top, bottom in ends))
    if useful.low <= 0 < useful.high:
        steps = steps._replace(value=math.nan)
    return Quality(noise, cosine, limit, steps, signal)


def _alone(sample: Sample, statistic: Callable[[Products], float]) -> Interval:
    return jackknife(sample, Sample.of_rows(sample.sums[:1]))(statistic)


def _squared_mean(sample: Sample, gram: Array, kept: Array) -> float:
    count, total = kept @ sample.groups, kept @ gram @ kept
    squared: float = total if count == 1 else (total - kept @ sample.squares) / (count * (count - 1))
    return squared


def _cosine(interval: Interval) -> Interval | None:
    return interval.map(lambda end: np.clip(end, -1, 1)) if math.isfinite(interval.value) else None
