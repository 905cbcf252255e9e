"""A plant's state and action as plain vectors, for derivatives. Integers, flags and keys are not part of them."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from steepest.core.trees import Array, Namespace
from steepest.policy.spaces import Actions, Space


def float_leaves(state: Any) -> list[int]:
    """The places of the float arrays among the state's leaves."""
    import jax

    return [at for at, leaf in enumerate(jax.tree.leaves(state)) if jax.numpy.issubdtype(leaf.dtype, np.floating)]


def pack(xp: Namespace, state: Any, places: Iterable[int]) -> Array:
    import jax

    leaves = jax.tree.leaves(state)
    return xp.concatenate([np.zeros(0), *(xp.ravel(xp.asarray(leaves[at])) for at in places)])


def unpack(x: Array, state: Any, places: Iterable[int]) -> Any:
    """`state`, with the leaves at `places` taken from the vector `x`."""
    import jax

    (leaves, structure), end = jax.tree.flatten(state), 0
    for at in places:
        start, end = end, end + leaves[at].size
        leaves[at] = x[start:end].reshape(leaves[at].shape).astype(leaves[at].dtype)
    return jax.tree.unflatten(structure, map(jax.numpy.asarray, leaves))


def in_float64(actions: Actions) -> Actions:
    """Rounding an action to float32 would ruin differences between nearby ones."""

    def wide(space: Space) -> Space:
        return dataclasses.replace(space, dtype="float64", children=tuple(map(wide, space.children)))

    return Actions(wide(actions.space))


def is_continuous(actions: Actions) -> bool:
    return all(leaf.kind == "Box" and leaf.dtype.startswith("float") for leaf in actions.leaves)
