"""Claims about the noise and bias of gradient estimates, on linear systems."""

import dataclasses
from typing import Any

import numpy as np

import steepest
from benchmarks.claims import tools
from benchmarks.claims.page import Finding, Section, band, number, panels, percent, slope
from steepest.analysis.gradients import exact, wording
from steepest.analysis.gradients.actions import Weighting, noisy_actions
from steepest.analysis.gradients.parameters import independent, mirrored
from steepest.analysis.gradients.subject import PLAIN, SMOOTHED, Subject
from steepest.core import seeds
from steepest.core.batch import Episodes
from steepest.core.statistics import Interval
from steepest.core.trees import Array

STABLE_GAIN = np.array([[0.2, 0.8]])  # For the double integrator; well short of the best.
GROUP = 16


@dataclasses.dataclass(frozen=True)
class Shifted(Subject):
    """Every reward has `constant` added."""

    constant: float = 0.0

    def _play(self, *arguments: Any, **options: Any) -> Episodes:
        played = super()._play(*arguments, **options)
        batch = played.trajectories and played.trajectories._replace(reward=played.trajectories.reward + self.constant)
        return played._replace(returns=played.returns + self.constant * played.lengths, trajectories=batch)


class Unshared(Subject):
    """Every perturbation meets its own disturbances."""

    def play_perturbed(self, z: Array, scenarios: Array) -> Episodes:
        return super().play_perturbed(z, seeds.derive(scenarios, np.arange(len(z), dtype=np.uint64)))


def offset(quick: bool) -> Section:
    task, runs, groups = tools.system("double-integrator"), tools.seeds(5, quick), 4 if quick else 40
    constants = -np.array([0, 1e5, 1e6] if quick else [0, 1, 10, 1e2, 1e3, 1e4, 1e5, 1e6])
    pairs = [("whole", "none"), ("whole", "constant"), ("to_go", "constant"), ("to_go", "time")]

    def measure(constant: float, seed: int) -> dict[str, Any]:
        with tools.subject_at(task, STABLE_GAIN, kind=Shifted, constant=constant) as subject:
            actions = noisy_actions(subject, GROUP, [Weighting(*pair) for pair in pairs], {})
            samplers = (actions, independent(subject, GROUP), mirrored(subject, GROUP))
            return {k: v for sampler in samplers for k, v in tools.samples(sampler, task, groups, seed).items()}

    found = [[measure(constant, seed) for constant in constants] for seed in runs]
    growing = ["whole return, no baseline", "ES, no baseline", "return to go, constant baseline"]
    steady = ["whole return, constant baseline", "return to go, per-step baseline", "ES, antithetic", "ES, ranks"]
    figure, (axes,) = panels(width=8.5)
    spreads = {}
    for name, marker in zip(growing + steady, "ooo+x12", strict=True):
        spread = np.sqrt([[tools.variance(each[name]) for each in row] for row in found])
        band(
            axes,
            -constants[1:],
            (spread / spread[:, :1])[:, 1:],
            name,
            marker=marker,
            markersize=4 + 5 * (marker != "o"),
        )
        spreads[name] = np.median(spread / spread[:, :1], axis=0)
    axes.set(xscale="log", yscale="log", xlabel="−c, taken off every reward", ylabel="spread, relative to c = 0")
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    powers = {name: slope(-constants[-2:], spreads[name][-2:]) for name in growing}
    change = max(
        np.abs(row[-1][name].sums - row[0][name].sums).max() / np.abs(row[0][name].sums).max()
        for row in found
        for name in steady
    )
    whole, es, to_go = growing
    return Section(
        "The cost of a reward offset",
        "A constant c is added to every reward of the double integrator, which changes no policy's rank. Each "
        f"estimate uses {GROUP} episodes; the spread is over {groups} estimates, for each of {len(runs)} seeds.",
        figure,
        [
            Finding(
                "With no baseline, the estimate's spread grows in proportion to c.",
                max(abs(powers[whole] - 1), abs(powers[es] - 1)) < 0.05,
                f"For large c it grows as c^{powers[whole]:.2f} with noise on actions and as c^{powers[es]:.2f} with "
                f"noise on parameters, to {number(spreads[whole][-1])} and {number(spreads[es][-1])} times at c = "
                "−1e6.",
            ),
            Finding(
                "Antithetic pairs, ranks, a batch mean on whole returns and a per-step baseline all cancel c.",
                change < 1e-5,
                f"At c = −1e6, no estimate of theirs moves by more than {number(change, 1)} of the largest.",
            ),
            Finding(
                "One constant baseline does not fix returns from t on.",
                powers[to_go] > 0.5,
                f"That spread grows as c^{powers[to_go]:.2f}, to {number(spreads[to_go][-1])} times.",
            ),
        ],
    )


