"""Choosing the policy to deliver. Nothing here feeds back into training."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from steepest.core import seeds, trees
from steepest.core.objective import Rank
from steepest.core.statistics import mean_interval
from steepest.core.trees import Array
from steepest.evaluation.findings import SLACK, STABILITY
from steepest.planning.recipe import Recipe
from steepest.policy import shapes
from steepest.policy.actors.base import Weights
from steepest.training.allowance import Allowance, Ledger
from steepest.training.convergence import Marks
from steepest.training.driver import Candidate
from steepest.training.examiner import TASKS_OWN, Examiner, steps_of
from steepest.training.migration import known
from steepest.training.scoring import Scored, Scorer, Tries

_KEPT = ("champion", "challenger", "score")
_DOUBT = 2 / 3


@dataclasses.dataclass
class Record:
    forgone: float | None = None  # The best return of a policy that lost for what the user did not ask for:
    was_unstable: bool = True  # stability, or else the task's own bounds.
    excess: list[float] | None = None  # The champion's worst in each column of `Findings.excess`, once examined.
    start: list[list[float]] | None = None  # Under a cap: the returns, lengths and failures of the first policy.

    def note(self, loser: Rank, winner: Rank) -> None:
        pairs = zip(loser.compliance, winner.compliance, strict=True)
        decided_by = next((kind for kind, (one, other) in enumerate(pairs) if one != other), None)
        if decided_by in (STABILITY, TASKS_OWN) and (self.forgone is None or loser.value > self.forgone):
            self.forgone, self.was_unstable = loser.value, decided_by == STABILITY


class Validator:
    """Every candidate is screened on the same few episodes. Now and then, the best of them meets the full set.

    Under a cap there is one small set, which screens, selects, shows violations and compares with the start.
    """

    def __init__(self, recipe: Recipe, allowance: Allowance, examiner: Examiner | None = None) -> None:
        self._recipe, self.allowance, self._rank = recipe, allowance, recipe.specification.objective.rank
        self._examiner = examiner if examiner and examiner.checks.validates else None
        self.scorer, self.marks, self.record = Scorer(recipe, allowance), Marks(), Record()
        self._champion: Scored | None = None  # The best on the full set.
        self._challenger: Scored | None = None  # The best screened since the last full validation.

    @property
    def best(self) -> Scored | None:
        return self._champion or self._challenger

    @property
    def is_confirmed(self) -> bool:
        return self.scorer.tries.confirmed

    def check(self, candidate: Candidate, steps: int, thorough: bool = False) -> Scored:
        """Screen a candidate. With `thorough`, nothing is left half validated."""
        allowance, scorer, before = self.allowance, self.scorer, self.allowance.ledger.steps
        thorough |= allowance.is_capped
        if not allowance.ledger.size:
            allowance.calibrate(candidate)
        screened = Scored(candidate, steps, *allowance.play(candidate, self._common(allowance.screen_size))[:3])
        allowance.ledger.length = float(screened.lengths.mean())
        scorer.note(screened)
        self.marks.note_screen(screened)
        confirmed = scorer.is_promising(screened) and self._complies(screened) and scorer.confirms(candidate)
        allowance.note_screen(steps, screened.mean, allowance.ledger.steps - before)
        # A policy that the user started from gives way only to one that beats it on the full set.
        if confirmed and not (self._champion and self._champion.steps == 0):
            if scorer.upholds(candidate, steps):
                self._champion, self._challenger, self.record.excess = screened, None, None
            elif thorough:
                self._promote(screened, steps, thorough)
        elif confirmed or thorough:
            if self._promote(screened, steps, thorough) and confirmed:
                scorer.upholds(candidate, steps)
        elif not self._challenger or self._is_steered or self._matches(screened, self._challenger):
            self._challenger = screened
        is_decisive = allowance.is_frugal and self.marks.awaits_judgement(allowance.patience, steps)
        is_due = thorough or is_decisive or allowance.affords_full(steps)
        if self._challenger and is_due and allowance.has_time(allowance.full_size(steps)) and not self.is_confirmed:
            is_outdone = thorough and allowance.is_frugal and self._matches(screened, self._challenger)
            if not is_outdone:
                self._promote(self._challenger, steps, thorough)
            self._challenger = None
        if allowance.is_capped and self._champion and not self.record.start:
            self.record.start = [each.tolist() for each in self._champion[2:5]]
        return screened

    def has_converged(self, patience: int) -> bool:
        """Whether validation has stalled, with no failure left to mend."""
        is_safe = self._champion is not None and not self._champion.failed.any()
        if self._examiner and self._examiner.has_hope and self.record.excess:
            is_safe &= not self._examiner.violations(np.array(self.record.excess))[:3].any()
        return is_safe and self.marks.has_stalled(patience)

    def has_advanced(self) -> bool:
        """Under a cap: whether the best policy is clearly better than the first that was checked."""
        best = self._champion
        assert best is not None and self.record.start
        if not best.steps or self.allowance.is_exact or self._is_steered:
            return best.steps > 0
        return self.scorer.is_better(best, Scored(*best[:2], *map(np.array, self.record.start)))

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """A candidate's actor is stored as its shape, or as None if it is that of the user's start."""
        kinds, arrays, start = {}, {}, getattr(self._recipe.policy, "actor", None)
        for name, scored in zip(_KEPT, (self._champion, self._challenger, self.scorer.upheld), strict=True):
            if scored:
                actor: Any = scored.candidate.actor
                shape = None if actor == start else shapes.to_json(actor)
                kinds[name] = {"method": scored.candidate.method, "policy": shape}
                arrays[name] = scored._asdict() | {"candidate": scored.candidate.weights}
        state = vars(self.allowance.ledger) | vars(self.scorer.tries) | vars(self.marks) | vars(self.record)
        return state | {"kept": kinds}, trees.flatten(arrays)

    def restore(self, state: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        scorer = self.scorer
        self.allowance.ledger, scorer.tries = known(Ledger, state), known(Tries, state)
        self.marks, self.record = known(Marks, state), known(Record, state)
        kept: dict[str, Scored] = {}
        for name in _KEPT:
            if own := trees.branch(arrays, name):
                method, shape = state["kept"][name]["method"], state["kept"][name]["policy"]
                actor, weights = self._recipe.actor(shape and shapes.from_json(shape)), trees.branch(own, "candidate")
                outcomes = map(own.get, Scored._fields[2:])
                kept[name] = Scored(Candidate(method, actor, Weights(**weights)), int(own["steps"]), *outcomes)
        self._champion, self._challenger, scorer.upheld = map(kept.get, _KEPT)
        if self.is_confirmed and self._champion and not scorer.upheld:  # Another release did not check this.
            scorer.upholds(*self._champion[:2])

    def _matches(self, scored: Scored, other: Scored) -> bool:
        ours, theirs = map(self._rank, self.scorer.comparable(scored, other))
        return ours >= theirs

    def _common(self, count: int) -> Array:
        return seeds.draw(seeds.generator(self._recipe.seed, seeds.Purpose.VALIDATE), count)

    def _extended(self, scored: Scored, count: int) -> Scored:
        """On at least the first `count` scenarios of the full set."""
        for piece in self.allowance.pieces(self._common(count)[len(scored.returns) :]):
            rest = self.allowance.play(scored.candidate, piece)
            self.allowance.ledger.full_steps += rest.steps
            scored = scored.joined(rest)
        return scored

    def _promote(self, scored: Scored, steps: int, is_last: bool) -> bool:
        """Play the rest of the full set. Returns whether the candidate is now the champion."""
        marks, count = self.marks, self.allowance.full_size(steps)
        scored, excess, is_sounder = self._extended(scored, count), None, True
        marks.judged_at = self.allowance.ledger.screened_at
        if earlier := self._champion:
            self._champion = self._extended(earlier, count)
            marks.mark = marks.mark and marks.mark + (self._champion.mean - earlier.mean)
            excess, ours, theirs = self._contest(scored.first(count), self._champion.first(count), is_last)
            self.record.note(*sorted((ours, theirs)))
            if ours <= theirs:
                return False
            is_sounder = _soundness(ours) > _soundness(theirs)
        marks.note_champion(scored, is_sounder)
        self._champion, self.record.excess = scored, excess
        return True

    def _contest(self, scored: Scored, champion: Scored, is_last: bool) -> tuple[list[float] | None, Rank, Rank]:
        """The challenger's excess, and both ranks. Neither is examined where that could not change the outcome."""
        scored, champion = self.scorer.comparable(scored, champion)
        record, examiner, ours, theirs = self.record, self._examiner, self._rank(scored), self._rank(champion)
        if is_last and self.allowance.is_frugal:
            ours = ours._replace(value=ours.value + _benefit_of_the_doubt(scored, champion))
        if not (examiner and ours.safety == theirs.safety):
            return None, ours, theirs
        if record.excess is None or self._is_steered:  # Harder scenarios may have been found since.
            again = self._examine(champion, record.excess is None)
            record.excess = np.maximum(again, record.excess or again).tolist()
        theirs = self._rank(champion, examiner.violations(np.array(record.excess)))
        if not any(theirs.compliance) and ours.value <= theirs.value:
            return None, theirs, theirs
        excess = self._examine(scored)
        return excess.tolist(), self._rank(scored, examiner.violations(excess))._replace(value=ours.value), theirs

    def _examine(self, scored: Scored, whole: bool = True) -> Array:
        """Its worst excess on the hard scenarios and, if `whole`, on the survey."""
        examiner = self._examiner
        assert examiner is not None
        if self.allowance.is_capped or self.allowance.is_exact:
            corners = examiner.specification.task.corner_scenarios
            scenarios, whole = np.append(self._common(self.allowance.ledger.size), corners), True
        else:
            hard = examiner.hard[: None if examiner.checks.steers else 0]  # Only a search finds any.
            scenarios = np.append(hard, examiner.survey[: None if whole else 0])
        found = examiner.read(*scored.candidate[1:], scenarios, None if whole else examiner.checks.analysed)
        self.allowance.ledger.steps += steps_of(found)
        return found.excess.max(axis=0, initial=SLACK)

    def _complies(self, scored: Scored) -> bool:
        """A target is no reason to stop with a loop that is unstable or breaks the user's requirements."""
        is_broken = bool(self._examiner and self._examiner.violations(self._examine(scored))[:3].any())
        self.scorer.tries.barred |= is_broken
        return not is_broken

    @property
    def _is_steered(self) -> bool:
        return bool(self._examiner and self._examiner.is_alert)


def _benefit_of_the_doubt(ours: Scored, theirs: Scored) -> float:
    """What is added to our return, or taken from it, in favour of the later of two trained policies.

    Training usually improves a policy, and the earlier one was picked for its luck on these very episodes. So it must
    lead by most of the margin of a 95% interval: 1.4 standard errors, or more where episodes are few.
    """
    if not theirs.steps or len(ours.returns) < 2:
        return 0.0
    lead = mean_interval(ours.returns - theirs.returns)
    return float(np.sign(ours.steps - theirs.steps)) * (lead.high - lead.value) * _DOUBT


def _soundness(rank: Rank) -> tuple[Any, ...]:
    """Without the reserves, whose own ups and downs are no progress."""
    return rank.safety, np.round(rank.compliance[:4], 2).tolist()
