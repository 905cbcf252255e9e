"""Estimators that perturb the actions: the learners' own weights and score gradient, at a fixed policy."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from steepest.analysis.gradients.sampling import Estimator, Group, Sampler, side_by_side
from steepest.analysis.gradients.subject import NOISY, Subject
from steepest.core import seeds
from steepest.core.batch import Batch, Moments
from steepest.core.runtime import jax_scope
from steepest.core.trees import Array
from steepest.estimators import critic, returns
from steepest.methods.on_policy.base import Samples
from steepest.methods.on_policy.first_order import Reinforce
from steepest.methods.on_policy.settings import REINFORCE
from steepest.policy import normaliser
from steepest.policy.actors.network import Network, Weights
from steepest.rollouts.pieces import pad

_BLOCK = 512  # Rows of one compiled call: episodes of any length then share a program.
_LAMBDA = 0.95
_CRITIC_ROWS = 16_384
_CRITIC_WIDTH = 64
_CRITIC_PHASES = ((10, 3e-3), (3, 3e-4))  # Epochs and step size.


class Weighting(NamedTuple):
    """The arguments of `step_weights`."""

    weighting: str
    baseline: str
    gamma: float = 1.0
    lam: float = 1.0
    discount_steps: bool = False

    @property
    def estimator(self) -> Estimator:
        baseline = {"none": "no", "constant": "constant", "time": "per-step", "value": "value"}[self.baseline]
        name = {"whole": f"whole return, {baseline} baseline", "to_go": f"return to go, {baseline} baseline"}.get(
            self.weighting, f"GAE, λ={self.lam:g}"
        )
        objective = "no objective: it trusts the critic" if self.lam < 1 else NOISY
        if self.gamma < 1:
            name = name.removesuffix(" baseline") + f", γ={self.gamma:.4g}" + ", γᵗ kept" * self.discount_steps
            dropped = "no objective: γᵗ is dropped" + ", and it trusts the critic" * (self.lam < 1)
            objective = f"discounted {NOISY}" if self.discount_steps else dropped
        return Estimator(name, NOISY, objective)


REFERENCE = Weighting("to_go", "value")


def every_weighting(subject: Subject) -> list[Weighting]:
    """The unbiased ones, and then GAE and those with the γ that training would use on this task."""
    task, learner = subject.rollouts.task, _learner(subject)
    gamma = dataclasses.replace(learner, finite_horizon=task.finite_horizon).gamma
    found = [Weighting(kind, baseline) for kind in ("whole", "to_go") for baseline in ("none", "constant", "value")]
    found.insert(-1, Weighting("to_go", "time"))  # On whole returns it is the constant one, near enough.
    if gamma < 1:
        found += [Weighting("to_go", "value", gamma, discount_steps=kept) for kept in (True, False)]
    return [*found, Weighting("gae", "value", gamma, _LAMBDA)]


class Critics(NamedTuple):
    """A value function for each discount, and the moments that normalise their inputs."""

    by_gamma: dict[float, critic.Critic]
    moments: Moments


def fit_critics(subject: Subject, gammas: Sequence[float], steps: int, length: float, seed: int) -> Critics:
    """Regress on the returns of episodes that nothing else uses, so that a value baseline adds no bias."""
    rng, learner = seeds.generator(seed, seeds.Purpose.STUDY, 0, 1), _learner(subject)
    count, pieces, spent = side_by_side(subject.recorded_numbers, steps / length / 2), [], 0
    with jax_scope():
        while spent < steps:
            played = subject.play_noisy(rng, count, record=True)
            assert played.trajectories is not None
            batch, spent = _padded(played.trajectories, subject), spent + played.steps
            kept = batch.valid & (rng.random(batch.valid.shape) < _CRITIC_ROWS / steps)
            plain = tuple(Weighting("to_go", "none", gamma) for gamma in gammas)
            targets = np.moveaxis(np.asarray(_weights(plain, _outcomes(batch), {})), 0, -1)
            pieces.append((batch.observation[kept], batch.age[kept], targets[kept]))
        inputs, ages, targets = (np.concatenate(field) for field in zip(*pieces, strict=True))
        moments = normaliser.of_rows(np, inputs, np.ones(len(inputs), bool))
        chosen = np.resize(rng.permutation(len(inputs)), _CRITIC_ROWS)
        fitted = {}
        for gamma, own in zip(gammas, targets[chosen].T, strict=True):
            fitted[gamma] = critic.initial(rng, inputs.shape[1] + 1, _CRITIC_WIDTH)
            for epochs, step_size in _CRITIC_PHASES:
                for _ in range(epochs):
                    data = (inputs[chosen], ages[chosen], own)
                    fitted[gamma] = _fit(learner, fitted[gamma], moments, *data, seeds.draw(rng), step_size)
    return Critics(fitted, moments)


class NoisyActions(Sampler):
    def __init__(
        self, subject: Subject, episodes: int, weightings: Sequence[Weighting], critics: Critics | None = None
    ) -> None:
        self.episodes, self.numbers = episodes, subject.recorded_numbers
        self.estimators = [weighting.estimator for weighting in weightings]
        self._subject, self._weightings, self._learner = subject, tuple(weightings), _learner(subject)
        needed = {weighting.gamma for weighting in weightings if weighting.baseline == "value"}
        self._critics = critics and critics._replace(by_gamma={gamma: critics.by_gamma[gamma] for gamma in needed})

    def draw(self, rng: np.random.Generator, groups: int) -> Iterator[Group]:
        played = self._subject.play_noisy(rng, groups * self.episodes, record=True)
        assert played.trajectories is not None
        for first in range(0, groups * self.episodes, self.episodes):
            own = slice(first, first + self.episodes)
            lengths = played.lengths[own]
            batch = Batch._make(field[: lengths.max(), own] for field in played.trajectories)
            with jax_scope():
                gradients = self._estimate(_padded(batch, self._subject))
            yield Group(gradients, np.full(len(gradients), lengths.sum()), played.returns[own])

    def _estimate(self, batch: Batch) -> Array:
        """Each estimator's mean over the episodes. Padding never reaches a network."""
        valid = batch.valid
        inputs, values = batch.observation[valid], {}
        if self._critics:
            blocks = [_values(self._learner, self._critics, *block) for block in _blocks(inputs, batch.age[valid])]
            for gamma in self._critics.by_gamma:
                values[gamma] = np.zeros(valid.shape)
                values[gamma][valid] = np.concatenate([block[gamma] for block in blocks])[: len(inputs)]
        weights = np.asarray(_weights(self._weightings, _outcomes(batch), values))[:, valid].T / self.episodes
        unit = np.abs(weights).max(0).clip(1e-300)  # The network is float32, and returns may be of any size.
        rows = _blocks(inputs, batch.action[valid], weights / unit)
        total = sum(np.asarray(_gradients(self._learner, self._subject.weights, *block), float) for block in rows)
        return total * unit[:, None]


