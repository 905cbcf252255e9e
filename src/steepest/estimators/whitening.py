"""Coordinates for a network's parameters in which each layer's inputs are nearly uncorrelated.

Adam scales each weight alone, so where inputs move together it crawls along their differences. Stepping in these
coordinates is the input half of a Kronecker-factored natural gradient (Desjardins et al. 2015, "Natural Neural
Networks").
"""

import jax
import jax.numpy as jnp
import numpy as np

from steepest.core.trees import Array
from steepest.policy.actors.network import Network

_WIDEST = 128  # Beyond this many inputs, whitening a layer would cost more than its gradient.
_REFINEMENTS = 9  # Enough for the condition number that damping allows at that width.


def factors(network: Network, params: Array, x: Array) -> list[Array | None]:
    """A matrix for each layer, from a sample of the network's normalised inputs; None where it is too wide."""
    layers = network.layers(params)
    inputs = [network.features(jnp, x)]
    inputs += [jnp.tanh(network.forward(jnp, layers[:depth], x)) for depth in range(1, len(layers))]
    return [_factor(rows, network.bias) if rows.shape[1] <= _WIDEST else None for rows in inputs]


def apply(network: Network, matrices: list[Array | None], vector: Array, back: bool = False) -> Array:
    """A gradient in the whitened coordinates or, with `back`, a step from them."""
    blocks = jax.lax.split(vector, [(rows + network.bias) * columns for rows, columns in network.shapes])
    return jnp.concatenate(
        [
            block if matrix is None else ((matrix.T if back else matrix) @ block.reshape(len(matrix), -1)).ravel()
            for matrix, block in zip(matrices, blocks, strict=True)
        ]
    )


def _factor(rows: Array, bias: bool) -> Array:
    """Damped by the inputs' mean variance, and scaled so that inputs which are already white keep their steps."""
    size, mean = rows.shape[1], rows.mean(0, keepdims=True) * bias
    covariance = (rows - mean).T @ (rows - mean) / len(rows)
    unit = jnp.trace(covariance) / size + 1e-6
    inverse = _inverse_root((covariance / unit + np.eye(size, dtype=np.float32)) / 2)
    return jnp.block([[inverse, -inverse @ mean.T], [0 * mean, jnp.ones((1, 1), rows.dtype)]]) if bias else inverse


def _inverse_root(matrix: Array) -> Array:
    """By Newton-Schulz. A factorisation would load SciPy's LAPACK, whose idle threads spin on the simulator's core."""
    identity, norm = np.eye(len(matrix), dtype=np.float32), jnp.sqrt((matrix * matrix).sum())

    def refine(_: int, roots: tuple[Array, Array]) -> tuple[Array, Array]:
        correction = 1.5 * identity - 0.5 * roots[1] @ roots[0]
        return roots[0] @ correction, correction @ roots[1]

    return jax.lax.fori_loop(0, _REFINEMENTS, refine, (matrix / norm, identity))[1] / jnp.sqrt(norm)
