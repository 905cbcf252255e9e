"""What a least-squares fit would be without each twentieth of the log, to first order.

The held-back samples are scattered in blocks. Holding back the end would test a step test on its flat part alone.
"""

import numpy as np

from steepest.core.trees import Array

FOLDS, DRAWS = 20, 16


def block_length(residual: Array) -> int:
    """The residual's correlation time: blocks this long are nearly independent."""
    length = len(residual)
    covariance = np.fft.irfft(abs(np.fft.rfft(residual, 2 * length)) ** 2)[:length]
    positive = covariance[: np.argmax(np.append(covariance, 0) <= 0)]
    return int(np.clip(2 * positive.sum() / (covariance[0] + 1e-300) - 1, 1, max(length // FOLDS, 1)))


def jackknife(residual: Array, jacobian: Array, block: int) -> tuple[float, Array]:
    """The mean square error on held-back samples, and each fold's change to the parameters."""
    folds, sizes = np.arange(len(residual)) // block % FOLDS, np.linalg.norm(jacobian, axis=0) + 1e-150
    parts = [(jacobian[folds == fold] / sizes, residual[folds == fold]) for fold in range(FOLDS)]
    grams, slopes = np.array([j.T @ j for j, _ in parts]), np.array([j.T @ r for j, r in parts])
    steps = np.linalg.solve(grams.sum(axis=0) - grams + 1e-9 * np.eye(len(sizes)), slopes[..., None])[..., 0]
    error = sum(np.sum((r + j @ step) ** 2) for (j, r), step in zip(parts, steps, strict=True))
    return float(error / len(residual)), steps / sizes


def draws(residual: Array, jacobian: Array, rng: np.random.Generator) -> Array:
    """Changes to the parameters, in opposite pairs, with the jackknife's covariance."""
    steps = jackknife(residual, jacobian, block_length(residual))[1]
    half = rng.normal(size=(DRAWS // 2, FOLDS)) @ steps
    return np.vstack([half, -half])
