"""Continuous-time dynamics, sampled with the action held constant."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from steepest.core import trees
from steepest.core.errors import SteepestError
from steepest.core.trees import Array, Namespace

_STAGES = np.array([[1 / 2, 1 / 6], [1 / 2, 1 / 3], [1, 1 / 3], [0, 1 / 6]])  # How far each slope reaches; its weight.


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

    def rates(at: Any) -> dict[str, Array]:
        return _rates(xp, at, derivative(at, action))

    state = disturb(state, key) if disturb else state
    state = _repeated(xp, substeps, lambda _, at: runge_kutta(rates, at, dt / substeps, xp), state)
    return state, reward(state, action), terminated is not None and terminated(state)


def runge_kutta(rates: Callable[[Any], Mapping[str, Array]], state: Any, h: float, xp: Namespace = np) -> Any:
    """One classical RK4 step. `rates` gives the derivative of each leaf that moves, by its path.

    With `jax.numpy` its four stages are a compiled loop, so that `rates` is traced and compiled once.
    """

    def stage(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        point, total = carry
        slope, (reach, weight) = rates(point), h * xp.asarray(_STAGES)[index]
        return _moved(state, slope, reach), _moved(total, slope, weight)

    return _repeated(xp, len(_STAGES), stage, (state, state))[1]


def _moved(state: Any, slope: Mapping[str, Array], time: Array) -> Any:
    def moved(path: str, leaf: Any) -> Any:
        return leaf + time.astype(slope[path].dtype) * slope[path] if path in slope else leaf

    return trees.map_leaves(moved, state)


def _repeated(xp: Namespace, count: int, body: Callable[[Any, Any], Any], carry: Any) -> Any:
    if xp is np:
        return functools.reduce(lambda at, index: body(index, at), range(count), carry)
    import jax

    return jax.lax.fori_loop(0, count, body, carry)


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
