"""From one task's runs to numbers that can be compared, and pooled with other tasks'."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from steepest.analysis.comparison.jobs import Outcome, Scores
from steepest.core import objective
from steepest.core.statistics import iqm, middle_half
from steepest.core.trees import Array

DEFAULT_TARGET_SCORE = 0.9
_LEVELS = 200  # Of a curve.


@dataclasses.dataclass(frozen=True)
class Board:
    """Each array is `[entries, seeds]`. A run that failed has a return of -inf, a score of 0, and misses.

    Attributes:
        returns: Of the delivered policy. `last_returns` are of the policy that training ended on.
        merits: Returns, with each failed episode put below every episode that did not fail, and each policy that is
            unstable or breaks a requirement below every other.
        scores: Merits on a scale where 1 is the best entry's IQM, and `unit` lower is 0; never below 0.
        steps: To the target, or inf for a miss; `seconds` likewise.
        curves: For each run, rows of (steps, seconds, return of the policy that it would deliver by then).
    """

    returns: Array
    last_returns: Array
    failure_rates: Array
    merits: Array
    scores: Array
    unit: float
    target: float
    steps: Array
    seconds: Array
    curves: list[list[Array]]


def score_task(
    runs: Sequence[Sequence[Outcome]], untrained: float | None, target: float | None, share: float = 1.0
) -> Board:
    flat, shape = [run for seeds in runs for run in seeds], (len(runs), -1)
    returns = np.reshape([run.delivered.mean if run.delivered else -np.inf for run in flat], shape)
    failure_rates = np.reshape([np.mean(run.delivered.failed) if run.delivered else np.nan for run in flat], shape)
    breaches = np.array([run.breach for run in flat])
    breaches -= min((run.breach for run in flat if run.delivered), default=0)  # What all share tells none apart.
    merits = _merits([run.delivered for run in flat], breaches, share).reshape(shape)
    best = _best(merits)
    unit = score_unit(best, untrained)
    if target is None:
        level = _best(np.where(failure_rates == 0, returns, -np.inf))
        target = level - (1 - DEFAULT_TARGET_SCORE) * score_unit(level, untrained)
    curves = [[calibrated(run) for run in seeds] for seeds in runs]
    arrivals = np.array([[arrival(curve, target) for curve in seeds] for seeds in curves])
    arrivals[(failure_rates != 0) | (breaches.reshape(shape) > 0)] = np.inf
    return Board(
        returns=returns,
        last_returns=np.reshape([run.last.mean if run.last else -np.inf for run in flat], shape),
        failure_rates=failure_rates,
        merits=merits,
        scores=np.maximum(1 + (merits - best) / unit, 0),
        unit=unit,
        target=target,
        steps=arrivals[..., 0],
        seconds=arrivals[..., 1],
        curves=curves,
    )


def score_unit(best: float, untrained: float | None) -> float:
    """The gain over an untrained policy, or the best return's own size if that is less.

    An untrained policy's cost can be so vast that, measured by it, every trained one would look perfect.
    """
    gain = 0.0 if untrained is None else best - untrained
    return min((size for size in (gain, abs(best)) if size > 0), default=1.0)


def calibrated(run: Outcome) -> Array:
    """The run's validation curve, stretched to end at the delivered policy's return on the evaluation episodes.

    Validation flatters the policy that it selects, and each seed validates on episodes of its own.
    """
    if not run.delivered:
        return np.zeros((0, 3))
    curve = np.array(run.curve, float)
    values, end = curve[:, 2], run.delivered.mean
    rise = values[-1] - values[0]
    share = np.clip((values - values[0]) / rise, 0, 1) if rise > 0 else np.ones(len(values))
    curve[:, 2] = np.minimum(values + share * (end - values[-1]), end)
    curve[-1, 2] = end
    return curve


def arrival(curve: Array, target: float) -> Array:
    """(steps, seconds) at which the curve first reaches the target; inf if it never does."""
    reached = curve[curve[:, 2] >= target]
    return reached[0, :2] if len(reached) else np.full(2, np.inf)


def median_curve(board: Board, entry: int, column: int, end: float) -> tuple[Array, Array, Array, Array]:
    """The median steps or seconds (`column`) in which an entry's seeds reach each return; the returns; and a band.

    The median is taken along the cost, as the board's arrivals are, so that the two agree. It rises from the
    lowest return of any entry, and is held until `end`.
    """
    curves, misses = board.curves[entry], ~np.isfinite(board.steps[entry])
    seen = np.concatenate([curve[:, 2] for curve in curves])
    levels = np.union1d(np.quantile(seen, np.linspace(0, 1, _LEVELS), method="nearest"), board.target)
    bests = [np.maximum.accumulate(curve[:, 2]) for curve in curves]
    costs = np.array(
        [np.append(c[:, column], np.inf)[np.searchsorted(b, levels)] for c, b in zip(curves, bests, strict=True)]
    )
    costs[np.ix_(misses, levels >= board.target)] = np.inf
    x = np.median(costs, axis=0)
    is_corner = x < np.append(x[1:], np.inf)  # The highest return at each cost.
    x, y = x[is_corner], levels[is_corner]
    lowest = min(curve[0, 2] for seeds in board.curves for curve in seeds if len(curve))
    x, y = np.r_[x[:1], x, np.maximum(x[-1:], end)], np.r_[np.minimum(y[:1], lowest), y, y[-1:]]
    held = [
        np.append(-np.inf, b)[np.searchsorted(c[:, column], x, "right")] for c, b in zip(curves, bests, strict=True)
    ]
    low, high = middle_half(np.transpose(held))[:, [0, -1]].T
    return x, y, np.minimum(low, y), np.maximum(high, y)


def speed(costs: Array, longest: float) -> Array:
    """Steps or seconds to the target as a score for the tests. A miss costs twice the longest whole run."""
    return np.asarray(-np.log(np.minimum(costs, 2 * longest)))


def _best(values: Array) -> float:
    """The highest IQM of an entry, or failing that of one run."""
    for candidates in (iqm(values), values):
        if np.isfinite(candidates).any():
            return float(candidates.max())
    return 0.0


def _merits(policies: Sequence[Scores | None], breaches: Array, share: float) -> Array:
    merits = np.full(len(policies), -np.inf)
    finished = [index for index, scores in enumerate(policies) if scores]
    if finished:
        fitness = objective.fitness(Scores._make(map(np.concatenate, zip(*filter(None, policies), strict=True))))
        values = objective.Objective(share).value(fitness.reshape(len(finished), -1))
        failures = np.array([sum(scores.failed) for scores in filter(None, policies)])
        merits[finished] = objective.demoted(values, failures, breaches[finished, None])
    return merits
