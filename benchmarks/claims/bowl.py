"""Claims about the simplest problem: R(u) = −‖u − z‖², with u ~ N(θ, σ²I)."""

import numpy as np

from benchmarks.claims import tools
from benchmarks.claims.page import Finding, Section, band, number, panels, percent, slope
from steepest.core.trees import Array
from steepest.methods.search.gradient import gaussian_gradient
from steepest.tasks import lqr


def draw(rng: np.random.Generator, count: int, z: Array, sigma: float) -> tuple[Array, Array]:
    """Unit noise and its rewards, at θ = 0."""
    epsilon = rng.standard_normal((count, len(z)))
    return epsilon, -((sigma * epsilon - z) ** 2).sum(1)


def raw_size(seed: int, count: int, d: int, sigma: float, distance: float) -> float:
    epsilon, rewards = draw(np.random.default_rng(seed), count, np.full(d, distance / np.sqrt(d)), sigma)
    each = [gaussian_gradient(row[None], reward[None], 0.0)[0] for row, reward in zip(epsilon, rewards, strict=True)]
    return float(np.linalg.norm(each, axis=1).mean() / sigma)


def dimension(quick: bool) -> Section:
    seeds, count = tools.seeds(5, quick), 20 if quick else 400
    d = np.array([4, 10, 25, 100, 400, 1600])
    figure, axes = panels(2)
    errors, sizes, printed = [], [], []
    for each, (sigma, distance) in zip(axes, [(0.001, 10), (10, 1)], strict=True):
        measured = np.array([[raw_size(seed, count, n, sigma, distance) for n in d] for seed in seeds])
        squared, unsquared = (sigma * d**1.5 + np.sqrt(d) * distance**power / sigma for power in (2, 1))
        band(each, d, measured, "measured", linestyle="none", marker="o")
        each.plot(d, squared, "k", linewidth=1, label="σ d^1.5 + √d ‖z‖²/σ")
        each.plot(d, unsquared, "C3:", label="with ‖z‖ unsquared")
        each.axhline(2 * distance, color="C2", linestyle="--", label="the true gradient")
        each.set(xscale="log", yscale="log", xlabel="dimension d", title=f"σ = {sigma}, ‖z‖ = {distance}")
        sizes.append(np.median(measured, axis=0))
        errors.append(np.abs(sizes[-1] / squared - 1)[d >= 25].max())
        printed.append(sizes[-1] / unsquared)
    axes[0].set(ylabel="length of one sample")
    axes[0].legend(frameon=False, loc=(0.4, 0.1))
    return Section(
        "Gradient size against dimension",
        "The reward is R(u) = −‖u − z‖² with u ~ N(θ, σ²I), so the gradient at θ = 0 is 2z. We take the mean length "
        f"of one raw score-function sample there, over {count} samples and {len(seeds)} seeds.",
        figure,
        [
            Finding(
                "One sample has a length of about σ d^1.5 + √d ‖z‖²/σ.",
                max(errors) < 0.1,
                f"From 25 dimensions up the formula is within {percent(max(errors))}. The length is "
                f"{number(sizes[0][3], 3)} at d = 100 on the left and {number(sizes[1][4], 3)} at d = 400 on the "
                f"right, where it grows as d^{slope(d[2:], sizes[1][2:]):.2f}.",
            ),
            Finding(
                "One sample has a length of about σ d^1.5 + √d ‖z‖/σ, with ‖z‖ unsquared, as Recht's post prints it.",
                abs(printed[0][3] - 1) < 0.1,
                f"At d = 100, σ = 0.001 and ‖z‖ = 10, a sample is {number(printed[0][3])} times as long as that.",
            ),
        ],
    )


def price(quick: bool) -> Section:
    seeds, count, sigmas = tools.seeds(5, quick), 50 if quick else 2000, np.geomspace(0.03, 1, 6)
    figure, (left, right) = panels(2)
    errors = []
    for d in (1, 10, 100):
        rngs = map(np.random.default_rng, seeds)
        lost = np.array([[-draw(rng, count, np.zeros(d), sigma)[1].mean() for sigma in sigmas] for rng in rngs])
        colour = band(left, sigmas, lost, f"d = {d}", linestyle="none", marker="o")
        left.plot(sigmas, sigmas**2 * d, color=colour, linewidth=1)
        errors.append(np.abs(lost.mean(0) / (sigmas**2 * d) - 1).max())
    task = tools.system("double-integrator")
    gain, unit = task.best_static_gain, task.natural_scales()[1]
    best, extra = tools.episode_cost(task, gain), []
    for sigma in sigmas:
        with tools.subject_at(task, gain, action_std=sigma / unit[0]) as subject:
            played = [subject.play_noisy(np.random.default_rng(seed), 4 * count) for seed in seeds]
        extra.append([-episodes.returns.mean() - best for episodes in played])
    exact = np.array([lqr.episode_cost(np, task.problem, gain, np.array([sigma])) - best for sigma in sigmas])
    band(right, sigmas, np.transpose(extra), "simulated", linestyle="none", marker="o")
    right.plot(sigmas, exact, "C0", linewidth=1, label="exact")
    left.set(xscale="log", yscale="log", xlabel="σ", ylabel="reward lost", title="The bowl; lines are σ²d")
    right.set(xscale="log", yscale="log", xlabel="σ", ylabel="extra episode cost", title="The double integrator")
    for each in (left, right):
        each.legend(frameon=False)
    power = slope(sigmas, np.abs(np.mean(extra, axis=1)))
    return Section(
        "The price of a stochastic policy",
        "We add noise of spread σ to the best action, on the bowl and at the double integrator's best gain "
        f"({len(seeds)} seeds). This price is why a delivered policy acts at its mode.",
        figure,
        [
            Finding(
                "A Gaussian policy loses σ²d on the bowl, even at the best θ.",
                max(errors) < 0.1,
                f"The measured loss is within {percent(max(errors))} of that.",
            ),
            Finding(
                "With dynamics the price still grows as σ².",
                abs(power - 2) < 0.1,
                f"It grows as σ^{power:.2f}. At σ = 1 the noise costs {number(np.mean(extra[-1]), 3)} (exactly "
                f"{number(exact[-1], 3)}), beside {number(best, 3)} for the whole episode without it.",
            ),
        ],
    )
