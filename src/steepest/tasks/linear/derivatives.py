"""A plant's derivatives at one state and action."""

from typing import Any, NamedTuple

import numpy as np

from steepest.core import seeds
from steepest.core.errors import SteepestError
from steepest.core.runtime import jax_scope
from steepest.core.trees import Array
from steepest.policy.spaces import element_names
from steepest.tasks.linear.matrices import MAX_DIMENSION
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
    if not all(leaf.kind == "Box" and leaf.dtype.startswith("float") for leaf in plant.actions.leaves):
        raise SteepestError(f"linearize needs continuous actions, not {plant.actions.space}.")
    with jax_scope():
        import jax

        flat = _FlatPlant(plant, state)
        x, u = flat.pack(np, flat.point), _flat_action(plant, action)
        if not (0 < len(x) <= MAX_DIMENSION and np.isfinite(x).all()):
            raise SteepestError(f"The state to linearize at must hold 1 to {MAX_DIMENSION:,} floats, all finite.")
        keys = seeds.draw(seeds.generator(0, seeds.Purpose.STUDY), _KEYS, 2).astype(np.uint32)
        found = Derivatives(flat.names, x, u, *jax.device_get(jax.jit(flat.derivatives)(x, u, keys)))
    smooth = (found.following, found.by_state, found.by_action, found.sight, found.sight_by_state)
    if not all(np.isfinite(part).all() for part in smooth):
        raise SteepestError("The plant has no finite derivative at this operating point, as with a square root at 0.")
    return found


class _FlatPlant:
    """A plant's functions on vectors. Integers, flags and keys in the state stay as they are at the point."""

    def __init__(self, plant: Plant, state: Any) -> None:
        import jax

        self._jax, self._plant, self._call = jax, plant, plant.precision.call
        template = jax.eval_shape(lambda seed: plant.begin(jax.numpy, seed).state, np.uint64(0))
        paths, self._structure = jax.tree.flatten_with_path(template)
        self._floats = [jax.numpy.issubdtype(leaf.dtype, np.floating) for _, leaf in paths]
        self.names = [
            name
            for (path, leaf), is_float in zip(paths, self._floats, strict=True)
            for name in element_names(jax.tree_util.keystr(path, simple=True, separator=".") or "x", leaf.size)
            if is_float
        ]
        try:
            self.point = jax.tree.map(_like, template, state)
        except (ValueError, TypeError) as error:
            shapes = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", template)
            raise SteepestError(f"The state to linearize at must be like the one from reset: {shapes}.") from error

    def pack(self, xp: Any, state: Any) -> Array:
        leaves = zip(self._jax.tree.leaves(state), self._floats, strict=True)
        return xp.concatenate([np.zeros(0), *(xp.ravel(xp.asarray(leaf)) for leaf, is_float in leaves if is_float)])

    def derivatives(self, x: Array, u: Array, keys: Array) -> tuple[Array, ...]:
        jax, few, size = self._jax, keys[:_DERIVATIVE_KEYS], len(x)

        def mean(function: Any, keys: Array) -> Any:
            return lambda z: jax.vmap(function, (None, 0))(z, keys).mean(axis=0)

        def next_state(z: Array, key: Array) -> Array:
            return self.pack(jax.numpy, self._step(z[:size], z[size:], key)[0])

        def cost(z: Array, key: Array) -> Array:
            return -jax.numpy.asarray(self._step(z[:size], z[size:], key)[1], float).reshape(())

        # Forward mode throughout, which unlike reverse mode passes through a while loop.
        z = jax.numpy.concatenate([x, u])
        slope = jax.jacfwd(mean(next_state, few))(z)
        starts = jax.vmap(lambda key: self.pack(jax.numpy, self._call(self._plant.reset, key)))(keys)
        return (
            x + mean(lambda z, key: next_state(z, key) - x, keys)(z),  # Exactly x for an entry that is constant.
            slope[:, :size],
            slope[:, size:],
            jax.jacfwd(jax.jacfwd(mean(cost, few)))(z) / 2,
            mean(self._see, keys)(x),
            jax.jacfwd(mean(self._see, few))(x),
            starts.mean(axis=0),
            starts.std(axis=0),
        )

    def _unpack(self, x: Array) -> Any:
        leaves, at = [], 0
        for leaf, is_float in zip(self._jax.tree.leaves(self.point), self._floats, strict=True):
            leaves.append(x[at : at + leaf.size].reshape(leaf.shape) if is_float else self._jax.numpy.asarray(leaf))
            at += leaf.size * is_float
        return self._jax.tree.unflatten(self._structure, leaves)

    def _step(self, x: Array, u: Array, key: Array) -> Any:
        actions = self._plant.actions
        parts = self._jax.numpy.split(u, np.cumsum([leaf.elements for leaf in actions.leaves[:-1]], dtype=int))
        action = actions.space.join(part.reshape(leaf.shape) for part, leaf in zip(parts, actions.leaves, strict=True))
        return self._call(self._plant.step, self._unpack(x), action, key)

    def _see(self, x: Array, key: Array) -> Array:
        plant, state = self._plant, self._unpack(x)
        seen = self._call(plant.observe, state, key) if plant.observe else state
        return plant.observations.flatten(self._jax.numpy, seen)


def _like(template: Any, value: Any) -> Array:
    """`value` with the template's shape and type. A random key is taken as it is."""
    if not isinstance(template.dtype, np.dtype):
        return value
    array = np.asarray(value, template.dtype)
    return array.reshape(template.shape) if array.ndim else np.broadcast_to(array, template.shape)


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
