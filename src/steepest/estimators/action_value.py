"""Q(s, a, c) = V(s, a) + Σ A(s, a, c_g), for continuous elements a and a choice c_g in each discrete group g.

V is a histogram over values, fitted by cross-entropy to a small Gaussian about each target. This stays steadier at
large step sizes than regression does (Farebrother et al. 2024, "Stop Regressing"). The advantages A have mean zero in
each group. One pass gives all of them, and as they add up, each group's best choice can be made alone.
Values are in a unit that the caller picks so that they lie within ±`REACH`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from steepest.core.trees import Array
from steepest.estimators import critic
from steepest.estimators.critic import Layers
from steepest.policy.spaces import Actions

REACH = 24.0
_BINS = np.linspace(-REACH, REACH, 48, dtype=np.float32)
_BLUR = 0.75


class Estimate(NamedTuple):
    logits: Array  # [B, bins]
    advantages: Array  # [B, groups, choices], and -∞ beyond a group's last choice.
    advantage: Array  # [B], of the choices made.

    @property
    def mean(self) -> Array:
        odds = jnp.exp(self.logits - jax.lax.stop_gradient(self.logits.max(1, keepdims=True)))
        return odds @ _BINS / odds.sum(1)  # Dividing last is cheaper than a softmax.

    @property
    def value(self) -> Array:
        return self.mean + self.advantage


def initial(rng: np.random.Generator, inputs: int, actions: Actions, width: int) -> Layers:
    choices = actions.outputs - actions.continuous
    return critic.initial_layers(rng, inputs + actions.continuous, width, outputs=len(_BINS) + choices)


def inputs(actions: Actions, x: Array, action: Array) -> Array:
    return jnp.concatenate([x, action[:, : actions.continuous]], axis=1)


def estimate(layers: Layers, actions: Actions, x: Array, action: Array) -> Estimate:
    outputs = critic.forward(layers, inputs(actions, x, action))
    if not actions.logits:
        return Estimate(outputs, None, np.float32(0))
    raw = grouped(actions, outputs[:, len(_BINS) :])
    advantages = raw - raw.mean(2, keepdims=True, where=exists(actions))
    chosen = action[:, actions.continuous :, None] == np.arange(raw.shape[2])[None, None]
    return Estimate(outputs[:, : len(_BINS)], advantages, jnp.where(chosen, advantages, 0).sum((1, 2)))


def loss(layers: Layers, actions: Actions, x: Array, action: Array, target: Array) -> Array:
    q = estimate(layers, actions, x, action)
    distance = (jnp.clip(target - jax.lax.stop_gradient(q.advantage), -REACH, REACH)[:, None] - _BINS[None]) / _BLUR
    wanted = jnp.exp(jnp.maximum(-0.5 * distance**2, -30))  # The floor keeps out denormal numbers, which are slow.
    total = jax.nn.logsumexp(q.logits, 1) - (wanted * q.logits).sum(1) / wanted.sum(1)
    if actions.logits:  # Quadratic as far as any value reaches, since only a square gives the mean of rare outcomes.
        total += optax.huber_loss(q.advantage, target - jax.lax.stop_gradient(q.mean), delta=REACH) / _BLUR**2
    return total.mean()


def exists(actions: Actions) -> Array:
    """`[1, groups, choices]`: where a group has that choice."""
    sizes = np.array([part.stop - part.start for part in actions.logits])
    return (np.arange(sizes.max()) < sizes[:, None])[None]


def grouped(actions: Actions, columns: Array) -> Array:
    """A column for every choice as `[B, groups, choices]`, with -∞ where a group has no more."""
    present = exists(actions)
    if present.all():
        return columns.reshape(-1, *present.shape[1:])
    return jnp.where(present, columns[:, present.cumsum().reshape(present.shape[1:]) - 1], -jnp.inf)
