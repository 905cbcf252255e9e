"""Which entries of a linearised loop are poles, and which are constants, clocks or unobserved drift."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from steepest.core.trees import Array

NEUTRAL = 1e-7  # How near the unit circle a mode must be for rounding to explain the gap.
_SWEEPS = 40


class Structure(NamedTuple):
    """Indices into w."""

    reached: Array  # What the action can move.
    solved: Array  # What must be at rest at an equilibrium.
    states: Array  # The solved states that the action can move.
    upstream: Array  # The other solved states, such as a filtered disturbance.
    unwatched: Array  # States that neither the controller nor the reward depends on.
    inputs: Array  # The actions that are part of a loop.
    outputs: Array  # The observations that are, which leaves out set points.


def structures(jacobians: Array, watched: Array, signals: tuple[int, int]) -> Iterator[tuple[Array, Structure]]:
    """The rows that share each structure. `signals` is where the observation and the action start in w."""
    is_one = abs(np.diagonal(jacobians, axis1=1, axis2=2) - 1) < 1e-9
    flags = np.hstack([(jacobians != 0).reshape(-1, len(watched) ** 2), is_one, np.broadcast_to(watched, is_one.shape)])
    groups: dict[bytes, list[int]] = {}
    for row, key in enumerate(np.packbits(flags, axis=1)):
        groups.setdefault(key.tobytes(), []).append(row)
    return ((np.array(rows), _structure(key, len(watched), *signals)) for key, rows in groups.items())


@functools.lru_cache(maxsize=256)
def _structure(key: bytes, size: int, observation: int, action: int) -> Structure:
    flags = np.unpackbits(np.frombuffer(key, np.uint8), count=size * (size + 2)).reshape(-1, size) > 0
    depends, is_one, watched, at = flags[:-2], flags[-2], flags[-1], np.arange(size)
    is_state, is_action = at < observation, at >= action
    fed, feeding = _beyond(depends, is_action), _beyond(depends.T, is_action)
    reached, watched = fed | is_action, watched | is_action | feeding | _beyond(depends.T, watched)
    solved, closed = watched & (reached | ~is_one), fed & feeding & ~is_state
    states = (is_state & chosen for chosen in (solved & reached, solved & ~reached, ~watched & (reached | ~is_one)))
    return Structure(*map(np.flatnonzero, (reached, solved, *states, closed & is_action, closed & ~is_action)))


def _beyond(edges: Array, sources: Array) -> Array:
    """Where paths of one or more edges lead."""
    found = np.zeros_like(sources)
    while sources.any():
        sources = edges[:, sources].any(axis=1) & ~found
        found |= sources
    return found


def step_with_drift(a: Array, residual: Array, c: Array) -> tuple[Array, Array]:
    """Newton's step for a singular I - A, and the residual less what may drift because `c` does not see it."""
    scales, a, rest = _without_drift(a, c)
    residual = rest @ (residual / scales)
    return scales * np.linalg.lstsq(rest - a, residual, rcond=1e-12)[0], scales * residual


def hidden_count(a: Array, b: Array, c: Array) -> int:
    """How many modes at 1 are unobserved, or are constants that nothing can move. `b`'s columns are unit vectors."""
    _, a, rest = _without_drift(a, c)
    return round(float(2 * len(a) - np.trace(rest) - np.trace(_seen(a.T, b.T @ rest))))


def balance(a: Array) -> Array:
    """Units for the states in which A's rows and columns have like sizes, by Osborne's iteration.

    SciPy has this too, but takes longer to import than most loops take to analyse.
    """
    couplings, scales = abs(a) * (1 - np.eye(a.shape[-1])), np.ones(a.shape[:-1])
    for _ in range(_SWEEPS):
        scaled = couplings * scales[..., None, :] / scales[..., None]
        # All states move at once, so each takes half of its own step.
        powers = np.round(np.nan_to_num(np.log2(scaled.sum(-1) / scaled.sum(-2)), posinf=0, neginf=0) / 4)
        if not powers.any():
            break
        scales *= 2**powers
    return scales


def _without_drift(a: Array, c: Array) -> tuple[Array, Array, Array]:
    """(balanced units, A in them without its unobserved modes at 1, the projection that removes those)."""
    scales = balance(a)
    a, c = a * scales / scales[:, None], c * scales
    rest = _seen(a, c / (np.linalg.norm(c, axis=1, keepdims=True) + 1e-300))
    return scales, rest @ a @ rest, rest


def _seen(a: Array, c: Array) -> Array:
    """The projection that removes the modes at 1 that `c` does not see, such as a rigid body's drift."""
    eye = rest = np.eye(len(a))
    for count in range(len(a)):
        _, sizes, directions = np.linalg.svd(np.vstack([rest @ (a - eye), c]), full_matrices=False)
        drift = directions[sizes < NEUTRAL]
        rest = eye - drift.T @ drift
        if len(drift) <= count:
            break
    return rest


def block(matrices: Array, rows: Array, columns: Array) -> Array:
    return matrices.take(rows, axis=-2).take(columns, axis=-1)
