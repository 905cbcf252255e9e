"""Claims about the gradient through the simulator, beside one from its returns alone."""

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

from benchmarks.claims import tools
from benchmarks.claims.page import Finding, Section, band, number, panels
from steepest import Controller, Plant
from steepest.analysis.gradients.parameters import mirrored
from steepest.analysis.gradients.pathwise import through_the_plant
from steepest.analysis.gradients.subject import Subject
from steepest.core.trees import Array
from steepest.rollouts import open_rollouts
from steepest.tasks.policies import as_policy

SIZE, GROUP, SIGMA, HORIZON = 20, 16, 0.02, 30


def maps(steepness: float, prize: float = 0.0) -> Plant:
    """Uncoupled maps x' = a sin x + u, which are chaotic at a = 3. A `prize` is paid for each x above zero."""

    def step(x: Array, u: Array, key: Array) -> tuple[Array, Array, bool]:
        return steepness * jnp.sin(x) + u, (prize * (x > 0) - (x + 1) ** 2).mean(), False

    def reset(key: Array) -> Array:
        return jnp.sin(key[0] * np.sqrt(np.arange(2, SIZE + 2)))

    return Plant(reset, step, Box(-np.inf, np.inf, (SIZE,), np.float64), HORIZON)


def estimates(plant: Plant, seeds: range, groups: int) -> tuple[Array, Array, float]:
    """By back-propagation and by ES, each `[seeds, groups, SIZE]`; and the mean return's slope in each parameter."""
    policy = as_policy(Controller(lambda p, x, memory: (p["u"], memory), {"u": np.zeros(SIZE)}), plant)
    with open_rollouts(plant, policy.actor, 1, 0) as rollouts:
        subject = Subject(rollouts, policy.actor, policy.weights, SIGMA, HORIZON)
        first, zeroth = (
            np.array([tools.samples(sampler, plant, groups, seed)[sampler.estimators[0].name].sums for seed in seeds])
            for sampler in (through_the_plant(subject, GROUP), mirrored(subject, GROUP, raw_only=True))
        )
        scenarios = np.random.default_rng(0).integers(2**32, size=50 * groups, dtype=np.uint64)
        up, down = (subject.play_perturbed(np.full((len(scenarios), SIZE), z), scenarios).returns for z in (1, -1))
    return first, zeroth, float((up - down).mean() / (2 * SIGMA * SIZE))


def first_order(quick: bool) -> Section:
    seeds, groups = tools.seeds(5, quick), 2 if quick else 40
    cases = {"smooth": maps(0.5), "chaotic": maps(3.0), "with a jump": maps(0.5, prize=1.0)}
    errors, slopes = [], []
    for plant in list(cases.values())[: 1 if quick else None]:
        *both, slope = estimates(plant, seeds, groups)
        errors.append([np.sqrt(((each - slope) ** 2).mean((1, 2))) / abs(slope) for each in both])
        slopes.append([each.mean() for each in both] + [slope])
    by_case = np.resize(errors, (len(cases), 2, len(seeds)))
    figure, (axes,) = panels(width=6.5)
    for own, label in zip(by_case.transpose(1, 2, 0), ("back-propagation", "ES, antithetic"), strict=True):
        band(axes, list(cases), own, label, marker="o")
    axes.set(yscale="log", ylabel="error of one estimate, relative to the gradient")
    axes.legend(frameon=False)
    (smooth, chaotic, _), (first, zeroth, truth) = np.median(by_case, axis=2), slopes[-1]
    return Section(
        "Gradients through the plant",
        f"Each of {SIZE} states follows x' = a sin x + u for {HORIZON} steps at a cost of (x + 1)², with its own "
        "constant u as a parameter. The plant is smooth at a = 0.5 and chaotic at a = 3. The third case is the "
        f"smooth one with a prize of 1 for x > 0. An estimate at u = 0 takes {GROUP} episodes, and there are "
        f"{groups} for each of {len(seeds)} seeds. ES has σ = {SIGMA}, and the truth is a central difference over "
        f"±{SIGMA} on {50 * groups:,} scenarios.",
        figure,
        [
            Finding(
                "On a smooth plant, the gradient through it is far more accurate than a score-function estimate.",
                smooth[0] < smooth[1] / 10,
                f"Its error is {number(smooth[0])} of the gradient, and that of ES is {number(smooth[1])}.",
            ),
            Finding(
                "On a chaotic plant it is far less accurate.",
                chaotic[0] > 10 * chaotic[1],
                f"Its error is {number(chaotic[0])} times the gradient, and that of ES is {number(chaotic[1])} times.",
            ),
            Finding(
                "It misses what a jump in the reward is worth, and so can point the wrong way.",
                first * truth < 0 < zeroth * truth,
                f"The true slope is {number(truth)}. Its mean is {number(first)}, and that of ES is {number(zeroth)}.",
            ),
        ],
    )
