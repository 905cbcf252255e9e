"""What REINFORCE, the natural gradient and PPO share: weights for the steps, and the critic behind them."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from steepest.core import seeds
from steepest.core.batch import Batch, Moments
from steepest.core.trees import Array
from steepest.estimators import critic, returns
from steepest.estimators.score import is_flat, recent_average, score_gradient
from steepest.methods.learner import Info, Learner, rows
from steepest.methods.on_policy.settings import OnPolicyMethod
from steepest.policy import distributions, normaliser
from steepest.policy.actors.base import Weights
from steepest.policy.distributions import Distribution

Settings = TypeVar("Settings", bound=OnPolicyMethod)

_LOG_STD_RANGE = (-12.0, 12.0)
_AVERAGED = 0.15


class State(NamedTuple):
    theta: Array  # The network's parameters, then the log standard deviations that are learnt.
    weights: Weights  # The same policy, as rollouts take it.
    moments: Moments
    critic: critic.Critic | None
    optimiser: Any
    average: Array | None  # Of a gain's recent values, which wander about the optimum.
    updates: Array


class Samples(NamedTuple):
    """A batch as rows."""

    x: Array  # Inputs under the normaliser that acted, so the policy starts exactly where it sampled.
    action: Array
    weight: Array
    share: Array  # 1 / (number of valid rows), or 0 for padding.

    def pick(self, chosen: Array) -> "Samples":
        picked = Samples._make(field[chosen] for field in self)
        return picked._replace(share=picked.share / jnp.maximum(picked.share.sum(), 1e-30))


class OnPolicy(Learner[Settings]):
    @property
    def is_gain(self) -> bool:
        """Whether the policy is a linear system's gain matrix."""
        return self.finite_horizon and self.network.is_linear and not (self.network.bias or self.settings.normalise)

    @abc.abstractmethod
    def improve(self, state: State, samples: Samples, seed: Array, shrink: Array) -> tuple[Array, Any, Info]:
        """The next (theta, optimiser state, info). `shrink` is the schedule's factor on the step."""

    def initial_optimiser(self, theta: Array) -> Any:
        return None

    def initial(self, rng: np.random.Generator, start: Weights) -> State:
        settings, network = self.settings, self.network
        spread = start.spread.copy()
        spread[: network.actions.continuous] = settings.initial_std
        learnt = network.actions.continuous * settings.learn_std
        theta = np.concatenate([start.params, np.log(spread[:learnt])])
        fitted = None
        if settings.baseline == "value":
            fitted = critic.initial(rng, network.input_size + self.finite_horizon, settings.critic_width)
        moments = normaliser.empty(network.input_size)
        weights, average = start._replace(spread=spread), start.params if self.is_gain else None
        return State(theta, weights, moments, fitted, self.initial_optimiser(theta), average, np.zeros((), np.float32))

    def delivered(self, state: State) -> Weights:
        return state.weights if state.average is None else state.weights._replace(params=state.average)

    def update(self, state: State, batch: Batch, seed: Array, progress: Array) -> tuple[State, Info]:
        batch, moments = self.prepare(batch, state.moments)
        weights, fitted = self.weigh(state.critic, batch, moments, seeds.derive(seed, np.uint64(0)))
        samples = self.samples(state.weights, batch, weights)
        shrink = _SCHEDULES[self.settings.schedule](progress).astype(jnp.float32)
        theta, optimiser, info = self.improve(state, samples, seeds.derive(seed, np.uint64(1)), shrink)
        theta = jnp.where(jnp.isfinite(theta).all(), theta, state.theta)
        std = jnp.exp(self.log_std(theta))
        acting = state.weights._replace(
            params=theta[: self.network.size],
            spread=jnp.asarray(state.weights.spread).at[: len(std)].set(std),
        )
        info |= {"std": std.mean()} if len(std) else {}
        average = state.average
        if average is not None:
            average = recent_average(average, acting.params, state.updates, _AVERAGED)
        return State(theta, self.follow(acting, moments), moments, fitted, optimiser, average, state.updates + 1), info

    def weigh(
        self, fitted: critic.Critic | None, batch: Batch, moments: Moments, seed: Array
    ) -> tuple[Array, critic.Critic | None]:
        """Each step's weight under the critic as it is, and the critic refitted to this batch."""
        settings, values, next_values = self.settings, 0.0, 0.0
        if fitted is not None:
            x = self.critic_inputs(rows(batch.observation), rows(batch.age), moments)
            next_x = self.critic_inputs(rows(batch.next_observation), rows(batch.age) + 1, moments)
            values, next_values = (critic.values(fitted, at).reshape(batch.reward.shape) for at in (x, next_x))
            targets = rows(values + returns.gae(batch, values, next_values, settings.gamma, settings.gae_lambda))
            fitting = (settings.critic_epochs, settings.critic_minibatch, settings.critic_step_size)
            fitted = critic.fit(fitted, x, targets, rows(batch.valid), seed, *fitting)
        weights = returns.step_weights(
            batch,
            values,
            next_values,
            weighting=settings.weighting,
            baseline=settings.baseline,
            gamma=settings.gamma,
            lam=settings.gae_lambda,
            discount_steps=settings.discount_steps,
        )
        return weights, fitted

    def samples(self, acting: Weights, batch: Batch, weights: Array) -> Samples:
        valid, weights = rows(batch.valid), rows(weights)
        share = valid / valid.sum()
        if self.settings.standardise:
            centred = jnp.where(valid, weights - share @ weights, 0.0)
            # Weights that differ only by the rounding of the rewards must not be blown up to unit size.
            flat = is_flat(jnp, centred + jnp.abs(batch.reward).sum(0).max())
            weights = jnp.where(flat, 0.0, centred / jnp.where(flat, 1.0, jnp.sqrt(share @ centred**2)))
        elif self.settings.episodes:
            weights *= valid.sum() / batch.valid.shape[1]  # The textbook's sum over each episode's steps.
        x = self.network.normalise(jnp, rows(batch.observation), acting.centre[None], acting.gain[None])
        return Samples(x, rows(batch.action), weights.astype(jnp.float32), share.astype(jnp.float32))

    def log_std(self, theta: Array) -> Array:
        if self.settings.learn_std:
            return jnp.clip(theta[self.network.size :], *_LOG_STD_RANGE)
        return jnp.full(self.network.actions.continuous, np.log(self.settings.initial_std), theta.dtype)

    def distribution(self, theta: Array, x: Array) -> Distribution:
        outputs = self.network.forward(jnp, self.network.layers(theta[: self.network.size]), x)
        return distributions.from_outputs(jnp, self.network.actions, outputs, self.log_std(theta))

    def log_prob(self, theta: Array, samples: Samples) -> Array:
        return distributions.log_prob(jnp, self.distribution(theta, samples.x), samples.action)

    def bonus(self, theta: Array, samples: Samples) -> Array:
        if not self.settings.entropy:
            return jnp.float32(0)
        return self.settings.entropy * samples.share @ distributions.entropy(jnp, self.distribution(theta, samples.x))

    def gradient(self, theta: Array, samples: Samples) -> Array:
        values = samples.weight * samples.share * len(samples.share)
        return score_gradient(lambda at: self.log_prob(at, samples), theta, values) + jax.grad(self.bonus)(
            theta, samples
        )


_SCHEDULES: dict[str, Callable[[Array], Array]] = {
    "constant": jnp.ones_like,
    "linear": lambda progress: 1 - 0.95 * progress,
    "cosine": lambda progress: 0.05 + 0.475 * (1 + jnp.cos(jnp.pi * progress)),
}
