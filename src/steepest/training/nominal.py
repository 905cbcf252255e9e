"""Driving nominal control: roll out the current gain with noise on its inputs, then fit again."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from steepest.core import seeds, trees
from steepest.core.trees import Array
from steepest.methods.model_based import nominal
from steepest.methods.model_based.settings import Nominal
from steepest.planning.start import Start
from steepest.policy import distributions
from steepest.policy.shapes import Linear
from steepest.rollouts import Rollouts
from steepest.tasks.policies import as_policy, network_for
from steepest.training.driver import Candidate, Driver, Report

_MAX_NUMBERS = 2_000_000  # In a batch that has grown.


def drive(settings: Nominal, start: Start, rollouts: Rollouts, seed: int) -> Driver:
    if start.actor.is_gain:
        return NominalDriver(settings, start, rollouts, seed)
    from steepest.training.lqg import LQGDriver

    return LQGDriver(settings, start, rollouts, seed)


class NominalDriver(Driver):
    """Of the system it reads Q and R, and never A or B."""

    def __init__(self, settings: Nominal, start: Start, rollouts: Rollouts, seed: int) -> None:
        system: Any = rollouts.task
        self._settings, self._system, self._rollouts, self._seed = settings, system, rollouts, seed
        self._network = network_for(Linear(), system)
        self._states, self._inputs = system.observations.size, system.actions.size
        self._gain = start.actor.gain(start.weights)[0]
        self._evidence = nominal.no_evidence(self._states, self._inputs)
        self._excitation = np.full(self._inputs, settings.excitation)
        self._played = 0

    @property
    def cost(self) -> int:
        return self._settings.least_steps(0, self._system.horizon)

    def advance(self, remaining: int, progress: float) -> Report:
        system, count = self._system, self._batch_size(remaining)
        rng = seeds.generator(self._seed, seeds.Purpose.TRAIN, self._played)
        weights = self.candidates()[0].weights._replace(spread=self._excitation.astype(np.float32))
        noise = distributions.unit_noise(rng, system.actions, system.horizon, count)
        episodes = self._rollouts.play(
            self._network, weights, seeds.draw(rng, count), seeds.Purpose.TRAIN, noise=noise, record=True
        )
        batch = episodes.trajectories
        assert batch is not None
        # A diverged state is held at a ceiling, where the dynamics are no longer linear.
        usable = batch.valid & ~batch.failed & ~system.has_diverged(batch.next_observation)
        actions = self._network.legal(np, batch.action[usable])
        self._evidence = nominal.observe(
            self._evidence, batch.observation[usable], actions, batch.next_observation[usable]
        )
        self._played += count
        model = nominal.fit(self._evidence, self._states)
        gain = nominal.gain(model, system.Q, system.R)
        self._gain = self._gain if gain is None else gain
        if self._settings.match_noise:
            self._excitation = nominal.excitation(model, *system.natural_scales())
        return Report.of(episodes, float(episodes.returns.mean()), stabilisable=gain is not None)

    def candidates(self) -> list[Candidate]:
        return [Candidate(self._settings.name, self._network, as_policy(self._gain, self._system).weights)]

    def snapshot(self) -> dict[str, Array]:
        return trees.flatten(self._state) | trees.flatten({"delivered": self.candidates()[0].weights})

    def restore(self, saved: Mapping[str, Array]) -> bool:
        self._gain, evidence, self._excitation, played = trees.refill(self._state, saved)
        self._evidence, self._played = evidence._replace(rows=int(evidence.rows)), int(played)
        return True

    @property
    def _state(self) -> tuple[Array, nominal.Evidence, Array, int]:
        return self._gain, self._evidence, self._excitation, self._played

    def _batch_size(self, remaining: int) -> int:
        horizon = self._system.horizon
        room = _MAX_NUMBERS // (horizon * (self._states + self._inputs))
        return max(self._settings.episodes, min(int(self._settings.growth * self._played), room, remaining // horizon))
