"""Bayesian optimisation in a trust region: a Gaussian process of the values so far chooses each next point.

A value is f(z) + g_s(z) + noise, where g_s belongs to the scenario s that it was measured on. The likelihood decides
how large each part is, so the same search serves exact functions, common scenarios and plain noise.

SciPy's COBYQA does as well on an exact function, but takes every value as exact: with scenarios that differ it can only
tune to a few fixed ones. The libraries for Bayesian optimisation have no such g_s, or bring PyTorch with them.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from steepest.core import seeds
from steepest.core.trees import Array
from steepest.methods.search.base import Search
from steepest.methods.search.settings import Surrogate

_REMEMBERED = 150  # The nearest points, since a fit costs their number cubed.
_LEAST_RADIUS, _GROWTH, _DECAY = 0.5, 1.4, 0.93
_NOISY_RADIUS = 2.5  # Points that lie close together differ by noise alone.
_MIRRORED = 6  # With more parameters, new directions are worth more than mirrored ones.
_CLEAR = 1e-3  # Of the values' variance: less noise than this is none.
_WARINESS = 0.3  # Standard deviations of the model that count against a recommendation.
_CAUTION = 2.0  # Standard deviations over scenarios by which a bound must hold.


class State(NamedTuple):
    mean: Array
    radius: Array
    points: Array
    rows: Array  # For each point: its scenario, how badly it failed, its value, and its excess over each bound.
    logs: Array  # For each process: the logarithms of its length scales and of its four variances.


class Process:
    """f is a bowl plus a Matérn 5/2 process. The variances: of that, a scenario's offset, the rest of g_s, noise."""

    def __init__(self, points: Array, scenarios: Array, values: Array, logs: Array, steps: int) -> None:
        from scipy import linalg, optimize

        self._points, self._level, self._unit = points, values.mean(), values.std() or 1.0
        y, size = (values - self._level) / self._unit, points.shape[1]
        squares, same = (points[:, None] - points) ** 2, scenarios[:, None] == scenarios
        usual = np.append(np.full(size, math.log(2 * points.std(axis=0).mean() * math.sqrt(size))), [0, -3, -4, -6])
        weight = np.append(np.full(size, 4.0), [0.2, 0.05, 0.05, 0.05])  # Of a normal prior about `usual`.
        self._middle, self._reach = points.mean(axis=0), np.linalg.norm(points.std(axis=0))
        self._terms = self._bowl(points)
        trend = self._terms @ self._terms.T

        def surprise(logs: Array) -> tuple[float, Array]:
            inverse_squares, (own, offset, varied, noise) = np.exp(-2 * logs[:size]), np.exp(logs[size:])
            near, slope = _matern(squares @ inverse_squares)
            parts = own * near, offset * same, varied * same * near, noise * np.eye(len(y))
            root = np.linalg.cholesky(sum(parts) + trend)
            self._whiten = linalg.solve_triangular(root, np.eye(len(y)), lower=True, check_finite=False)
            inverse = self._whiten.T @ self._whiten
            self._alpha = inverse @ y
            pull, away = inverse - np.outer(self._alpha, self._alpha), logs - usual
            by_length = np.tensordot(pull * slope * (own + varied * same), squares) * inverse_squares
            gradient = np.append(by_length, [np.vdot(pull, part) for part in parts]) / 2
            return y @ self._alpha / 2 + np.log(root.diagonal()).sum() + weight @ away**2 / 2, gradient + weight * away

        box = np.column_stack([usual - np.append([5] * size, [4, 10, 10, 8]), usual + np.append([5] * size, [7] * 4)])
        logs = np.where(np.isnan(logs), usual, logs).clip(*box.T)
        if steps:
            logs = optimize.minimize(surprise, logs, jac=True, bounds=box, options={"maxfun": steps}).x
        surprise(logs)
        self.logs, self.lengths = logs, np.exp(logs[:size])
        self.scatter = self._unit * math.sqrt(np.exp(logs[-3:]).sum())  # Of one value about f.

    def __call__(self, z: Array) -> tuple[Array, Array]:
        """The mean and the standard deviation of f."""
        from scipy.spatial.distance import cdist

        own = np.exp(self.logs[-4])
        near = own * _matern(cdist(z / self.lengths, self._points / self.lengths, "sqeuclidean"))[0]
        terms = self._bowl(z)
        near, own = near + terms @ self._terms.T, own + (terms**2).sum(axis=1)
        variance = np.maximum(own - ((near @ self._whiten.T) ** 2).sum(axis=1), 0)
        return self._level + self._unit * (near @ self._alpha), self._unit * np.sqrt(variance)

    def _bowl(self, z: Array) -> Array:
        u = (z - self._middle) / self._reach
        return np.column_stack([np.ones(len(z)), u, (u * u).sum(axis=1)])


