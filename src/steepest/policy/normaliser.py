"""Running moments of a policy's inputs, in float64."""

import numpy as np

from steepest.batch import Moments
from steepest.trees import Array, Namespace

_ROUNDING = 1e-7  # A spread this small beside the mean is float32 jitter, not signal.


def empty(size: int) -> Moments:
    return Moments(np.zeros(()), np.zeros(size), np.zeros(size))


def pool(xp: Namespace, groups: Moments) -> Moments:
    """The moments of several groups together. Counts are `[G]`; means and variances are `[G, size]`."""
    count = groups.count.sum()
    share = (groups.count / xp.maximum(count, 1))[:, None]
    mean = (share * groups.mean).sum(0)
    return Moments(count, mean, (share * (groups.variance + (groups.mean - mean[None]) ** 2)).sum(0))


def merge(xp: Namespace, old: Moments, new: Moments) -> Moments:
    count = old.count + new.count
    share = new.count / xp.maximum(count, 1)
    shift = new.mean - old.mean
    variance = (1 - share) * (old.variance + share * shift**2) + share * new.variance
    return Moments(count, old.mean + share * shift, variance)


def of_rows(xp: Namespace, rows: Array, valid: Array) -> Moments:
    return pool(xp, Moments(valid.astype(xp.float64), rows, 0.0))


def gain(xp: Namespace, moments: Moments) -> Array:
    """1 / spread. A feature that has never varied gets 0, so that its first change moves nothing."""
    spread = xp.sqrt(moments.variance)
    varies = spread > _ROUNDING * xp.abs(moments.mean)
    return xp.where(varies, 1 / xp.where(varies, spread, 1), xp.where(moments.count > 0, 0.0, 1.0))
