"""A plant's derivatives at one state and action."""

import functools
from typing import Any, NamedTuple

import numpy as np

from steepest.core import seeds
from steepest.core.errors import SteepestError
from steepest.core.runtime import jax_scope
from steepest.core.trees import Array
from steepest.policy.spaces import element_names
from steepest.tasks.linear.matrices import MAX_DIMENSION
from steepest.tasks.plant import vectors
from steepest.tasks.plant.task import Plant

# A plant's noise is averaged out over this many keys: many for values, and fewer for the dearer derivatives.
_KEYS = 4096
_DERIVATIVE_KEYS = 16


class Derivatives(NamedTuple):
    """The state here is one vector of the floats in the plant's state."""

    names: list[str]
    state: Array
    action: Array
    following: Array  # The next state.
    by_state: Array
    by_action: Array
    curvature: Array  # Half the Hessian of minus the reward, by (state, action).
    sight: Array  # The flat observation.
    sight_by_state: Array
    start_mean: Array
    start_std: Array


def differentiate(plant: Plant, state: Any, action: Any) -> Derivatives:
    if not plant.traceable:
        raise SteepestError(f"linearize needs a plant that JAX can trace: {plant.obstacle}.")
    if not vectors.is_continuous(plant.actions):
        raise SteepestError(f"linearize needs continuous actions, not {plant.actions.space}.")
    with jax_scope():
        import jax

        point = _state_like_resets(plant, state)
        x, u = vectors.pack(np, point, vectors.float_leaves(point)), _flat_action(plant, action)
        if not (0 < len(x) <= MAX_DIMENSION and np.isfinite(x).all()):
            raise SteepestError(f"The state to linearize at must hold 1 to {MAX_DIMENSION:,} floats, all finite.")
        keys = seeds.draw(seeds.generator(0, seeds.Purpose.STUDY), _KEYS, 2).astype(np.uint32)
        program = jax.jit(functools.partial(_derivatives, plant, point))
        found = Derivatives(_names(point), x, u, *jax.device_get(program(x, u, keys)))
    smooth = (found.following, found.by_state, found.by_action, found.sight, found.sight_by_state)
    if not all(np.isfinite(part).all() for part in smooth):
        raise SteepestError("The plant has no finite derivative at this operating point, as with a square root at 0.")
    return found


def _derivatives(plant: Plant, point: Any, x: Array, u: Array, keys: Array) -> tuple[Array, ...]:
    """The fields of `Derivatives` from `following` on. What is not a float stays as it is at `point`."""
    import jax

    jnp, call, floats, size = jax.numpy, plant.precision.call, vectors.float_leaves(point), len(x)

    def step(z: Array, key: Array) -> tuple[Array, Array, Array]:
        """The next state, the cost and the observation, for z = (x, u)."""
        state, action = vectors.unpack(z, point, floats), vectors.in_float64(plant.actions).decode(jnp, z[size:])
        following, reward, _ = call(plant.step, state, action, key)
        sight = plant.observations.flatten(jnp, call(plant.observe, state, key) if plant.observe else state)
        return vectors.pack(jnp, following, floats), -jnp.asarray(reward, float).reshape(()), sight

    def mean_step(z: Array) -> list[Array]:
        return [each.mean(axis=0) for each in jax.vmap(step, (None, 0))(z, keys[:_DERIVATIVE_KEYS])]

    z = jnp.concatenate([x, u])
    following, _, sights = jax.vmap(step, (None, 0))(z, keys)
    slope, _, sight_slope = jax.jacfwd(mean_step)(z)  # Forward mode, unlike reverse, passes through a while loop.
    starts = jax.vmap(lambda key: vectors.pack(jnp, call(plant.reset, key), floats))(keys)
    return (
        x + (following - x[None]).mean(axis=0),  # Exactly x for an entry that is constant.
        slope[:, :size],
        slope[:, size:],
        jax.jacfwd(jax.jacfwd(lambda z: mean_step(z)[1]))(z) / 2,
        sights.mean(axis=0),
        sight_slope[:, :size],
        starts.mean(axis=0),
        starts.std(axis=0),
    )


def _state_like_resets(plant: Plant, state: Any) -> Any:
    import jax

    def like(template: Any, value: Any) -> Array:
        array = np.asarray(jax.random.key_data(value) if "key" in str(getattr(value, "dtype", "")) else value)
        array = array.astype(template.dtype)
        return array.reshape(template.shape) if array.ndim else np.broadcast_to(array, template.shape)

    template = jax.eval_shape(lambda seed: plant.begin(jax.numpy, seed).state, np.uint64(0))
    try:
        return jax.tree.map(like, template, state)
    except (ValueError, TypeError) as error:
        shapes = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", template)
        raise SteepestError(f"The state to linearize at must be like the one from reset: {shapes}.") from error


def _names(state: Any) -> list[str]:
    import jax

    leaves = jax.tree.leaves_with_path(state)
    return [
        name
        for path, leaf in (leaves[at] for at in vectors.float_leaves(state))
        for name in element_names(jax.tree_util.keystr(path, simple=True, separator=".") or "x", leaf.size)
    ]


def _flat_action(plant: Plant, action: Any) -> Array:
    actions = plant.actions
    try:
        parts = zip(actions.leaves, actions.space.split(action), strict=True)
        flat = np.concatenate([np.broadcast_to(np.ravel(part), leaf.elements) for leaf, part in parts], dtype=float)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise SteepestError(f"The action to linearize at does not fit the space {actions.space}.") from error
    near: Array = flat.astype(actions.dtype)
    if not (np.isfinite(flat) & (actions.low <= near) & (near <= actions.high)).all():
        raise SteepestError(f"The action to linearize at, {flat}, is outside the space {actions.space}.")
    return flat
