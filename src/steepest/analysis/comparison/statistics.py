"""Tests between entries. Scores are `[entries, tasks, seeds]`, or `[tasks, seeds]` for one entry."""

import numpy as np
from scipy import special

from steepest.core.statistics import LEVEL, holm
from steepest.core.trees import Array

MIN_SEEDS = 3
_PERMUTATIONS = 999
_BLOCK = 2**21  # Numbers held at once while resampling.
_LEAST_SPREAD = 1e-3  # Of scores. Runs that agree more closely would make a difference of no consequence certain.


def improvement(first: Array, second: Array) -> float:
    """The probability that a run of `first` beats one of `second` on a task picked at random. Ties count half."""
    first, second = first[:, :, None], second[:, None, :]
    return float(np.mean((first > second) + 0.5 * (first == second)))


def welch(scores: Array) -> tuple[Array, Array, Array]:
    """For each pair [i, j]: the mean of i less that of j, its standard error, and Satterthwaite's freedom."""
    tasks, seeds = scores.shape[-2:]
    parts = np.maximum(scores.var(-1, ddof=1), _LEAST_SPREAD**2) / (seeds * tasks**2)
    mean, variance, squares = scores.mean((-2, -1)), parts.sum(-1), (parts**2).sum(-1)
    total = variance[..., :, None] + variance[..., None, :]
    freedom = total**2 * (seeds - 1) / (squares[..., :, None] + squares[..., None, :])
    return mean[..., :, None] - mean[..., None, :], np.sqrt(total), freedom


def p_values(scores: Array, looks: int = 1) -> Array:
    """For each pair of entries, of their being equal, corrected for the number of pairs and of such `looks`.

    It is the larger of two. Welch's test with Holm's correction allows for unequal spreads, but is fooled where
    runs either succeed or fail. A permutation test of the largest t is exact there. Six runs have too few
    permutations to reach the level, so two entries with three seeds each get Welch's test alone.
    """
    entries, _, seeds = scores.shape
    p = np.ones((entries, entries))
    if seeds < MIN_SEEDS or entries < 2:
        return p
    difference, error, freedom = welch(scores)
    t, pairs = np.abs(difference) / error, np.triu_indices(entries, 1)
    p[pairs] = np.minimum(looks * holm(2 * special.stdtr(freedom, -t)[pairs]), 1)
    if scores.size > 2 * MIN_SEEDS:
        as_large = _largest_t_when_shuffled(scores)[:, None] >= t[pairs] * (1 - 1e-9)
        p[pairs] = np.maximum(p[pairs], (1 + as_large.sum(0)) / (1 + _PERMUTATIONS))
    return np.asarray(np.minimum(p, p.T))


def beats(scores: Array, p: Array) -> Array:
    """Whether entry [i] is shown to be better than entry [j]."""
    mean = scores.mean((1, 2))
    return np.asarray((p <= LEVEL) & (mean[:, None] > mean[None, :]))


def shortfall_bounds(scores: Array, entry: int) -> tuple[Array, Array]:
    """One-sided 95% bounds, below and above, on how far `entry` lies behind each entry. Behind itself, 0."""
    difference, error, freedom = (part[:, entry] for part in welch(scores))
    reach = error * special.stdtrit(freedom, 1 - LEVEL)
    reach[entry] = 0
    return difference - reach, difference + reach


def _largest_t_when_shuffled(scores: Array) -> Array:
    """Each shuffle deals every task's runs among the entries anew."""
    entries, tasks, seeds = scores.shape
    rng, pooled, largest = np.random.default_rng(0), scores.transpose(1, 0, 2).reshape(tasks, -1), []
    for block in np.array_split(np.arange(_PERMUTATIONS), min(_PERMUTATIONS * scores.size // _BLOCK + 1, 999)):
        shuffled = rng.permuted(np.broadcast_to(pooled, (len(block), *pooled.shape)), axis=-1)
        difference, error, _ = welch(shuffled.reshape(-1, tasks, entries, seeds).transpose(0, 2, 1, 3))
        largest.append((difference / error).max((1, 2)))
    return np.concatenate(largest)
