"""Whether a plant's return has a gradient, told from a trace."""

import functools
from typing import Any

import numpy as np

from steepest.core import seeds, tracing
from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.policy.actors.base import Actor, Weights
from steepest.policy.shapes import Linear
from steepest.tasks.base import Task
from steepest.tasks.plant import vectors
from steepest.tasks.plant.probing import is_users_plant
from steepest.tasks.plant.task import Plant
from steepest.tasks.policies import network_for


def suits_gradients(task: Task, actor: Actor) -> bool:
    """Whether to use the gradient unasked, on a task in its fastest form."""
    return is_users_plant(task) and not gradient_obstacle(task, actor)


def gradient_obstacle(task: Task, actor: Actor) -> str | None:
    """Why reverse mode gives nothing to follow for this policy on a task in its fastest form, or None."""
    if not (isinstance(task, Plant) or task.natural_scales()):
        return "it needs a Plant that JAX can trace, or a LinearSystem"
    if not vectors.is_continuous(task.actions):
        return "its actions are discrete"
    if not actor.traceable:
        return "JAX cannot trace the Controller's function"
    if actor.is_users:
        return _traced_obstacle(as_plant(task), actor)
    # Every network is smooth, so one trace serves them all.
    return _traced_obstacle(task, network_for(Linear(), task)) if isinstance(task, Plant) else None


def as_plant(task: Any) -> Plant:
    """A Plant itself, or a LinearSystem's equations as one."""
    if isinstance(task, Plant):
        return task

    def normal(key: Array) -> Array:
        xp = key.__array_namespace__()
        return seeds.normal(xp, key[:1].astype(np.uint64), len(task.A))[0]

    def step(x: Array, u: Array, key: Array) -> tuple[Array, Array, bool]:
        x = task.A @ x + task.B @ u + task.noise_std * normal(key)
        return x, -(x @ task.Q @ x + u @ task.R @ u), False

    return Plant(lambda key: task.x0 + task.x0_std * normal(key), step, task.action_space, task.horizon)


@functools.lru_cache(maxsize=4)
def _traced_obstacle(plant: Plant, actor: Actor) -> str | None:
    import jax
    import jax.numpy as jnp

    reached: list[None] = []
    watched: Any = jax.custom_jvp(lambda reward: reward)

    @functools.partial(watched.defjvp, symbolic_zeros=True)
    def _(rewards: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        reached.extend([] if isinstance(tangents[0], jax.custom_derivatives.SymbolicZero) else [None])
        return rewards[0], tangents[0]

    def total(params: Array, seed: Array) -> Array:
        def step(carry: Any, _: None) -> tuple[Any, Array]:
            episode, memory = carry
            inputs = actor.inputs(jnp, plant.see(jnp, episode)[None], memory)
            _, action, memory = actor.act(jnp, bound, inputs, memory, None)
            episode, reward, _ = plant.advance(jnp, episode, action[0])
            return (episode, memory.astype(float)), reward

        bound = actor.bind(jnp, Weights(params, *map(np.ones, actor.weight_shapes[1:])))
        return watched(jax.lax.scan(step, (plant.begin(jnp, seed), actor.blank(jnp, 1)), length=2)[1].sum())

    try:
        tracing.trace(jax.grad(total), np.zeros(actor.size, float if actor.is_users else np.float32), np.uint64(0))
    except SteepestError:
        raise
    except Exception as error:  # JAX refuses a loop, a callback and a primitive without a rule each in its own way.
        return f"JAX cannot differentiate it in reverse mode ({str(error).split('. ')[0].splitlines()[0].rstrip('.')})"
    return None if reached else "its reward changes only in steps, if at all, so the gradient is zero"
