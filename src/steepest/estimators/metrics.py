"""Metrics B for the step rule, each as a product v → Bv over any pytree of parameters."""

from collections.abc import Callable
from typing import Any

import jax
from jax.flatten_util import ravel_pytree

from steepest.core.trees import Array, Tree


def identity(vector: Tree) -> Tree:
    return vector


def fisher_product(
    distribution: Callable[[Tree], Any], mean_kl: Callable[[Any, Any], Array], params: Tree, *, free: bool = False
) -> Callable[[Tree], Tree]:
    """The analytic Fisher matrix, F = Jᵀ M J: the Hessian of the mean KL at `params`.

    `distribution(params)` gives a distribution's own parameters (any pytree) for a batch of inputs; J is
    its Jacobian. `mean_kl(p, q)` is the mean KL(p ‖ q) of two such values; M is its Hessian in q at q = p.

    That factoring holds where the KL's slope in q is zero at p: for means, spreads and logits that `mean_kl`
    normalises itself, but not for probabilities or their logarithms. `free` promises it, and saves
    differentiating `distribution` twice.
    """
    if not free:
        fixed = distribution(params)
        product: Callable[[Tree], Tree]
        _, product = jax.linearize(jax.grad(lambda at: mean_kl(fixed, distribution(at))), params)
        return product
    here, push_forward = jax.linearize(distribution, params)
    pull_back = jax.linear_transpose(push_forward, params)
    _, curvature = jax.linearize(jax.grad(lambda there: mean_kl(here, there)), here)
    return lambda vector: pull_back(curvature(push_forward(vector)))[0]


def sampled_fisher_product(
    log_prob: Callable[[Tree], Array], params: Tree, shares: Array | None = None
) -> Callable[[Tree], Tree]:
    """The sampled Fisher matrix, F = L Lᵀ / N, whose L of per-sample scores is never formed.

    `log_prob(params)` gives log P(xᵢ) for N samples drawn at `params`. `shares` replaces each 1 / N.
    """
    log_probs, push_forward = jax.linearize(log_prob, params)
    pull_back = jax.linear_transpose(push_forward, params)
    share = 1 / len(log_probs) if shares is None else shares
    return lambda vector: pull_back(share * push_forward(vector))[0]


def hessian_product(objective: Callable[[Tree], Array], params: Tree) -> Callable[[Tree], Tree]:
    """The negative Hessian of an exactly differentiable objective, damped where need be to be positive.

    It is formed in full to find the least damping, so it suits up to a few thousand parameters.
    """
    flat, unravel = ravel_pytree(params)
    matrix = -jax.hessian(lambda x: objective(unravel(x)))(flat)
    eigenvalues = jax.numpy.linalg.eigvalsh(matrix)
    largest = abs(eigenvalues).max()
    damping = jax.numpy.maximum(-2 * eigenvalues[0], 0) + jax.numpy.where(largest > 0, 1e-9 * largest, 1)
    matrix += damping * jax.numpy.eye(len(flat), dtype=flat.dtype)
    return lambda vector: unravel(matrix @ ravel_pytree(vector)[0])
