"""Which result is better: failure first, then return.

An episode that fails is worse than any that does not, and the sooner the worse, because a failure also cuts its
costs short. Training, validation, `evaluate` and `compare` all rank by what is here.
"""

import dataclasses
import math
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
    value: float


@dataclasses.dataclass(frozen=True)
class Objective:
    """The mean over the worst `share` of the scenarios: 1 is the plain mean, and 0 the worst case."""

    share: float = 1.0

    def value(self, scores: Array) -> Array:
        """Over the last axis."""
        kept = max(math.ceil(self.share * scores.shape[-1]), 1)
        return (scores if kept == scores.shape[-1] else np.sort(scores)[..., :kept]).mean(axis=-1)

    def rank(self, outcomes: Outcomes) -> Rank:
        failed_at = outcomes.lengths[outcomes.failed]
        return Rank((-len(failed_at), int(failed_at.sum())), float(self.value(outcomes.returns)))


def endurance(outcomes: Outcomes) -> Array:
    """What orders episodes before their returns do: the step of the failure, or more than any if there is none."""
    return np.where(outcomes.failed, outcomes.lengths, np.iinfo(np.int64).max)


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
