"""Claims about the natural gradient and the Fisher matrix behind it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.claims import tools
from benchmarks.claims.page import Finding, Section, band, number, panels, percent
from steepest import MLP, NPG, Policy, trust_region_step
from steepest.analysis.gradients.subject import Subject
from steepest.core.runtime import jax_scope
from steepest.core.trees import Array
from steepest.estimators import metrics, returns
from steepest.methods.on_policy.base import Samples
from steepest.methods.on_policy.natural import Natural
from steepest.planning import start
from steepest.planning.defaults import filled
from steepest.policy import distributions
from steepest.rollouts import open_rollouts
from steepest.tasks.base import Task
from steepest.tasks.resolve import resolve

_FIXED = {"initial_std": 0.5, "learn_std": False, "schedule": "constant", **tools.WHOLE_EPISODES}


def natural(quick: bool) -> Section:
    task, seeds, updates, rescale = tools.system("double-integrator"), tools.seeds(5, quick), 3 if quick else 40, 10
    rule = NPG(episodes=50, damping=0.0, solver="direct", subsample=1.0, max_kl=0.03, **_FIXED)
    methods = {"natural": rule, "plain": dataclasses.replace(rule, metric="identity", max_kl=0.002)}
    budget, first = updates * 50 * task.horizon, np.array([[0.05, 0.3]])
    figure, axes = panels(2, sharex=True, sharey=True)
    gaps, ends = {}, {}
    for each, (name, method) in zip(axes, methods.items(), strict=True):
        starts = [tools.at_gain(task, first, np.array([1, factor])) for factor in (1, 1 / rescale)]
        courses = [[tools.train(task, method, budget, seed, begun) for seed in seeds] for begun in starts]
        paths = np.array([[[policy.gain()[0][0] for policy in course.policies] for course in row] for row in courses])
        tools.draw_costs(each, task, (-0.1, 0.9), (0.2, 1.6))
        each.plot(*paths[0, 0].T, "C0o-", markersize=5, linewidth=1, label="parameters as they are")
        each.plot(*paths[1, 0].T, "C1.-", markersize=3, linewidth=1, label=f"second one multiplied by {rescale}")
        each.set(title=f"{name} gradient", xlabel="gain on position")
        gaps[name] = np.linalg.norm(paths[0] - paths[1], axis=-1).max()
        ends[name] = [percent(np.median([tools.excess(task, path[-1:]) for path in row])) for row in paths]
    axes[0].set(ylabel="gain on velocity")
    axes[1].legend(frameon=False, loc="upper left")
    steps = [_unit_step(size) for size in (1e-6, 1.0, 1e6)]
    return Section(
        "Natural against plain gradient",
        f"Both take {updates} normalised steps on the double integrator, from 50 episodes each, with {len(seeds)} "
        "seeds; the first seed is drawn. We then write the same policy with one parameter rescaled, and run again.",
        figure,
        [
            Finding(
                "Rescaling the parameters changes the plain gradient's steps, but not the undamped natural gradient's.",
                gaps["natural"] < 1e-2 * gaps["plain"],
                f"The two natural paths are never more than {number(gaps['natural'], 1)} apart, and the plain ones up "
                f"to {number(gaps['plain'])}. The median excess cost at the end is {' and '.join(ends['natural'])} for "
                f"the natural gradient, and {' and '.join(ends['plain'])} for the plain one.",
            ),
            Finding(
                "With one mean parameter, σ = 1 and a KL limit of 0.01, the step is 0.141421 whatever the gradient.",
                max(abs(step - 0.02**0.5) for step in steps) < 1e-6,
                f"Gradients of 1e-6, 1 and 1e6 give {', '.join(f'{step:.6f}' for step in steps)}.",
            ),
        ],
    )


def _unit_step(gradient: float) -> float:
    def gaussian(mean: Array) -> distributions.Distribution:
        return distributions.Distribution(mean[None], jnp.zeros((1, 1)), ())

    @jax.jit
    def step(g: Array) -> Array:
        product = metrics.fisher_product(gaussian, lambda p, q: distributions.kl(jnp, p, q).mean(), jnp.zeros(1))
        return trust_region_step(g, product, 0.01)

    return float(step(jnp.full(1, gradient))[0])


def fisher(quick: bool) -> Section:
    task, seeds = resolve("Pendulum-v1"), tools.seeds(5, quick)
    rule = NPG(episodes=10, subsample=1.0, damping=0.1, max_kl=0.03, **_FIXED)
    shares, counts = ([0.1], [1, 10, 20]) if quick else ([0.01, 0.03, 0.1, 0.3, 1.0], [1, 2, 3, 5, 10, 20, 50])
    begun = [start.fresh(MLP((8,) if quick else (64, 64)), task, seed) for seed in seeds]
    budget = 0 if quick else 20_000
    policies = [tools.train(task, rule, budget, *each).policies[-1] for each in zip(seeds, begun, strict=True)]
    usual = filled(rule.replace({"normalise": False}), task, begun[0])
    learner = Natural(usual, begun[0].actor, task.horizon, finite_horizon=False)
    with jax_scope():
        batches = [_batch(learner, task, *each) for each in zip(policies, seeds, strict=True)]

        def judged(kind: str, share: float, iterations: int) -> Array:
            """For each seed, (the step's gain as a share of the best at equal KL, its KL over the limit)."""
            variant = dataclasses.replace(learner, settings=dataclasses.replace(usual, fisher=kind, subsample=share))
            return np.array([_judge(learner, *batch, _step(variant, *batch, iterations)) for batch in batches])

        best = judged("analytic", 1.0, 300)[:, :1]
        kinds = ("analytic", "sampled")
        by_share = {kind: np.stack([judged(kind, share, 10) for share in shares], axis=-1) for kind in kinds}
        by_count = {kind: np.stack([judged(kind, 1.0, n) for n in counts], axis=-1)[:, 0] / best for kind in kinds}
    figure, (left, middle, right) = panels(3, width=3.5, height=3.2)
    for kind in kinds:
        band(left, counts, by_count[kind], kind)
        band(middle, shares, by_share[kind][:, 0] / best)
        band(right, shares, by_share[kind][:, 1])
    left.set(xscale="log", xlabel="CG iterations, on the whole batch", ylabel="share of the best gain", ylim=(0, 1.03))
    middle.set(xscale="log", xlabel="subsample, at 10 iterations", ylabel="share of the best gain", ylim=(0, 1.03))
    right.set(xscale="log", xlabel="subsample, at 10 iterations", ylabel="the step's size over its limit")
    left.legend(frameon=False, loc="lower right")
    at = {kind: dict(zip(counts, np.median(by_count[kind], axis=0), strict=True)) for kind in kinds}
    gain, size = (by_share["analytic"][:, column, shares.index(0.1)] for column in (0, 1))
    kept = np.median(gain / best[:, 0]) / at["analytic"][10]
    return Section(
        "The two Fisher estimators, subsampling and CG iterations",
        f"A policy ({learner.network}) is trained on Pendulum-v1 for {budget:,} steps with each of {len(seeds)} seeds. "
        f"From one more batch of {len(batches[0][1].x):,} steps we take a natural step with damping {rule.damping}. "
        "Its *gain* is gᵀΔ once it is rescaled to the same size under the whole batch's damped analytic Fisher "
        "matrix. The best gain is that of 300 iterations with that matrix.",
        figure,
        [
            Finding(
                "Ten to twenty conjugate-gradient iterations are enough.",
                at["analytic"][20] > 0.95,
                f"One iteration, which is the plain gradient, gives {at['analytic'][1]:.1%} of the best gain; ten give "
                f"{at['analytic'][10]:.1%} and twenty {at['analytic'][20]:.1%}.",
            ),
            Finding(
                "The sampled Fisher matrix serves as well as the analytic one.",
                at["sampled"][10] > 0.95 * at["analytic"][10],
                f"On the whole batch at ten iterations it gives {at['sampled'][10]:.1%}.",
            ),
            Finding(
                "A 10% subsample is enough for the Fisher matrix.",
                kept > 0.9,
                f"It keeps {kept:.1%} of the whole batch's gain. Measured on the whole batch, its step is "
                f"{size.min():.2f} to {size.max():.2f} times the KL limit.",
            ),
        ],
    )


def _batch(learner: Natural, task: Task, policy: Policy, seed: int) -> tuple[Array, Samples]:
    weights = policy.weights._replace(spread=np.full_like(policy.weights.spread, learner.settings.initial_std))
    with open_rollouts(task, policy.actor, 1, 0, allow_jax=False) as rollouts:
        subject = Subject(rollouts, policy.actor, weights, 0.0, task.horizon)
        batch = subject.play_noisy(np.random.default_rng(seed), learner.settings.episodes, record=True).trajectories
    return weights.params, _samples(learner, weights, batch)


@functools.partial(jax.jit, static_argnums=0)
def _samples(learner: Natural, weights: Array, batch: Array) -> Samples:
    options = {"gamma": learner.gamma, "lam": 1.0, "discount_steps": False, **tools.WHOLE_EPISODES}
    return learner.samples(weights, batch, returns.step_weights(batch, 0.0, 0.0, **options))


@functools.partial(jax.jit, static_argnums=0)
def _step(learner: Natural, theta: Array, samples: Samples, iterations: int) -> Array:
    product, rule = learner.metric(theta, samples, jnp.zeros((), jnp.uint64)), learner.settings
    gradient = learner.gradient(theta, samples)
    return trust_region_step(gradient, product, rule.max_kl, damping=rule.damping, iterations=iterations)


@functools.partial(jax.jit, static_argnums=0)
def _judge(learner: Natural, theta: Array, samples: Samples, step: Array) -> tuple[Array, Array]:
    product, rule = learner.metric(theta, samples, jnp.zeros((), jnp.uint64)), learner.settings
    size = step @ (product(step) + rule.damping * step) / 2
    return learner.gradient(theta, samples) @ step / jnp.sqrt(size), size / rule.max_kl
