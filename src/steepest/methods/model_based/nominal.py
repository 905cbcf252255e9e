"""Nominal control: fit x' = Ax + Bu by least squares, and act as though the fit were the truth."""

from typing import NamedTuple

import numpy as np

from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.tasks import lqr

_MAX_EXCITATION = 100.0


class Evidence(NamedTuple):
    """Every row [x, u, x'] so far, as the triangle of their QR factorisation.

    Sums of squares would lose half the digits, which the rollouts of an unstable system cannot spare.
    """

    triangle: Array
    rows: int


class Model(NamedTuple):
    A: Array
    B: Array
    noise_std: Array


def no_evidence(states: int, inputs: int) -> Evidence:
    return Evidence(np.zeros((2 * states + inputs,) * 2), 0)


def observe(evidence: Evidence, x: Array, u: Array, following: Array) -> Evidence:
    rows = np.concatenate([evidence.triangle, np.column_stack([x, u, following])])
    return Evidence(np.linalg.qr(rows, mode="r"), evidence.rows + len(x))


def fit(evidence: Evidence, states: int) -> Model:
    """The least-squares A and B; the smallest such, while there are too few rows to tell."""
    causes, effects = evidence.triangle[:, :-states], evidence.triangle[:, -states:]
    sizes = np.linalg.norm(causes, axis=0)
    sizes = np.where(sizes > 0, sizes, 1)  # So that a state in small units is not taken for rounding.
    joint = np.linalg.lstsq(causes / sizes, effects)[0] / sizes[:, None]
    freedom = max(evidence.rows - len(joint), 1)
    noise_std = np.linalg.norm(effects - causes @ joint, axis=0) / np.sqrt(freedom)
    return Model(joint[:states].T, joint[states:].T, noise_std)


def gain(model: Model, q: Array, r: Array) -> Array | None:
    """The fit's Riccati gain, or None if nothing stabilises the fit."""
    try:
        return lqr.riccati(model.A, model.B, q, r)[1]
    except SteepestError:
        return None


def excitation(model: Model, state_scale: Array, action_scale: Array) -> Array:
    """How many typical inputs it takes to move the state as much as its noise does, and at least one.

    Any less would leave B, and with it the gain, hidden in the noise.
    """
    noise = np.max(model.noise_std / state_scale)
    effect = np.linalg.norm(model.B / state_scale[:, None], axis=0) * action_scale
    return np.clip(noise / np.maximum(effect, 1e-300), 1, _MAX_EXCITATION)
