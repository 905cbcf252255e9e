"""What `dpg`'s policy is trained toward, given Q.

Continuous elements go up Q's slope. Where episodes never end early they are a Gaussian whose width depends on the
state, within a budget for its mean KL divergence from a unit Gaussian, so it explores widely wherever that costs
little. Where they do, such a Gaussian's mean falls too often. So from the first ending the noise is even, and the mean
itself must bear a fixed disturbance. Discrete choices copy Q's preferences, and leave a share to chance.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from steepest.core.trees import Array
from steepest.estimators import action_value
from steepest.estimators.critic import Layers
from steepest.methods.off_policy.explorer import Explorer
from steepest.policy import distributions

FIRST_LOG_PRICE, _LOG_PRICES, _PRICE_STEP = -6.0, (-12.0, 0.0), 0.02
_LEAST_BUDGET = 0.1  # Nats for each continuous element.
_TARGET_NOISE = 0.5  # Targets are for a policy between the one that explores and the one delivered.
_OVERSHOOT_PENALTY = 5.0
_TEMPERATURE = 0.1  # As a share of the best choice's mean advantage.


class Terms(NamedTuple):
    """What stays the same throughout one update."""

    ends: Array  # Whether an episode has ever ended early.
    std: Array  # Of the exploration. Its square is the chance of a random choice.
    disturbance: Array
    effort: Array
    step_value: Array  # Of one typical reward.
    noise: Array  # [minibatch, continuous], of unit size.


def bootstrap_action(actor: Explorer, policy: Any, x: Array, terms: Terms) -> Array:
    """The action whose value ends a target."""
    mean, std, logits = _outputs(actor, policy, x, terms)
    noise = std * jnp.tile(terms.noise, (len(x) // len(terms.noise), 1))
    continuous = limit(actor, jnp.where(terms.ends, limit(actor, mean) + noise, mean + _TARGET_NOISE * noise))
    return _with_choices(actor, continuous, logits)


def loss(
    policy: Any, actor: Explorer, q: Layers, x: Array, q_x: Array, log_price: Array, terms: Terms
) -> tuple[Array, Array]:
    """Also the price of divergence for the next step."""
    actions, (mean, std, logits) = actor.actions, _outputs(actor, policy, x, terms)
    beyond, noise = mean - limit(actor, mean), std * terms.noise
    # With endings, the slope at a bound still reaches an output beyond it, and a penalty holds that output near.
    continuous = jnp.where(terms.ends, mean - jax.lax.stop_gradient(beyond) + noise, limit(actor, mean + noise))
    estimate = action_value.estimate(q, actions, q_x, _with_choices(actor, continuous, logits))
    total = terms.step_value * _imitation(actor, logits, estimate.advantages, terms.std**2) if actions.logits else 0.0
    if not actions.continuous:
        return total, log_price
    effort = (terms.effort * mean**2 + _OVERSHOOT_PENALTY * beyond**2).mean()
    squares = actions.bounded[None] * mean**2 + std**2  # An element without bounds may have any mean.
    divergence = ((squares - 1) / 2 - jnp.log(jnp.where(terms.ends, 1, std))).mean()
    penalty = jnp.where(terms.ends, terms.step_value * effort, jnp.exp(log_price) * actions.continuous * divergence)
    excess = divergence - jnp.maximum(-jnp.log(terms.std), _LEAST_BUDGET)
    return total + penalty - estimate.value.mean(), jnp.clip(log_price + _PRICE_STEP * excess, *_LOG_PRICES)


def limit(actor: Explorer, action: Array) -> Array:
    """Clip to the bounds, in the network's units, a whole action or its continuous elements."""
    offset, scale, *bounds = (row[0, : action.shape[-1]].astype(float) for row in actor.units)
    shape = (1,) * (action.ndim - 1) + scale.shape
    low, high = (((bound - offset) / np.where(scale > 0, scale, 1)).reshape(shape) for bound in bounds)
    return jnp.clip(action, low.astype(np.float32), high.astype(np.float32))


def _outputs(actor: Explorer, policy: Any, x: Array, terms: Terms) -> tuple[Array, Array, Array]:
    """The mean and the spread of the continuous elements whose value is judged, and the logits."""
    own, factor = actor.split(jnp, actor.forward(jnp, policy, x))
    mean, logits = jnp.split(own, [actor.actions.continuous], axis=1)
    return mean, jnp.where(terms.ends, terms.disturbance, terms.std * factor), logits


def _with_choices(actor: Explorer, continuous: Array, logits: Array) -> Array:
    return distributions.mode(jnp, actor.actions, jnp.hstack([continuous, logits])) if logits.size else continuous


def _imitation(actor: Explorer, logits: Array, advantages: Array, chance: Array) -> Array:
    """Cross-entropy to a soft choice of the best. Unlike Q's expectation, it still pulls where the policy is sure."""
    exists, advantages = action_value.exists(actor.actions), jax.lax.stop_gradient(advantages)
    temperature = _TEMPERATURE * advantages.max(2).mean() + 1e-12
    best = jax.nn.softmax(jnp.where(exists, advantages, 0) / temperature, where=exists)
    chance = jnp.minimum(chance, 1) / len(actor.actions.logits) ** 0.5
    wanted = (1 - chance) * best + chance * (exists / exists.sum(2, keepdims=True)).astype(np.float32)
    found = jax.nn.log_softmax(action_value.grouped(actor.actions, logits))
    return -(wanted * jnp.where(exists, found, 0)).sum((1, 2)).mean()
