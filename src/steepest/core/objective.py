"""Which result is better: failure first, then requirements, then return.

An episode that fails is worse than any that does not, and the sooner the worse, because a failure also cuts its
costs short. Next come violations: instability, and then the bounds that were required. Only then does the return
count. Training, validation, `evaluate` and `compare` all rank by what is here.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from steepest.core.trees import Array


class Outcomes(Protocol):
    """Whole episodes, with an entry for each."""

    @property
    def returns(self) -> Array: ...
    @property
    def lengths(self) -> Array: ...
    @property
    def failed(self) -> Array: ...


class Rank(NamedTuple):
    """Of a policy on a set of scenarios. The greater tuple is the better."""

    safety: tuple[int, int]  # Fewer failures, and then later ones.
    compliance: tuple[float, ...]  # Smaller violations, the weightiest first.
    value: float


@dataclasses.dataclass(frozen=True)
class Objective:
    """The mean over the worst `share` of the scenarios: 1 is the plain mean, and 0 the worst case."""

    share: float = 1.0

    def value(self, scores: Array) -> Array:
        """Over the last axis."""
        kept = max(math.ceil(self.share * scores.shape[-1]), 1)
        return (scores if kept == scores.shape[-1] else np.sort(scores)[..., :kept]).mean(axis=-1)

    def rank(self, outcomes: Outcomes, violations: Iterable[float] = ()) -> Rank:
        failed_at = outcomes.lengths[outcomes.failed]
        safety = -len(failed_at), int(failed_at.sum())
        return Rank(safety, tuple(-float(each) for each in violations), float(self.value(outcomes.returns)))


def success_rate(successes: Array | None) -> float | None:
    """Of the episodes whose last `info` had `is_success`. The others are NaN."""
    return None if successes is None or np.isnan(successes).all() else float(np.nanmean(successes))


def violation(excess: Array) -> Array:
    """One number from how far each bound on the last axis is passed. No bound, however hopeless, hides the others."""
    beyond = np.ceil(1e6 * np.maximum(excess, 0)) / 1e6  # Rounding errors must not outweigh returns.
    return (beyond / (1 + beyond)).sum(axis=-1)


def demoted(values: Array, failures: Array, violations: Array) -> Array:
    """A population's `values`, with those that have `[candidates, kinds]` of violation put below the rest, in order."""
    if not violations.any():
        return values
    keys = np.column_stack([failures, violations, -values])
    places = np.unique(keys, axis=0, return_inverse=True)[1]
    gap = np.ptp(values) or abs(values[0]) or 1.0
    return np.where(keys[:, :-1].any(axis=1), values.min() - gap * (1 + places) / len(values), values)


def endurance(outcomes: Outcomes, breaches: Array = 0) -> Array:
    """What orders episodes before their returns do: the step of the failure or, if there is none, fewer breaches."""
    return np.where(outcomes.failed, outcomes.lengths, np.iinfo(np.int64).max - breaches)


def worst(outcomes: Outcomes) -> int:
    return int(np.lexsort((outcomes.returns, endurance(outcomes)))[0])


def fitness(outcomes: Outcomes) -> Array:
    """That order as one number for each episode, which is its return unless it failed."""
    returns, lengths, failed = outcomes.returns, outcomes.lengths, outcomes.failed
    if not failed.any():
        return returns
    survivors = returns[~failed]
    if survivors.size == 0:  # The return only breaks ties between equally long episodes.
        return lengths + 0.5 * (returns - returns.max()) / (np.ptp(returns) or 1.0)
    least = survivors.min()
    gap = np.ptp(survivors) or abs(least) or 1.0
    return np.where(failed, least - gap * (2 - lengths / lengths.max()), returns)


def with_failures_charged(cost_per_step: Array, horizon: int, failure_chance: Array) -> Array:
    """A return that needs no other episodes to compare with: a failure pays for the whole horizon, twice."""
    return cost_per_step * horizon * (1 + failure_chance)
