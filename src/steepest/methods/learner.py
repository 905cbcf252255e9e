"""What the training loop needs of a method that learns from trajectories."""

import abc
import dataclasses
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import jax.numpy as jnp
import numpy as np

from steepest.core.batch import Batch, Moments
from steepest.core.trees import Array
from steepest.estimators import returns
from steepest.methods.on_policy.settings import LearnerMethod
from steepest.policy import distributions, normaliser
from steepest.policy.actors.network import INPUT_LIMIT, Network, Weights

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
    adapts: bool  # Whether the policy's normaliser follows the data.

    off_policy: ClassVar[bool] = False  # If so, the next batch is collected while it updates.
    foresight: ClassVar[int] = 200  # The most steps ahead that the default discount looks.

    @abc.abstractmethod
    def initial(self, rng: np.random.Generator, start: Weights) -> Any: ...

    @abc.abstractmethod
    def update(self, state: Any, batch: Batch, seed: Array, progress: Array) -> tuple[Any, Info]:
        """Learn from one batch. `progress` is the share of the budget spent."""

    @property
    def rows_per_step(self) -> int:
        """How many rows of inputs an update holds at once, for each new step."""
        return 1

    def acting(self, state: Any) -> Weights:
        weights: Weights = state.weights
        return weights

    def delivered(self, state: Any) -> Weights:
        return self.acting(state)

    def noise(self, rng: np.random.Generator, steps: int, slots: int) -> Array:
        return distributions.unit_noise(rng, self.network.actions, steps, slots)

    @property
    def gamma(self) -> float:
        if self.settings.gamma is not None:
            return self.settings.gamma
        return 1.0 if self.finite_horizon else 1 - 1 / min(max(self.horizon / 2, 20), self.foresight)

    def prepare(self, batch: Batch, moments: Moments) -> tuple[Batch, Moments]:
        """The batch as training should see it, and the moments with its inputs merged in."""
        clean = {name: jnp.nan_to_num(getattr(batch, name), posinf=0.0, neginf=0.0) for name in _UNCHECKED}
        batch = returns.charge_failures(batch._replace(**clean), self.gamma, self.horizon)
        if self.finite_horizon:
            batch = batch._replace(terminated=batch.terminated | (batch.age + 1 >= self.horizon))
        reach = jnp.where(moments.variance > 0, _OUTLIER * jnp.sqrt(moments.variance), jnp.inf)
        inputs = jnp.clip(rows(batch.observation), (moments.mean - reach)[None], (moments.mean + reach)[None])
        return batch, normaliser.merge(jnp, moments, normaliser.of_rows(jnp, inputs, rows(batch.valid)))

    def follow(self, weights: Weights, moments: Moments) -> Weights:
        return weights._replace(centre=moments.mean, gain=normaliser.gain(jnp, moments)) if self.adapts else weights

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