class SurrogateSearch(Search[Surrogate]):
    is_exact = False  # Set where a point is known to give the same value every time.
    weights: Array = 1.0  # Of each bound, where not all can be met.
    _fitted: tuple[State, list[Process]] | None = None

    def initial(self) -> State:
        return State(np.zeros(self.size), np.array(1.5), np.zeros((0, self.size)), np.zeros((0, 3)), np.zeros((0, 0)))

    def propose(self, rng: np.random.Generator) -> Array:
        state, (low, high) = self.state, self.z_bounds()
        free = (self.sigma > 0) & (low < high)
        if not len(state.points):
            return state.mean[None]
        if len(state.points) <= free.sum() + 1 or not np.ptp(np.nan_to_num(state.rows[:, 1:]), axis=0).any():
            reach = state.radius * max(len(state.points) / (2 * self.size + 2), 1)
            z = self._place(state.mean + reach * free * rng.standard_normal((1, self.size)) / self.size**0.25)
            return (z - self.x0) / np.where(free, self.sigma, 1.0)
        processes = self._processes()
        if self._is_clear(processes):
            return self._best(processes, self.settings.optimism, rng)[None]
        # Under noise, points on the region's edge show a slope and a curvature best.
        pair = seeds.generator(self._seed, seeds.Purpose.SEARCH, self.generation // (1 + (self.size <= _MIRRORED)), 3)
        step = free * pair.standard_normal(self.size) * (-1) ** self.generation
        step *= self._width(processes) * self.size**0.25 / np.linalg.norm(step)
        return (state.mean + step).clip(low, high)[None]

    def _is_clear(self, processes: list[Process]) -> bool:
        return self.is_exact or bool(np.exp(processes[0].logs[-2:]).sum() < _CLEAR)

    def _width(self, processes: list[Process]) -> Array:
        lengths = processes[0].lengths
        return self.state.radius * lengths / np.exp(np.log(lengths).mean())

    def _best(self, processes: list[Process], optimism: float, rng: np.random.Generator) -> Array:
        """Within the trust region: the least violation, and then the highest value."""
        (value, *bounds), state, (low, high) = processes, self.state, self.z_bounds()
        free = (self.sigma > 0) & (low < high)
        width = free * self._width(processes)
        best, count = state.mean, 100 + 20 * self.size
        for reach in (1.0, 0.5, 0.2, 0.05):  # Each round samples about the best of the last.
            steps = rng.standard_normal((count, self.size)) * reach * 10 ** rng.uniform(-1, 0, (count, 1))
            steps = (best - state.mean) / np.where(free, width, 1.0) + steps * free
            steps /= np.maximum(np.linalg.norm(steps, axis=1, keepdims=True) / self.size**0.25, 1)
            z = (state.mean + width * steps).clip(low, high)
            mean, spread = value(z)
            is_known = (z[:, None] == state.points).all(axis=2).any(axis=1) & self.is_exact
            best = z[np.lexsort((-mean - optimism * spread, self._violation(bounds, z), is_known))[0]]
        return best

    def learn(self, z: Array, values: Array) -> State:
        return self._with(z, np.array([self.generation, 0, *values]))

    def tell(self, values: Any) -> None:
        value = self._checked(values)[0]
        self.report(self.generation, float(not np.isfinite(value)), value)

    def report(self, scenario: int, failure: float, value: float, excess: Array = ()) -> None:
        """In place of `tell`. `failure` is 0, or the greater the worse; `excess` is above 0 for a broken bound."""
        self.state = self._with(self._asked, np.array([scenario, failure, value, *excess]))
        self.generation, self._asked = self.generation + 1, None

    def _with(self, z: Array, row: Array) -> State:
        old: State = self.state
        rows, points = np.vstack([old.rows.reshape(-1, len(row)), row]), np.vstack([old.points, z])
        logs = old.logs if old.logs.size else np.full((len(row) - 2, self.size + 4), np.nan)
        kept = np.sort(np.argsort(np.linalg.norm(points - old.mean, axis=1), kind="stable")[:_REMEMBERED])
        kept[-1] = len(points) - 1
        new = self.state = old._replace(points=points[kept], rows=rows[kept], logs=logs)
        if not np.ptp(new.points, axis=0).any():
            return new
        processes = self._processes(steps=12 * (self.generation % (1 + len(kept) // 20) == 0))
        if self.is_exact:
            keys = -np.nan_to_num(new.rows[:, 2]), self._weighed(new.rows[:, 3:])
        else:
            keys = -processes[0](new.points)[0], self._violation(processes[1:], new.points)
        best = np.lexsort((*keys, new.rows[:, 1]))[0]
        is_far = np.linalg.norm(z - old.mean) > 0.5 * old.radius
        change = _DECAY if best < len(kept) - 1 else _GROWTH if is_far else 1.0
        least = _LEAST_RADIUS if self._is_clear(processes) else min(_NOISY_RADIUS, old.radius * _GROWTH)
        radius = np.clip(old.radius * change, least, 1e6) if len(kept) > self.size + 2 else old.radius
        new = new._replace(mean=new.points[best], radius=radius, logs=np.array([each.logs for each in processes]))
        if not self.is_exact and len(kept) > 2 * self.size + 2:  # The best point tried is partly a lucky one.
            self.state = new
            rng = seeds.generator(self._seed, seeds.Purpose.SEARCH, self.generation, 2)
            new = new._replace(mean=self._best(processes, -_WARINESS, rng))
        self._fitted = new, processes
        return new

    def _processes(self, steps: int = 0) -> list[Process]:
        """Of the value, and then of each bound. Both are compressed far from where it matters, as costs explode."""
        state = self.state
        if self._fitted and self._fitted[0] is state:
            return self._fitted[1]
        scenarios, failure, values = state.rows[:, :3].T
        scores = np.zeros(len(values))
        if (sound := failure == 0).any():
            gaps = values[sound].max() - values[sound]
            scores[sound] = -np.log1p(gaps / (np.median(gaps) or gaps.max() or 1.0))
        scores = np.where(sound, scores, scores.min() - failure / 2)
        columns = [scores, *np.arcsinh(3 * state.rows[:, 3:].clip(-1, 30)).T]
        return [Process(state.points, scenarios, *each, steps) for each in zip(columns, state.logs, strict=True)]

    def _violation(self, bounds: list[Process], z: Array) -> Array:
        caution = 0.0 if self.is_exact else _CAUTION
        return self._weighed(np.reshape([each(z)[0] + caution * each.scatter for each in bounds], (-1, len(z))).T)

    def _weighed(self, excess: Array) -> Array:
        return (self.weights * np.arcsinh(np.maximum(excess, 0))).sum(axis=1)


def _matern(squares: Array) -> tuple[Array, Array]:
    """At these squared distances; and -2 times its derivative by them."""
    r = np.sqrt(5 * squares)
    decay = np.exp(-r)
    return (1 + r + r * r / 3) * decay, 5 / 3 * (1 + r) * decay
