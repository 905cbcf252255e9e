"""Observations, and the actions that Python gives for them, for an export to check itself against."""

from typing import NamedTuple

import numpy as np

from steepest.core.trees import Array
from steepest.policy.export import interface
from steepest.policy.export.constants import network_of
from steepest.policy.policy import Policy
from steepest.policy.spaces import is_one_hot

_DRAWS = 16
_MAX_STEPS = 8
_TOLERANCE = 1e-4  # Of an action's size. The tanhf of a small processor may be good to no more.
_NUDGE = 1e-4


class SelfTest(NamedTuple):
    observations: Array  # [steps, observation]
    actions: Array  # [steps, action]
    tolerance: Array  # [action]


def self_test(policy: Policy) -> SelfTest:
    """The first steps of an episode, chosen so that rounding cannot flip a choice and few actions are clipped."""
    network, rng = network_of(policy), np.random.default_rng(0)
    order, whole = interface.action_order(network.actions), interface.whole_valued(network.actions)
    _, scale, low, high = (row[0, order].astype(float) for row in network.units)
    steps = min(network.history + 2, _MAX_STEPS)
    tests = []
    for draw in range(_DRAWS):
        observations = np.array([_observation(policy, rng, 0.5 ** (draw // 2)) for _ in range(steps)], np.float32)
        actions = _play(policy, observations)
        nudge = _NUDGE * _spread(policy) * rng.standard_normal(observations.shape)
        flips = sum(np.sum((_play(policy, observations + sign * nudge) != actions)[:, whole]) for sign in (-1, 1))
        clipped = np.sum(((actions <= low) | (actions >= high))[:, ~whole])
        rounding = 4 * np.spacing(np.abs(actions).max(axis=0).astype(np.float32))
        size = np.maximum(scale, np.ptp(actions, axis=0))
        tolerance = np.where(whole, 0.25, _TOLERANCE * size + rounding)
        tests.append(((flips, clipped), SelfTest(observations, actions, tolerance)))
    return min(tests, key=lambda test: test[0])[1]


def _spread(policy: Policy) -> Array:
    gain = policy.weights.gain[: policy.actor.observations.size]
    return 1 / np.where(gain > 0, gain, 1)


def _observation(policy: Policy, rng: np.random.Generator, reach: float) -> Array:
    """A flat observation like those of training, with legal values in its discrete parts."""
    layout = policy.actor.observations
    flat = policy.weights.centre[: layout.size] + reach * _spread(policy) * rng.standard_normal(layout.size)
    at = 0
    for leaf in layout.leaves:
        if is_one_hot(leaf):
            part = np.concatenate([np.arange(choices) == rng.integers(choices) for choices in leaf.choices])
        else:
            part = flat[at : at + leaf.elements] if leaf.kind == "Box" else rng.integers(2, size=leaf.elements)
        flat[at : at + len(part)], at = part, at + len(part)
    return flat


def _play(policy: Policy, observations: Array) -> Array:
    actor, rows = policy.actor, []
    bound, memory = actor.bind(np, policy.weights), actor.blank(np, 1)
    for observation in observations.astype(float):
        _, flat, memory = actor.act(np, bound, actor.inputs(np, observation[None], memory), memory, None)
        parts = actor.actions.space.split(actor.actions.decode(np, flat[0]))
        rows.append(np.concatenate([np.ravel(part) for part in parts], dtype=float))
    return np.array(rows)
