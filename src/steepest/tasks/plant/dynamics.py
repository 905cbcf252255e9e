"""One episode of a plant, as pure functions that serve NumPy and JAX alike."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from steepest.core import seeds, trees
from steepest.core.errors import SteepestError
from steepest.core.runtime import WIDE
from steepest.core.trees import Array, Namespace
from steepest.tasks.base import CORNER_DRAWS, Task

StepFunction: TypeAlias = Callable[[Any, Any, Array], tuple[Any, Array, Array]]


class Episode(NamedTuple):
    """A plant's episode in flight. Each step's keys derive from the seed and the time."""

    state: Any
    seed: Array
    time: Array


class Dynamics(Task):
    """The user's functions, with their keys, their precision and checks of what they return."""

    reset: Callable[[Array], Any]
    step: StepFunction
    observe: Callable[[Any, Array], Any] | None
    precision = WIDE

    def begin(self, xp: Namespace, seed: Array) -> Episode:
        state = self.precision.call(self.reset, _key(xp, seed, xp.zeros((), xp.uint64)))
        return Episode(self._cornered(xp, _arrays(xp, state, self.precision.wide), seed), seed, xp.zeros((), xp.uint64))

    def _cornered(self, xp: Namespace, state: Any, seed: Array) -> Any:
        def entry(path: str, leaf: Any) -> Any:
            for first, corner in zip(self.corner_scenarios[::CORNER_DRAWS], self.corners, strict=True):
                if path in corner:
                    chosen = (first <= seed) & (seed < first + CORNER_DRAWS)
                    leaf = xp.where(chosen, corner[path].astype(xp.asarray(leaf).dtype), leaf)[()]
            return leaf

        return trees.map_leaves(entry, state) if self.corners else state

    def advance(self, xp: Namespace, episode: Episode, action: Array) -> tuple[Episode, Array, Array]:
        key = _key(xp, episode.seed, 2 * episode.time + 2)
        action = _arrays(xp, self.actions.decode(xp, action), self.precision.wide)
        result = self.precision.call(self.step, episode.state, action, key)
        if not (isinstance(result, tuple) and len(result) == 3):
            raise SteepestError("A Plant's step must return (state, reward, terminated).")
        reward, terminated = xp.asarray(result[1], xp.float64), xp.asarray(result[2], bool)
        if reward.size != 1 or terminated.size != 1:
            raise SteepestError(
                f"A Plant's reward and terminated must each be one value; their shapes are {reward.shape} "
                f"and {terminated.shape}."
            )
        state = result[0] if xp is np else _conform(result[0], episode.state)
        return Episode(state, episode.seed, episode.time + 1), reward.reshape(()), terminated.reshape(())

    def see(self, xp: Namespace, episode: Episode) -> Array:
        return self.observations.flatten(xp, self.sight(xp, episode))

    def sight(self, xp: Namespace, episode: Episode) -> Any:
        if self.observe is None:
            return episode.state
        return self.precision.call(self.observe, episode.state, _key(xp, episode.seed, 2 * episode.time + 1))


def _key(xp: Namespace, seed: Array, counter: Array) -> Array:
    """A raw JAX key, which `np.random.default_rng` accepts as well."""
    bits = seeds.derive(xp.reshape(seed, (1,)), xp.reshape(counter, (1,)))
    return (bits >> np.array([32, 0], np.uint64)).astype(xp.uint32)


def _arrays(xp: Namespace, tree: Any, wide: bool) -> Any:
    """If `wide`, with floats as float64, so that a small change to a large quantity is not rounded away."""

    def widen(leaf: Any) -> Any:
        is_float = wide and (isinstance(leaf, float) or getattr(getattr(leaf, "dtype", None), "kind", "") == "f")
        if xp is np and hasattr(leaf, "at"):  # A JAX array stays one, since the user's step may rely on that.
            return leaf.astype(float) if is_float else leaf
        return xp.asarray(leaf, xp.float64)[()] if is_float else leaf if xp is np else xp.asarray(leaf)

    if xp is np:
        return trees.map_leaves(lambda _, leaf: widen(leaf), tree)
    import jax

    return jax.tree.map(lambda leaf: widen(_untyped(leaf)), tree)


def _untyped(leaf: Any) -> Any:
    """A typed JAX key as a raw one, which `jax.random` accepts too, and NumPy can store."""
    import jax

    return jax.random.key_data(leaf) if str(getattr(leaf, "dtype", "")).startswith("key") else leaf


def _conform(state: Any, before: Any) -> Any:
    """`state` with the types of `before`, as a compiled loop requires."""
    import jax

    def conform(path: Any, old: Array, new: Any) -> Array:
        new, name = jax.numpy.asarray(_untyped(new)), f"state{jax.tree_util.keystr(path)}"
        if new.shape != old.shape and not new.size == old.size == 1:  # A one-element action often spreads so.
            raise SteepestError(f"The Plant's {name} has shape {old.shape} from reset but {new.shape} from step.")
        if new.dtype.kind == "f" and old.dtype.kind != "f":
            raise SteepestError(
                f"The Plant's {name} is {old.dtype} from reset but a float from step. "
                "In reset, write it as a float: 0.0 rather than 0."
            )
        return new.astype(old.dtype).reshape(old.shape)

    structure: Any = jax.tree.structure
    if structure(state) != structure(before):
        raise SteepestError(
            f"The Plant's reset gives a state like {structure(before)}, but its step gives {structure(state)}."
        )
    return jax.tree_util.tree_map_with_path(conform, before, state)
