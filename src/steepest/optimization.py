"""The searches, on any function of a vector: `maximize`, and `search` for ask and tell."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from steepest.core.errors import SteepestError, checked_seed, finite_number, whole_number
from steepest.core.trees import Array
from steepest.estimators.score import is_flat
from steepest.methods.declare import Method
from steepest.methods.registry import METHODS, Auto, settings_for
from steepest.methods.search.base import Search
from steepest.methods.search.noise import next_rounds
from steepest.methods.search.settings import SearchMethod
from steepest.methods.search.surrogate import SurrogateSearch
from steepest.planning.auto import suits_a_model
from steepest.planning.defaults import open_search

Bounds: TypeAlias = Any
"""(low, high); or as in SciPy, a (low, high) pair for each element, or a `scipy.optimize.Bounds`."""

_CLOSING_SHARE = 0.04  # Of the evaluations, kept back to choose the answer and to measure it.
_CLOSING_RANGE = (4, 1000)
_AGREEING = 8  # This many equal values at a point show that f has no noise there.
_RISK = 0.025  # Of confirming a target that is not met, over all attempts together.


@dataclasses.dataclass(frozen=True)
class Maximum:
    """What `maximize` found.

    Attributes:
        value: f(x). For a noisy f, the mean of evaluations that played no part in choosing x.
        error: The standard error of that mean; 0 when f repeats itself.
        evaluations: The points at which f was called, repeats included.
        stopped: Why it ended: "budget" or "target".
        failure_rate: The share of those fresh evaluations that were not finite, and that `value` leaves out.
    """

    x: Array
    value: float
    error: float
    evaluations: int
    stopped: str
    failure_rate: float = 0.0


def search(
    x0: Any, sigma: Any = 1.0, method: str | Method = "cma", seed: int = 0, *, bounds: Bounds | None = None
) -> Search[Any]:
    """A search to drive yourself: `ask()` for points, `tell(values)`, and read its recommendation from `x`.

    Args:
        x0: Where to start: an array of any shape.
        sigma: The size of a first step, for all elements or for each. An element with 0 stays fixed.
        method: "cma", "es", "ars", "fd", "ga", "uniform" or "surrogate"; or settings such as `CMA(population=50)`.
        bounds: (low, high), each a number, an array or None; a (low, high) pair for each element, as in SciPy;
            or a `scipy.optimize.Bounds`. No point outside them is ever asked for.
    """
    settings = settings_for(method)
    if not isinstance(settings, SearchMethod):
        names = ", ".join(name for name, kind in METHODS.items() if issubclass(kind, SearchMethod))
        raise SteepestError(f"{settings.name} needs a task to train on. For a plain function choose from: {names}.")
    for name in ("sigma", "episodes", "max_rounds", "survival_bonus", "bonus_share"):
        if getattr(settings, name) is not None:
            raise SteepestError(f"The setting {name} is for training policies. Here sigma is an argument of its own.")
    x0 = np.atleast_1d(_numbers("x0", x0))
    if not (x0.size and np.isfinite(x0).all()):
        raise SteepestError("x0 must hold at least one number, and only finite ones.")
    sigma = _numbers("sigma", sigma, x0.shape)
    if not (np.isfinite(sigma).all() and sigma.min() >= 0 and sigma.max() > 0):
        raise SteepestError("sigma must be finite and positive; 0 is allowed for some elements, to hold them fixed.")
    return open_search(settings, x0, sigma, *_limits(bounds, x0), checked_seed(seed))


def maximize(
    f: Callable[[Array], Any],
    x0: Any,
    sigma: Any = 1.0,
    method: str | Method = "auto",
    evaluations: float = 10_000,
    seed: int = 0,
    *,
    bounds: Bounds | None = None,
    vectorized: bool = False,
    target: float | None = None,
) -> Maximum:
    """Maximise `f(x)`, which may be noisy. NaN and infinite values count as worse than any other.

    Args:
        method: As for `search`. "auto" is "surrogate" for few evaluations of few parameters, and otherwise "cma".
        evaluations: The most points at which f is called.
        vectorized: f takes points stacked along a first axis, and returns a value for each.
        target: Stop once repeated evaluations confirm this value.

    The other arguments are those of `search`.
    """
    if not callable(f):
        raise SteepestError(f"f must be a function, not {type(f).__name__}.")
    budget = whole_number("evaluations", evaluations)
    if isinstance(settings_for(method), Auto):
        method = "surrogate" if suits_a_model(_numbers("x0", x0).size, budget, is_exact=True) else "cma"
    searcher = search(x0, sigma, method, seed, bounds=bounds)
    goal = math.inf if target is None else finite_number("target", target)
    closing = int(np.clip(_CLOSING_SHARE * budget, *_CLOSING_RANGE))
    if 2 + searcher.population + closing > budget:
        least = 2 + searcher.population + int(np.clip(searcher.population / 20, *_CLOSING_RANGE))
        raise SteepestError(f"{budget:,} evaluations are too few: give {searcher.settings.name} at least {least:,}.")
    objective = _Objective(f, vectorized)
    first = objective.repeat(searcher.x, 2)
    if is_modelled := isinstance(searcher, SurrogateSearch):  # A model averages noise without repeats.
        searcher.is_exact = not objective.noise
    best, record, rounds, confirm_from, attempt = searcher.x, first.max(initial=-math.inf), 1.0, 0, 1
    while (affordable := (budget - closing - objective.count) // searcher.population) > 0:
        points, repeats = (
            searcher.ask(),
            min(2 * round(rounds) if objective.noise and not is_modelled else 1, affordable),
        )
        measured = np.column_stack([objective(points) for _ in range(repeats)])
        values = measured[:, 0]
        if repeats > 1:
            values, rounds = (
                np.array([_mean(row[np.isfinite(row)])[0] for row in measured]),
                next_rounds(rounds, measured),
            )
        searcher.tell(values)
        objective.note_ties(measured[:, 0])
        if values.max() > record:
            best, record = points[values.argmax()], values.max()
        if values.max() >= goal and confirm_from <= objective.count <= budget - 2 * closing:
            found = _settle(
                objective, points[values.argmax()], values.max(), searcher.x, min(closing, 100), goal, attempt
            )
            if found.stopped == "target":
                return found
            attempt += 1
            confirm_from = objective.count + 10 * min(closing, 100)  # Lucky samples must not use up the budget.
    if record == -math.inf:
        raise SteepestError(f"f gave no finite value in {objective.count:,} evaluations. Try another x0 or sigma.")
    return _settle(objective, best, record, searcher.x, closing, goal, attempt)


class _Objective:
    """f on stacked points, counted, with −∞ for every value that is not finite."""

    def __init__(self, f: Callable[[Array], Any], vectorized: bool) -> None:
        self._f, self._vectorized, self.count = f, vectorized, 0
        self.noise = 0.0  # The widest gap yet between values at one point.
        self.coarse: bool | None = None  # Whether f takes few values, as a count does, so that noise too may repeat.

    def note_ties(self, generation: Array) -> None:
        if self.coarse is None:
            self.coarse = len(np.unique(generation)) < len(generation)

    def __call__(self, points: Array) -> Array:
        given = points.copy()  # f may overwrite its argument.
        returned = self._f(given) if self._vectorized else [self._f(point) for point in given]
        values = _numbers("What f returns", returned)
        if values.size != len(points):
            raise SteepestError(f"f must return one number for each point, not {values.size} for {len(points)}.")
        self.count += len(points)
        return np.where(np.isfinite(values), values, -math.inf).ravel()

    def repeat(self, x: Array, times: int, *earlier: float) -> Array:
        """The finite ones of `times` values at x."""
        values = self(np.repeat(x[None], times, axis=0))
        values = values[np.isfinite(values)]
        if len(values) and not is_flat(np, seen := np.append(values, earlier)):
            self.noise = max(self.noise, float(np.ptp(seen)))
        return values


def _settle(
    objective: _Objective, best: Array, record: float, centre: Array, allowance: int, goal: float, attempt: int
) -> Maximum:
    """Choose between the best sample and the search's centre, and measure the choice, in `allowance` evaluations."""
    limit, tries = objective.count + allowance, min(allowance // 4, _AGREEING)
    proof = allowance // 2 if objective.coarse and not objective.noise else tries
    if len(objective.repeat(best, proof, record)) == proof and not objective.noise:
        values = objective.repeat(centre, tries)
        better = len(values) == tries and values.min() > record
        if not objective.noise:
            x, value = (centre, values[0]) if better else (best, record)
            return Maximum(x, float(value), 0.0, objective.count, "target" if value >= goal else "budget")
    # The record was partly luck, so the centre stands unless the sample is clearly better afresh.
    tries = (limit - objective.count) // 3
    (sample, sample_error), (middle, middle_error) = (_mean(objective.repeat(x, tries)) for x in (best, centre))
    margin = np.nan_to_num(math.hypot(sample_error, middle_error))
    x, tries = best if sample > middle + margin else centre, limit - objective.count
    values = objective.repeat(x, tries)
    value, error = _mean(values)
    if len(values) > 1 and is_flat(np, values):  # By luck, if f is noisy: so few could well miss a rare outcome.
        error = 2 * objective.noise / len(values)
    met = value >= goal and len(values) == tries and value - _t_quantile(tries, attempt) * error >= goal
    value = value if len(values) else math.nan
    return Maximum(x, value, error, objective.count, "target" if met else "budget", 1 - len(values) / tries)


def _t_quantile(samples: int, attempt: int) -> float:
    """How many standard errors confirm a target. The attempts' risks, 1/2, 1/6, 1/12, ... of the whole, sum to it."""
    import scipy.special

    return -float(scipy.special.stdtrit(samples - 1, _RISK / (attempt * (attempt + 1))))


def _mean(values: Array) -> tuple[float, float]:
    """The mean and its standard error."""
    error = float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return float(values.mean()) if len(values) else -math.inf, error


def _limits(bounds: Bounds | None, x0: Array) -> tuple[Array, Array]:
    """Two rows of two can be (low, high) or a pair for each element. The reading that holds x0 is the one meant."""
    if bounds is None or hasattr(bounds, "lb"):
        readings: list[Any] = [(getattr(bounds, "lb", None), getattr(bounds, "ub", None))]
    else:
        rows = list(bounds) if np.iterable(bounds) else []
        readings = [tuple(rows)] if len(rows) == 2 else []
        if len(rows) == x0.size and all(np.iterable(row) and len(list(row)) == 2 for row in rows):
            readings.append(tuple(np.array(side, object).reshape(x0.shape) for side in zip(*rows, strict=True)))
    boxes = []
    for low, high in readings:
        with contextlib.suppress(SteepestError):
            boxes.append(np.stack([_side(low, -np.inf, x0.shape), _side(high, np.inf, x0.shape)]))
    if not boxes:
        raise SteepestError(
            f"bounds must be the pair (low, high), each a number, None or an array that fits x0's shape {x0.shape}; "
            "or one such pair of numbers for each element."
        )
    holding = [box for box in boxes if ((box[0] <= x0) & (x0 <= box[1])).all()]
    if not holding:
        raise SteepestError("x0 must lie within the bounds.")
    # A list of tuples is how SciPy's pairs are written, so there x0 may just as well be the mistake.
    like_scipy = isinstance(bounds, list) and isinstance(bounds[0], tuple) and (boxes[-1][0] < boxes[-1][1]).all()
    if not np.array_equal(holding[0], (boxes if like_scipy else holding)[-1]):
        sides, pairs = (f"scipy.optimize.Bounds({low.tolist()}, {high.tolist()})" for low, high in boxes)
        raise SteepestError(
            f"These bounds can be read in two ways. For a (low, high) pair for each element, give bounds={pairs}. "
            f"For the lower bounds and then the upper ones, give bounds={sides}."
        )
    return holding[0][0], holding[0][1]


def _side(given: Any, infinity: float, shape: tuple[int, ...]) -> Array:
    values = np.array(given, object)
    return _numbers("A bound", np.where(np.equal(values, np.array(None)), infinity, values).tolist(), shape)


def _numbers(name: str, value: Any, shape: tuple[int, ...] | None = None) -> Array:
    try:
        array = np.asarray(value).astype(float, casting="same_kind")
        return array if shape is None else np.broadcast_to(array, shape)
    except (TypeError, ValueError) as error:
        fitting = "" if shape is None else f" that fit x0's shape {shape}"
        raise SteepestError(f"{name} must be real numbers{fitting}.") from error
