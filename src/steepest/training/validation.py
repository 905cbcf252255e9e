"""Choosing the policy to deliver, and confirming a target. Nothing here feeds back into training."""

import dataclasses
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from steepest.core import seeds, trees
from steepest.core.batch import Episodes
from steepest.core.objective import Objective, Outcomes, Rank
from steepest.core.seeds import Purpose
from steepest.core.statistics import mean_interval
from steepest.core.trees import Array
from steepest.evaluation.findings import SLACK
from steepest.planning.plan import Validation
from steepest.planning.recipe import Recipe
from steepest.policy import normaliser, shapes
from steepest.policy.actors.base import Weights
from steepest.rollouts import Rollouts
from steepest.rollouts.pieces import join_episodes
from steepest.training.driver import Candidate, Report
from steepest.training.examiner import Examiner, steps_of
from steepest.training.migration import known

# What may be spent on each kind of check, for each step of training.
_SCREEN_SHARE = 0.08
_SCREEN_SHARE_NEAR_TARGET = 0.4
_FULL_SHARE = 0.1
_FULL_SHARE_WITH_TARGET = 0.03
_SCREEN_SPACING = 0.05  # Of the steps so far: late in a run, a policy changes slowly.
_TIME_SHARE = 0.05
_NEAR = 0.1
_MOST_ROUNDS_FOR_TRIES = 8
_FORGIVING = 0.3  # At each check, the worst return remembered moves this far toward the latest mean.
_KEPT = ("champion", "challenger", "score")
_SCORE_EPISODES, _AMPLE_EPISODES = 10, 30  # Fewer than the second can look steady by luck.
_AMPLE_STEPS = 2000  # Short episodes are cheap, and a few dozen can all miss a rare loss.
_SCORE_PRECISION = 0.02  # Of the mean: the half-width of an interval that needs no more episodes.


class Scored(NamedTuple):
    candidate: Candidate
    steps: int  # Of training, when it was current.
    returns: Array
    lengths: Array
    failed: Array

    def joined(self, more: Episodes) -> "Scored":
        return Scored(*self[:2], *map(np.append, self[2:], more[:3]))

    @property
    def mean(self) -> float:
        return float(self.returns.mean())


@dataclasses.dataclass
class State:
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
    begun_at: int = 0  # Where the steps start by which convergence is judged.
    judged_at: int = 0  # The mark could last have moved then: only a full validation moves it.
    screen_mark: list[float] | None = None  # The failures and the mean of the last screen that was a real advance.
    screen_marked_at: int = 0
    scores: int = 0  # Closing scores that fell short of a target which had seemed confirmed.
    forgone: float | None = None  # The best return of a policy that lost for being unstable.
    barred: bool = False  # Whether failures or violations alone have kept a policy from being confirmed.
    excess: list[float] | None = None  # The champion's worst in each column of `Findings.excess`, once examined.
    start: list[list[float]] | None = None  # Under a cap: the returns, lengths and failures of the first policy.
    observed: dict[str, list[float]] | None = None  # Where a Controller's observations lay in the closing score.


