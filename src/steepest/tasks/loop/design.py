"""Designs from a Loop's model: a PID for tuning to start from, and LQG for given weights."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.policy.actors.ready import LQG, PID
from steepest.tasks import lqr

_PEAK = 1.9  # A start's peak sensitivity, a little inside the default requirement.


def pairing(gains: Array) -> Array:
    """Rows (input, output) whose relative gains are positive and nearest to 1."""
    from scipy.optimize import linear_sum_assignment

    relative = (gains * np.linalg.pinv(gains).T).real
    return np.column_stack(linear_sum_assignment(np.where(relative > 0, abs(np.log(abs(relative) + 1e-12)), 1e3).T))


def pid(loop: Any, derivative: bool) -> tuple[PID, dict[str, Array]]:
    """Each loop is the best of a grid for its own pair. All are then detuned alike, until together they are robust."""
    first, edge = loop.plants[0], 0.01 / loop.phase
    poles = np.linalg.eigvals(first.A)
    spread = np.append(np.geomspace(edge / 5, np.pi, 200), np.linspace(0, np.pi, 4 * first.B.shape[1]))
    angles: Array = np.unique(np.append(spread, abs(np.angle(poles))))
    z = np.exp(edge + 1j * angles)  # Just outside the unit circle, so that integrators count as stable.
    responses, unstable = np.array([plant.response(z) for plant in loop.plants]), np.sum(abs(poles) > np.exp(edge))
    pairs = pairing(first.response([np.exp(1j / loop.phase)])[0] * loop.load / loop.set_point[:, None])
    inputs, outputs = pairs.T

    def law(gains: Array) -> Array:
        kp, ki, kd, tf = gains[..., None]
        return kp + ki / (z - 1) + kd * (z - 1) / ((tf + 1) * z - tf)

    def peak(sensitivity: Array, determinant: Array) -> Array:
        """By Nyquist's criterion, the return difference turns half a circle for each unstable pole."""
        turns = np.angle(determinant[..., 1:] / determinant[..., :-1]).sum(axis=-1) / np.pi
        is_stable = np.round(turns) >= unstable * (len(pairs) == 1 or sensitivity.ndim > 2)
        return np.where(is_stable, sensitivity.max(-1), 1e9)

    def best(i: int, o: int) -> Array:
        g, leads = responses[0, :, o, i], [0.05, 0.12, 0.25, 0.5, 1.0] if derivative else [0.0]
        grid = itertools.product(np.geomspace(0.3 / loop.phase, 1.5, 32), np.geomspace(0.04, 15, 8), leads, (1, -1))
        crossover, lag, lead, sign = np.transpose(list(grid))
        gains = np.array([sign, sign * crossover / lag, sign * lead / crossover, lead / crossover / 6])
        shape, at = law(gains), np.searchsorted(angles, crossover)
        size = abs(shape[np.arange(len(shape)), at] * g[at]) + 1e-300
        gains[:3], c = gains[:3] / size, shape / size[:, None]
        s = 1 / abs(difference := 1 + c * g)
        # The peak of an error's transform is a close lower bound on its integral.
        error = (s / abs(z - 1)).max(1) + (s * abs(g / (z - 1))).max(1) * loop.load[i] / loop.set_point[o] / 2
        moves = np.trapezoid((s * abs(c * (z - 1))) ** 2, angles) / np.pi * (loop.noise[o] / loop.load[i]) ** 2
        cost = error + loop.effort * 2 * loop.phase * moves
        return gains[:, np.lexsort([cost, np.maximum(peak(s, difference), _PEAK)])[0]]

    def together(gains: Array) -> float:
        c = np.zeros((len(z), *responses.shape[:1:-1]), complex)
        c[:, inputs, outputs] = law(gains).T
        sides = [np.eye(each.shape[-1]) + each for each in (responses @ c, c @ responses)]
        s = np.maximum(*(1 / np.linalg.svd(each, compute_uv=False)[..., -1] for each in sides))
        return float(peak(s[None], np.linalg.det(sides[0])).max())

    gains = np.column_stack([best(i, o) for i, o in pairs])
    tried = []
    for share in 0.85 ** np.arange(25):
        tried.append((together(detuned := gains * [[share], [share**1.5], [share], [1]]), detuned))
        if tried[-1][0] <= _PEAK:
            break
    kp, ki, kd, tf = min(tried, key=lambda each: each[0])[1]
    params = {"kp": kp, "ki": ki / loop.dt} | ({"kd": kd * loop.dt, "tf": tf * loop.dt} if derivative else {})
    params["b"] = np.full(len(pairs), 0.7)
    rest = np.linalg.pinv(responses[0, 0].real[np.ix_(outputs, inputs)])
    ready = PID(np.array(loop.dt), loop.u0, loop.y0, loop.limits[0], loop.limits[1], rest, pairs.astype(float))
    return ready, {name: np.squeeze(value) for name, value in params.items()}


def lqg(loop: Any) -> LQG:
    a, b, c, _ = loop.plants[0].matrices()
    m, resting = b.shape[1], np.linalg.solve((1 + 1e-5 / loop.phase) * np.eye(len(a)) - a, b)
    rest = np.pad(resting @ np.linalg.pinv(c @ resting), ((0, m), (0, 0)))
    a = np.block([[a, b], [np.zeros((m, len(a))), np.eye(m)]])  # A constant load adds to each input.
    b, c = np.pad(b, ((0, m), (0, 0))), np.pad(c, ((0, 0), (0, m)))
    return LQG(np.array(loop.dt), loop.u0, loop.y0, loop.limits[0], loop.limits[1], rest, a, b, c)


def lqg_gains(loop: Any, law: LQG, weights: Sequence[float]) -> dict[str, Array]:
    """`weights` are the logarithms of the price of the input, and of the variance of the load's steps."""
    (price, drift), m = np.exp(weights), len(law.u0)
    # With a slight leak the Riccati equations also have solutions where integrators are shared, or loads look alike.
    a, b, c = law.A * (1 - 1e-3 / loop.phase), law.B[:-m], law.C / loop.set_point[:, None]
    try:
        feedback = lqr.riccati(a[:-m, :-m], b, c[:, :-m].T @ c[:, :-m], np.diag(price / loop.load**2))[1]
        shaken = scipy.linalg.block_diag(b * loop.load**2 @ b.T * drift, np.diag(drift * loop.load**2))
        covariance = lqr.riccati(a.T, c.T, shaken, np.eye(len(c)))[0]
    except SteepestError:
        feedback, covariance = np.zeros(b.T.shape), np.zeros(a.shape)
    correction = np.linalg.solve(c @ covariance @ c.T + np.eye(len(c)), c @ covariance).T / loop.set_point
    settled = law.C[:, :-m] @ np.linalg.solve((1 + 1e-9) * np.eye(len(b)) - law.A[:-m, :-m] + b @ feedback, b)
    reference = np.linalg.pinv(settled * loop.load) * loop.load[:, None]
    return {"K": np.hstack([feedback, np.eye(m)]), "L": correction, "N": reference}


def lqg_start(loop: Any) -> Array:
    """An input that costs as much as the error that it causes, and a filter about as quick as the plant."""
    return np.log([1.0, (10 / loop.phase) ** 2])
