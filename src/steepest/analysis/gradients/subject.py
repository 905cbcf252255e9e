"""The policy under study, and the two ways of exploring around it."""

import dataclasses
from typing import Any

import numpy as np

from steepest.core import seeds
from steepest.core.batch import Episodes
from steepest.core.trees import Array
from steepest.policy import distributions
from steepest.policy.actors.base import Actor, Weights
from steepest.rollouts import Rollouts

NOISY = "noisy-action return"
SMOOTHED = "smoothed return"
PLAIN = "return"
PATHWISE = "return between jumps"


@dataclasses.dataclass
class Totals:
    """Of everything that a study simulates."""

    steps: int = 0
    episodes: int = 0
    failures: int = 0
    fault: str | None = None  # The first.

    def add(self, played: Episodes) -> Episodes:
        self.steps += played.steps
        self.episodes += len(played.lengths)
        self.failures += int(played.failed.sum())
        self.fault = self.fault or next(iter(played.faults), None)
        return played

    def notes(self) -> list[str]:
        note = (
            f"{self.failures:,} of {self.episodes:,} episodes failed. These are gradients of the raw return, "
            "without the penalty that training gives a failure."
        )
        return [note + (f" The first fault: {self.fault}." if self.fault else "")] if self.failures else []


@dataclasses.dataclass(frozen=True)
class Subject:
    """Gradients are with respect to `weights.params`; a Controller's are in units of its `scale`."""

    rollouts: Rollouts
    actor: Actor
    weights: Weights  # Its spread is the noise on actions.
    sigma: float  # The noise on parameters.
    limit: int  # Of an episode's steps.
    totals: Totals = dataclasses.field(default_factory=Totals)

    @property
    def size(self) -> int:
        return len(self.weights.params)

    def play_noisy(self, rng: np.random.Generator, count: int, **options: Any) -> Episodes:
        noise = distributions.unit_noise(rng, self.actor.actions, self.limit, count)
        return self._play(self.weights, seeds.draw(rng, count), noise=noise, **options)

    def play_perturbed(self, z: Array, scenarios: Array) -> Episodes:
        """An episode for each row of `z`, which is in units of sigma."""
        scale, low, high = self.actor.search_box
        params = np.clip(self.weights.params + self.sigma * scale * z, low, high)
        return self._play(self.weights._replace(params=params.astype(self.weights.params.dtype)), scenarios)

    def _play(self, weights: Weights, scenarios: Array, **options: Any) -> Episodes:
        played = self.rollouts.play(self.actor, weights, scenarios, seeds.Purpose.STUDY, limit=self.limit, **options)
        return self.totals.add(played)


def recorded_numbers(actor: Actor, horizon: int) -> int:
    """That a recorded episode may hold."""
    return horizon * (actor.input_size + actor.actions.outputs)
