"""Continuous-time dynamics, sampled with the action held constant."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from steepest import trees
from steepest.errors import SteepestError
from steepest.trees import Array


def sampled_step(
    derivative: Callable[[Any, Any], Any],
    reward: Callable[[Any, Any], Array],
    terminated: Callable[[Any], Array] | None,
    dt: float,
    substeps: int,
    state: Any,
    action: Any,
    key: Array,
) -> tuple[Any, Array, Array]:
    def rates(at: Any) -> dict[str, Array]:
        found = trees.flatten(derivative(at, action))
        if stray := found.keys() - trees.flatten(at).keys():
            raise SteepestError(f"The derivative has the entries {sorted(stray)}, which the state lacks.")
        return found

    def substep(_: Any, at: Any) -> Any:
        return runge_kutta(rates, at, dt / substeps)

    if isinstance(key, np.ndarray):
        state = functools.reduce(lambda at, index: substep(index, at), range(substeps), state)
    else:
        import jax

        state = jax.lax.fori_loop(0, substeps, substep, state)
    return state, reward(state, action), terminated is not None and terminated(state)


def runge_kutta(rates: Callable[[Any], Mapping[str, Array]], state: Any, h: float) -> Any:
    """One classical RK4 step. `rates` gives the derivative of each leaf that moves, by its path."""

    def moved(by: Mapping[str, Array], time: float) -> Any:
        return trees.map_leaves(lambda path, leaf: leaf + time * by[path] if path in by else leaf, state)

    k1 = rates(state)
    k2 = rates(moved(k1, h / 2))
    k3 = rates(moved(k2, h / 2))
    k4 = rates(moved(k3, h))
    return moved({path: k1[path] + 2 * k2[path] + 2 * k3[path] + k4[path] for path in k1}, h / 6)