def horizon(quick: bool) -> Section:
    runs, groups = tools.seeds(5, quick), 4 if quick else 40
    horizons = np.array([10, 20] if quick else [10, 20, 40, 80, 160, 320])
    weightings = [Weighting("whole", "none"), Weighting("to_go", "none"), Weighting("to_go", "time")]
    variances = []
    for steps in horizons:
        task = tools.system("double-integrator", horizon=int(steps))
        with tools.subject_at(task, STABLE_GAIN) as subject:
            found = [tools.samples(noisy_actions(subject, GROUP, weightings, {}), task, groups, seed) for seed in runs]
        variances.append([[GROUP * tools.variance(sample) for sample in each.values()] for each in found])
    figure, (axes,) = panels(width=6.5)
    powers = {}
    for weighting, own in zip(weightings, np.transpose(variances), strict=True):
        band(axes, horizons, own, weighting.estimator.name)
        powers[weighting.estimator.name] = slope(horizons, np.median(own, axis=0))
    axes.set(xscale="log", yscale="log", xlabel="horizon H", ylabel="variance of one episode's estimate")
    axes.legend(frameon=False)
    listed = "; ".join(f"as H^{power:.1f} for “{name}”" for name, power in powers.items())
    return Section(
        "Variance against horizon",
        f"The double integrator runs at a fixed stable gain with noise on its actions, for {GROUP * groups} episodes "
        f"at each horizon and {len(runs)} seeds.",
        figure,
        [
            Finding(
                "The variance of the action-space estimate grows with the horizon.",
                min(powers.values()) > 0.5,
                f"It grows {listed}.",
            )
        ],
    )


def smoothing(quick: bool) -> Section:
    task, runs, groups = tools.system("laplacian", horizon=50), tools.seeds(5, quick), 4 if quick else 40
    sigmas = np.array([0.1] if quick else [0.01, 0.03, 0.1, 0.2, 0.3, 0.5])
    gain = task.K / 3
    biases, noises = [], {Unshared: [], Subject: []}
    for sigma in sigmas:
        for kind, own in noises.items():
            with tools.subject_at(task, gain, sigma=sigma, kind=kind) as subject:
                truth = exact.gradient(subject, subject.weights.params.astype(float), noisy=False)
                found = [tools.samples(mirrored(subject, GROUP), task, groups, seed) for seed in runs]
                own.append([np.sqrt(tools.variance(each["ES, antithetic"]) / (truth @ truth)) for each in found])
        smoothed = exact.reference(subject, SMOOTHED, runs[0])
        assert smoothed
        biases.append(np.linalg.norm(smoothed.mean - truth) / np.linalg.norm(truth))
    figure, (axes,) = panels(width=6.5)
    band(axes, sigmas, np.transpose(noises[Unshared]), "noise, own disturbances")
    band(axes, sigmas, np.transpose(noises[Subject]), "noise, shared disturbances")
    axes.plot(sigmas, biases, "k.-", label="bias")
    axes.set(xscale="log", yscale="log", xlabel="σ on the parameters", ylabel="relative to the true gradient")
    axes.legend(frameon=False, loc="lower right", fontsize=9)
    own, shared = (np.median(noise, axis=1) for noise in noises.values())
    span = f"from σ = {sigmas[0]:g} to {sigmas[-1]:g}"
    return Section(
        "Bias against variance over σ",
        f"Antithetic evolution strategies, {GROUP} episodes to an estimate, on the Laplacian system ({task.horizon} "
        f"steps) at a third of its Riccati gain; {groups} estimates for each of {len(runs)} seeds. Bias is the "
        "distance from the exact gradient to the mean of exact gradients over the perturbations.",
        figure,
        [
            Finding(
                "A larger σ has more bias for the unsmoothed objective.",
                bool((np.diff(biases) > 0).all()),
                f"The bias goes from {percent(biases[0])} to {percent(biases[-1])} of the gradient {span}.",
            ),
            Finding(
                "A larger σ has less variance when returns are noisy.",
                own.min() < own[0] / 2,
                f"When each episode has its own disturbances, the noise is {number(own[0])} times the gradient at "
                f"σ = {sigmas[0]:g}, least ({number(own.min())}) at σ = {sigmas[own.argmin()]:g}, and "
                f"{number(own[-1])} at σ = {sigmas[-1]:g}.",
            ),
            Finding(
                "A larger σ also has less variance when twins share their disturbances, as Steepest's do.",
                shared.min() < shared[0] / 2,
                f"Then the noise goes from {number(shared[0])} to {number(shared[-1])} times the gradient {span}, and "
                f"is never below {number(shared.min())}.",
            ),
        ],
    )


