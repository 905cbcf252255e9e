"""Ready measures of a step response. Each function here makes a measure: a function from an episode to a number.

`signal` is the name of an entry of the state or the observation, such as "x[1]", an index into the flat observation,
or a function from the episode to values over time. `set_point` is a name, such a function, or a constant.
Only instants from `start` to `end` count. Of several channels or several steps, the worst counts.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from steepest.core import step_response, trees
from steepest.core.errors import SteepestError, finite_number, unknown
from steepest.core.trees import Array
from steepest.evaluation.trajectory import Trajectory

__all__ = ["overshoot", "peak_effort", "rise_time", "settling_time", "steady_error"]

Measure: TypeAlias = Callable[[Trajectory], float]


def overshoot(signal: Any, set_point: Any = 0.0, *, start: float = 0, end: float = np.inf) -> Measure:
    """How far the signal passes its set point, as a share of the step: 0.1 is 10%."""
    return functools.partial(_worst_step, step_response.overshoot, (signal, set_point, start, end))


def rise_time(signal: Any, set_point: Any = 0.0, *, start: float = 0, end: float = np.inf) -> Measure:
    """The time from 10% to 90% of the step. It is infinite if the signal does not get there."""
    return functools.partial(_worst_step, step_response.rise_time, (signal, set_point, start, end))


def settling_time(
    signal: Any,
    set_point: Any = 0.0,
    *,
    band: float = 0.02,
    tolerance: float | None = None,
    start: float = 0,
    end: float = np.inf,
) -> Measure:
    """The time from the step until the error stays small. It is infinite if that never happens.

    Small is under `band` times the step (without a step, the largest error), or `tolerance` in the signal's units.
    """
    band = finite_number("band", band, positive=True)
    tolerance = None if tolerance is None else finite_number("tolerance", tolerance, positive=True)
    settled = functools.partial(step_response.settling_time, band, tolerance)
    return functools.partial(_worst_step, settled, (signal, set_point, start, end))


def steady_error(signal: Any, set_point: Any = 0.0, *, start: float = 0, end: float = np.inf) -> Measure:
    """The mean size of the error over the last twentieth of the time, in the signal's units."""
    return functools.partial(_steady_error, (signal, set_point, start, end))


def peak_effort(action: Any = None, rest: Any = 0.0) -> Measure:
    """The farthest that any action, or the one with this name or index, gets from `rest`."""
    return functools.partial(_peak_effort, action, rest)


def _worst_step(measure: Callable[..., float], chosen: tuple[Any, ...], episode: Trajectory) -> float:
    time, signals, set_points = _response(episode, *chosen)
    if episode.failed and episode.time[-1] <= chosen[-1]:
        return np.inf  # The response was cut short, so nothing shows that it would have kept to any bound.
    return float(
        np.max([measure(*step) for y, r in zip(signals.T, set_points.T, strict=True) for step in _steps(time, y, r)])
    )


def _steps(time: Array, signal: Array, set_point: Array) -> Iterator[tuple[Array, Array, float]]:
    """(time, error, the step's size) for each stretch at one set point."""
    changes = np.flatnonzero(np.diff(set_point)) + 1
    if (np.diff(changes) == 1).any():
        raise SteepestError("This measure is of a step response, but the set point changes at every sample.")
    sizes = np.append(set_point[0] - signal[0], set_point[changes] - set_point[changes - 1])
    stretches = list(zip(np.split(time, changes), np.split(signal - set_point, changes), sizes, strict=True))
    # Before a step, a start near the set point is not a step of its own.
    return iter(stretches[int(abs(sizes[0]) < 0.1 * abs(sizes).max()) :])


def _steady_error(chosen: tuple[Any, ...], episode: Trajectory) -> float:
    time, signals, set_points = _response(episode, *chosen)
    if episode.failed and episode.time[-1] <= chosen[-1]:
        return np.inf
    return float(abs(signals - set_points)[-max(len(time) // 20, 1) :].mean(axis=0).max())


def _peak_effort(action: Any, rest: Any, episode: Trajectory) -> float:
    names = episode._recording.task.action_names
    chosen = _columns(episode.actions) if action is None else _pick("action", action, names, [episode.actions])
    return float(abs(chosen - _like("rest", rest, chosen)).max())


def _response(episode: Trajectory, signal: Any, set_point: Any, start: float, end: float) -> tuple[Array, Array, Array]:
    """The time, and the signal and its set point as `[time, channels]`."""

    def read(kind: str, given: Any) -> Array:
        if callable(given):
            return np.asarray(given(episode), float)
        names = episode._recording.task.observation_names
        return _pick(kind, given, names, [episode.observations, *([episode.states] if isinstance(given, str) else [])])

    time, signals = episode.time, read("signal", signal)
    if signals.shape[:1] != time.shape:
        raise SteepestError(
            f"A signal needs a value at each of the {len(time)} instants; its shape is {signals.shape}."
        )
    signals = signals.reshape(len(time), -1)
    if callable(set_point) or isinstance(set_point, str):
        set_point = read("set point", set_point)
        set_point = set_point.reshape(len(time), -1) if set_point.shape[:1] == time.shape else set_point
    kept = (start <= time) & (time <= end)
    if not (kept.any() or episode.failed):
        raise SteepestError(f"The episode runs from 0 to {time[-1]:g}, so nothing lies from {start:g} to {end:g}.")
    return time[kept], signals[kept], _like("set point", set_point, signals)[kept]


def _pick(kind: str, given: Any, names: tuple[str, ...], sources: list[Any]) -> Array:
    """The columns with a name, in the last of the `sources` that has it, or with an index or name in the first."""
    flat = _columns(sources[0])
    if not isinstance(given, str):
        if not (isinstance(given, int | np.integer) and -flat.shape[1] <= given < flat.shape[1]):
            raise SteepestError(f"The {kind} must be a name or an index below {flat.shape[1]}, not {given!r}.")
        return flat[:, [given]]
    known = {name: flat[:, [at]] for at, name in enumerate(names)}
    for source in sources:
        for path, leaf in trees.flatten(source).items():
            path, columns = path or "x", _columns(leaf)
            known[path] = columns
            if given.startswith(f"{path}["):
                known |= {f"{path}[{at}]": column[:, None] for at, column in enumerate(columns.T)}
    if given not in known:
        raise unknown(kind, given, known)
    return known[given]


def _columns(tree: Any) -> Array:
    return np.hstack([np.reshape(leaf, (len(leaf), -1)) for leaf in trees.flatten(tree).values()], dtype=float)


def _like(kind: str, value: Any, columns: Array) -> Array:
    try:
        return np.broadcast_to(np.asarray(value, float), columns.shape)
    except (TypeError, ValueError) as error:
        raise SteepestError(
            f"The {kind} must be one number, or one for each of {columns.shape[1]} channels."
        ) from error
