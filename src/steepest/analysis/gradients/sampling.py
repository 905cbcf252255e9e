"""Spending a budget of steps on independent gradient estimates, in bounded memory."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from steepest.core import seeds
from steepest.core.trees import Array

_ROUND_NUMBERS = 4_000_000  # Held at once for the episodes that are played side by side.
_ROUND_EPISODES = 1024
_MIN_ROUNDS = 8  # What is left of the last round is wasted.


class Estimator(NamedTuple):
    name: str
    reference: str  # The objective whose gradient it is judged against.
    instead: str = ""  # What it is really the gradient of, if it is biased.
    scaled: bool = True  # False when only its direction has a meaning.
    divisible: bool = True  # False when it cannot work with less than a whole group.

    @property
    def unbiased(self) -> bool:
        return not self.instead

    @property
    def objective(self) -> str:
        return self.instead or self.reference


class Group(NamedTuple):
    """What a few episodes give: baselines and ranks compare episodes within a group, never across groups."""

    gradients: Array  # [estimators, parameters]
    steps: Array  # [estimators], or one number for all.
    returns: Array


class Sample(NamedTuple):
    """One estimator's groups, summed into K batches of a like number of steps."""

    sums: Array  # [K, parameters]
    squares: Array  # [K], of each group's squared length.
    groups: Array  # [K]
    steps: Array  # [K]

    @classmethod
    def of_rows(cls, rows: Array) -> "Sample":
        """Independent vectors that cost no steps. A single one stands for an exact value."""
        return cls(rows, np.vecdot(rows, rows), np.ones(len(rows)), np.zeros(len(rows)))

    @property
    def mean(self) -> Array:
        return self.sums.sum(0) / self.groups.sum()

    @property
    def group_steps(self) -> float:
        return float(self.steps.sum() / self.groups.sum())


class Sampler(NamedTuple):
    """Plays one kind of episode, and works out several estimators from the same ones."""

    estimators: Sequence[Estimator]
    episodes: int  # In a group.
    numbers: int  # That each episode holds in memory.
    draw: Callable[[np.random.Generator, int], Iterator[Group]]  # So many groups.


def side_by_side(numbers: int, wanted: float) -> int:
    """How many episodes to play at once, when each holds this many numbers."""
    return max(int(min(_ROUND_NUMBERS // numbers, _ROUND_EPISODES, wanted)), 1)


def gather(
    sampler: Sampler, steps: int, batches: int, length: float, seed: int, stream: int
) -> tuple[list[Sample], bool]:
    """Spend `steps` on up to `batches` batches. `length` is a guess at an episode's steps.

    Gives each estimator's sample, and whether no group held two different returns.
    """
    at_once = max(side_by_side(sampler.numbers, steps / length / _MIN_ROUNDS) // sampler.episodes, 1)
    rounds = (seeds.generator(seed, seeds.Purpose.STUDY, stream, index) for index in itertools.count())
    totals: dict[int, list[Array]] = {}
    spent, flat = 0.0, True
    for group in itertools.chain.from_iterable(sampler.draw(rng, at_once) for rng in rounds):
        gradients, batch = group.gradients.astype(float), int(spent * batches // steps)
        ones = np.ones(len(gradients))
        parts = [gradients, np.vecdot(gradients, gradients), ones, ones * group.steps]
        totals[batch] = [total + part for total, part in zip(totals.get(batch, [0.0] * 4), parts, strict=True)]
        spent, flat = spent + group.steps.mean(), flat and not np.ptp(group.returns)
        if spent >= steps:
            break
    fields = [np.stack(field, axis=1) for field in zip(*totals.values(), strict=True)]
    return [Sample._make(own) for own in zip(*fields, strict=True)], flat
