"""What a run may spend on the episodes that do not train it: how many, how often, and in what time.

Where steps are dear, all of them together stay under 15% of a run's steps, unless the fewest that can give a
score take more. The plan's sizes are then ceilings, which a run grows into.
"""

import dataclasses
import math
import time
from typing import Any

import numpy as np

from steepest.core.batch import Episodes
from steepest.core.seeds import Purpose
from steepest.core.trees import Array
from steepest.planning.plan import Plan
from steepest.planning.recipe import Recipe
from steepest.rollouts import Rollouts
from steepest.training.behaviour import Recorder
from steepest.training.driver import Candidate, Report

SCORE_EPISODES = 10

# For each step of training.
_SCREEN_SHARE, _SCREEN_SHARE_NEAR_TARGET = 0.08, 0.4
_FULL_SHARE, _FULL_SHARE_WITH_TARGET = 0.1, 0.03
_DEAR_SHARE = 0.165  # In all. With a run's page, that is just under 15% of both kinds of step together.
_DEAR_SHARES_ON_THE_WAY = 0.03, 0.08  # The least and the most, before the run closes. Screens get 70% of it.
_DEAR_SET_SHARE = 0.02  # For one full validation.
_DEAR_SCORE_SHARE = 0.08  # What a score may always take to reach `SCORE_EPISODES`.

_TRIAL_STEPS = 330  # What examining an environment usually takes. The true count differs after a resume.
_CLOSING_EPISODES = 25  # Kept back for the score and the comparison with the start.
_DEAR_ROUND, _BESIDE = 5, 3  # Episodes in the first round of the score, and of that comparison.
_SPACING, _SPACING_NEAR_TARGET = 0.05, 0.02  # Of the steps so far: late in a run, a policy changes slowly.
_BRIEF = 10  # Steps.
_MOST_AT_ONCE = 100
NEAR = 0.1  # Of the target.
_TIME_SHARE = 0.05
_FEW = 16  # With a smaller set under a cap, a run cannot spare the episodes to validate on the way.


@dataclasses.dataclass
class Ledger:
    size: int = 0  # The most episodes in a full validation; set at the first.
    length: float = 1.0  # The mean of the last screen's episodes.
    credit: float = 0.0  # Training so far, in validation steps.
    steps: int = 0
    full_steps: int = 0
    screen_cost: int = 0  # Of the last screen, with any attempt to confirm that it led to.
    screened_at: int = 0
    credit_at_screen: float = 0.0
    level: float | None = None  # The last screen's return, or a fading memory of a higher one.


