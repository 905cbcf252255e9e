"""Which of two controllers did better on the same scenarios."""

import math
from typing import Literal, TypeAlias

import numpy as np

from steepest.core.objective import Objective, Outcomes, endurance
from steepest.core.statistics import LEVEL, mean_interval, sign_test
from steepest.core.trees import Array

Verdict: TypeAlias = Literal["better", "worse", "unclear"]

_MEAN = Objective()
_LEAST_TAIL = 10  # Of the worst scenarios, for an interval.


def surviving_differences(ours: Outcomes, theirs: Outcomes) -> Array:
    """Differences of return where neither failed. A failure cuts a return short, and a cost with it."""
    return (ours.returns - theirs.returns)[~(ours.failed | theirs.failed)]


def verdict(ours: Outcomes, theirs: Outcomes, objective: Objective = _MEAN, breaches: Array = (0, 0)) -> Verdict:
    """`breaches` has each side's for each scenario: instability, and broken requirements."""
    if _beats(ours, theirs, objective, *breaches):
        return "better"
    return "worse" if _beats(theirs, ours, objective, *breaches[::-1]) else "unclear"


def _beats(ours: Outcomes, theirs: Outcomes, objective: Objective, own: Array, other: Array) -> bool:
    """It fails no more often, and either outlasts the other (a sign test) or earns more where both survive."""
    lead = np.sign(endurance(ours, own) - endurance(theirs, other))
    outlasts, outlasted = int((lead > 0).sum()), int((lead < 0).sum())
    if ours.failed.sum() > theirs.failed.sum() or outlasted > outlasts:
        return False
    if outlasts and sign_test(outlasts, outlasted) < LEVEL:
        return True
    if objective.share == 1:
        return mean_interval(surviving_differences(ours, theirs)).low > 0
    kept = max(math.ceil(objective.share * len(lead)), _LEAST_TAIL)
    tail = np.union1d(*(np.argsort(each.returns)[:kept] for each in (ours, theirs)))
    differences = (ours.returns - theirs.returns)[tail[~(ours.failed | theirs.failed)[tail]]]
    return objective.rank(ours) > objective.rank(theirs) and mean_interval(differences).low > 0