def _learner(subject: Subject) -> Reinforce:
    """The objective is an episode's return, so the horizon ends it and the critic is told the time."""
    assert isinstance(subject.actor, Network)
    settings = REINFORCE(learn_std=True, entropy=0.0)
    return Reinforce(settings, subject.actor, subject.rollouts.task.horizon, finite_horizon=True, adapts=False)


def _padded(batch: Batch, subject: Subject) -> Batch:
    """To one of a few lengths, each of which costs a compilation."""
    steps = subject.rollouts.task.horizon
    while steps // 8 >= max(len(batch.reward), 64):
        steps //= 8
    return pad(batch._replace(observation=np.nan_to_num(batch.observation, posinf=0.0, neginf=0.0)), steps)


def _outcomes(batch: Batch) -> Batch:
    ended = batch.terminated | batch.truncated
    return batch._replace(observation=None, action=None, next_observation=None, terminated=ended)


def _blocks(*columns: Array) -> Iterator[list[Array]]:
    """The rows in blocks of one shape, the last filled with zeros."""
    for first in range(0, len(columns[0]), _BLOCK):
        block = [np.zeros((_BLOCK, *column.shape[1:]), column.dtype) for column in columns]
        for filled, column in zip(block, columns, strict=True):
            filled[: len(column) - first] = column[first : first + _BLOCK]
        yield block


@functools.partial(jax.jit, static_argnums=0)
def _weights(weightings: tuple[Weighting, ...], batch: Batch, values: dict[float, Array]) -> Array:
    def weigh(weighting: Weighting) -> Array:
        here = values.get(weighting.gamma, jnp.zeros_like(batch.reward))
        return returns.step_weights(batch, here, jnp.roll(here, -1, axis=0), **weighting._asdict())

    return jnp.stack([weigh(weighting) for weighting in weightings])


@functools.partial(jax.jit, static_argnums=0)
def _values(learner: Reinforce, critics: Critics, inputs: Array, ages: Array) -> dict[float, Array]:
    x = learner.critic_inputs(inputs, ages, critics.moments)
    return {gamma: critic.values(fitted, x) for gamma, fitted in critics.by_gamma.items()}


@functools.partial(jax.jit, static_argnums=0)
def _fit(
    learner: Reinforce,
    fitted: critic.Critic,
    moments: Moments,
    inputs: Array,
    ages: Array,
    targets: Array,
    seed: Array,
    step_size: float,
) -> critic.Critic:
    x = learner.critic_inputs(inputs, ages, moments)
    return critic.fit(fitted, x, targets, jnp.ones(len(x), bool), seed, 1, 256, step_size)


@functools.partial(jax.jit, static_argnums=0)
def _gradients(learner: Reinforce, acting: Weights, inputs: Array, actions: Array, weights: Array) -> Array:
    """Σ weight ∇ log π over the rows, for each column of `weights`."""
    network = learner.network
    theta = jnp.concatenate([acting.params, jnp.log(acting.spread[: network.actions.continuous])])
    x = network.normalise(jnp, inputs, acting.centre[None], acting.gain[None])

    def gradient(weight: Array) -> Array:
        return learner.gradient(theta, Samples(x, actions, weight, jnp.ones_like(weight)))[: network.size]

    return jax.vmap(gradient)(weights.T.astype(jnp.float32))
