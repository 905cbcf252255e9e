"""The step rule: maximise gᵀΔ subject to ½ ΔᵀBΔ = ε."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from steepest.core.errors import unknown
from steepest.core.trees import Array, Tree


def trust_region_step(
    gradient: Tree,
    product: Callable[[Tree], Tree],
    epsilon: Array,
    *,
    damping: float = 0.0,
    solver: str = "cg",
    iterations: int = 10,
) -> Tree:
    """Δ = sqrt(2ε / gᵀB⁻¹g) B⁻¹g, where Bv = `product(v)` + `damping` v. Zero when g is zero.

    `solver` is "cg" (`iterations` of conjugate gradient) or "direct" (B is formed, and may be singular).
    """
    if solver not in ("cg", "direct"):
        raise unknown("solver", solver, ("cg", "direct"))
    g, unravel = ravel_pytree(gradient)
    g = _ratio(g, jnp.abs(g).max())  # The step ignores g's size, and its square could overflow.

    def damped(vector: Array) -> Array:
        return ravel_pytree(product(unravel(vector)))[0] + damping * vector

    if solver == "cg":
        direction = conjugate_gradient(damped, g, iterations)
    else:
        matrix = jax.vmap(damped)(jnp.eye(len(g), dtype=g.dtype))
        direction = jnp.linalg.pinv(matrix, hermitian=True) @ g
    step: Tree = unravel((jnp.sqrt(_ratio(2 * epsilon, g @ direction)) * direction).astype(g.dtype))
    return step


def conjugate_gradient(product: Callable[[Array], Array], g: Array, iterations: int) -> Array:
    """Approximately solve Bx = g from x = 0. Every iterate has xᵀBx = gᵀx, on which the step rule relies."""
    solved = (10 * np.finfo(g.dtype).eps) ** 2 * (g @ g)

    def iterate(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, residual, direction = state
        moved, size = product(direction), residual @ residual
        length = jnp.where(size > solved, _ratio(size, direction @ moved), 0)
        residual = residual - length * moved
        return x + length * direction, residual, residual + _ratio(residual @ residual, size) * direction

    return jax.lax.fori_loop(0, iterations, iterate, (jnp.zeros_like(g), g, g))[0]


def backtrack(
    measure: Callable[[Array], tuple[Array, Array]], max_kl: Array, tries: int, shrink: float = 0.8
) -> tuple[Array, Array]:
    """The first of 1, shrink, shrink², ... whose step is acceptable, and its KL; (0, 0) if none is.

    `measure(fraction)` gives (KL, rise of the surrogate). Acceptable means KL ≤ `max_kl` and a rise.
    """

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        fraction = (shrink ** state[0]).astype(jnp.float32)
        kl, rise = measure(fraction)
        accepted = (kl <= max_kl) & (rise > 0)
        return state[0] + 1, jnp.where(accepted, fraction, 0), jnp.where(accepted, kl, 0).astype(jnp.float32)

    start = (jnp.zeros((), int), jnp.float32(0), jnp.float32(0))
    _, fraction, kl = jax.lax.while_loop(lambda state: (state[0] < tries) & (state[1] == 0), attempt, start)
    return fraction, kl


def _ratio(top: Array, bottom: Array) -> Array:
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), 0)
