"""Gathering every estimator's sample, and the reference that each is judged against."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from steepest.analysis.gradients import exact, statistics
from steepest.analysis.gradients.parameters import Differences, Independent, Mirrored
from steepest.analysis.gradients.plan import MAX_BATCHES, Plan
from steepest.analysis.gradients.result import Measured, Reference
from steepest.analysis.gradients.sampling import Sample, Sampler, gather
from steepest.analysis.gradients.subject import NOISY, PLAIN, SMOOTHED, Subject
from steepest.policy.actors.network import Network


class Family(NamedTuple):
    """Samplers whose estimators share an objective."""

    objective: str
    samplers: list[Sampler]
    reference: Sampler  # Its first estimator is unbiased.
    length: float


class Findings(NamedTuple):
    estimators: list[Measured]
    references: list[Reference]
    notes: list[str]


def measure(subject: Subject, plan: Plan, seed: int, announce: Callable[[str], object]) -> Findings:
    found = Findings([], [], [])
    for number, family in enumerate(_families(subject, plan, seed, found.notes), 1):
        announce(f"Measuring the gradient of the {family.objective}")
        reference = exact.reference(subject, family.objective, seed) or _sampled(family, plan, seed, 10 * number)
        if problem := _flaw(reference.sample, exact=reference.kind == "exact"):
            found.notes.append(f"The {family.objective} is left out: {problem}.")
            continue
        found.references.append(reference)
        for stream, sampler in enumerate(family.samplers, 10 * number + 1):
            samples, flat = gather(sampler, plan.steps, plan.batches, family.length, seed, stream)
            for estimator, sample in zip(sampler.estimators, samples, strict=True):
                if problem := _flaw(sample):
                    found.notes.append(f"Left out: {estimator.name}, because {problem}.")
                else:
                    quality = statistics.quality(sample, reference.sample, estimator.unbiased)
                    found.estimators.append(Measured(estimator, quality, sample, flat))
    return found


def _families(subject: Subject, plan: Plan, seed: int, notes: list[str]) -> Iterator[Family]:
    if isinstance(subject.actor, Network):
        from steepest.analysis.gradients import actions  # Only these need JAX.

        weightings = actions.every_weighting(subject)
        gammas = sorted({weighting.gamma for weighting in weightings})
        critics = actions.fit_critics(subject, gammas, plan.critic_steps, plan.noisy_length, seed)
        every, best = (
            actions.NoisyActions(subject, plan.episodes, chosen, critics)
            for chosen in (weightings, [actions.REFERENCE])
        )
        yield Family(NOISY, [every], best, plan.noisy_length)
    else:
        notes.append("A Controller has no action distribution, so only its parameters are perturbed.")
    samplers: list[Sampler] = [Independent(subject, plan.episodes), Mirrored(subject, plan.episodes)]
    yield Family(SMOOTHED, samplers, Mirrored(subject, plan.episodes, reference=True), plan.perturbed_length)
    if plan.steps >= plan.differences_need:
        yield Family(PLAIN, [Differences(subject)], Differences(subject), plan.perturbed_length)
    else:
        notes.append(
            f"Finite differences are left out: one estimate takes {2 * subject.size:,} episodes, so measuring "
            f"them takes {plan.differences_need:,} steps."
        )


def _sampled(family: Family, plan: Plan, seed: int, stream: int) -> Reference:
    samples, _ = gather(family.reference, plan.reference_steps, MAX_BATCHES, family.length, seed, stream)
    return Reference(family.objective, "sampled", samples[0])


def _flaw(sample: Sample, exact: bool = False) -> str | None:
    if not (np.isfinite(sample.squares).all() and sample.squares.max() < 1e150):
        return "its gradient overflows"
    if len(sample.sums) < statistics.MIN_BATCHES and not exact:
        return "its episodes ran too long for this many steps"
    return None
