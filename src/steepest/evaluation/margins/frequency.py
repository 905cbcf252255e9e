"""Margins of stable loops, from the sensitivity S = (I + L)⁻¹. Frequencies are in radians a step."""

from typing import NamedTuple

import numpy as np

from steepest.core.trees import Array
from steepest.evaluation.margins.structure import balance

_ENDLESS = 1e6  # A gain margin beyond this is an integrator's rounding.


class Sensitivity(NamedTuple):
    """S(z) = I + Σₖ residues[k] / (z - poles[k]), for a row of loops."""

    poles: Array  # [loops, modes]
    residues: Array  # [loops, modes, channels, channels]

    def at(self, frequencies: Array) -> Array:
        """`[loops, frequencies, channels, channels]`, for frequencies `[loops, frequencies]`."""
        loops, modes, channels, _ = self.residues.shape
        weights = np.reciprocal(np.exp(1j * frequencies)[..., None] - self.poles[:, None])
        sums = weights @ self.residues.reshape(loops, modes, -1)
        return sums.reshape(loops, -1, channels, channels) + np.eye(channels)

    def grid(self, sweep: int, widths: list[float]) -> Array:
        """From 0 to π: a logarithmic sweep, and points at these multiples of each resonance's half-width."""
        s = np.log(np.where(abs(self.poles) > 0.2, self.poles, 0.2j))
        sided = np.where(s.imag < 0, s.real, -s.real)[..., None] * widths
        beside = abs(np.angle(np.exp(1j * (abs(s.imag)[..., None] + sided)))).reshape(len(s), -1)
        lowest = np.minimum(abs(s).min(axis=1), 1) / sweep
        return np.sort(np.hstack([0 * lowest[:, None], np.geomspace(lowest, np.pi, sweep, axis=1), beside]))


def modes(a: Array, b: Array, c: Array, jitter: float = 0.0) -> tuple[Array, Array, Array]:
    """(poles, V⁻¹B, CV) of a row of systems.

    A delay line can leave A without a full set of eigenvectors. A slight change then gives it one
    (Davies, "Approximate diagonalization", 2007).
    """
    scales = balance(a)
    a, b, c = a * scales[:, None] / scales[..., None], b / scales[..., None], c * scales[:, None]
    noise = np.random.default_rng(0).normal(size=a.shape[1:])
    poles, vectors = (part.astype(complex) for part in np.linalg.eig(a + jitter * noise))
    into, out = np.linalg.solve(vectors + 1e-15 * noise, b), c @ vectors
    defective = abs(into).max(axis=(1, 2)) > 1e9 * abs(b).max(axis=(1, 2))
    if defective.any() and not jitter:
        poles[defective], into[defective], out[defective] = modes(a[defective], b[defective], c[defective], 1e-12)
    return poles, into, out


def peak(s: Sensitivity) -> Array:
    """The largest singular value over all frequencies: the three highest summits on a grid, each refined."""
    grid = s.grid(40, [0.3, 1.2])
    heights = _norm(s.at(grid))
    padded = np.pad(heights, [(0, 0), (1, 1)])
    summits = np.argsort(np.where((heights >= padded[:, :-2]) & (heights >= padded[:, 2:]), -heights, 0))[:, :3]
    low, high = (np.take_along_axis(grid, np.clip(summits + side, 0, grid.shape[1] - 1), 1) for side in (-1, 1))
    highest = heights.max(axis=1)
    for _ in range(3):
        grid, spacing = np.linspace(low, high, 7, axis=2)[..., 1:-1], (high - low) / 6
        heights = _norm(s.at(grid.reshape(len(grid), -1))).reshape(grid.shape)
        top = np.take_along_axis(grid, heights.argmax(axis=2, keepdims=True), 2)[..., 0]
        low, high, highest = top - spacing, top + spacing, np.maximum(highest, heights.max(axis=(1, 2)))
    return highest


def classical(s: Sensitivity) -> dict[str, Array]:
    """The least margins of any one channel while the others stay closed. That channel's own L is 1 / Sⱼⱼ - 1."""
    grid = s.grid(150, [0.1, 0.4, 1, 2.5])
    diagonal = np.diagonal(s.at(grid), axis1=2, axis2=3)

    def crossings(weight: complex, level: float) -> tuple[Array, Array, Array]:
        """(loop, frequency, Sⱼⱼ) wherever the real part of `weight` Sⱼⱼ passes `level`, by bisection."""
        above = (weight * diagonal).real > level
        loop, at, channel = np.nonzero(above[:, 1:] != above[:, :-1])
        low, high = grid[loop, at], grid[loop, at + 1]
        poles, residues = s.poles[loop], s.residues[loop, :, channel, channel]
        for _ in range(16):
            middle = (low + high) / 2
            value = 1 + (residues / (np.exp(1j * middle)[:, None] - poles)).sum(axis=1)
            beyond = ((weight * value).real > level) == above[loop, at, channel]
            low, high = np.where(beyond, middle, low), np.where(beyond, high, middle)
        return loop, middle, value

    def least(loop: Array, values: Array) -> Array:
        found = np.full(len(grid), np.inf)
        np.minimum.at(found, loop, values)
        return found

    # Where S is real, as it is at 0 and π, the factor S / (S - 1) puts a pole on the unit circle.
    loop, _, value = crossings(1j, 0)
    ends = diagonal[:, [0, -1]].reshape(len(grid), -1)
    loop, value = np.append(loop, np.indices(ends.shape)[0]), np.append(value, ends).real
    factor = value / (value - 1)
    up, down = (least(loop, np.where((each > 1) & (each < _ENDLESS), each, np.inf)) for each in (factor, 1 / factor))
    # |L| = 1 where the real part of S is a half.
    loop, frequency, value = crossings(1, 0.5)
    lag = np.angle(1 - 1 / value) % (2 * np.pi)
    return {
        "gain_margin": np.minimum(up, down),
        "gain_margin_up": up,
        "gain_margin_down": down,
        "phase_margin": least(loop, np.degrees(np.minimum(lag, 2 * np.pi - lag))),
        "delay_margin": least(loop, lag / frequency),
    }


def _norm(s: Array) -> Array:
    if s.shape[-1] > 2:
        return np.sqrt(np.linalg.eigvalsh(s.conj().mT @ s)[..., -1])
    if s.shape[-1] == 1:
        return abs(s[..., 0, 0])
    half = (s.real**2 + s.imag**2).sum(axis=(-2, -1)) / 2
    determinant = abs(s[..., 0, 0] * s[..., 1, 1] - s[..., 0, 1] * s[..., 1, 0])
    return np.sqrt(half + np.sqrt(np.maximum(half**2 - determinant**2, 0)))
