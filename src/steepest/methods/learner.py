"""What the training loop needs of a method that learns from trajectories."""

import abc
import dataclasses
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np

from steepest.core.batch import Batch, Moments
from steepest.core.trees import Array
from steepest.estimators import returns
from steepest.methods.learner_settings import LearnerMethod
from steepest.policy import distributions, normaliser
from steepest.policy.actors.base import Weights
from steepest.policy.actors.network import INPUT_LIMIT, Network

Info: TypeAlias = dict[str, Array]
Settings = TypeVar("Settings", bound=LearnerMethod)

_OUTLIER = 100.0  # Standard deviations. A simulation that is blowing up must not take the statistics along.


@dataclasses.dataclass(frozen=True)
class Learner(abc.ABC, Generic[Settings]):
    """Pure functions of a state. Equal learners share their compiled programs."""

    settings: Settings
    network: Network
    horizon: int
    finite_horizon: bool

    # If so, `update` is `learn(*remember(...))`, and the next batch is collected while it runs.
    off_policy: ClassVar[bool] = False

    @abc.abstractmethod
    def initial(self, rng: np.random.Generator, start: Weights) -> Any: ...

    @abc.abstractmethod
    def update(self, state: Any, batch: Batch, seed: Array, progress: Array) -> tuple[Any, Info]:
        """Learn from one batch. `progress` is the share of the budget spent."""

    @property
    def actor(self) -> Network:
        """What the `acting` weights are for."""
        return self.network

    def acting(self, state: Any) -> Weights:
        weights: Weights = state.weights
        return weights

    def delivered(self, state: Any) -> Weights:
        return self.acting(state)

    def noise(self, rng: np.random.Generator, steps: int, slots: int) -> Array:
        return distributions.unit_noise(rng, self.network.actions, steps, slots)

    def prepare(self, batch: Batch, moments: Moments) -> tuple[Batch, Moments]:
        """The batch as training should see it, and the moments with its inputs merged in."""
        clean = {name: jnp.nan_to_num(getattr(batch, name), posinf=0.0, neginf=0.0) for name in _UNCHECKED}
        batch = returns.charge_failures(batch._replace(**clean), self.settings.gamma, self.horizon)
        if self.finite_horizon:
            batch = batch._replace(terminated=batch.terminated | (batch.age + 1 >= self.horizon))
        reach = jnp.where(moments.variance > 0, _OUTLIER * jnp.sqrt(moments.variance), jnp.inf)
        inputs = jnp.clip(rows(batch.observation), (moments.mean - reach)[None], (moments.mean + reach)[None])
        return batch, normaliser.merge(jnp, moments, normaliser.of_rows(jnp, inputs, rows(batch.valid)))

    def follow(self, weights: Weights, moments: Moments) -> Weights:
        return normaliser.applied(jnp, weights, moments) if self.settings.normalise else weights

    def critic_inputs(self, inputs: Array, age: Array, moments: Moments) -> Array:
        """Normalised inputs, and the time where the horizon ends the return."""
        x = jnp.clip((inputs - moments.mean[None]) * normaliser.gain(jnp, moments)[None], -INPUT_LIMIT, INPUT_LIMIT)
        if self.finite_horizon:
            x = jnp.column_stack([x, 4 * age / self.horizon - 2])
        return x.astype(jnp.float32)


_UNCHECKED = ("observation", "action", "next_observation")  # Rollouts check steps, but not a reset.


def rows(field: Array) -> Array:
    """A `[T, N, ...]` field as `[T * N, ...]`."""
    return field.reshape(-1, *field.shape[2:])
