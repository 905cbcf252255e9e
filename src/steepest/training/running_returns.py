"""Episode returns, kept across batches that cut through episodes."""

from typing import NamedTuple, Self

import numpy as np

from steepest.core import objective
from steepest.core.batch import Batch
from steepest.core.trees import Array

_RECENT_STEPS = 4000


class RunningReturns(NamedTuple):
    running: Array  # Each slot's return so far.
    shortened: Array  # Whether its episode will be truncated before the true time limit.
    recent: Array  # Fading sums of (steps, rewards, terminations).

    @classmethod
    def empty(cls, slots: int) -> Self:
        return cls(np.zeros(slots), np.zeros(slots, bool), np.zeros(3))

    @property
    def has_terminations(self) -> bool:
        return bool(self.recent[2] > 0)

    def reopened(self, shortened: Array) -> Self:
        return self._replace(running=np.zeros(len(shortened)), shortened=shortened)

    def add(self, batch: Batch) -> tuple["RunningReturns", Array]:
        """These after a batch, and the returns of the whole episodes that ended in it."""
        running, shortened, returns = self.running.copy(), self.shortened.copy(), [np.zeros(0)]
        running[batch.age[0] == 0] = 0.0  # An episode that could not be replayed has begun again.
        total, begun = np.zeros((2, len(running)))  # The batch's rewards so far, and before each slot's episode.
        for reward, terminated, ends in zip(
            batch.reward, batch.terminated, batch.terminated | batch.truncated, strict=True
        ):
            total += reward
            if len(slots := ends.nonzero()[0]):
                whole = slots[terminated[slots] | ~shortened[slots]]
                returns.append(running[whole] + total[whole] - begun[whole])
                running[slots], shortened[slots], begun[slots] = 0.0, False, total[slots]
        running += total - begun
        sums = np.array([batch.valid.sum(), batch.reward.sum(), batch.terminated.sum()])
        recent = self.recent * np.exp(-batch.reward.size / _RECENT_STEPS) + sums
        return RunningReturns(running, shortened, recent), np.concatenate(returns)

    def outlook(self, horizon: int, ending_is_failure: bool) -> tuple[float, float]:
        """The return that recent rewards and terminations imply, and the best case of no terminations.

        Neither waits for episodes to end, which can take longer than learning does.
        """
        steps, rewards, terminations = self.recent
        hazard = max(terminations / steps, 1e-12)
        if ending_is_failure and rewards < 0:  # Failing soon would look like a saving.
            level = float(objective.with_failures_charged(rewards / steps, horizon, -np.expm1(-hazard * horizon)))
        else:
            level = float(rewards / steps * -np.expm1(-hazard * horizon) / hazard)
        return level, max(level, float(rewards / steps * horizon))
