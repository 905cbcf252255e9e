"""Fresh episodes, which chose nothing: to confirm a target, to score the policy, and to compare it with the start."""

import dataclasses
from typing import NamedTuple

import numpy as np

from steepest.core import seeds
from steepest.core.batch import Episodes
from steepest.core.objective import Outcomes
from steepest.core.seeds import Purpose
from steepest.core.statistics import mean_interval
from steepest.core.trees import Array
from steepest.evaluation import paired
from steepest.planning.recipe import Recipe
from steepest.policy import normaliser
from steepest.policy.actors.base import Weights
from steepest.rollouts.pieces import join_episodes
from steepest.training.allowance import NEAR, SCORE_EPISODES, Allowance
from steepest.training.driver import Candidate

_MOST_ROUNDS_FOR_TRIES = 8
_NEAR_MISSES = 3  # For each second look.
_FORGIVING = 0.3  # At each screen, the worst return remembered moves this far toward its mean.
_AMPLE_EPISODES = 30  # Fewer can look steady by luck.
_AMPLE_STEPS = 2000  # Short episodes are cheap, and a few dozen can all miss a rare loss.
_PRECISION = 0.02  # Of the mean: the half-width of an interval that needs no more episodes.


class Scored(NamedTuple):
    candidate: Candidate
    steps: int  # Of training, when it was current.
    returns: Array
    lengths: Array
    failed: Array
    successes: Array | None = None  # Kept for a closing score.

    def joined(self, more: Outcomes) -> "Scored":
        return Scored(*self[:2], *map(np.append, self[2:5], (more.returns, more.lengths, more.failed)))

    def first(self, count: int) -> "Scored":
        return Scored(*self[:2], *(field[:count] for field in self[2:5]))

    @property
    def mean(self) -> float:
        return float(self.returns.mean())


@dataclasses.dataclass
class Tries:
    near_misses: int = 0  # Screens that fell just short of the target.
    confirmations: int = 0
    confirmed: bool = False
    scores: int = 0  # Closing scores that fell short of a target which had seemed confirmed.
    worst: float | None = None  # Of recent episodes.
    barred: bool = False  # Whether failures or violations alone have kept a policy from being confirmed.
    observed: dict[str, list[float]] | None = None  # Where a Controller's observations lay in the closing score.


