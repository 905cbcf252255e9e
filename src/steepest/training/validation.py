"""Choosing the policy to deliver, and confirming a target. Nothing here feeds back into training."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from steepest import seeds, trees
from steepest.batch import Episodes
from steepest.policy.network import Weights
from steepest.rollouts import Rollouts
from steepest.seeds import Purpose
from steepest.training.driver import Candidate
from steepest.trees import Array

# What may be spent on validation, for each step of training.
_SCREEN_SHARE = 0.1
_FULL_SHARE = 0.12
_FULL_SHARE_WITH_TARGET = 0.03


@dataclasses.dataclass
class Ledger:
    size: int = 0  # Episodes in a full validation; set at the first.
    credit: float = 0.0  # Training so far, in validation steps.
    screen_steps: int = 0
    full_steps: int = 0
    other_steps: int = 0
    checked_at: int = 0
    confirmations: int = 0
    confirmed: bool = False
    first: float | None = None  # The first validated return, and the last that was a real advance on it.
    mark: float | None = None
    marked_at: int = 0
    best_method: str | None = None
    best_at: int = 0
    best_returns: list[float] = dataclasses.field(default_factory=list)
    best_failed: list[bool] = dataclasses.field(default_factory=list)


class Validator:
    """Every candidate meets the same episodes: a few at first, and the rest only if it leads on those."""

    def __init__(self, rollouts: Rollouts, seed: int, budget: int, target: float | None, every: int | None) -> None:
        self._rollouts, self._seed, self._budget, self._target, self._every = (
            rollouts,
            seed,
            budget,
            target,
            every,
        )
        self.ledger = Ledger()
        self.best: Candidate | None = None
        self.faults: list[str] = []

    @property
    def steps(self) -> int:
        return self.ledger.screen_steps + self.ledger.full_steps + self.ledger.other_steps

    @property
    def best_return(self) -> float | None:
        return float(np.mean(self.ledger.best_returns)) if self.best else None

    def is_due(self, steps: int) -> bool:
        ledger = self.ledger
        if self._every is not None:
            return 0 < self._every <= steps - ledger.checked_at
        return ledger.screen_steps <= _SCREEN_SHARE * ledger.credit and steps >= 1.03 * ledger.checked_at

    def check(self, candidate: Candidate, steps: int, thorough: bool = False) -> float:
        """Validate a candidate, keep it if it is the best, and return its mean over the episodes played."""
        ledger = self.ledger
        ledger.size, ledger.checked_at = ledger.size or self._size(candidate), steps
        common = seeds.draw(seeds.generator(self._seed, Purpose.VALIDATE), ledger.size)
        few = self._screen_size
        screen = self._play(candidate, common[:few], Purpose.VALIDATE)
        ledger.screen_steps += screen.steps
        returns, failed = screen.returns.tolist(), screen.failed.tolist()
        hopeful = self._target is not None and not any(failed) and np.mean(returns) >= self._target
        leads = not self.best or _rank(returns, failed) > _rank(ledger.best_returns[:few], ledger.best_failed[:few])
        share = _FULL_SHARE if self._target is None else _FULL_SHARE_WITH_TARGET
        affordable = self._every is not None or ledger.full_steps <= share * ledger.credit
        confirmed = hopeful and self._confirm(candidate)
        if confirmed and not (self.best and ledger.best_at == 0):
            self._keep(candidate, steps, returns, failed)
            ledger.confirmed = True
        elif confirmed or thorough or few == ledger.size or (leads and affordable):
            if few < ledger.size:
                rest = self._play(candidate, common[few:], Purpose.VALIDATE)
                ledger.full_steps += rest.steps
                returns, failed = returns + rest.returns.tolist(), failed + rest.failed.tolist()
            # A run's own start is only ever replaced by something that beats it on every episode's mean.
            if not self.best or _rank(returns, failed) > _rank(ledger.best_returns, ledger.best_failed):
                self._keep(candidate, steps, returns, failed)
                ledger.confirmed = bool(confirmed)
        return float(np.mean(returns))

    def has_converged(self, steps: int, patience: int) -> bool:
        """No real advance for `patience` steps, nor for the last 40% of the run."""
        ledger = self.ledger
        has_moved = ledger.mark != ledger.first or steps > 4 * patience
        return has_moved and steps - ledger.marked_at > max(patience, 0.4 * steps)

    def score(self, candidate: Candidate) -> Episodes:
        """Fresh episodes, never used to train or to select."""
        size = self.ledger.size or self._size(candidate)
        count = size if self._rollouts.task.cheap else max(size * 5 // 8, 4)
        return self._play(candidate, seeds.draw(seeds.generator(self._seed, Purpose.SCORE), count), Purpose.SCORE)

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return dataclasses.asdict(self.ledger), trees.flatten(self.best and self.best.weights)

    def restore(self, ledger: Mapping[str, Any], best: Mapping[str, Array], among: Sequence[Candidate]) -> None:
        self.ledger = Ledger(**ledger)
        if best:
            kind = next(candidate for candidate in among if candidate.method == self.ledger.best_method)
            self.best = kind._replace(weights=Weights(**best))

    @property
    def _screen_size(self) -> int:
        """Where steps are cheap, a second round of episodes costs more than a screen would save."""
        return self.ledger.size if self._rollouts.task.cheap else max(self.ledger.size // 8, 2)

    def _size(self, candidate: Candidate) -> int:
        task, length = self._rollouts.task, self._rollouts.task.horizon
        if task.cheap:
            return int(np.clip(20_000 // length, 32, 256))
        if not task.time_limited:
            pilot = self._play(candidate, np.arange(2, dtype=np.uint64), Purpose.VALIDATE)
            self.ledger.other_steps += pilot.steps
            length = 4 * int(pilot.lengths.max())
        return int(np.clip(min(16_000, self._budget // 4) // length, 4, 256))

    def _confirm(self, candidate: Candidate) -> bool:
        """Whether new episodes put the mean two standard errors above the target, with no failure."""
        ledger, returns = self.ledger, np.zeros(0)
        ledger.confirmations += 1
        rng = seeds.generator(self._seed, Purpose.CONFIRM, ledger.confirmations)
        count = ledger.size if self._rollouts.task.cheap else max(3 * ledger.size // 8, 2)
        for _ in range(2):
            episodes = self._play(candidate, seeds.draw(rng, count), Purpose.CONFIRM)
            ledger.other_steps += episodes.steps
            returns = np.append(returns, episodes.returns)
            if episodes.failed.any() or returns.mean() < self._target:
                return False
        return bool(returns.mean() - 2 * returns.std(ddof=1) / np.sqrt(len(returns)) >= self._target)

    def _keep(self, candidate: Candidate, steps: int, returns: list[float], failed: list[bool]) -> None:
        ledger, mean = self.ledger, float(np.mean(returns))
        fewer_failures = sum(failed) < sum(ledger.best_failed)
        if ledger.first is None or ledger.mark is None:
            ledger.first = ledger.mark = mean
        elif fewer_failures or mean - ledger.mark > 0.01 * min(abs(mean - ledger.first), abs(mean)):
            ledger.mark, ledger.marked_at = mean, steps
        self.best, ledger.best_method, ledger.best_at = candidate, candidate.method, steps
        ledger.best_returns, ledger.best_failed = returns, failed

    def _play(self, candidate: Candidate, episode_seeds: Array, purpose: Purpose) -> Episodes:
        episodes = self._rollouts.play(candidate.actor, candidate.weights, episode_seeds, purpose)
        self.faults += episodes.faults
        return episodes


def _rank(returns: list[float], failed: list[bool]) -> tuple[int, float]:
    return -sum(failed), float(np.mean(returns))
