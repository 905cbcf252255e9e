"""A fitted value function: a small ReLU network with normalised layers."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from steepest.core import seeds
from steepest.core.trees import Array
from steepest.policy.actors.network import orthogonal

Layers: TypeAlias = list[tuple[Array, Array]]

_ADAM = optax.scale_by_adam(b2=0.99)


class Trained(NamedTuple):
    """Parameters with their Adam state."""

    params: Any
    adam: Any


class Critic(NamedTuple):
    """V(x) = centre + spread * network(x): the network works near unit scale whatever the rewards' size."""

    network: Trained
    centre: Array
    spread: Array


def initial_layers(rng: np.random.Generator, inputs: int, width: int, outputs: int = 1) -> Layers:
    shapes = itertools.pairwise((inputs, width, width, outputs))
    return [
        ((gain * orthogonal(rng, *shape)).astype(np.float32), np.zeros((1, shape[1]), np.float32))
        for shape, gain in zip(shapes, (np.sqrt(2), np.sqrt(2), 0.1), strict=True)
    ]


def layer_inputs(layers: Layers, x: Array) -> list[Array]:
    inputs = [x]
    for matrix, bias in layers[:-1]:
        x = inputs[-1] @ matrix + bias
        inputs.append(jnp.maximum(x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5), 0))
    return inputs


def forward(layers: Layers, x: Array) -> Array:
    return layer_inputs(layers, x)[-1] @ layers[-1][0] + layers[-1][1]


def untrained(params: Any) -> Trained:
    """Adam starts from zeros, which NumPy makes without compiling anything."""
    first, second = (jax.tree.map(np.zeros_like, params) for _ in range(2))
    return Trained(params, optax.ScaleByAdamState(np.zeros((), np.int32), first, second))


def descend(trained: Trained, gradient: Any, step_size: Array, back: Callable[[Any], Any] | None = None) -> Trained:
    """A step of Adam. Where the gradient is in other coordinates, `back` turns a step into the parameters' own."""
    direction, adam = _ADAM.update(gradient, trained.adam)
    direction = back(direction) if back else direction
    return Trained(jax.tree.map(lambda old, change: old - step_size * change, trained.params, direction), adam)


def initial(rng: np.random.Generator, inputs: int, width: int) -> Critic:
    return Critic(untrained(initial_layers(rng, inputs, width)), np.zeros(()), np.zeros(()))


def values(critic: Critic, x: Array) -> Array:
    return critic.centre + critic.spread * forward(critic.network.params, x)[:, 0]


def fit(
    critic: Critic,
    x: Array,
    targets: Array,
    valid: Array,
    seed: Array,
    epochs: int,
    minibatch: int,
    step_size: float,
) -> Critic:
    """Regress on the valid rows' targets, after moving the scale part of the way to theirs."""
    share = valid / valid.sum()
    mean = share @ targets
    spread = jnp.maximum(jnp.sqrt(share @ (targets - mean) ** 2), 1e-9 * jnp.abs(mean) + 1e-30)
    rate = jnp.where(critic.spread > 0, 0.2, 1.0)
    # A geometric mean forgets one wild batch within a few updates.
    spread = spread**rate * critic.spread ** (1 - rate)
    centre = mean + jnp.clip((1 - rate) * (critic.centre - mean), -3 * spread, 3 * spread)
    scaled = jnp.clip((targets - centre) / spread, -100, 100).astype(jnp.float32)
    minibatch = min(minibatch, len(x))
    count = epochs * -(-len(x) // minibatch)
    (usable,) = jnp.nonzero(valid, size=len(x))
    picks = usable[(seeds.uniform(jnp, seed, count * minibatch) * valid.sum()).astype(int)]

    def step(network: Trained, rows: Array) -> tuple[Trained, None]:
        gradient = jax.grad(lambda layers: jnp.mean((forward(layers, x[rows])[:, 0] - scaled[rows]) ** 2))(
            network.params
        )
        return descend(network, gradient, step_size), None

    return Critic(jax.lax.scan(step, critic.network, picks.reshape(count, minibatch))[0], centre, spread)