class Scorer:
    def __init__(self, recipe: Recipe, allowance: Allowance) -> None:
        self._seed, self._target, self._objective = recipe.seed, recipe.target, recipe.specification.objective
        self._allowance, self.tries = allowance, Tries()
        self._may_excuse = recipe.task.termination_assumed and not recipe.specification.needs_search
        self.upheld: Scored | None = None  # The closing score that upheld the target.

    def scenarios(self, count: int) -> Array:
        """The first of the closing score."""
        spent = [self.tries.scores] if self.tries.scores else []
        return seeds.draw(seeds.generator(self._seed, Purpose.SCORE, *spent), count)

    def score(self, candidate: Candidate, steps: int, is_confirmed: bool = False) -> Scored:
        """Episodes until their mean is precise, or they have cost what the training `steps` allow."""
        if self.upheld:
            return self.upheld
        allowance, rounds = self._allowance, []
        most, size = allowance.score_steps(steps), allowance.score_round(is_confirmed)
        count = size
        while True:
            rounds.append(allowance.play(candidate, self.scenarios(count)[-size:], Purpose.SCORE))
            played = join_episodes(rounds)
            mean, low, _ = mean_interval(played.returns)
            is_precise = mean - low <= _PRECISION * abs(mean) and (is_confirmed or count >= _AMPLE_EPISODES)
            left = (min(most, _AMPLE_STEPS) if is_precise else most) - played.steps
            if allowance.is_frugal and not is_confirmed:
                length = played.steps / count
                affordable = max(int(left / length), allowance.least_score(steps, length) - count)
                size = min(max(size, count // 4), affordable)
                is_done = size <= 0
            else:
                is_done = left <= 0 and (count >= SCORE_EPISODES or np.ptp(played.returns) == 0)
            if is_done or allowance.is_capped or allowance.is_exact or not allowance.has_time(size):
                break
            count += size
        if played.inputs and np.isfinite((seen := normaliser.pool(np, played.inputs)).variance).all():
            self.tries.observed = {"mean": seen.mean.tolist(), "spread": np.sqrt(seen.variance).tolist()}
        return Scored(candidate, steps, *played[:3], played.successes)

    def beats(self, score: Scored, start: Weights) -> bool:
        """Whether the policy is better than one with the weights `start`, on the scenarios of its score."""
        allowance, rival = self._allowance, score.candidate._replace(weights=start)
        if np.array_equal(score.candidate.weights.params, start.params):
            return False
        before = score.first(0)
        for count in allowance.rounds_beside(len(score.returns)):
            done = len(before.returns)
            if done and not allowance.has_time(count - done - allowance.score_round()):
                break
            for piece in allowance.pieces(self.scenarios(count)[done:]):
                before = before.joined(allowance.play(rival, piece, Purpose.SCORE))
            if self.is_better(score.first(count), before, is_final=count == len(score.returns)):
                return True
        return False

    def comparable(self, *sides: Scored) -> list[Scored]:
        """An ending that was only assumed to be a failure has been paid for, where going on earns rewards.

        Otherwise a robot that walks, and now and then falls, would lose to one that stands still.
        """
        is_paid_for = self._may_excuse and all(side.mean > 0 for side in sides)
        return [side._replace(failed=side.failed & (not is_paid_for)) for side in sides]

    def is_better(self, after: Scored, before: Scored, is_final: bool = True) -> bool:
        """A few episodes cannot prove even a plain gain. If no more can come, one above its own spread will do."""
        after, before = self.comparable(after, before)
        gains, rank = after.returns - before.returns, self._objective.rank
        is_plain = is_final and gains.mean() > gains.std() and rank(after) > rank(before)
        return bool(is_plain) or paired.verdict(after, before, self._objective) == "better"

    def note(self, screened: Scored) -> None:
        worst = screened.mean if self.tries.worst is None else self.tries.worst
        self.tries.worst = min(worst + _FORGIVING * (screened.mean - worst), float(screened.returns.min()))

    def passes(self, outcomes: Outcomes) -> bool:
        """Whether these episodes meet the target, with no failure."""
        safety, _, value = self._objective.rank(outcomes)
        is_above = self._target is not None and value >= self._target
        self.tries.barred |= is_above and safety != (0, 0)
        return is_above and safety == (0, 0)

    def is_promising(self, screened: Scored) -> bool:
        """Whether to try to confirm. A screen's scenarios may be unlucky, so some near misses get fresh ones."""
        target, count = self._target, len(screened.returns)
        if (passes := self.passes(screened)) or target is None or self._allowance.is_exact or self._allowance.is_capped:
            return passes
        doubt = max(2 * screened.returns.std(ddof=1) / np.sqrt(count), NEAR * abs(target))
        if screened.failed.any() or self._objective.rank(screened).value < target - doubt:
            return False
        self.tries.near_misses += 1
        if self.tries.near_misses % _NEAR_MISSES:
            return False
        fresh = seeds.draw(seeds.generator(self._seed, Purpose.CONFIRM, 0, self.tries.near_misses), count)
        return self.passes(self._allowance.play(screened.candidate, fresh))

    def confirms(self, candidate: Candidate) -> bool:
        """Whether new episodes put the mean two standard errors above the target, with no failure.

        A policy that sometimes falls looks steady until it does. So the episodes go on, up to a limit, until the
        margin would also absorb one as bad as the worst seen lately. They also go on for a margin that more of them
        may yet show. And each try must show more than the last.
        """
        tries, allowance, target = self.tries, self._allowance, self._target
        rounds: list[Episodes] = []
        assert target is not None and tries.worst is not None
        count, most = allowance.round_size(allowance.sizes.round_eighths, 2), allowance.sizes.rounds
        if allowance.is_exact or not allowance.has_room(most * count + allowance.score_round()):
            return allowance.is_exact
        tries.confirmations += 1
        rng = seeds.generator(self._seed, Purpose.CONFIRM, tries.confirmations)
        least = min(2 + tries.confirmations, _MOST_ROUNDS_FOR_TRIES, most)
        first = least if allowance.rollouts.task.cheap and not allowance.is_capped else 1  # Those cost by the call.
        for played in range(first, most + 1):
            scenarios = seeds.draw(rng, count * (1 if rounds else first))
            rounds += [allowance.play(candidate, piece) for piece in allowance.pieces(scenarios)]
            returns = (episodes := join_episodes(rounds)).returns
            tries.worst = min(tries.worst, float(returns.min()))
            error = returns.std(ddof=1) / np.sqrt(len(returns))
            margin = returns.mean() - 2 * error - target
            if not self.passes(episodes) or (played >= least and margin < -error):
                return False
            if played >= least and margin >= (returns.mean() - tries.worst) / (len(returns) + 1):
                break
        return bool(margin >= 0)

    def upholds(self, candidate: Candidate, steps: int) -> bool:
        """A target is only confirmed if the closing score agrees. Otherwise it is spent, and the run goes on."""
        score, tries = self.score(candidate, steps, is_confirmed=True), self.tries
        tries.confirmed = self._target is not None and self._objective.rank(score).value >= self._target
        tries.scores += not tries.confirmed
        self.upheld = score if tries.confirmed else None
        return tries.confirmed
