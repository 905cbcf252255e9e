"""Choosing the policy to deliver, and confirming a target. Nothing here feeds back into training."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from steepest.core import seeds, trees
from steepest.core.batch import Episodes
from steepest.core.seeds import Purpose
from steepest.core.trees import Array
from steepest.policy.actors.network import Weights
from steepest.rollouts import Rollouts
from steepest.training.driver import Candidate, Report

# What may be spent on each kind of check, for each step of training.
_SCREEN_SHARE = 0.08
_SCREEN_SHARE_NEAR_TARGET = 0.4
_FULL_SHARE = 0.1
_FULL_SHARE_WITH_TARGET = 0.03
_SCREEN_SPACING = 0.05  # Of the steps so far: late in a run, a policy changes slowly.
_NEAR = 0.1
_MOST_ROUNDS_FOR_TRIES, _MOST_ROUNDS = 8, 12
_FORGIVING = 0.3  # At each check, the worst return remembered moves this far toward the latest mean.
_CHEAP_DISCOUNT = 5  # Cheap steps cost by the call, and a validation makes no more calls than one generation.


class Scored(NamedTuple):
    candidate: Candidate
    steps: int  # Of training, when it was current.
    returns: Array
    failed_at: Array  # The step at which each episode failed, or 0.

    @classmethod
    def of(cls, candidate: Candidate, steps: int, episodes: Episodes) -> "Scored":
        return cls(candidate, steps, episodes.returns, episodes.failed * episodes.lengths)

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def safety(self) -> tuple[int, int]:
        """Fewer failures, and then later ones: where rewards are costs, failing sooner has the higher return."""
        return -int(np.count_nonzero(self.failed_at)), int(self.failed_at.sum())

    @property
    def rank(self) -> tuple[int, int, float]:
        return *self.safety, self.mean


@dataclasses.dataclass
class Ledger:
    size: int = 0  # Episodes in a full validation; set at the first.
    credit: float = 0.0  # Training so far, in validation steps.
    screen_cost: int = 0  # Of the last screen, with any attempt to confirm that it led to.
    screened_at: int = 0
    credit_at_screen: float = 0.0
    full_steps: int = 0
    steps: int = 0
    confirmations: int = 0
    confirmed: bool = False
    worst: float | None = None  # Of recent episodes.
    first: float | None = None  # The first return seen, and the last that was a real advance on it.
    mark: float | None = None
    marked_at: int = 0
    judged_at: int = 0  # The mark could last have moved then: only a full validation moves it.


class Validator:
    """Every candidate is screened on the same few episodes. Now and then, the best of them meets the full set."""

    def __init__(self, rollouts: Rollouts, seed: int, budget: int, target: float | None, every: int | None) -> None:
        self._rollouts, self._seed, self._budget, self._target, self._every = rollouts, seed, budget, target, every
        self.ledger = Ledger()
        self._champion: Scored | None = None  # The best on the full set.
        self._challenger: Scored | None = None  # The best screened since the last full validation.
        self.faults: list[str] = []

    @property
    def steps(self) -> int:
        return self.ledger.steps

    @property
    def best(self) -> Candidate | None:
        leader = self._champion or self._challenger
        return leader.candidate if leader else None

    @property
    def best_return(self) -> float | None:
        leader = self._champion or self._challenger
        return leader.mean if leader else None

    def is_due(self, steps: int, report: Report | None = None) -> bool:
        """Screens come more often when training's own returns say that the target may be met."""
        ledger, target = self.ledger, self._target
        since, earned = steps - ledger.screened_at, self._worth(ledger.credit - ledger.credit_at_screen)
        if self._every is not None:
            return 0 < self._every <= since
        if report and target is not None and (report.promise or report.level) >= target - _NEAR * abs(target):
            return ledger.screen_cost <= _SCREEN_SHARE_NEAR_TARGET * earned and since >= 0.02 * steps
        return ledger.screen_cost <= _SCREEN_SHARE * earned and since >= _SCREEN_SPACING * steps

    def check(self, candidate: Candidate, steps: int, thorough: bool = False) -> float:
        """Screen a candidate, and return its mean. With `thorough`, nothing is left half validated."""
        ledger, before = self.ledger, self.ledger.steps
        ledger.size = ledger.size or self._size(candidate)
        episodes = self._play(candidate, self._common[: self._screen_size], Purpose.VALIDATE)
        screened = Scored.of(candidate, steps, episodes)
        ledger.first = screened.mean if ledger.first is None else ledger.first
        worst = screened.mean if ledger.worst is None else ledger.worst
        ledger.worst = min(worst + _FORGIVING * (screened.mean - worst), float(episodes.returns.min()))
        confirmed = self._target is not None and screened.rank >= (0, 0, self._target) and self._confirm(candidate)
        ledger.screen_cost, ledger.screened_at, ledger.credit_at_screen = ledger.steps - before, steps, ledger.credit
        # A policy that the user started from gives way only to one that beats it on the full set.
        if confirmed and not (self._champion and self._champion.steps == 0):
            self._champion, self._challenger, ledger.confirmed = screened, None, True
        elif confirmed or thorough:
            ledger.confirmed = self._promote(screened) and bool(confirmed)
        elif not self._challenger or screened.rank >= self._challenger.rank:
            self._challenger = screened
        share = _FULL_SHARE if self._target is None else _FULL_SHARE_WITH_TARGET
        cost = episodes.steps * (ledger.size / self._screen_size - 1)
        affordable = (
            thorough or self._every is not None or ledger.full_steps + cost <= share * self._worth(ledger.credit)
        )
        if self._challenger and affordable and not ledger.confirmed:
            self._promote(self._challenger)
            self._challenger = None
        return screened.mean

    def has_converged(self, patience: int) -> bool:
        """No real advance for `patience` steps, nor for the last 40% of the run."""
        ledger, steps = self.ledger, self.ledger.judged_at
        has_moved = ledger.mark is not None and (ledger.mark != ledger.first or steps > 4 * patience)
        return has_moved and steps - ledger.marked_at > max(patience, 0.4 * steps)

    def score(self, candidate: Candidate) -> Episodes:
        """Fresh episodes, never used to train or to select."""
        count = self._screen_size if self._rollouts.task.cheap else max(self.ledger.size * 5 // 8, 4)
        episode_seeds = seeds.draw(seeds.generator(self._seed, Purpose.SCORE), count)
        return self._rollouts.play(candidate.actor, candidate.weights, episode_seeds, Purpose.SCORE)

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Array]]:
        kept = {name: scored for name in ("champion", "challenger") if (scored := getattr(self, f"_{name}"))}
        methods = {name: scored.candidate.method for name, scored in kept.items()}
        arrays = {name: scored._replace(candidate=scored.candidate.weights) for name, scored in kept.items()}
        return dataclasses.asdict(self.ledger) | {"methods": methods}, trees.flatten(arrays)

    def restore(self, ledger: Mapping[str, Any], arrays: Mapping[str, Array], among: Sequence[Candidate]) -> None:
        self.ledger = Ledger(**{name: value for name, value in ledger.items() if name != "methods"})

        def scored(name: str) -> Scored | None:
            if not (own := trees.branch(arrays, name)):
                return None
            method, weights = ledger["methods"][name], Weights(**trees.branch(own, "candidate"))
            kind = next(c for c in among if (c.method, c.weights.params.shape) == (method, weights.params.shape))
            return Scored(kind._replace(weights=weights), int(own["steps"]), own["returns"], own["failed_at"])

        self._champion, self._challenger = scored("champion"), scored("challenger")

    def _worth(self, credit: float) -> float:
        return credit * (_CHEAP_DISCOUNT if self._rollouts.task.cheap else 1)

    @property
    def _common(self) -> Array:
        return seeds.draw(seeds.generator(self._seed, Purpose.VALIDATE), self.ledger.size)

    @property
    def _screen_size(self) -> int:
        """Where steps are cheap, a second round of episodes costs more than a screen would save."""
        return self.ledger.size // self._cheap_rounds if self._rollouts.task.cheap else max(self.ledger.size // 8, 2)

    @property
    def _cheap_rounds(self) -> int:
        """Tuning goes up to the edge of what it is shown, and a rare failure takes many episodes to show."""
        return 8 if self._rollouts.task.termination == "failure" else 1

    def _size(self, candidate: Candidate) -> int:
        task, length = self._rollouts.task, self._rollouts.task.horizon
        if task.cheap:
            work = length * max(task.observations.size // 10, 1)
            return int(np.clip(20_000 // work, 32, 256)) * self._cheap_rounds
        if not task.time_limited:
            length = 4 * int(self._play(candidate, np.arange(2, dtype=np.uint64), Purpose.VALIDATE).lengths.max())
        return int(np.clip(min(16_000, self._budget // 8) // length, 4, 256))

    def _promote(self, scored: Scored) -> bool:
        """Play the rest of the full set. Returns whether the candidate is now the champion."""
        ledger, champion = self.ledger, self._champion
        if len(scored.returns) < ledger.size:
            rest = self._play(scored.candidate, self._common[len(scored.returns) :], Purpose.VALIDATE)
            ledger.full_steps += rest.steps
            failed_at = np.append(scored.failed_at, rest.failed * rest.lengths)
            scored = scored._replace(returns=np.append(scored.returns, rest.returns), failed_at=failed_at)
        ledger.judged_at = ledger.screened_at
        if champion and scored.rank <= champion.rank:
            return False
        if champion is None or scored.safety > champion.safety or self._is_advance(scored.mean):
            ledger.mark, ledger.marked_at = scored.mean, scored.steps
        self._champion = scored
        return True

    def _is_advance(self, mean: float) -> bool:
        first, mark = self.ledger.first or 0.0, self.ledger.mark or 0.0
        return mean - mark > 0.01 * min(abs(mean - first), abs(mean))

    def _confirm(self, candidate: Candidate) -> bool:
        """Whether new episodes put the mean two standard errors above the target, with no failure.

        A policy that sometimes falls looks steady until it does. So the episodes go on, up to a limit, until the
        margin would also absorb one as bad as the worst seen lately. And each try must show more than the last.
        """
        ledger, target, returns = self.ledger, self._target, np.zeros(0)
        assert target is not None and ledger.worst is not None
        ledger.confirmations += 1
        rng = seeds.generator(self._seed, Purpose.CONFIRM, ledger.confirmations)
        count, most = max(3 * ledger.size // 8, 2), _MOST_ROUNDS
        least = min(2 + ledger.confirmations, _MOST_ROUNDS_FOR_TRIES)
        if self._rollouts.task.cheap:
            count, least, most = self._screen_size, 2, 2
        for played in range(1, most + 1):
            episodes = self._play(candidate, seeds.draw(rng, count), Purpose.CONFIRM)
            returns = np.append(returns, episodes.returns)
            ledger.worst = min(ledger.worst, float(returns.min()))
            margin = returns.mean() - 2 * returns.std(ddof=1) / np.sqrt(len(returns)) - target
            if episodes.failed.any() or returns.mean() < target or (played >= least and margin < 0):
                return False
            if played >= least and margin >= (returns.mean() - ledger.worst) / (len(returns) + 1):
                break
        return True

    def _play(self, candidate: Candidate, episode_seeds: Array, purpose: Purpose) -> Episodes:
        episodes = self._rollouts.play(candidate.actor, candidate.weights, episode_seeds, purpose)
        self.ledger.steps += episodes.steps
        self.faults += episodes.faults
        return episodes