def beside_the_truth(quick: bool) -> Section:
    task, runs = tools.system("double-integrator"), tools.seeds(5, quick)
    begun = tools.at_gain(task, STABLE_GAIN)
    policy, steps = steepest.Policy(begun.actor, begun.weights), 2000 if quick else 50_000
    studies = [
        steepest.gradients(task, policy, steps, seed, action_std=0.5, sigma=0.1)
        for seed in runs[: 1 if quick else None]
    ]
    names = [each.estimator.name for each in studies[0].estimators]
    figure, axes = panels(4, -(-len(names) // 4), width=2.6, height=2.1, sharex=True, sharey=True)
    table, errors = [["Estimator", "Gradient of", "Cosine of one estimate", "Mean's distance from the truth"]], {}
    for each, name in zip(axes, names, strict=False):
        estimator = studies[0][name].estimator
        references = [r for study in studies for r in study.references if r.objective == estimator.reference]
        truth = np.mean([reference.gradient for reference in references], axis=0)
        batches = np.concatenate([study[name].sample.sums / study[name].sample.groups[:, None] for study in studies])
        points = batches / np.linalg.norm(truth if estimator.scaled else batches.mean(0))
        unit = truth / np.linalg.norm(truth)
        each.plot(*points.T, ".", markersize=2.5, alpha=0.5, color="C0" if estimator.unbiased else "C1")
        each.annotate("", unit, (0, 0), arrowprops={"arrowstyle": "->", "shrinkA": 0, "shrinkB": 0})
        each.plot(*points.mean(0), "C3x")
        each.set_title(name, fontsize=9)
        each.set(xlim=unit[0] + np.array([-2, 2]), ylim=unit[1] + np.array([-1.5, 1.5]))
        distance, error = np.linalg.norm(points.mean(0) - unit), np.sqrt(points.var(0, ddof=1).sum() / len(points))
        errors |= {name: distance / error} if estimator.unbiased and estimator.reference != PLAIN else {}
        cosines = [cosine.value for study in studies if (cosine := study[name].quality.cosine)] or [np.nan]
        cosine = wording.show_cosine(Interval(np.median(cosines), min(cosines), max(cosines)))
        table.append([name, estimator.objective, cosine, f"{percent(distance)} ± {percent(error)}"])
    worst = max(errors, key=errors.__getitem__)
    return Section(
        "Every estimator beside the true gradient",
        f"`steepest.gradients` on the double integrator at K = {tuple(STABLE_GAIN[0].tolist())}, with {len(studies)} "
        f"seeds. Each dot is an estimate of the two-entry gradient from {studies[0].batch:,} steps, the cross is their "
        "mean, and the arrow is the exact gradient that it is judged against, scaled to length 1. Orange estimators "
        "are biased; ranks and ARS have no scale, so their mean is given length 1. In the table, brackets hold the "
        "range over seeds and ± is a standard error.",
        figure,
        [
            Finding(
                "Every unbiased score-function estimator averages to the exact gradient.",
                errors[worst] < 3,
                f"Of {len(errors)}, the furthest is “{worst}”, at {errors[worst]:.1f} standard errors.",
            )
        ],
        table,
    )
