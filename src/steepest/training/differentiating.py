"""Driving back-propagation through time: one compiled pass forwards and back, then a step on the host."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from steepest.core import objective, seeds, trees
from steepest.core.trees import Array
from steepest.methods.first_order import bptt
from steepest.methods.first_order.settings import BPTT
from steepest.planning.start import Start
from steepest.policy import normaliser
from steepest.policy.actors.base import Weights
from steepest.rollouts import Rollouts
from steepest.rollouts.adjoint import Differentiated, differentiate
from steepest.rollouts.compiled import CompiledRollouts
from steepest.tasks.plant.probing import best_reward
from steepest.tasks.plant.smoothness import as_plant
from steepest.training.driver import Candidate, Driver, Report, check_endings

_MEASURED = 100  # Batches that the normaliser follows.
_GROWTH = 5.0  # Of a cost that runs away, from each fifth of an episode to the next.
_SHORTEST = 10
_SETTLED = 0.1  # What may be left, late in an episode, of the usual greatest shortfall from the best reward.


@dataclasses.dataclass
class Course:
    limit: int  # Of an episode's steps.
    to_measure: int
    settled: float = 0.0
    cleared: float = -math.inf


class GradientDriver(Driver):
    def __init__(self, settings: BPTT, start: Start, rollouts: Rollouts, seed: int) -> None:
        plant = as_plant(rollouts.task)
        self._compiled = CompiledRollouts(plant, rollouts.on_gpu)
        self._settings, self._start, self._rollouts, self._seed = settings, start, rollouts, seed
        self._state, self._moments = bptt.initial(start.weights.params), normaliser.empty(len(start.weights.gain))
        self._horizon = rollouts.task.horizon
        self._course = Course(self._horizon, _MEASURED * settings.normalise)
        self._levels = np.full(15, np.nan)  # Of recent batches. One wild episode would stay in a mean for long.

    @property
    def cost(self) -> int:
        return self._settings.least_steps(0, self._horizon)

    def advance(self, remaining: int, progress: float) -> Report:
        settings, actor, rollouts, course = self._settings, self._start.actor, self._rollouts, self._course
        done, weights, limit = int(self._state.updates), self._weights(self._state.params), course.limit
        rng = seeds.generator(self._seed, seeds.Purpose.TRAIN, done, 1)
        scenarios = seeds.draw(rng, settings.episodes)
        rollouts.charge(len(scenarios))
        found = differentiate(self._compiled, actor, weights, scenarios, limit, settings.leak)
        episodes = found.episodes
        course.cleared = check_endings(rollouts, actor, weights, scenarios, episodes, course.cleared)
        # A random step gets off a plateau, or a point without a derivative, such as the length of a speed of zero.
        gradients = found.gradients if found.gradients.any() else rng.standard_normal(found.gradients.shape)
        is_unscaled = course.to_measure == _MEASURED  # The gradient is then for inputs of unknown size.
        self._state = bptt.update(settings, self._state, gradients * (not is_unscaled), *actor.search_box)
        self._adapt(found, is_unscaled)
        charged = objective.with_failures_charged(episodes.returns / episodes.lengths, self._horizon, episodes.failed)
        level: Array = np.where(episodes.failed | episodes.cut, np.minimum(episodes.returns, charged), episodes.returns)
        self._levels[done % len(self._levels)] = level.mean()
        course.settled += float(self._have_settled(found).mean() - course.settled) / 5
        return Report.of(episodes, float(np.nanmedian(self._levels)))._replace(settled=course.settled)

    def _adapt(self, found: Differentiated, is_unscaled: bool) -> None:
        """Where costs run away, the last steps hide all else. So episodes are cut short until that stops, and
        the inputs' scale is taken once, from the shortest."""
        course, inputs, (middle, later, last) = self._course, found.episodes.inputs, -found.fifths[2:]
        explodes = (last > _GROWTH * later) & (later > _GROWTH * middle) & (middle > 0)
        runs_away = explodes.sum() + len(found.episodes.faults) > len(explodes) / 2 and course.limit > _SHORTEST
        if inputs and course.to_measure and not runs_away:
            inputs = inputs if explodes.all() else inputs._replace(count=inputs.count * ~explodes)
            self._moments = normaliser.merge(np, self._moments, normaliser.pool(np, inputs))
            course.to_measure = (course.to_measure - 1) * (course.limit == self._horizon)
        shorter = _SHORTEST if is_unscaled else max(course.limit // 2, _SHORTEST)
        course.limit = min(shorter if runs_away else course.limit * 9 // 8, self._horizon)

    def _have_settled(self, found: Differentiated) -> Array:
        best = best_reward(self._compiled.task)
        is_whole = (found.episodes.lengths == self._horizon) & ~found.episodes.failed
        return is_whole & (best - found.fifths[-1] < _SETTLED * (best - found.least.mean()))

    def adopt(self, weights: Weights) -> None:
        self._start, self._state = self._start._replace(weights=weights), bptt.initial(weights.params)
        self._course, self._levels = Course(self._horizon, 0), np.full_like(self._levels, np.nan)

    def candidates(self) -> list[Candidate]:
        points = (self._state.average, self._state.params)
        return [Candidate(self._settings.name, self._start.actor, self._weights(point)) for point in points]

    def snapshot(self) -> dict[str, Array]:
        state = {"adam": self._state, "moments": self._moments, "course": vars(self._course), "levels": self._levels}
        return trees.flatten({"state": state, "delivered": self._weights(self._state.average)})

    def restore(self, saved: Mapping[str, Array]) -> bool:
        if not self._settings.normalise:  # Its inputs' scale may have been adopted.
            self._start = self._start._replace(weights=Weights(**trees.branch(saved, "delivered")))
        self._state = trees.refill(self._state, trees.branch(saved, "state.adam"))
        self._moments = trees.refill(self._moments, trees.branch(saved, "state.moments"))
        self._course = Course(**{k: np.asarray(v).item() for k, v in trees.branch(saved, "state.course").items()})
        self._levels = saved["state.levels"].copy()
        return True

    def _weights(self, params: Array) -> Weights:
        weights = self._start.weights._replace(params=params.astype(self._start.weights.params.dtype))
        return normaliser.applied(np, weights, self._moments) if self._settings.normalise else weights