class Validator:
    """Every candidate is screened on the same few episodes. Now and then, the best of them meets the full set."""

    def __init__(
        self,
        rollouts: Rollouts,
        sizes: Validation,
        seed: int,
        target: float | None,
        every: int | None,
        examiner: Examiner | None = None,
    ) -> None:
        self._rollouts, self._sizes, self._seed, self._target, self._every = rollouts, sizes, seed, target, every
        self._examiner = examiner if examiner and examiner.checks.validates else None
        self._scored = examiner.checks.closing if examiner else 0
        self._objective = examiner.specification.objective if examiner else Objective()
        self.state, self._rank = State(), self._objective.rank
        self._champion: Scored | None = None  # The best on the full set.
        self._challenger: Scored | None = None  # The best screened since the last full validation.
        self._score: Scored | None = None  # The closing score that upheld the target.
        self.faults: list[str] = []
        self.deadline = math.inf  # By `time.perf_counter`.
        self._pace, self._last_pace = 0.0, math.inf  # Seconds for an episode.

    @property
    def closing_seconds(self) -> float:
        """For a last validation, and a round each of the score and of the comparison with the start."""
        return self._pace * (self.state.size + 2 * self._score_size)

    def has_time(self, episodes: int = 0) -> bool:
        """For these, and for a round of the score."""
        return time.perf_counter() + self._pace * (episodes + self._score_size) < self.deadline

    @property
    def steps(self) -> int:
        return self.state.steps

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
        state, target = self.state, self._target
        since, earned = steps - state.screened_at, (state.credit - state.credit_at_screen) * self._sizes.discount
        if self._every is not None:
            return 0 < self._every <= since
        if report and target is not None and (report.promise or report.level) >= target - _NEAR * abs(target):
            return state.screen_cost <= _SCREEN_SHARE_NEAR_TARGET * earned and since >= 0.02 * steps
        return state.screen_cost <= _SCREEN_SHARE * earned and since >= _SCREEN_SPACING * steps

    def check(self, candidate: Candidate, steps: int, thorough: bool = False) -> float:
        """Screen a candidate, and return its mean. With `thorough`, nothing is left half validated."""
        state, before = self.state, self.state.steps
        state.size = state.size or self._in_time(self._size(candidate), candidate)
        episodes = self._play(candidate, self._common[: self._screen_size], Purpose.VALIDATE)
        screened = Scored(candidate, steps, *episodes[:3])
        state.first = screened.mean if state.first is None else state.first
        worst = screened.mean if state.worst is None else state.worst
        state.worst = min(worst + _FORGIVING * (screened.mean - worst), float(episodes.returns.min()))
        self._mark_screen(screened)
        confirmed = (
            self._target is not None
            and self._passes(screened)
            and self._complies(screened)
            and self._confirm(candidate)
        )
        state.screen_cost, state.screened_at, state.credit_at_screen = state.steps - before, steps, state.credit
        # A policy that the user started from gives way only to one that beats it on the full set.
        if confirmed and not (self._champion and self._champion.steps == 0):
            if self._upholds(candidate, steps):
                self._champion, self._challenger, state.excess = screened, None, None
            elif thorough:
                self._promote(screened)
        elif confirmed or thorough:
            if self._promote(screened) and confirmed:
                self._upholds(candidate, steps)
        elif not self._challenger or self._is_steered or self._rank(screened) >= self._rank(self._challenger):
            self._challenger = screened
        share = _FULL_SHARE if self._target is None else _FULL_SHARE_WITH_TARGET
        cost = episodes.steps * (state.size / self._screen_size - 1)
        affordable = (
            thorough
            or self._every is not None
            or state.full_steps + cost <= share * (state.credit * self._sizes.discount)
        )
        if self._challenger and affordable and not state.confirmed and self.has_time(state.size):
            self._promote(self._challenger)
            self._challenger = None
        return screened.mean

    def begin_again(self, steps: int) -> None:
        """A method that starts afresh is not stalled for being behind the best so far."""
        self.state.begun_at, self.state.first, self.state.screen_mark = steps, None, None

    def has_converged(self, patience: int) -> bool:
        """No real advance for `patience` steps, nor for the last 40% of the run, and no failure left to mend.

        Full validations are too rare to show a steady climb, so screens must have stopped advancing as well.
        """
        state, steps = self.state, self.state.judged_at - self.state.begun_at
        has_risen = state.mark != state.first and state.marked_at >= state.begun_at
        has_moved = state.mark is not None and (has_risen or steps > 4 * patience)
        idle = state.judged_at - max(state.marked_at, state.screen_marked_at)
        is_safe = self._champion is not None and not self._champion.failed.any()
        if self._examiner and self._examiner.has_hope and state.excess:
            is_safe &= not self._examiner.violations(np.array(state.excess))[:3].any()
        return has_moved and is_safe and idle > max(patience, 0.4 * steps)

    def score(self, candidate: Candidate, steps: int, is_confirmed: bool = False) -> Scored:
        """Fresh episodes, until their mean is precise or they have cost a fair part of the training `steps`."""
        if self.state.confirmed and self._score:
            return self._score
        rng, actor = self._score_generator(), candidate.actor
        allowance = max(min(steps, 20_000), steps // 10) * self._sizes.discount
        rounds = []
        while True:
            rounds.append(self._play(candidate, seeds.draw(rng, self._score_size), Purpose.SCORE, actor.is_users))
            played = join_episodes(rounds)
            count, (mean, low, _) = len(played.returns), mean_interval(played.returns)
            is_precise = mean - low <= _SCORE_PRECISION * abs(mean) and (is_confirmed or count >= _AMPLE_EPISODES)
            is_enough = count >= _SCORE_EPISODES or np.ptp(played.returns) == 0
            is_done = is_enough and played.steps >= (min(allowance, _AMPLE_STEPS) if is_precise else allowance)
            if is_done or self._is_hurried():
                break
        if played.inputs and np.isfinite((seen := normaliser.pool(np, played.inputs)).variance).all():
            self.state.observed = {"mean": seen.mean.tolist(), "spread": np.sqrt(seen.variance).tolist()}
        return Scored(candidate, steps, *played[:3])

    def rounds_beside(self, candidate: Candidate, score: Scored) -> Iterator[Episodes]:
        """On the first round of the scenarios of `score`, and then on all of them."""
        rng, size, measure = self._score_generator(), self._score_size, candidate.actor.is_users
        rounds = (self._play(candidate, seeds.draw(rng, size), Purpose.SCORE, measure) for _ in score.returns[::size])
        yield (first := next(rounds))
        if self.has_time(len(score.returns) - 2 * size):
            yield join_episodes([first, *rounds])

    def snapshot(self, start: Any) -> tuple[dict[str, Any], dict[str, Array]]:
        """A candidate's actor is stored as its shape, or as None if it is that of the policy `start`."""
        kinds, arrays = {}, {}
        for name in _KEPT:
            if scored := getattr(self, f"_{name}"):
                method, actor, weights = scored.candidate
                shape = None if actor == getattr(start, "actor", None) else shapes.to_json(actor)
                kinds[name], arrays[name] = {"method": method, "policy": shape}, scored._replace(candidate=weights)
        return dataclasses.asdict(self.state) | {"kept": kinds}, trees.flatten(arrays)

    def restore(self, state: Mapping[str, Any], arrays: Mapping[str, Array], recipe: Recipe) -> None:
        self.state = known(State, state)
        kept: dict[str, Scored] = {}
        for name in _KEPT:
            if own := trees.branch(arrays, name):
                method, shape = state["kept"][name]["method"], state["kept"][name]["policy"]
                actor, weights = recipe.actor(shape and shapes.from_json(shape)), trees.branch(own, "candidate")
                outcomes = (own[field] for field in Scored._fields[2:])
                kept[name] = Scored(Candidate(method, actor, Weights(**weights)), int(own["steps"]), *outcomes)
        self._champion, self._challenger, self._score = map(kept.get, _KEPT)
        if self.state.confirmed and self._champion and not self._score:  # Another release did not check this.
            self.state.confirmed = False
            self._upholds(*self._champion[:2])

    def _is_hurried(self) -> bool:
        """Whether a score must make do with the rounds that it has."""
        return not self.has_time(self._score_size)

    def _score_generator(self) -> np.random.Generator:
        return seeds.generator(self._seed, Purpose.SCORE, *[self.state.scores][: self.state.scores])

    @property
    def _score_size(self) -> int:
        return max(self.state.size * 5 // 8, 4) if self._sizes.round_eighths else self._screen_size

    @property
    def _common(self) -> Array:
        return seeds.draw(seeds.generator(self._seed, Purpose.VALIDATE), self.state.size)

    @property
    def _screen_size(self) -> int:
        return max(self.state.size // self._sizes.screens, 2)

    def _size(self, candidate: Candidate) -> int:
        if self._rollouts.task.time_limited:
            return self._sizes.episodes
        length = 4 * int(self._play(candidate, np.arange(2, dtype=np.uint64), Purpose.VALIDATE).lengths.max())
        return int(np.clip(self._sizes.steps // length, self._sizes.episodes, 256))

    def _in_time(self, size: int, candidate: Candidate) -> int:
        """Under a deadline, a full set of whole episodes of a dear simulator takes a small part of the time."""
        task = self._rollouts.task
        if self.deadline == math.inf or task.cheap or self._rollouts.is_counted:
            return size
        for _ in range(2):  # The first may start workers.
            length = self._play(candidate, np.arange(2, dtype=np.uint64), Purpose.VALIDATE).lengths.mean()
            each = self._pace * (task.horizon / length if task.time_limited else 4)
            room = _TIME_SHARE * (self.deadline - time.perf_counter()) / max(each, 1e-9)
            if room >= size or self._pace > 1:
                break
        return int(np.clip(room, 4, size))

    def _promote(self, scored: Scored) -> bool:
        """Play the rest of the full set. Returns whether the candidate is now the champion."""
        state, champion = self.state, self._champion
        if len(scored.returns) < state.size:
            left = self._common[len(scored.returns) :]
            # In pieces of a screen's size, a compiled plant needs no second program.
            size = self._screen_size if self._rollouts.path == "compiled" and not self._rollouts.on_gpu else len(left)
            pieces = np.split(left, range(size, len(left), size))
            rest = join_episodes([self._play(scored.candidate, piece, Purpose.VALIDATE) for piece in pieces])
            state.full_steps += rest.steps
            scored = scored.joined(rest)
        state.judged_at = state.screened_at
        excess, ours, theirs = self._contest(scored, champion) if champion else (None, None, None)
        if ours and theirs and ours.compliance[1:2] != theirs.compliance[1:2]:  # They differ in stability.
            state.forgone = max(state.forgone or -np.inf, min(ours, theirs).value)
        if ours and theirs and ours <= theirs:
            return False
        # A reserve's own ups and downs are no progress.
        sounder = [(rank.safety, np.round(rank.compliance[:4], 2).tolist()) for rank in (ours, theirs) if rank]
        if not sounder or sounder[0] > sounder[1] or self._is_advance(scored.mean, state.mark):
            state.mark, state.marked_at = scored.mean, scored.steps
        self._champion, state.excess = scored, excess
        return True

    def _contest(self, scored: Scored, champion: Scored) -> tuple[list[float] | None, Rank, Rank]:
        """The challenger's excess, and both ranks. Neither is examined where that could not change the outcome."""
        state, examiner, ours, theirs = self.state, self._examiner, self._rank(scored), self._rank(champion)
        if not (examiner and ours.safety == theirs.safety):
            return None, ours, theirs
        if state.excess is None or self._is_steered:  # Harder scenarios may have been found since.
            again = self._examine(champion, state.excess is None)
            state.excess = np.maximum(again, state.excess or again).tolist()
        theirs = self._rank(champion, examiner.violations(np.array(state.excess)))
        if not any(theirs.compliance) and ours.value <= theirs.value:
            return None, theirs, theirs
        excess = self._examine(scored)
        return excess.tolist(), self._rank(scored, examiner.violations(excess)), theirs

    def _examine(self, scored: Scored, whole: bool = True) -> Array:
        """Its worst excess on the hard scenarios and, if `whole`, on the survey."""
        examiner = self._examiner
        assert examiner is not None
        scenarios = np.append(examiner.hard, examiner.survey[: None if whole else 0])
        found = examiner.read(*scored.candidate[1:], scenarios, None if whole else examiner.checks.analysed)
        self.state.steps += steps_of(found)
        return found.excess.max(axis=0, initial=SLACK)

    def _complies(self, scored: Scored) -> bool:
        """A target is no reason to stop with a loop that is unstable or breaks the user's requirements."""
        is_broken = self._examiner and self._examiner.violations(self._examine(scored))[:3].any()
        self.state.barred |= bool(is_broken)
        return not is_broken

    @property
    def _is_steered(self) -> bool:
        return bool(self._examiner and self._examiner.is_alert)

    def _is_advance(self, mean: float, mark: float | None) -> bool:
        return mean - (mark or 0.0) > 0.01 * min(abs(mean - (self.state.first or 0.0)), abs(mean))

    def _mark_screen(self, screened: Scored) -> None:
        state, failures = self.state, int(screened.failed.sum())
        fewest, mark = state.screen_mark or (np.inf, None)
        if failures < fewest or (failures == fewest and self._is_advance(screened.mean, mark)):
            state.screen_mark, state.screen_marked_at = [failures, screened.mean], screened.steps

    def _passes(self, outcomes: Outcomes) -> bool:
        """Whether these episodes meet the target, with no failure."""
        safety, _, value = self._rank(outcomes)
        is_above = self._target is not None and value >= self._target
        self.state.barred |= is_above and safety != (0, 0)
        return is_above and safety == (0, 0)

    def _upholds(self, candidate: Candidate, steps: int) -> bool:
        """A target is only confirmed if the closing score agrees. Otherwise it is spent, and the run goes on."""
        score = self.score(candidate, steps, is_confirmed=True)
        self.state.confirmed = self._target is not None and self._rank(score).value >= self._target
        self.state.scores += not self.state.confirmed
        self._score = score if self.state.confirmed else None
        return self.state.confirmed

    def _confirm(self, candidate: Candidate) -> bool:
        """Whether new episodes put the mean two standard errors above the target, with no failure.

        A policy that sometimes falls looks steady until it does. So the episodes go on, up to a limit, until the
        margin would also absorb one as bad as the worst seen lately. And each try must show more than the last.
        """
        state, target, rounds = self.state, self._target, []
        assert target is not None and state.worst is not None
        state.confirmations += 1
        rng = seeds.generator(self._seed, Purpose.CONFIRM, state.confirmations)
        eighths, most = self._sizes.round_eighths, self._sizes.rounds
        count = max(eighths * state.size // 8, 2) if eighths else self._screen_size
        least = min(2 + state.confirmations, _MOST_ROUNDS_FOR_TRIES, most)
        for played in range(1, most + 1):
            rounds.append(self._play(candidate, seeds.draw(rng, count), Purpose.CONFIRM))
            returns = (episodes := join_episodes(rounds)).returns
            state.worst = min(state.worst, float(returns.min()))
            margin = returns.mean() - 2 * returns.std(ddof=1) / np.sqrt(len(returns)) - target
            if not self._passes(episodes) or (played >= least and margin < 0):
                return False
            if played >= least and margin >= (returns.mean() - state.worst) / (len(returns) + 1):
                break
        return True

    def _play(self, candidate: Candidate, episode_seeds: Array, purpose: Purpose, measure: bool = False) -> Episodes:
        began = time.perf_counter()
        episodes = self._rollouts.play(candidate.actor, candidate.weights, episode_seeds, purpose, measure=measure)
        pace, last = (time.perf_counter() - began) / len(episode_seeds), self._last_pace
        self._pace, self._last_pace = min(pace, last), pace  # One of the two may have been compiling.
        self.state.steps += episodes.steps
        self.faults += episodes.faults
        return episodes
