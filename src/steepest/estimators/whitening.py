"""Coordinates for a network's parameters in which each layer's inputs are nearly uncorrelated.

Adam scales each weight alone, so where inputs move together it crawls along their differences. Stepping in these
coordinates is the input half of a Kronecker-factored natural gradient (Desjardins et al. 2015, "Natural Neural
Networks").
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from steepest.core.trees import Array
from steepest.estimators import critic
from steepest.estimators.critic import Layers, Trained

_WIDEST = 256  # Beyond this many inputs, decorrelating them would cost more than the layer's gradient.
_REFINEMENTS = 11  # Enough for the condition number that a damping of 0.3 allows at that width.


class Factor(NamedTuple):
    """A layer's inputs x become (x - mean) @ matrix. Without a matrix they are only centred."""

    mean: Array
    matrix: Array | None

    def times(self, rows: Array) -> Array:
        return rows if self.matrix is None else self.matrix @ rows


def factor(rows: Array, damping: float, centred: bool = True, active: Array = True) -> Factor:
    """From a sample of inputs. Damping is a share of their mean variance, and white inputs keep their steps.

    A factor that is not `active` is left unfinished, for a `descend` that will not use it.
    """
    size, mean = rows.shape[1], rows.mean(0, keepdims=True) * centred
    if size > _WIDEST:
        return Factor(mean, None)
    covariance = (rows - mean).T @ (rows - mean) / len(rows)
    varying = jnp.maximum((jnp.diag(covariance) > 1e-12).sum(dtype=rows.dtype), 1)
    unit = jnp.trace(covariance) / varying + 1e-6
    damped = (covariance / unit + damping * np.eye(size, dtype=np.float32)) / (1 + damping)
    return Factor(mean, _inverse_root(damped, active * _REFINEMENTS))


def descend(trained: Trained, gradient: Layers, step_size: Array, factors: Sequence[Factor], active: Array) -> Trained:
    """A step of Adam in the whitened coordinates, or unless `active` in the parameters' own."""

    def whether(change: Callable[..., Any], layers: Layers) -> Any:
        return jax.lax.cond(active, lambda: change(factors, layers), lambda: layers)

    return critic.descend(trained, whether(pulled, gradient), step_size, lambda step: whether(pushed, step))


def pulled(factors: Sequence[Factor], gradient: Layers) -> list[Any]:
    """A gradient, in the whitened coordinates."""
    return [
        (own.times(matrix if bias is None else matrix - own.mean.T * bias), bias)
        for own, (matrix, bias) in zip(factors, gradient, strict=True)
    ]


def pushed(factors: Sequence[Factor], step: Layers) -> list[Any]:
    """A step in the whitened coordinates, in the parameters' own."""
    layers = [(own.mean, own.times(matrix), bias) for own, (matrix, bias) in zip(factors, step, strict=True)]
    return [(matrix, None if bias is None else bias - mean @ matrix) for mean, matrix, bias in layers]


def _inverse_root(matrix: Array, refinements: Array) -> Array:
    """By Newton-Schulz. A factorisation would load SciPy's LAPACK, whose idle threads spin on the simulator's core."""
    identity, norm = np.eye(len(matrix), dtype=np.float32), jnp.sqrt((matrix * matrix).sum())

    def refine(_: int, roots: tuple[Array, Array]) -> tuple[Array, Array]:
        correction = 1.5 * identity - 0.5 * roots[1] @ roots[0]
        return roots[0] @ correction, correction @ roots[1]

    return jax.lax.fori_loop(0, refinements, refine, (matrix / norm, identity))[1] / jnp.sqrt(norm)
