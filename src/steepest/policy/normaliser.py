"""Running moments of a policy's inputs, in float64."""

import numpy as np

from steepest.core.batch import Moments
from steepest.core.trees import Array, Namespace
from steepest.policy.actors.base import Weights

_ROUNDING = 1e-14  # A spread this small beside the mean is float64's jitter, not signal.
_USUAL_DEVIATION = 0.75  # Mean absolute deviation, in standard deviations. A Gaussian's is 0.8.


def empty(size: int) -> Moments:
    return Moments(np.zeros(()), np.zeros(size), np.zeros(size))


def pool(xp: Namespace, groups: Moments) -> Moments:
    """The moments of several groups together. Counts are `[G]`; means and variances are `[G, size]`."""
    count = groups.count.sum()
    share = (groups.count / xp.maximum(count, 1))[:, None]
    mean = (share * groups.mean).sum(0)
    deviation = groups.mean - mean[None]
    variance = (share * (groups.variance + deviation**2)).sum(0)
    # Where an input barely moves beside its size, the rounding of its mean would pass for its spread.
    error = (share * deviation).sum(0)
    error = xp.where(error**2 > 1e-6 * variance, error, 0.0)
    return Moments(count, mean + error, xp.maximum(variance - error**2, 0.0))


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


def applied(xp: Namespace, weights: Weights, moments: Moments) -> Weights:
    return weights._replace(centre=xp.where(moments.count > 0, moments.mean, weights.centre), gain=gain(xp, moments))


def tempered_gain(xp: Namespace, earlier: Array, old: Moments, new: Moments, rows: Array) -> Array:
    """`gain`, lowered for inputs that are mostly at rest, such as contact forces.

    An input that fires on a share p of steps lies 1/√p standard deviations out when it does, and drowns the
    rest. Scaled by its mean absolute deviation over its variance, it lies two or three units out however rare it is.
    The running deviation is recovered from the `earlier` result, for `old`; `rows` are what `new` has seen since.
    """
    plain, share = gain(xp, new), (new.count - old.count) / xp.maximum(new.count, 1)
    latest = xp.abs(rows - new.mean[None]).mean(0) / _USUAL_DEVIATION
    deviation = (1 - share) * earlier * old.variance + share * latest
    return xp.where(new.count > 0, plain * xp.minimum(deviation * plain, 1), plain)
