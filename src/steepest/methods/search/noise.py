"""How often to measure each candidate, when values are noisy."""

import math

import numpy as np

from steepest.core.trees import Array
from steepest.estimators.score import centred_ranks

_AGREEMENT = 0.5  # The rank correlation to aim for.


def next_rounds(rounds: float, values: Array, most: int = 16) -> float:
    """More rounds while two halves of the measurements disagree on the candidates' order; fewer while they agree.

    `values` is `[candidates, measurements]`, with at least two measurements.
    """
    first, second = (centred_ranks(half.mean(axis=1)) for half in np.array_split(values, 2, axis=1))
    size = math.sqrt((first @ first) * (second @ second))
    if size == 0:
        return rounds
    return float(np.clip(rounds * math.exp(0.3 * (_AGREEMENT - first @ second / size)), 1, most))
