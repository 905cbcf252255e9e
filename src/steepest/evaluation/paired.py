"""Which of two controllers did better on the same scenarios."""

from typing import Literal, TypeAlias

import numpy as np

from steepest.core.objective import Outcomes, endurance
from steepest.core.statistics import LEVEL, mean_interval, sign_test
from steepest.core.trees import Array

Verdict: TypeAlias = Literal["better", "worse", "unclear"]


def surviving_differences(ours: Outcomes, theirs: Outcomes) -> Array:
    """Differences of return where neither failed. A failure cuts a return short, and a cost with it."""
    return (ours.returns - theirs.returns)[~(ours.failed | theirs.failed)]


def verdict(ours: Outcomes, theirs: Outcomes) -> Verdict:
    return "better" if _beats(ours, theirs) else "worse" if _beats(theirs, ours) else "unclear"


def _beats(ours: Outcomes, theirs: Outcomes) -> bool:
    """It fails no more often, and either outlasts the other (a sign test) or earns more where both survive."""
    lead = np.sign(endurance(ours) - endurance(theirs))
    outlasts, outlasted = int((lead > 0).sum()), int((lead < 0).sum())
    if ours.failed.sum() > theirs.failed.sum() or outlasted > outlasts:
        return False
    if outlasts and sign_test(outlasts, outlasted) < LEVEL:
        return True
    return mean_interval(surviving_differences(ours, theirs)).low > 0
