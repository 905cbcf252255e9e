"""Adam on episodes' exact gradients, of which a few may be enormous."""

from typing import NamedTuple

import numpy as np

from steepest.core.trees import Array
from steepest.estimators.score import recent_average
from steepest.methods.first_order.settings import BPTT

_MOMENTUM, _MEMORY = 0.8, 0.98
_AVERAGED = 0.1
_AGREEMENT, _LEAST_BOOST = 0.8, 0.5


class State(NamedTuple):
    params: Array
    average: Array
    momentum: Array
    square: Array
    boost: Array  # Above 1 it multiplies the step: a long run of agreeing gradients means that the optimum is far.
    updates: Array


def initial(params: Array) -> State:
    x = params.astype(float)
    return State(x, x, np.zeros_like(x), np.zeros_like(x), np.array(_LEAST_BOOST), np.zeros((), int))


def direction(gradients: Array, clip: float) -> Array:
    """The mean of the rows, in units of their median length, each cut to `clip`. Rows that overflowed are left out.

    Gradients shrink by many orders as a loop becomes stable, and Adam would remember the first for too long.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        lengths = np.linalg.norm(gradients, axis=1)
    usable = np.isfinite(lengths) & (lengths > 0)
    if not usable.any():
        return np.zeros(gradients.shape[1])
    return (1 / np.maximum(np.median(lengths[usable]), lengths[usable] / clip)) @ gradients[usable] / len(gradients)


def update(settings: BPTT, state: State, gradients: Array, scale: Array, low: Array, high: Array) -> State:
    """`gradients` has a row for each episode. Steps are in units of `scale`, and stay within the bounds."""
    g, updates = direction(gradients * scale, settings.clip), state.updates + 1
    momentum = state.momentum + (1 - _MOMENTUM) * (g - state.momentum)
    square = state.square + (1 - _MEMORY) * (g * g - state.square)
    unit = np.sqrt(square / (1 - _MEMORY**updates)) + 1e-12
    now, before = g / unit, state.momentum / unit
    agrees = now @ before > _AGREEMENT * np.linalg.norm(now) * np.linalg.norm(before)
    boost = np.clip(state.boost * (1.1 if agrees else 0.7), _LEAST_BOOST, 100)
    size = settings.step_size * max(boost, 1) / (1 + updates / (settings.decay or np.inf))
    # The momentum is not corrected for its start at zero, which makes the first steps gentle.
    params = np.clip(state.params + size * scale * momentum / unit, low, high)
    return State(params, recent_average(state.average, params, updates, _AVERAGED), momentum, square, boost, updates)