class Allowance:
    def __init__(self, recipe: Recipe, plan: Plan, rollouts: Rollouts) -> None:
        self.rollouts, self.sizes, self.patience, self.ledger = rollouts, plan.validation, plan.patience, Ledger()
        self._target, self._every, self._scored = recipe.target, recipe.validate_every, plan.checks.closing
        self.is_capped, self.is_exact = bool(plan.episodes), recipe.task.is_deterministic
        # Requirements and worst cases turn on rare scenarios, which a few episodes would miss.
        self.is_frugal = not (rollouts.task.cheap or self.is_capped or recipe.specification.needs_search)
        # A vector environment steps all of its copies, however few are asked for.
        self._at_once = min(rollouts.task.max_slots, _MOST_AT_ONCE) if rollouts.path == "vector" else 1
        self.recorder = Recorder(recipe.task, rollouts)
        self._faults: list[str] = []
        self.deadline = math.inf  # By `time.perf_counter`.
        self._pace, self._last_pace = 0.0, math.inf  # Seconds for an episode.

    def play(self, candidate: Candidate, scenarios: Array, purpose: Purpose = Purpose.VALIDATE) -> Episodes:
        began, measure = time.perf_counter(), purpose == Purpose.SCORE and candidate.actor.is_users
        play = self.recorder.play if purpose == Purpose.SCORE else self.rollouts.play
        episodes = play(candidate.actor, candidate.weights, scenarios, purpose, measure=measure)
        pace, last = (time.perf_counter() - began) / len(scenarios), self._last_pace
        self._pace, self._last_pace = min(pace, last), pace  # One of the two may have been compiling.
        self.ledger.steps += episodes.steps
        self._faults += episodes.faults
        return episodes

    def take_faults(self) -> list[str]:
        faults, self._faults = self._faults, []
        return faults

    def pieces(self, scenarios: Array) -> list[Array]:
        """In pieces of a screen's size, a compiled plant needs no second program."""
        is_fixed = self.rollouts.path == "compiled" and not self.rollouts.on_gpu
        size = self.screen_size if is_fixed else max(len(scenarios), 1)
        return [scenarios[first : first + size] for first in range(0, len(scenarios), size)]

    def calibrate(self, candidate: Candidate) -> None:
        """Size the full set by the lengths of episodes that have no limit and, under a deadline, by their time."""
        task, size, two = self.rollouts.task, self.sizes.episodes, np.arange(2, dtype=np.uint64)
        if self.is_exact or self.is_capped:
            self.ledger.size = 1 if self.is_exact else size
            return
        if not task.time_limited:
            size = int(np.clip(self.sizes.steps // (4 * self.play(candidate, two).lengths.max()), size, 256))
        if self.deadline < math.inf and not task.cheap:
            for _ in range(2):  # The first may start workers.
                length = self.play(candidate, two).lengths.mean()
                each = self._pace * (task.horizon / length if task.time_limited else 4)
                room = _TIME_SHARE * (self.deadline - time.perf_counter()) / max(each, 1e-9)
                if room >= size or self._pace > 1:
                    break
            size = int(np.clip(room, 4, size))
        self.ledger.size = size

    @property
    def screen_size(self) -> int:
        """A screen that need not tell whether a target is met can be half the size."""
        parts = self.sizes.screens * (1 + (self._grows and self._target is None))
        return min(max(self.ledger.size // parts, 2, self._at_once), self.ledger.size)

    def full_size(self, steps: int) -> int:
        affordable = int(_DEAR_SET_SHARE * steps / self.ledger.length) if self._grows else self.ledger.size
        return min(max(affordable, self.screen_size), self.ledger.size)

    def round_size(self, eighths: int, least: int) -> int:
        """Of fresh episodes: so many eighths of the full set where steps are dear, and otherwise a screen's worth."""
        return max(eighths * self.ledger.size // 8, least) if self.sizes.round_eighths else self.screen_size

    def score_round(self, is_confirmed: bool = False) -> int:
        if self.is_exact or self.is_capped:
            return 1 if self.is_exact else self._scored
        size = self.round_size(5, 4)
        return max(min(size, _DEAR_ROUND) if self.is_frugal and not is_confirmed else size, self._at_once)

    def score_steps(self, steps: int) -> float:
        """The most that a score may take after so many of training."""
        ample = max(min(steps, 20_000), steps // 10) * self.sizes.discount
        if not self.is_frugal:
            return ample
        # Episodes of a few steps are cheap, and a few dozen can all miss a rare loss.
        least = ample * (1 / self.ledger.length - 1 / _BRIEF)
        spare = _DEAR_SHARE * steps - _TRIAL_STEPS - self.ledger.steps
        return min(ample, max(spare / 2, least))  # The start may have to meet all the same episodes.

    def least_score(self, steps: int, length: float) -> int:
        return min(int(_DEAR_SCORE_SHARE * steps / length), SCORE_EPISODES)

    def rounds_beside(self, scored: int) -> list[int]:
        """On how many of the `scored` episodes to compare with the start, if each look leaves a doubt."""
        looks = (_BESIDE, 2 * _BESIDE) if self.is_frugal else (self.score_round(),)
        return [*(count for count in looks if count < scored), scored]

    def is_due(self, steps: int, report: Report | None = None) -> bool:
        """Screens come more often when they, or training's own returns, say that the target may be met."""
        ledger, target = self.ledger, self._target
        since, earned = steps - ledger.screened_at, (ledger.credit - ledger.credit_at_screen) * self.sizes.discount
        if self._every is not None:
            return 0 < self._every <= since
        if self.is_capped and target is None and not self.is_exact and self.sizes.episodes < _FEW:
            return False
        levels = [level for level in (ledger.level, report and (report.promise or report.level)) if level is not None]
        if target is not None and max(levels, default=-math.inf) >= target - NEAR * abs(target):
            return ledger.screen_cost <= _SCREEN_SHARE_NEAR_TARGET * earned and since >= _SPACING_NEAR_TARGET * steps
        share = 0.7 * self._share_on_the_way(steps) if self.is_frugal and target is None else _SCREEN_SHARE
        return ledger.screen_cost <= share * earned and since >= _SPACING * steps

    def note_screen(self, steps: int, mean: float, cost: int) -> None:
        ledger = self.ledger
        ledger.level = mean if ledger.level is None else max(mean, (mean + ledger.level) / 2)
        ledger.screen_cost, ledger.screened_at, ledger.credit_at_screen = cost, steps, ledger.credit

    def affords_full(self, steps: int) -> bool:
        ledger, share = self.ledger, _FULL_SHARE if self._target is None else _FULL_SHARE_WITH_TARGET
        share = 0.3 * self._share_on_the_way(steps) if self.is_frugal else share
        cost = ledger.length * (self.full_size(steps) - self.screen_size)
        return self._every is not None or ledger.full_steps + cost <= share * ledger.credit * self.sizes.discount

    def has_room(self, episodes: int) -> bool:
        counted: Any = self.rollouts
        return not self.is_capped or counted.played + episodes <= counted.limit

    @property
    def closing_seconds(self) -> float:
        """For a last validation, and a round each of the score and of the comparison with the start."""
        return self._pace * (self.ledger.size + 2 * self.score_round())

    def has_time(self, episodes: int = 0) -> bool:
        """For these, and for a round of the score."""
        return time.perf_counter() + self._pace * (episodes + self.score_round()) < self.deadline

    @property
    def _grows(self) -> bool:
        """Validations that the user spaced evenly are all of one size."""
        return self.is_frugal and not self._every

    def _share_on_the_way(self, steps: int) -> float:
        """Enough is kept back to close at any time."""
        closing = 3 * _DEAR_SET_SHARE + _CLOSING_EPISODES * self.ledger.length / max(steps, 1)
        return float(np.clip(_DEAR_SHARE - closing, *_DEAR_SHARES_ON_THE_WAY))
