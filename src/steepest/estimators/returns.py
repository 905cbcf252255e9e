"""The weight that each step's score carries. Arrays are `[T, N]` and float64."""

import jax
import jax.numpy as jnp

from steepest.core.batch import Batch
from steepest.core.trees import Array
from steepest.estimators.score import mean_of_others


def gae(batch: Batch, values: Array, next_values: Array, gamma: float, lam: float) -> Array:
    """Generalised advantages, Aₜ = δₜ + γλ Aₜ₊₁ within an episode, for t = T − 1 down to 0.

    δₜ = rₜ + γ V(sₜ₊₁) − V(sₜ), where V(sₜ₊₁) is 0 after a termination but not after a truncation.
    """
    deltas = batch.reward + gamma * jnp.where(batch.terminated, 0.0, next_values) - values
    carries = gamma * lam * ~(batch.terminated | batch.truncated)

    def earlier(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        advantage = step[0] + step[1] * later
        return advantage, advantage

    masked = jnp.where(batch.valid, deltas, 0.0)
    return jax.lax.scan(earlier, jnp.zeros_like(masked[0]), (masked, carries), reverse=True)[1]


def returns_to_go(batch: Batch, gamma: float) -> Array:
    """Gₜ = Σ_{k ≥ t} γ^(k − t) r_k, to the end of the episode."""
    return gae(batch, 0.0, 0.0, gamma, 1.0)


def step_weights(
    batch: Batch,
    values: Array,
    next_values: Array,
    *,
    weighting: str,
    baseline: str,
    gamma: float,
    lam: float,
    discount_steps: bool,
) -> Array:
    """The weight on each ∇ log π(aₜ | sₜ), less its baseline.

    `weighting` is "whole" (G₀), "to_go" (Gₜ) or "gae". `baseline` is "none", "constant", "time" or "value";
    only the last reads `values`, and the others need one whole episode in each column. `discount_steps`
    keeps the factor γᵗ that the exact gradient of the discounted return carries; G₀ has it already.
    """
    if baseline == "value" and weighting != "whole":
        weights = gae(batch, values, next_values, gamma, lam if weighting == "gae" else 1.0)
    else:
        weights = returns_to_go(batch, gamma)
        if weighting == "whole":
            weights = jnp.where(batch.valid, weights[:1], 0.0)
        if baseline == "value":
            weights -= values[:1]
        elif baseline == "time":
            weights -= mean_of_others(jnp, weights, batch.valid)
        elif baseline == "constant":
            weights -= mean_of_others(jnp, weights.sum(0), batch.valid.sum(0))[None]
    if discount_steps and weighting != "whole":
        weights *= gamma**batch.age
    return jnp.where(batch.valid, weights, 0.0)


def n_step(batch: Batch, gamma: float, steps: int) -> tuple[Array, Array, Array]:
    """(R, d, u) with target = Rₜ + dₜ V(next observation of step uₜ), looking up to `steps` ahead.

    The look-ahead stops at the end of the episode or of the batch.
    """
    last = len(batch.reward) - 1
    here = jnp.broadcast_to(jnp.arange(last + 1)[:, None], batch.reward.shape)
    stops = batch.terminated | batch.truncated | (here == last)
    alone = (batch.reward, gamma * ~batch.terminated, here)

    def one_further(_: int, shorter: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        total, discount, until = (jnp.roll(field, -1, axis=0) for field in shorter)
        longer = (batch.reward + gamma * total, gamma * discount, until)
        total, discount, until = (jnp.where(stops, a, b) for a, b in zip(alone, longer, strict=True))
        return total, discount, until

    result: tuple[Array, Array, Array] = jax.lax.fori_loop(1, steps, one_further, alone)
    return result


def charge_failures(batch: Batch, gamma: float, horizon: int) -> Batch:
    """Make a failure pay worse than the worst step in the batch, for as long as the future counts.

    Otherwise, where rewards are negative, ending early would look like a saving.
    """
    worst = jnp.minimum(batch.reward.min(), 0.0)
    future = min(horizon, 1 / (1 - gamma)) if gamma < 1 else horizon
    return batch._replace(reward=batch.reward + batch.failed * 1.5 * worst * future)
