"""The searches, on any function of a vector: `maximize`, and `search` for ask and tell."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from steepest.core.errors import SteepestError, checked_seed, finite_number, whole_number
from steepest.core.trees import Array
from steepest.estimators.score import is_flat
from steepest.methods import search as searches
from steepest.methods.declare import Method
from steepest.methods.registry import METHODS, settings_for
from steepest.methods.search.noise import next_rounds
from steepest.methods.search.settings import SearchMethod

Bounds: TypeAlias = tuple[Any, Any]

_CLOSING_SHARE = 0.04  # Of the evaluations, kept back to choose the answer and to measure it.
_CLOSING_RANGE = (4, 1000)
_AGREEING = 8  # This many equal values at a point show that f has no noise there.


@dataclasses.dataclass(frozen=True)
class Maximum:
    """What `maximize` found.

    Attributes:
        value: f(x). For a noisy f, the mean of evaluations that played no part in choosing x.
        error: The standard error of that mean; 0 when f repeats itself.
        evaluations: The points at which f was called, repeats included.
        stopped: Why it ended: "budget" or "target".
    """

    x: Array
    value: float
    error: float
    evaluations: int
    stopped: str


def search(
    x0: Any, sigma: Any = 1.0, method: str | Method = "cma", seed: int = 0, *, bounds: Bounds | None = None
) -> searches.Search[Any]:
    """A search to drive yourself: `ask()` for points, `tell(values)`, and read its recommendation from `x`.

    Args:
        x0: Where to start: an array of any shape.
        sigma: The size of a first step, for all elements or for each. An element with 0 stays fixed.
        method: "cma", "es", "ars", "fd", "ga" or "uniform"; or settings such as `CMA(population=50)`.
        bounds: (low, high), each a number, an array or None. No point outside them is ever asked for.
    """
    settings = settings_for(method)
    if not isinstance(settings, SearchMethod):
        names = ", ".join(name for name, kind in METHODS.items() if issubclass(kind, SearchMethod))
        raise SteepestError(f"{settings.name} needs a task to train on. For a plain function choose from: {names}.")
    for name in ("sigma", "episodes", "survival_bonus"):
        if getattr(settings, name) is not None:
            raise SteepestError(f"The setting {name} is for training policies. Here sigma is an argument of its own.")
    x0 = np.atleast_1d(_numbers("x0", x0))
    if not (x0.size and np.isfinite(x0).all()):
        raise SteepestError("x0 must hold at least one number, and only finite ones.")
    sigma = _numbers("sigma", sigma, x0.shape)
    if not (np.isfinite(sigma).all() and sigma.min() >= 0 and sigma.max() > 0):
        raise SteepestError("sigma must be finite and positive; 0 is allowed for some elements, to hold them fixed.")
    return searches.create(settings, x0, sigma, *_limits(bounds, x0), checked_seed(seed))


def maximize(
    f: Callable[[Array], Any],
    x0: Any,
    sigma: Any = 1.0,
    method: str | Method = "cma",
    evaluations: float = 10_000,
    seed: int = 0,
    *,
    bounds: Bounds | None = None,
    vectorized: bool = False,
    target: float | None = None,
) -> Maximum:
    """Maximise `f(x)`, which may be noisy. NaN and infinite values count as worse than any other.

    Args:
        evaluations: The most points at which f is called.
        vectorized: f takes points stacked along a first axis, and returns a value for each.
        target: Stop once repeated evaluations confirm this value.

    The other arguments are those of `search`.
    """
    if not callable(f):
        raise SteepestError(f"f must be a function, not {type(f).__name__}.")
    searcher, budget = search(x0, sigma, method, seed, bounds=bounds), whole_number("evaluations", evaluations)
    goal = math.inf if target is None else finite_number("target", target)
    closing = int(np.clip(_CLOSING_SHARE * budget, *_CLOSING_RANGE))
    if 2 + searcher.population + closing > budget:
        least = 2 + searcher.population + int(np.clip(searcher.population / 20, *_CLOSING_RANGE))
        raise SteepestError(f"{budget:,} evaluations are too few: give {searcher.settings.name} at least {least:,}.")
    objective = _Objective(f, vectorized)
    first = objective.repeat(searcher.x, 2)
    noisy = len(first) == 2 and not is_flat(np, first)
    best, record, rounds, confirm_from = searcher.x, first.max(initial=-math.inf), 1.0, 0
    while (affordable := (budget - closing - objective.count) // searcher.population) > 0:
        points, repeats = searcher.ask(), min(2 * round(rounds) if noisy else 1, affordable)
        measured = np.column_stack([objective(points) for _ in range(repeats)])
        values = measured[:, 0]
        if repeats > 1:
            values, rounds = (
                np.array([_mean(row[np.isfinite(row)])[0] for row in measured]),
                next_rounds(rounds, measured),
            )
        searcher.tell(values)
        if values.max() > record:
            best, record = points[values.argmax()], values.max()
        if values.max() >= goal and confirm_from <= objective.count <= budget - 2 * closing:
            found = _settle(objective, points[values.argmax()], values.max(), searcher.x, min(closing, 100))
            if found.value - 2 * found.error >= goal:
                return dataclasses.replace(found, stopped="target")
            confirm_from = objective.count + 10 * min(closing, 100)  # Lucky samples must not use up the budget.
    if record == -math.inf:
        raise SteepestError(f"f gave no finite value in {objective.count:,} evaluations. Try another x0 or sigma.")
    found = _settle(objective, best, record, searcher.x, closing)
    return dataclasses.replace(found, stopped="target") if found.value - 2 * found.error >= goal else found


class _Objective:
    """f on stacked points, counted, with −∞ for every value that is not finite."""

    def __init__(self, f: Callable[[Array], Any], vectorized: bool) -> None:
        self._f, self._vectorized, self.count = f, vectorized, 0

    def __call__(self, points: Array) -> Array:
        given = points.copy()  # f may overwrite its argument.
        returned = self._f(given) if self._vectorized else [self._f(point) for point in given]
        values = _numbers("What f returns", returned)
        if values.size != len(points):
            raise SteepestError(f"f must return one number for each point, not {values.size} for {len(points)}.")
        self.count += len(points)
        return np.where(np.isfinite(values), values, -math.inf).ravel()

    def repeat(self, x: Array, times: int) -> Array:
        """The finite ones of `times` values at x."""
        values = self(np.repeat(x[None], times, axis=0))
        return values[np.isfinite(values)]


def _settle(objective: _Objective, best: Array, record: float, centre: Array, allowance: int) -> Maximum:
    """Choose between the best sample and the search's centre, and measure the choice, in `allowance` evaluations."""
    limit, tries = objective.count + allowance, min(allowance // 4, _AGREEING)
    again = objective.repeat(best, tries)
    if len(again) == tries and is_flat(np, np.append(again, record)):
        values = objective.repeat(centre, tries)
        better = len(values) == tries and values.min() > record and is_flat(np, values)
        x, value = (centre, values[0]) if better else (best, record)
        return Maximum(x, float(value), 0.0, objective.count, "budget")
    # The record was partly luck, so the centre stands unless the sample is clearly better afresh.
    tries = (limit - objective.count) // 3
    (sample, sample_error), (middle, middle_error) = (_mean(objective.repeat(x, tries)) for x in (best, centre))
    margin = np.nan_to_num(math.hypot(sample_error, middle_error))
    x = best if sample > middle + margin else centre
    value, error = _mean(objective.repeat(x, limit - objective.count))
    return Maximum(x, value if value > -math.inf else math.nan, error, objective.count, "budget")


def _mean(values: Array) -> tuple[float, float]:
    """The mean and its standard error."""
    error = float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return float(values.mean()) if len(values) else -math.inf, error


def _limits(bounds: Bounds | None, x0: Array) -> tuple[Array, Array]:
    if bounds is not None and not (isinstance(bounds, tuple | list | np.ndarray) and len(bounds) == 2):
        raise SteepestError("bounds must be the pair (low, high), each a number, an array like x0, or None.")
    least, most = (None, None) if bounds is None else bounds
    low = _numbers("The lower bound", -np.inf if least is None else least, x0.shape)
    high = _numbers("The upper bound", np.inf if most is None else most, x0.shape)
    if not ((low <= x0) & (x0 <= high)).all():
        raise SteepestError("x0 must lie within the bounds, which are the pair (low, high).")
    return low, high


def _numbers(name: str, value: Any, shape: tuple[int, ...] | None = None) -> Array:
    try:
        array = np.asarray(value).astype(float, casting="same_kind")
        return array if shape is None else np.broadcast_to(array, shape)
    except (TypeError, ValueError) as error:
        fitting = "" if shape is None else f" that fit x0's shape {shape}"
        raise SteepestError(f"{name} must be real numbers{fitting}.") from error
