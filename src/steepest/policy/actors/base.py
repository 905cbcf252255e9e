"""What rollouts run, and all that the layers above may ask of it."""

import abc
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from steepest.core.errors import SteepestError
from steepest.core.trees import Array, Namespace
from steepest.policy.spaces import Actions, Observations, Units


class Weights(NamedTuple):
    params: Array  # [size], or [members, size] for a population.
    centre: Array  # The normaliser: (inputs - centre) * gain.
    gain: Array
    spread: Array  # Multiplies each output's exploration noise.


class Actor(abc.ABC):
    """Actors are hashable, and work on rows, one for each simulation.

    `bind` prepares the weights, `blank` gives the memory at an episode's start, `inputs` joins memory and
    observation, and `act` returns the raw sample, the legal action and the next memory. The defaults describe
    the user's own code, of which nothing is known.
    """

    kind: ClassVar[str]  # Its key in a policy file's header.
    has_distribution: ClassVar[bool] = False  # Whether `act` takes noise, as the learners need.
    is_users: ClassVar[bool] = True  # The user's code picks the action: a row at a time, and perhaps not finite.
    stays_here: ClassVar[bool] = False  # A worker would lose its side effects and repeat its random draws.

    observations: Observations
    actions: Actions
    controller: Any = None  # The user's `Controller`.
    hidden: tuple[int, ...] = ()
    history: int = 1
    bias: bool = False
    products: bool = False
    action_units: Units | None = None  # Replaces those that the bounds would give.

    def bind(self, xp: Namespace, weights: Weights, rows: int = 1) -> Any:
        """What `act` takes. More `rows` promise that the same slots always act together, which can be quicker."""
        return weights.params

    @abc.abstractmethod
    def blank(self, xp: Namespace, count: int) -> Array: ...

    def inputs(self, xp: Namespace, observation: Array, memory: Array) -> Array:
        return observation

    @abc.abstractmethod
    def act(
        self, xp: Namespace, bound: Any, inputs: Array, memory: Array, noise: Array | None
    ) -> tuple[Array, Array, Array]: ...

    def legal(self, xp: Namespace, sample: Array) -> Array:
        """The action that a raw sample stands for."""
        return sample

    def shortcut(self, weights: Weights) -> Callable[[Any], Any] | None:
        """A quicker way than `act` from one observation to the task's own action."""
        return None

    def on(self, observations: Observations, actions: Actions, jit: bool) -> Self:
        """For an evaluation on a task with these spaces, which fit its own."""
        return self

    @property
    def size(self) -> int:
        """How many parameters it has."""
        return 0

    @property
    def input_size(self) -> int:
        return self.history * self.observations.size + (self.history - 1) * self.actions.size

    @property
    def width(self) -> int:
        """About the most numbers that a step holds at once for each episode."""
        return max(self.input_size, self.size)

    @property
    def fan_in(self) -> int:
        """The most parameters whose changes add up in one number."""
        return 1

    @property
    def search_box(self) -> tuple[Array, Array, Array]:
        """(scale, low, high): the size of a sensible change in each parameter, and its bounds."""
        return 1.0, -np.inf, np.inf

    @property
    def is_gain(self) -> bool:
        """Whether it has the form u = -Kx + b."""
        return False

    @property
    def traceable(self) -> bool:
        """Whether `act` may be compiled."""
        return not self.is_users

    @property
    def shares_memory(self) -> bool:
        """Whether its episodes must run one at a time."""
        return False

    @functools.cached_property
    def units(self) -> tuple[Array, Array, Array, Array]:
        """(offset, scale, low, high) of each element of the flat action, as rows. The offset is the resting action."""
        actions = self.actions
        parts = (*(self.action_units or actions.units()), actions.low, actions.high)
        for_indices = (0, 1, 0, np.inf)
        rows = [np.append(part, [rest] * len(actions.logits)) for part, rest in zip(parts, for_indices, strict=True)]
        offset, scale, low, high = np.array(rows, actions.dtype)[:, None]
        return offset, scale, low, high

    def named(self, params: Array) -> Any:
        """Flat parameters as the user sees them."""
        return params

    def gain(self, weights: Weights) -> tuple[Array, Array]:
        raise SteepestError("Only a linear policy with continuous actions has the form u = -Kx + b.")

    @property
    def weight_shapes(self) -> list[tuple[int, ...]]:
        return [(self.size,), (0,), (0,), (0,)]

    def to_json(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def from_json(cls, stored: Any, observations: Observations, actions: Actions, path: Path, controller: Any) -> Self:
        """From the file at `path`, and the code that the user gave to `load`, if any."""
        raise NotImplementedError
