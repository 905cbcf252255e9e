"""The policy under study, and the two ways of exploring around it."""

import dataclasses
from typing import Any

import numpy as np

from steepest.analysis.gradients.sampling import Meter
from steepest.core import seeds
from steepest.core.batch import Episodes
from steepest.core.trees import Array
from steepest.policy import distributions
from steepest.policy.actors.controller import ControllerActor
from steepest.policy.actors.network import Network, Weights
from steepest.rollouts import Rollouts

NOISY = "noisy-action return"
SMOOTHED = "smoothed return"
PLAIN = "return"

MEANINGS = {
    NOISY: "the expected return with exploration noise on the actions",
    SMOOTHED: "the expected return over Gaussian perturbations of the parameters",
    PLAIN: "the expected return of the policy as it is delivered, with no exploration",
}


@dataclasses.dataclass(frozen=True)
class Subject:
    """Gradients are with respect to `weights.params`; a Controller's are in units of its `scale`."""

    rollouts: Rollouts
    actor: Network | ControllerActor
    weights: Weights  # Its spread is the noise on actions.
    sigma: float  # The noise on parameters.
    limit: int  # Of an episode's steps.
    meter: Meter = dataclasses.field(default_factory=Meter)

    @property
    def size(self) -> int:
        return len(self.weights.params)

    @property
    def recorded_numbers(self) -> int:
        """That a recorded episode may hold."""
        return self.rollouts.task.horizon * (len(self.weights.gain) + self.actor.actions.outputs)

    def play_noisy(self, rng: np.random.Generator, count: int, **options: Any) -> Episodes:
        noise = distributions.unit_noise(rng, self.actor.actions, self.limit, count)
        return self._play(self.weights, seeds.draw(rng, count), noise=noise, **options)

    def play_perturbed(self, z: Array, scenarios: Array) -> Episodes:
        """An episode for each row of `z`, which is in units of sigma."""
        params = self.weights.params + self.sigma * z
        if isinstance(self.actor, ControllerActor):
            controller = self.actor.controller
            params = np.clip(self.weights.params + self.sigma * controller.scale * z, controller.low, controller.high)
        return self._play(self.weights._replace(params=params.astype(self.weights.params.dtype)), scenarios)

    def _play(self, weights: Weights, scenarios: Array, **options: Any) -> Episodes:
        played = self.rollouts.play(self.actor, weights, scenarios, seeds.Purpose.STUDY, limit=self.limit, **options)
        return self.meter.count(played)
