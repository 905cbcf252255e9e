"""Driving nominal control on a Loop, whose model is known: LQG, with its two weights chosen on a shrinking grid."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from steepest.core import seeds, trees
from steepest.core.trees import Array
from steepest.methods.model_based.settings import Nominal
from steepest.planning.start import Start
from steepest.policy.actors.base import Weights
from steepest.rollouts import Rollouts
from steepest.tasks.loop import design
from steepest.training.driver import Candidate, Driver, Report

_GRID = np.array(list(itertools.product((0, -1, 1), repeat=2)))
_SPACINGS = 4 * 0.6 ** np.arange(9)  # In the logarithms of the weights.


class LQGDriver(Driver):
    def __init__(self, settings: Nominal, start: Start, rollouts: Rollouts, seed: int) -> None:
        loop: Any = rollouts.task
        self._settings, self._start, self._loop, self._round = settings, start, loop, 0
        self._centre = design.lqg_start(self._loop)
        # A few scenarios, and then one for each plant that those leave out.
        drawn = seeds.draw(seeds.generator(seed, seeds.Purpose.TRAIN), 300)
        plants = [self._loop.begin(np, np.array(each)).state["plant"] for each in drawn]
        self._scenarios = drawn[np.union1d(np.arange(8), np.unique(plants, return_index=True)[1])]

    @property
    def cost(self) -> int:
        return self._settings.least_steps(0, self._loop.horizon)

    @property
    def is_finished(self) -> bool:
        return self._round == len(_SPACINGS)

    def fits(self, remaining: int) -> bool:
        return not self.is_finished and self.cost <= remaining

    def advance(self, remaining: int, progress: float) -> Report:
        assert self.examiner
        points = self._centre + _SPACINGS[self._round] * _GRID
        room = remaining // (2 * len(points) * self._loop.horizon * (len(_SPACINGS) - self._round))
        merits, steps = self.examiner.merits(self._start.actor, self._weights(points), self._scenarios[: max(room, 1)])
        self._centre, self._round = points[merits.argmax()], self._round + 1
        return Report(steps, np.zeros(0), 0, float(merits.max()), {})

    def candidates(self) -> list[Candidate]:
        return [Candidate(self._settings.name, self._start.actor, self._weights(self._centre))]

    def snapshot(self) -> dict[str, Array]:
        return trees.flatten({"state": (self._centre, self._round), "delivered": self._weights(self._centre)})

    def restore(self, saved: Mapping[str, Array]) -> bool:
        self._centre, self._round = saved["state.0"], int(saved["state.1"])
        return True

    def _weights(self, points: Array) -> Weights:
        controller: Any = self._start.actor.controller
        gains = (design.lqg_gains(self._loop, controller.function, each) for each in np.atleast_2d(points))
        rows = np.array([np.hstack(list(map(np.ravel, each.values()))) for each in gains])
        return self._start.weights._replace(params=rows.reshape(*points.shape[:-1], -1))
