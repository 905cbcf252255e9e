"""Which of two controllers did better on the same scenarios."""

import math
from typing import Literal, NamedTuple, Protocol, TypeAlias

import numpy as np

from steepest.core.trees import Array

CONFIDENCE = 0.95

Verdict: TypeAlias = Literal["better", "worse", "unclear"]


class Outcomes(Protocol):
    @property
    def returns(self) -> Array: ...
    @property
    def lengths(self) -> Array: ...
    @property
    def failed(self) -> Array: ...


class Difference(NamedTuple):
    """A mean difference, and Student's 95% interval for it."""

    mean: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.mean:+.4g} (95% interval {self.low:+.4g} to {self.high:+.4g})"


def interval(values: Array) -> Difference:
    from scipy.special import stdtrit

    count = len(values)
    mean = float(np.mean(values)) if count else math.nan
    if count < 2:
        return Difference(mean, -math.inf, math.inf)
    margin = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2) * np.std(values, ddof=1) / math.sqrt(count))
    return Difference(mean, mean - margin, mean + margin)


def surviving_differences(ours: Outcomes, theirs: Outcomes) -> Array:
    """Differences of return where neither failed. A failure cuts a return short, and a cost with it."""
    return (ours.returns - theirs.returns)[~(ours.failed | theirs.failed)]


def verdict(ours: Outcomes, theirs: Outcomes) -> Verdict:
    return "better" if _beats(ours, theirs) else "worse" if _beats(theirs, ours) else "unclear"


def _beats(ours: Outcomes, theirs: Outcomes) -> bool:
    """It fails no more often, and either outlasts the other (a sign test) or earns more where both survive."""
    from scipy.special import bdtr

    lead = np.sign(_endurance(ours) - _endurance(theirs))
    outlasts, outlasted = int((lead > 0).sum()), int((lead < 0).sum())
    if ours.failed.sum() > theirs.failed.sum() or outlasted > outlasts:
        return False
    if outlasts and 2 * bdtr(outlasted, outlasts + outlasted, 0.5) < 1 - CONFIDENCE:
        return True
    return interval(surviving_differences(ours, theirs)).low > 0


def _endurance(outcomes: Outcomes) -> Array:
    return np.where(outcomes.failed, outcomes.lengths, np.iinfo(np.int64).max)
