"""Ask and tell: what every search shares."""

import abc
from typing import Any, Generic, TypeVar

import numpy as np

from steepest.core import seeds
from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.estimators.score import is_flat
from steepest.methods.search.settings import MAX_GENERATION_NUMBERS, SearchMethod

Settings = TypeVar("Settings", bound=SearchMethod)

_LARGEST = 1e140  # Of a value, so that a generation's variance is finite.


class Search(abc.ABC, Generic[Settings]):
    """`ask()` for a generation of points, one in each row; `tell(values)` their values, higher being better.

    A method works on z, where x = x0 + sigma z, so it starts at the origin with unit spread. Points beyond
    the bounds are mirrored back in. `state` holds everything that changes, as arrays.
    """

    state: Any
    size: int

    def __init__(self, settings: Settings, x0: Array, sigma: Array, low: Array, high: Array, seed: int) -> None:
        self.settings, self.size, self.generation = settings, x0.size, 0
        self.x0, self._shape, self._seed = x0.ravel(), x0.shape, seed
        self.sigma, self._low, self._high = (np.broadcast_to(part, x0.shape).ravel() for part in (sigma, low, high))
        self.population = settings.candidates(self.size)
        self._asked: Array | None = None
        if self.population * self.size > MAX_GENERATION_NUMBERS:
            raise SteepestError(
                f"{settings.name} would hold {self.population:,} candidates of {self.size:,} parameters; the "
                f"limit is {MAX_GENERATION_NUMBERS:,} numbers. Use a smaller population or policy."
            )
        self.state = self.initial()

    @abc.abstractmethod
    def initial(self) -> Any:
        """The first state: a named tuple of arrays, with the recommended z as `mean`."""

    @abc.abstractmethod
    def propose(self, rng: np.random.Generator) -> Array: ...

    @abc.abstractmethod
    def learn(self, z: Array, values: Array) -> Any:
        """The next state. The values are finite, and not all equal."""

    @property
    def x(self) -> Array:
        """The point that the search recommends now: its centre or, where it only selects, its leader."""
        return self._place(self.state.mean).reshape(self._shape)

    def ask(self) -> Array:
        self._asked = self.propose(seeds.generator(self._seed, seeds.Purpose.SEARCH, self.generation))
        return self._place(self._asked).reshape(-1, *self._shape)

    def tell(self, values: Any) -> None:
        """NaN and infinite values count as worse than any other."""
        finite = np.isfinite(values := self._checked(values))
        if finite.any() and not finite.all():
            worst = values[finite].min()
            values[~finite] = worst - (np.ptp(values[finite]) or abs(worst) or 1.0)
        if finite.any() and (len(values) == 1 or not is_flat(np, values)):
            self.state = self.learn(self._asked, values)
        self.generation, self._asked = self.generation + 1, None

    def _checked(self, values: Any) -> Array:
        if self._asked is None:
            raise SteepestError("Call ask() before each tell().")
        values = np.array(values, float)
        if values.shape not in ((self.population,), (self.population, 1)):
            raise SteepestError(f"tell() needs {self.population} values, one for each point, not shape {values.shape}.")
        return np.where(np.isfinite(values), values.clip(-_LARGEST, _LARGEST), np.nan).ravel()

    def z_bounds(self) -> tuple[Array, Array]:
        sigma = np.where(self.sigma > 0, self.sigma, 1.0)
        return (self._low - self.x0) / sigma, (self._high - self.x0) / sigma

    def _place(self, z: Array) -> Array:
        x = self.x0 + self.sigma * z
        if not ((x < self._low) | (x > self._high)).any():
            return x
        span = self._high - self._low
        period = np.where(span > 0, 2 * span, np.inf)
        below, above = np.maximum(self._low - x, 0) % period, np.maximum(x - self._high, 0) % period
        x = np.clip(x, self._low, self._high) + np.minimum(below, period - below) - np.minimum(above, period - above)
        return np.clip(x, self._low, self._high)
