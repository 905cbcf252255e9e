"""One transfer function with dead time, and its exact response to an input that is held between samples."""

from typing import NamedTuple

import numpy as np
import scipy

from steepest.core.trees import Array
from steepest.tasks.linear.matrices import hold


class Transfer(NamedTuple):
    """numerator(s) / denominator(s) · exp(-delay · s) from one input to one output. Highest powers come first."""

    output: int
    input: int
    numerator: Array
    denominator: Array
    delay: float

    @property
    def integrates(self) -> bool:
        return bool(self.denominator[-1] == 0)

    @property
    def gain(self) -> float:
        """The steady change for a unit step or, if it integrates, the steady slope."""
        return float(self.numerator[-1] / np.trim_zeros(self.denominator, "b")[-1])

    def __str__(self) -> str:
        lags = _factors(np.trim_zeros(self.denominator, "b"))
        below = "".join(["s " * self.integrates, *lags]).strip()
        above = " ".join(
            [f"{self.gain:.4g}", *_factors(self.numerator), f"exp(-{self.delay:.4g} s)" * (self.delay > 0)]
        )
        return above.strip() + (f" / ({below})" if len(lags) + self.integrates > 1 else f" / {below}" * bool(below))


def _factors(polynomial: Array) -> list[str]:
    roots = sorted((root for root in np.roots(polynomial) if root.imag >= 0 and root), key=abs)
    return [
        f"(1 {-2 * (1 / root).real:+.4g} s {abs(root) ** -2:+.4g} s^2)" if root.imag else f"(1 {-1 / root.real:+.4g} s)"
        for root in roots
    ]


def realise(denominator: Array) -> tuple[Array, Array, Array]:
    """(A, B, M): row k of M [x, u] is s^k u / denominator(s). States are scaled alike, whatever the unit of time."""
    n, kept = len(denominator) - 1, np.trim_zeros(denominator, "b")
    rate = abs(kept[-1] / kept[0]) ** (1 / (len(kept) - 1)) if len(kept) > 1 else 1.0
    powers, shift = rate ** np.arange(-n, 1.0), np.eye(n + 1)
    shift[n, :n] = -denominator[:0:-1] / denominator[0] * powers[:n]
    return rate * shift[1:, :n], rate * shift[1:, n:], powers[:, None] * shift / denominator[0]


def responses(denominator: Array, delay: float, dt: float, signals: Array) -> Array:
    """s^k exp(-delay · s) / denominator(s) for k = 0..n, applied from rest to each row: `[k, signal, time]`."""
    from scipy.signal import lfilter  # It takes longer to import than a loop takes to build.

    (a, b, basis), (whole, part), length = realise(denominator), divmod(delay / dt, 1), signals.shape[1]
    padded = np.hstack([np.zeros((len(signals), int(whole) + 1)), signals])
    earlier, later = padded[:, :length], padded[:, 1 : length + 1]
    moved, pushed = hold(a, b, dt)
    late = hold(a, b, (1 - part) * dt)[1]
    # In a triangular basis each state is a first-order filter, which stays exact however fast the sampling is.
    triangle, turn = scipy.linalg.schur(moved, "complex", check_finite=False) if len(a) else (a, a)
    if not (triangle.imag.any() or turn.imag.any()):
        triangle, turn = triangle.real, turn.real
    x = (turn.conj().T @ late)[..., None] * later + (turn.conj().T @ (pushed - late))[..., None] * earlier
    flat = x.reshape(len(a), signals.size)
    for at in reversed(range(len(a))):
        flat[at] += triangle[at, at + 1 :] @ flat[at + 1 :]
        x[at] = lfilter([0, 1], [1, -triangle[at, at]], x[at])
    found = (basis[:, :-1] @ turn @ flat).real.reshape(-1, *signals.shape)
    found[-1] += basis[-1, -1] * (later + part * (earlier - later))
    return found
