"""Observations, and the actions that Python gives for them, for an export to check itself against."""

from typing import NamedTuple

import numpy as np

from steepest.core.trees import Array
from steepest.policy.export import interface
from steepest.policy.policy import Policy

_DRAWS = 16
TOLERANCE = 1e-4  # Of an action's size. The tanhf of a small processor may be good to no more.
_NUDGE = 1e-4


class SelfTest(NamedTuple):
    observations: Array  # [steps, observation]
    actions: Array  # [steps, action]
    tolerance: Array  # [action]


def self_test(policy: Policy, real: type, centre: Array, spread: Array, steps: int, size: Array) -> SelfTest:
    """The first steps of an episode, chosen so that rounding cannot flip a choice and few actions are clipped.

    Where `real` is float64 the observations use all its digits, so that a target whose double is shorter fails.
    """
    actor, rng = policy.actor, np.random.default_rng(0)
    order, whole = interface.action_order(actor.actions), interface.whole_valued(actor.actions)
    low, high = (row[0, order].astype(float) for row in actor.units[2:])
    tests, coarsest = [], actor.actions.dtype if real is np.float64 else real
    for draw in range(_DRAWS):
        observations = draw_observations(policy, rng, centre, 0.5 ** (draw // 2) * spread, steps).astype(real)
        actions = _play(policy, observations)
        nudge = _NUDGE * spread * rng.standard_normal(observations.shape)
        flips = sum(np.sum((_play(policy, observations + sign * nudge) != actions)[:, whole]) for sign in (-1, 1))
        clipped = np.sum(((actions <= low) | (actions >= high))[:, ~whole])
        finite = np.where(np.isfinite(actions), actions, np.nan_to_num(actions[0], posinf=0, neginf=0))
        rounding = 4 * np.spacing(np.abs(finite).max(axis=0).astype(coarsest))
        tolerance = np.where(whole, 0.25, TOLERANCE * np.maximum(size, np.ptp(finite, axis=0)) + rounding)
        faults = np.sum(~np.isfinite(actions)), flips, clipped
        tests.append((faults, SelfTest(observations, actions.astype(real), tolerance.astype(real))))
    return min(tests, key=lambda test: test[0])[1]


def draw_observations(policy: Policy, rng: np.random.Generator, centre: Array, spread: Array, steps: int) -> Array:
    """Flat observations, with legal values in their discrete parts."""
    layout = policy.actor.observations
    rows = centre + spread * rng.standard_normal((steps, layout.size))
    for part, one_hot in interface.discrete_parts(layout):
        size = part.stop - part.start
        if one_hot:
            rows[:, part] = np.arange(size) == rng.integers(size, size=(steps, 1))
        else:
            rows[:, part] = rng.integers(2, size=(steps, size))
    return rows


def _play(policy: Policy, observations: Array) -> Array:
    actor, rows = policy.actor, []
    bound, memory = actor.bind(np, policy.weights), actor.blank(np, 1)
    for observation in observations.astype(float):
        _, flat, memory = actor.act(np, bound, actor.inputs(np, observation[None], memory), memory, None)
        parts = actor.actions.space.split(actor.actions.decode(np, flat[0]))
        rows.append(np.concatenate([np.ravel(part) for part in parts], dtype=float))
    return np.array(rows)
