"""Driving a search: each generation is scored as one batch of episodes."""

from collections.abc import Mapping

import numpy as np

from steepest import seeds, trees
from steepest.errors import SteepestError
from steepest.methods import searches
from steepest.methods.search_settings import SearchMethod
from steepest.policy import normaliser
from steepest.policy.controller import ControllerActor
from steepest.policy.network import Weights
from steepest.rollouts import Rollouts
from steepest.tasks.base import Task
from steepest.training.driver import Candidate, Driver, EpisodeBudget, Report
from steepest.training.start import Start
from steepest.trees import Array


class SearchDriver(Driver):
    def __init__(self, settings: SearchMethod, start: Start, rollouts: Rollouts, seed: int) -> None:
        self._name, self._start, self._rollouts, self._seed = settings.name, start, rollouts, seed
        self.description = f"{settings.name} ({start.actor})"
        actor, sigma = start.actor, settings.sigma or default_sigma(start)
        low, high = -np.inf, np.inf
        if isinstance(actor, ControllerActor):
            if not actor.controller.start.size:
                raise SteepestError("This Controller has no parameters to tune.")
            sigma, low, high = sigma * actor.controller.scale, actor.controller.low, actor.controller.high
        self._search = searches.create(settings, start.weights.params.astype(float), sigma, low, high, seed)
        self._scenarios = settings.episodes or default_scenarios(rollouts.task)
        self._budget = EpisodeBudget(rollouts.task, self._search.population * self._scenarios)
        self._adapts = start.adapts and settings.normalise
        self._moments = normaliser.empty(len(start.weights.gain))

    @property
    def cost(self) -> int:
        return self._budget.cost

    def advance(self, remaining: int, progress: float) -> Report:
        search, scenarios = self._search, self._scenarios
        shared = seeds.draw(seeds.generator(self._seed, seeds.Purpose.SEARCH, search.generation, 1), scenarios)
        episodes = self._rollouts.play(
            self._start.actor,
            self._weights(np.repeat(search.ask(), scenarios, axis=0)),
            np.tile(shared, search.population),
            seeds.Purpose.SEARCH,
            limit=self._budget.limit(remaining),
            measure=self._adapts,
        )
        self._budget.note(episodes)
        search.tell(episodes.fitness().reshape(-1, scenarios).mean(axis=1))
        if episodes.inputs:
            self._moments = normaliser.merge(np, self._moments, normaliser.pool(np, episodes.inputs))
        means = episodes.returns.reshape(-1, scenarios).mean(axis=1)
        return Report.of(episodes, float(np.quantile(means, 0.75)), {"method": self._name})

    def candidate(self) -> Candidate:
        return Candidate(self._name, self._start.actor, self._weights(self._search.x))

    def snapshot(self) -> dict[str, Array]:
        return trees.flatten((self._search.state, self._search.generation, self._moments, self._budget.longest))

    def restore(self, saved: Mapping[str, Array]) -> bool:
        self._search.state, generation, self._moments, longest = trees.refill(
            (self._search.state, 0, self._moments, 0), saved
        )
        self._search.generation, self._budget.longest = int(generation), int(longest)
        return True

    def _weights(self, params: Array) -> Weights:
        weights = self._start.weights._replace(params=params.astype(self._start.weights.params.dtype))
        if self._adapts:
            return weights._replace(centre=self._moments.mean, gain=normaliser.gain(np, self._moments))
        return weights


def default_sigma(start: Start) -> float:
    """A perturbation that moves each output by a like amount, however many inputs there are."""
    if isinstance(start.actor, ControllerActor):
        return 0.3
    widest = max(rows for rows, _ in start.actor.shapes)
    return float(0.3 / np.sqrt(widest))


def default_scenarios(task: Task) -> int:
    """A short episode says little about a candidate, and a task that can fail needs its hard cases met."""
    return int(np.clip(400 // task.horizon, 4 if task.termination == "failure" else 1, 8))
