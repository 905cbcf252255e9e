"""Estimators that perturb the actions: the learners' own weights and score gradient, at a fixed policy."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from steepest.analysis.gradients.budget import Budget
from steepest.analysis.gradients.sampling import Estimator, Group, Sampler, side_by_side
from steepest.analysis.gradients.subject import NOISY, Subject, recorded_numbers
from steepest.core import seeds
from steepest.core.batch import Batch
from steepest.core.runtime import jax_scope, jit
from steepest.core.trees import Array
from steepest.estimators import critic, returns
from steepest.estimators.score import score_gradient
from steepest.policy import distributions, normaliser
from steepest.policy.actors.base import Weights
from steepest.policy.actors.network import INPUT_LIMIT, Network
from steepest.rollouts.pieces import pad

_BLOCK = 512  # Rows of one compiled call: episodes of any length then share a program.
_LAMBDA = 0.95
_CRITIC_ROWS = 16_384
_CRITIC_WIDTH = 64
_CRITIC_STEP_SIZES = (3e-3,) * 10 + (3e-4,) * 3  # One for each epoch.
_jit = functools.partial(jit, compiler_options=None)  # Training's wider vectors would change the critic's rounding.

ValueFunction: TypeAlias = Callable[[Array, Array], Array]  # Of rows of inputs, and their ages.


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
        objective = "no objective: it trusts the critic" if self.lam < 1 else ""
        if self.gamma < 1:
            name = name.removesuffix(" baseline") + f", γ={self.gamma:.4g}" + ", γᵗ kept" * self.discount_steps
            dropped = "no objective: γᵗ is dropped" + ", and it trusts the critic" * (self.lam < 1)
            objective = f"discounted {NOISY}" if self.discount_steps else dropped
        return Estimator(name, NOISY, objective)


def family(subject: Subject, budget: Budget, gamma: float, seed: int) -> list[Sampler]:
    """The best unbiased weighting alone; then every unbiased one, those with training's γ, and GAE."""
    every = [Weighting(kind, baseline) for kind in ("whole", "to_go") for baseline in ("none", "constant", "value")]
    best = every[-1]
    every.insert(-1, Weighting("to_go", "time"))  # On whole returns it is the constant one, near enough.
    if gamma < 1:
        every += [Weighting("to_go", "value", gamma, discount_steps=kept) for kept in (True, False)]
    every.append(Weighting("gae", "value", gamma, _LAMBDA))
    critics = _fit_critics(subject, sorted({gamma, 1.0}), budget.steps // 2, budget.noisy_length, seed)
    return [
        noisy_actions(subject, budget.episodes, [best], {1.0: critics[1.0]}),
        noisy_actions(subject, budget.episodes, every, critics),
    ]


def noisy_actions(
    subject: Subject, episodes: int, weightings: Sequence[Weighting], critics: Mapping[float, ValueFunction]
) -> Sampler:
    """`critics` holds a value function for each discount that has a value baseline."""

    def estimate(batch: Batch) -> Array:
        """Each estimator's mean over the episodes. Padding never reaches a network."""
        valid = batch.valid
        inputs, values = batch.observation[valid], {gamma: np.zeros(valid.shape) for gamma in critics}
        for gamma, value_of in critics.items():
            values[gamma][valid] = value_of(inputs, batch.age[valid])
        weights = _step_weights(weightings, batch, values)[valid] / episodes
        unit = np.abs(weights).max(0).clip(1e-300)  # The network is float32, and returns may be of any size.
        rows = _blocks(inputs, batch.action[valid], weights / unit)
        total = sum(np.asarray(_gradients(subject.actor, subject.weights, *block), float) for block in rows)
        return total * unit[:, None]

    def draw(rng: np.random.Generator, groups: int) -> Iterator[Group]:
        played = subject.play_noisy(rng, groups * episodes, record=True)
        assert played.trajectories is not None
        for first in range(0, groups * episodes, episodes):
            own = slice(first, first + episodes)
            batch = Batch._make(field[: played.lengths[own].max(), own] for field in played.trajectories)
            with jax_scope():
                gradients = estimate(_padded(batch, subject))
            yield Group(gradients, played.lengths[own].sum(), played.returns[own])

    estimators = [weighting.estimator for weighting in weightings]
    return Sampler(estimators, episodes, recorded_numbers(subject.actor, subject.limit), draw)


@jax_scope()
def _fit_critics(
    subject: Subject, gammas: Sequence[float], steps: int, length: float, seed: int
) -> dict[float, ValueFunction]:
    """Regress on the returns of episodes that nothing else uses, so that a value baseline adds no bias."""
    rng, pieces, spent = seeds.generator(seed, seeds.Purpose.STUDY, 0, 1), [], 0
    count = side_by_side(recorded_numbers(subject.actor, subject.limit), steps / length / 2)
    while spent < steps:
        played = subject.play_noisy(rng, count, record=True)
        assert played.trajectories is not None
        batch, spent = _padded(played.trajectories, subject), spent + played.steps
        kept = batch.valid & (rng.random(batch.valid.shape) < _CRITIC_ROWS / steps)
        targets = _step_weights([Weighting("to_go", "none", gamma) for gamma in gammas], batch, {})
        pieces.append((batch.observation[kept], batch.age[kept], targets[kept]))
    inputs, ages, targets = (np.concatenate(field) for field in zip(*pieces, strict=True))
    moments = normaliser.of_rows(np, inputs, np.ones(len(inputs), bool))
    chosen = np.resize(rng.permutation(len(inputs)), _CRITIC_ROWS)

    def features(inputs: Array, ages: Array) -> Array:
        """The objective is an episode's return, so the horizon ends it and the critic is told the time."""
        x = np.clip((inputs - moments.mean) * normaliser.gain(np, moments), -INPUT_LIMIT, INPUT_LIMIT)
        return np.column_stack([x, 4 * ages / subject.limit - 2]).astype(np.float32)

    def regress(targets: Array) -> ValueFunction:
        x, fitted = features(inputs[chosen], ages[chosen]), critic.initial(rng, inputs.shape[1] + 1, _CRITIC_WIDTH)
        for step_size in _CRITIC_STEP_SIZES:
            fitted = _epoch(fitted, x, targets[chosen], seeds.draw(rng), step_size)

        def value_of(inputs: Array, ages: Array) -> Array:
            return np.concatenate([_values(fitted, *block) for block in _blocks(features(inputs, ages))])[: len(ages)]

        return value_of

    return dict(zip(gammas, map(regress, targets.T), strict=True))


def _padded(batch: Batch, subject: Subject) -> Batch:
    """To one of a few lengths, each of which costs a compilation."""
    steps = subject.rollouts.task.horizon
    while steps // 8 >= max(len(batch.reward), 64):
        steps //= 8
    return pad(batch._replace(observation=np.nan_to_num(batch.observation, posinf=0.0, neginf=0.0)), steps)


def _step_weights(weightings: Sequence[Weighting], batch: Batch, values: dict[float, Array]) -> Array:
    """`[T, N, weightings]`, for returns that end where their episodes do."""
    ended = batch.terminated | batch.truncated
    outcomes = batch._replace(observation=None, action=None, next_observation=None, terminated=ended)
    return np.moveaxis(np.asarray(_weights(tuple(weightings), outcomes, values)), 0, -1)


def _blocks(*columns: Array) -> Iterator[list[Array]]:
    """The rows in blocks of one shape, the last filled with zeros."""
    for first in range(0, len(columns[0]), _BLOCK):
        block = [np.zeros((_BLOCK, *column.shape[1:]), column.dtype) for column in columns]
        for filled, column in zip(block, columns, strict=True):
            filled[: len(column) - first] = column[first : first + _BLOCK]
        yield block


@_jit(static_argnums=0)
def _weights(weightings: tuple[Weighting, ...], batch: Batch, values: dict[float, Array]) -> Array:
    def weigh(weighting: Weighting) -> Array:
        here = values.get(weighting.gamma, jnp.zeros_like(batch.reward))
        return returns.step_weights(batch, here, jnp.roll(here, -1, axis=0), **weighting._asdict())

    return jnp.stack([weigh(weighting) for weighting in weightings])


_values = _jit()(critic.values)


@_jit()
def _epoch(fitted: critic.Critic, x: Array, targets: Array, seed: Array, step_size: float) -> critic.Critic:
    return critic.fit(fitted, x, targets, jnp.ones(len(x), bool), seed, 1, 256, step_size)


@_jit(static_argnums=0)
def _gradients(network: Network, acting: Weights, inputs: Array, actions: Array, weights: Array) -> Array:
    """Σ weight ∇ log π over the rows, for each column of `weights`."""
    x = network.normalise(jnp, inputs, acting.centre[None], acting.gain[None])
    log_std = jnp.log(acting.spread[: network.actions.continuous])

    def log_prob(params: Array) -> Array:
        outputs = network.forward(jnp, network.layers(params), x)
        return distributions.log_prob(jnp, distributions.from_outputs(jnp, network.actions, outputs, log_std), actions)

    sums = len(x) * weights.T.astype(jnp.float32)  # The estimator takes a mean.
    return jax.vmap(lambda weight: score_gradient(log_prob, acting.params, weight))(sums)
