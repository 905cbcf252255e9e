"""A ring of recent n-step transitions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from steepest.core import seeds
from steepest.core.batch import Batch
from steepest.core.trees import Array
from steepest.estimators import returns

_MAX_BYTES = 256 * 2**20


class Transitions(NamedTuple):
    """Rows whose value target is `reward + goes_on * γ ** (later_age - age) * V(later_inputs)`."""

    inputs: Array
    later_inputs: Array
    action: Array
    reward: Array
    goes_on: Array
    age: Array
    later_age: Array


class Replay(NamedTuple):
    ring: Transitions
    origin: Array  # Inputs are stored less this, so that float32 keeps their detail.
    added: Array


def empty(capacity: int, least: int, inputs: int, actions: int) -> Replay:
    capacity = max(min(capacity, _MAX_BYTES // (4 * (2 * inputs + actions))), least)
    shapes = [(inputs,), (inputs,), (actions,), (), (), (), ()]
    ring = Transitions._make(np.zeros((capacity, *shape), np.float32) for shape in shapes)
    return Replay(ring, np.zeros(inputs), np.zeros((), int))


def add(replay: Replay, batch: Batch, gamma: Array, lookahead: Array) -> Replay:
    origin = jnp.where(replay.added > 0, replay.origin, batch.observation[0, 0])
    reward, discount, until = returns.n_step(batch, gamma, lookahead)
    later_inputs = jnp.take_along_axis(batch.next_observation, until[..., None], axis=0, mode="clip")
    later_age = batch.age + 1 + until - np.arange(len(until))[:, None]
    inputs = (rows - origin[None, None] for rows in (batch.observation, later_inputs))
    new = Transitions._make([*inputs, batch.action, reward, discount > 0, batch.age, later_age])
    valid, capacity = batch.valid.ravel(), len(replay.ring.reward)
    places = jnp.where(valid, (replay.added + jnp.cumsum(valid) - 1) % capacity, capacity)  # The others are dropped.

    def store(old: Array, rows: Array) -> Array:
        return old.at[places].set(rows.reshape(-1, *old.shape[1:]).astype(old.dtype), mode="drop")

    return Replay(jax.tree.map(store, replay.ring, new), origin, replay.added + valid.sum())


def draw(replay: Replay, seed: Array, count: int, recency: float) -> Transitions:
    """Rows with density rising as (position in the ring) ** (recency - 1) toward the newest, less `origin`."""
    capacity = len(replay.ring.reward)
    held = jnp.minimum(replay.added, capacity)
    position = seeds.uniform(jnp, seed, count).astype(jnp.float32) ** (1 / recency)
    places = (replay.added - held + jnp.minimum((held * position).astype(int), held - 1)) % capacity
    drawn: Transitions = jax.tree.map(lambda field: jnp.take(field, places, axis=0, mode="clip"), replay.ring)
    return drawn
