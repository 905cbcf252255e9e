"""Whole episodes of a plant, each with the gradient of its return."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from steepest.core.batch import Episodes
from steepest.core.runtime import jax_scope, jit
from steepest.core.trees import Array
from steepest.policy.actors.base import Actor, Weights
from steepest.rollouts import compiled
from steepest.tasks.plant.probing import QUICK_TO_COMPILE
from steepest.tasks.plant.task import Plant

_STORED = 512  # The most states that the backward pass holds for each episode, at each level of checkpoints.


class Differentiated(NamedTuple):
    episodes: Episodes
    gradients: Array  # [episodes, parameters]. When an episode ends is taken as given.
    least: Array  # Each episode's lowest reward,
    fifths: Array  # and its mean reward in each fifth of the steps allowed, as [5, episodes].


def differentiate(
    rollouts: compiled.CompiledRollouts, actor: Actor, weights: Weights, seeds: Array, limit: int, leak: float = 0.0
) -> Differentiated:
    """With `leak`, that share of a saturated action's derivative passes if it points back within the bounds."""
    with jax_scope(rollouts.on_gpu):
        found, faults = jax.device_get(_differentiate(rollouts.task, actor, leak, weights, seeds, limit))
    episodes = found.episodes._replace(faults=tuple(rollouts.describe(faults, found.episodes.failed)))
    return Differentiated(episodes, found.gradients.astype(float), *found[2:])


@jit(static_argnums=(0, 1, 2), compiler_options=QUICK_TO_COMPILE)
def _differentiate(plant: Plant, actor: Actor, leak: float, weights: Weights, seeds: Array, limit: Array) -> Any:
    def total(params: Array) -> tuple[Array, Any]:
        rewards: list[Array] = []

        def loop(_: Any, step: Callable[[Any], Any], begun: Any) -> Any:
            def advance(carry: Any) -> Any:
                now, least, fifths = carry
                running = now.running & (now.time < limit)
                new = step(now._replace(slots=jax.tree.map(_guarded, now.slots), running=running))
                reward = jax.lax.stop_gradient(new.returns - now.returns)
                least = jnp.where(running, jnp.minimum(least, reward), least)
                fifths += jnp.where(jnp.arange(5)[:, None] == 4 - (limit - new.time) * 5 // limit, reward, 0.0)
                return new._replace(running=jnp.where(now.time < limit, new.running, now.running)), least, fifths

            blank = begun.returns + jnp.inf, jnp.zeros((5, len(seeds)))
            end, least, fifths = _repeat(advance, (begun, *blank), plant.horizon)
            rewards.extend([least, fifths / jnp.ceil(limit / 5)])
            return end

        own, tap = weights._replace(params=params), functools.partial(_tap, actor, leak)
        episodes, faults = compiled.play(plant, actor, False, False, True, own, seeds, limit, None, loop, tap)
        return episodes.returns.sum(), (episodes, faults, rewards)

    # With a copy of the parameters for each episode, one backward pass keeps their gradients apart.
    gradients, (episodes, faults, rewards) = jax.grad(total, has_aux=True)(jnp.tile(weights.params, (len(seeds), 1)))
    return Differentiated(episodes, gradients, *rewards), faults


def _repeat(step: Callable[[Any], Any], carry: Any, count: int) -> Any:
    """At least `count` steps. The backward pass recomputes them from checkpoints, nested where there are many."""
    if count > _STORED:
        inner = -(-count // _STORED)
        step, count = functools.partial(_repeat, step, count=inner), -(-count // inner)
    return jax.lax.scan(jax.checkpoint(lambda now, _: (step(now), None), prevent_cse=False), carry, length=count)[0]


def _backward(change: Callable[..., Array], value: Array, *context: Array) -> Array:
    """`value`, whose cotangent c becomes `change(c, *context)`."""
    passed: Any = jax.custom_vjp(lambda value, context: value)
    passed.defvjp(lambda value, context: (value, context), lambda context, c: (change(c, *context), None))
    return passed(value, context)


def _guarded(value: Array) -> Array:
    """A derivative that is not finite stops here, so that the steps before it still count."""
    is_float = jnp.issubdtype(value.dtype, jnp.floating)
    return _backward(lambda c: jnp.where(jnp.isfinite(c), c, 0), value) if is_float else value


def _tap(actor: Actor, leak: float, sample: Array, action: Array) -> Array:
    if leak and not actor.is_users:
        offset, scale, low, high = actor.units
        wanted = offset + scale * sample
        side = jax.lax.stop_gradient(1.0 * (wanted > high) - (wanted < low))
        nothing = (wanted - jax.lax.stop_gradient(wanted)).astype(action.dtype)
        action += _backward(lambda c, side: jnp.where(c * side < 0, leak * c, 0), nothing, side)
    return _guarded(action)
