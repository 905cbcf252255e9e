"""Any linear plant in one form, and that form sampled exactly, fractions of a sample's dead time included."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.tasks.linear.matrices import hold, numbers
from steepest.tasks.loop.transfer import Transfer, realise


class Sampled(NamedTuple):
    """x' = Ax + Bw' and y = Cx + Dw + `direct` u, where w' = [u, w[:-m]] is the window of recent inputs."""

    A: Array
    B: Array
    C: Array
    D: Array
    direct: Array

    def causal(self) -> "Sampled":
        """A sensor is read before the action that it leads to, so it sees the input that is still being held."""
        later = np.pad(self.direct, ((0, 0), (0, self.D.shape[1] - self.direct.shape[1])))
        return self._replace(D=self.D + later, direct=0 * self.direct)

    def matrices(self) -> tuple[Array, Array, Array, Array]:
        """The usual A, B, C and D, for the state [x, w]."""
        (n, size), m = self.B.shape, self.direct.shape[1]
        into = np.vstack([self.B, np.eye(size)])
        a = np.hstack([np.vstack([self.A, np.zeros((size, n))]), into @ np.eye(size, k=-m)])
        return a, into[:, :m], np.hstack([self.C, self.D]), self.direct

    def response(self, z: Array) -> Array:
        """`[z, outputs, inputs]`."""
        m, z = self.direct.shape[1], np.asarray(z, complex)[:, None, None]
        lags = z[:, 0] ** -np.arange(self.B.shape[1] // m)
        b, d = (np.tensordot(lags, each.reshape(len(each), lags.shape[1], m), (1, 1)) for each in (self.B, self.D))
        return self.C @ np.linalg.solve(z * np.eye(len(self.A)) - self.A, b) + d / z + self.direct


class System(NamedTuple):
    """Column j of B and D takes the input `source[j]`, late by `delay[j]`. A `period` of 0 is continuous time."""

    A: Array
    B: Array
    C: Array
    D: Array
    source: Array
    delay: Array
    inputs: int
    period: float = 0.0

    @classmethod
    def of(cls, transfers: Sequence[Transfer], outputs: int, inputs: int, period: float = 0.0) -> "System":
        blocks = []
        for output, _, numerator, denominator, _ in transfers:
            a, b, basis = realise(denominator)
            row = np.outer(np.eye(outputs)[output], numerator[::-1] @ basis[: len(numerator)])
            blocks.append((a, b, row[:, :-1], row[:, -1:]))
        a, b, c, d = zip(*blocks, strict=True)
        source, delay = np.array([each.input for each in transfers]), np.array([each.delay for each in transfers])
        joined = scipy.linalg.block_diag(*a), scipy.linalg.block_diag(*b), np.hstack(c), np.hstack(d)
        return cls(*joined, source, delay, inputs, period)

    @property
    def poles(self) -> Array:
        """In continuous time."""
        poles = np.linalg.eigvals(self.A).astype(complex)
        return np.log(poles + 1e-9 * (poles == 0)) / self.period if self.period else poles

    def sampled(self, dt: float, taps: int = 0) -> Sampled:
        """With a window of at least `taps` samples."""
        (n, channels), m = self.B.shape, self.inputs
        whole, part = np.divmod(np.round(self.delay / dt, 9), 1)
        if self.period and part.any():
            raise SteepestError(f"The delay of a discrete system must be a whole number of samples of {dt:g} s.")
        a, pushed = (self.A, self.B) if self.period else hold(self.A, self.B, dt)
        taps = max(taps, int(np.ceil(whole + part).max()) + 1)
        b, d = np.zeros((n, taps + 1, m)), np.zeros((len(self.C), taps + 1, m))
        for j, at, source in zip(range(channels), whole.astype(int), self.source, strict=True):
            late = hold(self.A, self.B, (1 - part[j]) * dt)[1][:, j] if part[j] else pushed[:, j]
            b[:, at : at + 2, source] += np.column_stack([late, pushed[:, j] - late])
            d[:, at : at + 2, source] += np.outer(self.D[:, j], [1 - part[j], part[j]])
        return Sampled(a, b[:, :taps].reshape(n, taps * m), self.C, d[:, 1:].reshape(len(d), -1), d[:, 0])


def from_library(given: Any, delay: Any, dt: float | None) -> System:
    """From python-control or SciPy: a system, or rows of single transfer functions in which 0 is no effect."""
    is_grid = isinstance(given, list | tuple) and len(given) and all(isinstance(row, list | tuple) for row in given)
    parts = [each for row in given for each in row if not np.isscalar(each) or each] if is_grid else [given]
    if not (parts and all(hasattr(each, "dt") and hasattr(each, "poles") for each in parts)):
        raise SteepestError("A Loop takes a fitted model, a python-control or SciPy system, or rows of such systems.")
    periods = {(dt or 1.0) if each.dt is True else float(each.dt or 0) for each in parts}
    if len(periods) > 1 or (max(periods) and dt and not np.isclose(max(periods), dt)):
        raise SteepestError(f"The sample times do not agree: {sorted(periods | {dt or max(periods)})}.")
    if is_grid:
        grid = [[([0.0], [1.0]) if np.isscalar(each) else _polynomials(each)[0][0] for each in row] for row in given]
    else:
        grid = np.atleast_2d(given.D).tolist() if hasattr(given, "D") else _polynomials(given)
    shape = len(grid), len(grid[0])
    if any(len(row) != shape[1] for row in grid):
        raise SteepestError("Each row of a transfer matrix needs one entry for each input.")
    try:
        delays = np.broadcast_to(np.asarray_chkfinite(0 if delay is None else delay, float), shape)
    except (TypeError, ValueError):
        delays = np.array(-1)
    if (delays < 0).any() or (hasattr(given, "D") and np.ptp(delays, axis=0).any()):
        raise SteepestError("delay is a time of 0 or more: one, one for each input, or one for each transfer function.")
    if hasattr(given, "D"):
        a, b, c, d = (np.atleast_2d(numbers(name, getattr(given, name))) for name in "ABCD")
        return System(a, b, c, d, np.arange(shape[1]), delays[0], shape[1], max(periods))
    transfers = []
    for output, source in np.ndindex(*shape):
        above, below = (np.trim_zeros(numbers("A polynomial", each).ravel(), "f") for each in grid[output][source])
        if len(above) > len(below):
            raise SteepestError("A transfer function must be proper: it has more zeros than poles.")
        transfers += [Transfer(output, source, above, below, delays.item(output, source))] * bool(len(above))
    if not transfers:
        raise SteepestError("This plant is zero: its inputs move nothing.")
    return System.of(transfers, shape[0], shape[1], max(periods))


def _polynomials(given: Any) -> list[list[tuple[Any, Any]]]:
    given = given.to_tf()
    if hasattr(given, "ninputs"):
        return [list(zip(*row, strict=True)) for row in zip(given.num, given.den, strict=True)]
    return [[(numerator, given.den)] for numerator in np.atleast_2d(given.num)]
