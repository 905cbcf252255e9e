"""Driving nominal control: roll out the current gain with noise on its inputs, then fit again."""

import math
from collections.abc import Mapping

import numpy as np

from steepest.core import seeds, trees
from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.methods.model_based import nominal
from steepest.methods.registry import Nominal
from steepest.policy import distributions
from steepest.policy.actors.network import Network
from steepest.policy.policy import Policy
from steepest.policy.shapes import Linear
from steepest.rollouts import Rollouts
from steepest.tasks.linear.system import LinearSystem
from steepest.tasks.policies import as_policy, network_for
from steepest.training.driver import Candidate, Driver, Report
from steepest.training.start import Start

_GROWTH = 0.1  # A fit changes little until its data have grown by about this share.
_MAX_NUMBERS = 2_000_000  # In a batch that has grown so.


class NominalDriver(Driver):
    """Of the system it reads Q and R, and never A or B."""

    def __init__(self, settings: Nominal, start: Start, rollouts: Rollouts, seed: int) -> None:
        system, actor = rollouts.task, start.actor
        if not isinstance(system, LinearSystem):
            raise SteepestError(
                f"nominal needs a linear system with a quadratic cost, and {system.label} is not one. "
                "For a Plant, steepest.linearize(plant, state, action).lqr() gives the model-based design."
            )
        if not isinstance(actor, Network) or not actor.is_linear or actor.history > 1 or actor.bias:
            raise SteepestError(f"nominal gives a gain for u = -Kx, so it cannot train this policy ({actor}).")
        self.description = f"{settings.name} ({actor})"
        self._settings, self._system, self._rollouts, self._seed = settings, system, rollouts, seed
        self._network = network_for(Linear(), system)
        self._states, self._inputs = system.observations.size, system.actions.size
        self._least = settings.episodes or math.ceil(2 * (self._states + self._inputs) / system.horizon)
        self._gain = Policy(actor, start.weights).gain()[0]
        self._evidence = nominal.no_evidence(self._states, self._inputs)
        self._excitation = np.full(self._inputs, settings.excitation or 1.0)
        self._played = 0

    @property
    def cost(self) -> int:
        return self._least * self._system.horizon

    def advance(self, remaining: int, progress: float) -> Report:
        system, count = self._system, self._batch_size(remaining)
        rng = seeds.generator(self._seed, seeds.Purpose.TRAIN, self._played)
        weights = self.candidate().weights._replace(spread=self._excitation.astype(np.float32))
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
        if self._settings.excitation is None:
            self._excitation = nominal.excitation(model, *system.natural_scales())
        info = {"method": self._settings.name, "stabilisable": gain is not None}
        return Report.of(episodes, float(episodes.returns.mean()), info)

    def candidate(self) -> Candidate:
        return Candidate(self._settings.name, self._network, as_policy(self._gain, self._system).weights)

    def snapshot(self) -> dict[str, Array]:
        return trees.flatten(self._state)

    def restore(self, saved: Mapping[str, Array]) -> bool:
        self._gain, evidence, self._excitation, played = trees.refill(self._state, saved)
        self._evidence, self._played = evidence._replace(rows=int(evidence.rows)), int(played)
        return True

    @property
    def _state(self) -> tuple[Array, nominal.Evidence, Array, int]:
        return self._gain, self._evidence, self._excitation, self._played

    def _batch_size(self, remaining: int) -> int:
        if self._settings.episodes:
            return self._least
        horizon = self._system.horizon
        room = _MAX_NUMBERS // (horizon * (self._states + self._inputs))
        return max(self._least, min(int(_GROWTH * self._played), room, remaining // horizon))
