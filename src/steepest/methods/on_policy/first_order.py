"""REINFORCE and PPO: the methods that hand gradients to an optimiser."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import optax

from steepest.core import seeds
from steepest.core.trees import Array
from steepest.methods.learner import Info
from steepest.methods.on_policy.base import OnPolicy, Samples, State
from steepest.methods.on_policy.settings import PPO, REINFORCE, FirstOrderMethod

Settings = TypeVar("Settings", bound=FirstOrderMethod)


class FirstOrder(OnPolicy[Settings]):
    @property
    def optimiser(self) -> Any:
        name, step_size = self.settings.optimizer, self.settings.step_size
        return getattr(optax, name)(step_size) if isinstance(name, str) else name

    def initial_optimiser(self, theta: Array) -> Any:
        return self.optimiser.init(theta)

    def ascend(self, theta: Array, memory: Any, gradient: Array, shrink: Array) -> tuple[Array, Any]:
        """One optimiser step uphill. An optimiser or a schedule of the user's own is not shrunk further."""
        change, memory = self.optimiser.update(-gradient, memory, theta)
        scheduled = callable(self.settings.step_size) or not isinstance(self.settings.optimizer, str)
        return theta + (change if scheduled else shrink * change).astype(theta.dtype), memory


class Reinforce(FirstOrder[REINFORCE]):
    def improve(self, state: State, samples: Samples, seed: Array, shrink: Array) -> tuple[Array, Any, Info]:
        gradient = self.gradient(state.theta, samples)
        theta, memory = self.ascend(state.theta, state.optimiser, gradient, shrink)
        return theta, memory, {"gradient_norm": jnp.linalg.norm(gradient)}


class Proximal(FirstOrder[PPO]):
    def improve(self, state: State, samples: Samples, seed: Array, shrink: Array) -> tuple[Array, Any, Info]:
        settings, count = self.settings, len(samples.x)
        before = self.log_prob(state.theta, samples)

        def surrogate(theta: Array, chosen: Array) -> Array:
            some = samples.pick(chosen)
            ratio = jnp.exp(jnp.minimum(self.log_prob(theta, some) - before[chosen], 20))
            clipped = jnp.clip(ratio, 1 - settings.clip, 1 + settings.clip)
            return some.share @ jnp.minimum(ratio * some.weight, clipped * some.weight) + self.bonus(theta, some)

        def step(carry: tuple[Array, Any], chosen: Array) -> tuple[tuple[Array, Any], None]:
            gradient = jax.grad(surrogate)(carry[0], chosen)
            gradient /= jnp.maximum(jnp.linalg.norm(gradient) / settings.max_gradient_norm, 1)
            return self.ascend(*carry, gradient, shrink), None

        # Rows left over after the last whole minibatch sit out one pass, rather than make a tiny one.
        size = min(settings.minibatch, count)
        order = seeds.uniform(jnp, seed, settings.epochs * count).reshape(-1, count).astype(jnp.float32).argsort()
        minibatches = order[:, : count // size * size].reshape(-1, size)
        (theta, memory), _ = jax.lax.scan(step, (state.theta, state.optimiser), minibatches)
        return theta, memory, {"kl": samples.share @ (before - self.log_prob(theta, samples))}
