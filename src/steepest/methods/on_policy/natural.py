"""The natural policy gradient and TRPO."""

from collections.abc import Callable

import jax.numpy as jnp

from steepest.core import seeds
from steepest.core.trees import Array
from steepest.estimators import metrics
from steepest.estimators.step import backtrack, trust_region_step
from steepest.methods.learner import Info
from steepest.methods.on_policy.base import OnPolicy, Samples, State
from steepest.methods.on_policy.settings import NPG, TRPO
from steepest.policy import distributions
from steepest.policy.distributions import Distribution


class Natural(OnPolicy[NPG]):
    def improve(self, state: State, samples: Samples, seed: Array, shrink: Array) -> tuple[Array, None, Info]:
        settings, theta = self.settings, state.theta
        max_kl = settings.max_kl * shrink
        step = trust_region_step(
            self.gradient(theta, samples),
            self.metric(theta, samples, seed),
            max_kl,
            damping=settings.damping if settings.metric == "fisher" else 0.0,
            solver=settings.solver,
            iterations=settings.cg_iterations,
        )
        before = self.distribution(theta, samples.x)

        def measure(fraction: Array) -> tuple[Array, Array]:
            """The mean KL and the surrogate's rise, after this fraction of the step."""
            after = self.distribution(theta + fraction * step, samples.x)
            old, new = (distributions.log_prob(jnp, p, samples.action) for p in (before, after))
            rise = samples.share @ jnp.where(samples.share > 0, jnp.expm1(new - old) * samples.weight, 0)
            rise += self.bonus(theta + fraction * step, samples) - self.bonus(theta, samples)
            return samples.share @ distributions.kl(jnp, before, after), rise

        if not isinstance(settings, TRPO):
            return theta + step, None, {"kl": measure(jnp.float32(1))[0]}
        fraction, kl = backtrack(measure, max_kl, settings.backtracks)
        moved = jnp.where(fraction > 0, theta + fraction * step, theta)
        return moved, None, {"kl": kl, "accepted": fraction > 0, "step_fraction": fraction}

    def metric(self, theta: Array, samples: Samples, seed: Array) -> Callable[[Array], Array]:
        settings, count = self.settings, len(samples.x)
        if settings.metric == "identity":
            return metrics.identity
        if settings.subsample < 1:
            # One row from each of `kept` equal stretches, which needs no sorting.
            kept = max(round(settings.subsample * count), 1)
            samples = samples.pick(((jnp.arange(kept) + seeds.uniform(jnp, seed, kept)) * count / kept).astype(int))
        if settings.fisher == "sampled":
            return metrics.sampled_fisher_product(lambda at: self.log_prob(at, samples), theta, samples.share)

        def mean_kl(p: Distribution, q: Distribution) -> Array:
            """The KL is linear in log q. Adding Σq, which is always 1, frees log q and brings out the curvature."""
            return samples.share @ sum((jnp.exp(logs).sum(1) for logs in q.log_probs), distributions.kl(jnp, p, q))

        return metrics.fisher_product(lambda at: self.distribution(at, samples.x), mean_kl, theta, free=True)
