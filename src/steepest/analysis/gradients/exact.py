"""References that need no simulation: a linear policy on a linear system."""

import numpy as np

from steepest.analysis.gradients.budget import MAX_BATCHES
from steepest.analysis.gradients.sampling import Sample
from steepest.analysis.gradients.subject import NOISY, SMOOTHED, Subject
from steepest.core import seeds
from steepest.core.trees import Array
from steepest.methods.search.gradient import mirrored
from steepest.tasks import lqr
from steepest.tasks.linear.system import DIVERGED, LinearSystem

_SMALL = 100  # Parameters. A larger system's gradients cost more, so fewer are averaged.


def reference(subject: Subject, objective: str, seed: int) -> Sample | None:
    """None where the recursions do not describe what is simulated."""
    actor = subject.actor
    if not (isinstance(subject.rollouts.task, LinearSystem) and actor.is_gain):
        return None
    offset, _, low, high = actor.units
    affine = actor.bias or offset.any() or subject.weights.centre.any()
    if affine or actor.history > 1 or np.isfinite([low, high]).any():
        return None
    params = subject.weights.params.astype(float)
    if objective != SMOOTHED:
        found = gradient(subject, params, noisy=objective == NOISY)
        return Sample.of_rows(found[None]) if np.isfinite(found).all() else None
    count = MAX_BATCHES * (32 if subject.size <= _SMALL else 8)
    z = mirrored(seeds.generator(seed, seeds.Purpose.STUDY, 0, 2), count, subject.size)
    rows = np.array([gradient(subject, params + subject.sigma * row, noisy=False) for row in z])
    pairs = rows.reshape(2, MAX_BATCHES, -1, subject.size).mean(0)
    sample = Sample(pairs.sum(1), (pairs**2).sum((1, 2)), np.full(MAX_BATCHES, pairs.shape[1]), np.zeros(MAX_BATCHES))
    return sample if np.isfinite(rows).all() else None


def gradient(subject: Subject, params: Array, noisy: bool) -> Array:
    """Of the expected return in the network's parameters; NaN where the simulator would hold the state back."""
    system, network, weights = subject.rollouts.task, subject.actor, subject.weights
    assert isinstance(system, LinearSystem)
    gain, _ = network.gain(weights._replace(params=params))
    action_scale = network.units[1][0].astype(float)
    action_std = action_scale * weights.spread if noisy else None
    typical = np.diag(system.Q) @ system.natural_scales()[0] ** 2
    if not lqr.episode_cost(np, system.problem, gain, action_std) < 0.01 * DIVERGED**2 * typical:
        return np.full(len(params), np.nan)
    by_gain, _ = lqr.episode_gradient(system.problem, gain, action_std)
    return (weights.gain[:, None] * by_gain.T * action_scale).ravel()
