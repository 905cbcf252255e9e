"""What may be said of a finished run."""

import time
from typing import Any, NamedTuple

import numpy as np

from steepest.evaluation.findings import Findings
from steepest.evaluation.margins import Margins
from steepest.planning.recipe import Recipe
from steepest.policy.actors.base import Weights
from steepest.policy.policy import Policy
from steepest.training.examiner import Examiner, steps_of
from steepest.training.scoring import Scored
from steepest.training.validation import Validator

_ENDING_QUESTION = (
    "What does an early ending mean? It was taken as a failure, which training avoids. "
    'If it is the goal, give the task termination="goal".'
)
_WORTH_TELLING = 0.1  # Of the return: what a policy that was passed over must have offered.


class Conclusion(NamedTuple):
    score: Scored
    learnt: bool
    requirements: list[dict[str, Any]]
    margins: Margins | None
    notes: list[str]


def conclude(
    recipe: Recipe, validator: Validator, examiner: Examiner, steps: int, stopped: str, has_failed: bool
) -> Conclusion:
    """Score and examine the best policy. `has_failed` says whether any of training's episodes did."""
    best, allowance, tries = validator.best, validator.allowance, validator.scorer.tries
    assert best is not None
    score = validator.scorer.score(best.candidate, steps)
    start = recipe.policy.weights if isinstance(recipe.policy, Policy) else None
    is_judged = stopped in ("budget", "converged") or (stopped == "time" and allowance.has_time())
    found, before = _examined(recipe, validator, examiner, score, score.candidate.weights), None
    if start and recipe.specification.requirements and not allowance.is_capped:
        before = _examined(recipe, validator, examiner, score, start)
    learnt = not is_judged or _has_learnt(recipe, validator, examiner, score, found, before)
    notes = ["The task has no randomness, so each policy was played once."] * allowance.is_exact
    notes += [] if learnt else [_nothing_learnt(score, start is not None)]
    if (forgone := validator.record.forgone) is not None and forgone > best.mean + _WORTH_TELLING * abs(best.mean):
        notes.append(_passed_over(recipe, forgone, validator.record.was_unstable))
    if not learnt and recipe.task.termination_assumed and has_failed:
        notes.append(_ENDING_QUESTION)
    if (is_judged or stopped == "time") and recipe.target is not None:
        notes.append(_missed_target(recipe.target, score, tries.barred))
    return Conclusion(score, learnt, found.rows(before), found.shown_margins, notes)


def _examined(recipe: Recipe, validator: Validator, examiner: Examiner, score: Scored, weights: Weights) -> Findings:
    """On scenarios that nothing was tuned or chosen on, and the corners. Where few can be had, they are the score's."""
    allowance, count = validator.allowance, None
    if allowance.is_capped or allowance.is_exact:
        count = len(score.returns)
    elif not recipe.specification.requirements and time.perf_counter() > allowance.deadline:
        count = 0
    fresh = None if count is None else validator.scorer.scenarios(count)
    found = examiner.closing(score.candidate.actor, weights, fresh)
    allowance.ledger.steps += steps_of(found)
    return found


def _has_learnt(
    recipe: Recipe, validator: Validator, examiner: Examiner, score: Scored, found: Findings, before: Findings | None
) -> bool:
    """Whether the policy beats the user's start or, without one, a policy that is all zeros."""
    if validator.allowance.is_capped:
        return validator.has_advanced()
    delivered = score.candidate.weights
    untrained = delivered._replace(params=np.zeros_like(delivered.params))
    start = recipe.policy.weights if isinstance(recipe.policy, Policy) else untrained
    if validator.scorer.beats(score, start):
        return True
    if not (examiner.is_alert and examiner.checks.steers):
        return False
    before = before or _examined(recipe, validator, examiner, score, start)  # It may have paid for meeting bounds.
    return examiner.standing(found) < examiner.standing(before)


def _nothing_learnt(score: Scored, is_warm: bool) -> str:
    played = f"on {len(score.returns)} episodes, " * (len(score.returns) > 1)
    if is_warm:
        return f"{played}the result is not clearly better than the policy that it started from.".capitalize()
    return (
        f"The run learnt nothing: {played}its policy is no better than an untrained one. "
        "Try another method, or a reward that shows the way to the goal."
    )


def _passed_over(recipe: Recipe, forgone: float, was_unstable: bool) -> str:
    own = " or ".join(f'"{each.text}"' for each in recipe.specification.requirements if each.is_default)
    reason = (
        'its loop was unstable. To allow that, require "spectral_radius <= 1.1"'
        if was_unstable
        else f"it was further from meeting the task's own {own}. To allow that, require a looser bound"
    )
    return f"A policy that returned {forgone:.4g} in validation was passed over, because {reason}."


def _missed_target(target: float, score: Scored, was_barred: bool) -> str:
    """`was_barred` says that failures or violations alone have kept a policy from being confirmed."""
    if score.mean < target:
        return f"The target of {target:g} was missed."
    if was_barred or score.failed.any():
        return (
            f"The return is above the target of {target:g}, but failures kept it from being confirmed: "
            "none may fail, be unstable or break a requirement."
        )
    return f"The return is above the target of {target:g}, but by too little for the episodes played to confirm it."
