"""Continuous-time dynamics, sampled with the action held constant."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from steepest.core import trees
from steepest.core.errors import SteepestError
from steepest.core.trees import Array, Namespace


def sampled_step(
    derivative: Callable[[Any, Any], Any],
    reward: Callable[[Any, Any], Array],
    terminated: Callable[[Any], Array] | None,
    disturb: Callable[[Any, Array], Any] | None,
    dt: float,
    substeps: int,
    state: Any,
    action: Any,
    key: Array,
) -> tuple[Any, Array, Array]:
    xp = key.__array_namespace__()

    def substep(_: Any, at: Any) -> Any:
        return runge_kutta(lambda moved: _rates(xp, moved, derivative(moved, action)), at, dt / substeps)

    if disturb:
        state = disturb(state, key)
    if xp is np:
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


def _rates(xp: Namespace, state: Any, derivative: Any) -> dict[str, Array]:
    """Each moving leaf's derivative, in that leaf's shape. An array's may be given as a list of its entries."""
    given, rates = trees.flatten(derivative), {}
    for path, leaf in trees.flatten(state).items():
        own = [name for name in given if name == path or name.startswith(f"{path}.") or not path]
        if not own:
            continue
        rate = xp.concatenate([xp.ravel(xp.asarray(given.pop(name), float)) for name in own])
        name = f"state {path}".strip()
        if rate.size != xp.size(leaf):
            raise SteepestError(f"The Plant's {name} has {xp.size(leaf)} entries, but its derivative has {rate.size}.")
        if xp is not np and xp.asarray(leaf).dtype.kind != "f":
            raise SteepestError(f"The Plant's {name} has a derivative, so reset must give a float: 0.0 rather than 0.")
        rates[path] = (rate if xp is np else rate.astype(xp.result_type(leaf))).reshape(xp.shape(leaf))
    if given:
        raise SteepestError(f"The derivative has the entries {sorted(given)}, which the state lacks.")
    return rates
