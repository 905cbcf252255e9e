"""Gathering every estimator's sample, and the reference that each is judged against."""

import math
import sys
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from steepest.analysis.gradients import exact, parameters
from steepest.analysis.gradients.budget import MAX_BATCHES, Budget
from steepest.analysis.gradients.quality import Quality, accuracy, quality
from steepest.analysis.gradients.sampling import Estimator, Sample, Sampler, gather
from steepest.analysis.gradients.subject import NOISY, SMOOTHED, Subject
from steepest.core.statistics import Interval
from steepest.core.trees import Array
from steepest.tasks.plant.smoothness import suits_gradients

_MIN_BATCHES = 4


class Measured(NamedTuple):
    estimator: Estimator
    quality: Quality
    sample: Sample
    flat: bool  # No group of its episodes held two different returns.

    @property
    def mean(self) -> Array:
        return self.sample.mean

    @property
    def fewest_steps(self) -> float:
        return 1.0 if self.estimator.divisible else self.sample.group_steps

    @property
    def steps_needed(self) -> Interval | None:
        """To come within 45° of the reference."""
        return self.quality.steps and self.quality.steps.map(lambda steps: max(steps, self.fewest_steps))

    @property
    def rank(self) -> tuple[float, float]:
        """The cheapest first; then those with only a lower bound, those that never arrive, and the unknown."""
        if (steps := self.steps_needed) is None:
            return math.inf, math.inf
        return steps.value if math.isfinite(steps.high) else math.inf, min(steps.low, sys.float_info.max)


class Reference(NamedTuple):
    """An objective's gradient: "exact", exact ones "averaged" over perturbations, or "sampled" from episodes."""

    objective: str
    kind: Literal["exact", "averaged", "sampled"]
    sample: Sample
    judged: list[Measured]  # The estimators that are measured against it, the cheapest first.

    @property
    def gradient(self) -> Array:
        return self.sample.mean

    @property
    def accuracy(self) -> Interval | None:
        """Its cosine to the true gradient; None when it shows no direction at all."""
        return accuracy(self.sample)


def measure(
    subject: Subject, budget: Budget, gamma: float, seed: int, announce: Callable[[str], object]
) -> tuple[list[Reference], list[str]]:
    """The references, each with its estimators, and notes on what is left out. `gamma` is training's discount."""
    references, notes, episodes = [], [], budget.episodes
    # In each family, the first sampler has one unbiased estimator, and serves where no reference is exact.
    families: list[list[Sampler]] = []
    if subject.actor.has_distribution:
        from steepest.analysis.gradients import actions  # Only these need JAX.

        families.append(actions.family(subject, budget, gamma, seed))
    else:
        notes.append("A Controller has no action distribution, so only its parameters are perturbed.")
    raw = parameters.mirrored(subject, episodes, raw_only=True)
    families.append([raw, parameters.independent(subject, episodes), parameters.mirrored(subject, episodes)])
    if budget.steps >= budget.differences_need:
        families.append([parameters.differences(subject)] * 2)
    if suits_gradients(subject.rollouts.task, subject.actor):
        from steepest.analysis.gradients.pathwise import through_the_plant

        families.append([through_the_plant(subject, episodes)] * 2)
    for number, (best, *samplers) in enumerate(families, 1):
        objective = best.estimators[0].reference
        length = budget.noisy_length if objective == NOISY else budget.perturbed_length
        announce(f"Measuring the gradient of the {objective}")
        if truth := exact.reference(subject, objective, seed):
            reference = Reference(objective, "averaged" if objective == SMOOTHED else "exact", truth, [])
        else:
            (truth,), _ = gather(best, budget.reference_steps, MAX_BATCHES, length, seed, 10 * number)
            reference = Reference(objective, "sampled", truth, [])
        if problem := _flaw(truth, exact=reference.kind == "exact"):
            notes.append(f"The {objective} is left out: {problem}.")
            continue
        references.append(reference)
        for stream, sampler in enumerate(samplers, 10 * number + 1):
            samples, flat = gather(sampler, budget.steps, budget.batches, length, seed, stream)
            for estimator, sample in zip(sampler.estimators, samples, strict=True):
                if problem := _flaw(sample):
                    notes.append(f"Left out: {estimator.name}, because {problem}.")
                else:
                    found = quality(sample, truth, estimator.unbiased)
                    reference.judged.append(Measured(estimator, found, sample, flat))
        reference.judged.sort(key=lambda each: each.rank)
    if budget.steps < budget.differences_need:
        notes.append(
            f"Finite differences are left out: one estimate takes {2 * subject.size:,} episodes, so measuring "
            f"them takes {budget.differences_need:,} steps."
        )
    return references, notes


def _flaw(sample: Sample, exact: bool = False) -> str | None:
    if not (np.isfinite(sample.squares).all() and sample.squares.max() < 1e150):
        return "its gradient overflows"
    if len(sample.sums) < _MIN_BATCHES and not exact:
        return "its episodes ran too long for this many steps"
    return None
