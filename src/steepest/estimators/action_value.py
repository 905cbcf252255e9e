"""Q(s, a) as a histogram over values, fitted by cross-entropy to a small Gaussian about each target.

This stays steadier at large step sizes than regression does (Farebrother et al. 2024, "Stop Regressing").
Values are in a unit that the caller picks so that they lie within ±`REACH`.
"""

import jax
import jax.numpy as jnp
import numpy as np

from steepest.core.trees import Array
from steepest.estimators import critic
from steepest.estimators.critic import Layers

REACH = 24.0
_BINS = np.linspace(-REACH, REACH, 48, dtype=np.float32)
_BLUR = 0.75


def initial(rng: np.random.Generator, inputs: int, width: int) -> Layers:
    return critic.initial_layers(rng, inputs, width, outputs=len(_BINS))


def value(layers: Layers, x: Array, action: Array) -> Array:
    logits = _logits(layers, x, action)
    odds = jnp.exp(logits - jax.lax.stop_gradient(logits.max(1, keepdims=True)))
    return odds @ _BINS / odds.sum(1)  # Dividing last is cheaper than a softmax.


def loss(layers: Layers, x: Array, action: Array, target: Array) -> Array:
    distance = (jnp.clip(target, -REACH, REACH)[:, None] - _BINS[None]) / _BLUR
    # The floor keeps denormal numbers, which are slow, out of the gradient.
    wanted, logits = jnp.exp(jnp.maximum(-0.5 * distance**2, -30)), _logits(layers, x, action)
    return (jax.nn.logsumexp(logits, 1) - (wanted * logits).sum(1) / wanted.sum(1)).mean()


def _logits(layers: Layers, x: Array, action: Array) -> Array:
    return critic.forward(layers, jnp.concatenate([x, action], axis=1))
