"""The score-function estimator, ∇ E f(x) = E[(f(x) − b) ∇ log P(x)], and its baselines."""

from collections.abc import Callable
from typing import Any

import numpy as np

from steepest.core.trees import Array, Namespace, Tree

_ROUNDING = 1e-12


def estimate(values: Array, baseline: Array, weighted_scores: Callable[[Array], Tree]) -> Tree:
    """The mean of (f − b) ∇ log P over samples, given `weighted_scores(c)` = Σᵢ cᵢ ∇ log P(xᵢ)."""
    return weighted_scores((values - baseline) / len(values))


def score_gradient(log_prob: Callable[[Tree], Array], params: Tree, values: Array, baseline: Array = 0.0) -> Tree:
    """Estimate the gradient of E f(x) at `params`, any JAX pytree.

    `log_prob(params)` gives log P(xᵢ) for each of N fixed samples, and `values` their f(xᵢ). The estimate
    is unbiased for any `baseline` that does not depend on its own sample.
    """
    import jax

    log_probs, pull_back = jax.vjp(log_prob, params)
    gradient: Tree = estimate(values, baseline, lambda c: pull_back(c.astype(log_probs.dtype))[0])
    return gradient


def mean_of_others(xp: Namespace, totals: Array, counts: Any = 1.0) -> Array:
    """For each sample along the last axis, the mean of the rest: an unbiased baseline. 0 for a lone one."""
    counts = xp.broadcast_to(counts, totals.shape)
    others = counts.sum(-1, keepdims=True) - counts
    return (totals.sum(-1, keepdims=True) - totals) / xp.maximum(others, 1)


def is_flat(xp: Namespace, values: Array) -> Array:
    """Whether the values differ by rounding alone, so that they point nowhere."""
    return values.max() - values.min() <= _ROUNDING * xp.abs(values).max()


def centred_ranks(values: Array) -> Array:
    """Ranks spread over [−0.5, 0.5]. Equal values share the mean of their ranks."""
    _, position, ties = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(ties) - (ties + 1) / 2)[position]
    return (ranks - (len(values) - 1) / 2) / max(len(values) - 1, 1)


def recent_average(average: Array, latest: Array, count: Array, share: float) -> Array:
    """A running average of `count` noisy iterates, made up of about this `share` of them, the latest."""
    return average + (latest - average) / (1 + share * count)
