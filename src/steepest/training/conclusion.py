"""What may be said of a finished run."""

import dataclasses
import time

import numpy as np

from steepest.core.errors import SteepestError
from steepest.core.objective import success_rate
from steepest.evaluation.findings import Findings
from steepest.planning.recipe import Recipe
from steepest.policy.actors.base import Weights
from steepest.policy.policy import FILE_NAME
from steepest.training.examiner import steps_of
from steepest.training.folder import RunFolder
from steepest.training.run import Run
from steepest.training.scoring import Scored
from steepest.training.state import State

_ENDING_QUESTION = (
    "What does an early ending mean? It was taken as a failure, which training avoids. "
    'If it is the goal, give the task termination="goal".'
)
_WORTH_TELLING = 0.1  # Of the return: what a policy that was passed over must have offered.


def conclude(state: State, stopped: str, folder: RunFolder | None) -> tuple[Run, Scored]:
    """Score and examine the best policy."""
    recipe, progress, allowance, best = state.recipe, state.progress, state.allowance, state.validator.best
    assert best is not None
    score = state.validator.scorer.score(best.candidate, progress.steps)
    is_judged = stopped in ("budget", "converged") or (stopped == "time" and allowance.has_time())
    found, before = _examined(state, score, best.candidate.weights), None
    if state.start and recipe.specification.requirements and not allowance.is_capped:
        before = _examined(state, score, state.start)
    learnt = not is_judged or _has_learnt(state, score, found, before)
    policy = state.policy(best.candidate)
    facts = recipe.task.assess(policy)
    is_sound = (learnt or state.start) and facts.get("stable", True)
    progress.note_faults(allowance.take_faults())
    notes = [*state.plan.notes(recipe), *progress.notes, *(folder.unsaved.values() if folder else ())]
    notes += [*state.rollouts.task.notes(score), *progress.fault_notes(), *_remarks(state, best, score, learnt)]
    if (is_judged or stopped == "time") and recipe.target is not None:
        notes.append(_missed_target(recipe.target, score, state.validator.scorer.tries.barred))
    run = Run(
        policy=policy,
        last_policy=state.policy(state.schedule.candidate()),
        score=score.mean,
        returns=score.returns,
        failure_rate=float(score.failed.mean()),
        success_rate=success_rate(score.successes),
        validated=best.mean,
        steps=progress.steps,
        evaluation_steps=max(allowance.ledger.steps + progress.overhead_steps + state.rollouts.overhead_steps, 0),
        seconds=state.seconds,
        history=state.history,
        method=recipe.method.name,
        description=state.plan.describe(recipe, state.schedule.begun),
        chosen=best.candidate.method,
        stopped="stalled" if stopped == "converged" and not is_sound else stopped,
        target=recipe.target,
        learnt=learnt,
        path=state.rollouts.path,
        facts=facts,
        notes=notes,
        out=folder.path if folder else None,
        plan=state.plan.to_json(),
        requirements=found.rows(before),
        margins=found.shown_margins,
        episodes_played=state.counted.played if state.counted else None,
    )
    return run, score


def write(state: State, run: Run, score: Scored, folder: RunFolder) -> Run:
    """The policy, the result and the page. The run comes back with the steps that the page took."""
    run.policy.save(folder.path / FILE_NAME)
    scenarios, allowance = state.validator.scorer.scenarios(len(score.returns)), state.allowance
    shown = allowance.recorder.show(run, score, scenarios, state.start, allowance.deadline - time.perf_counter())
    run = dataclasses.replace(run, evaluation_steps=run.evaluation_steps + shown.steps)
    try:
        folder.write_result(state.record, run, shown)
    except SteepestError as error:  # The policy is safe, and its score must not be lost with the report.
        run.notes.append(f"{error} A resume writes it again.")
    return run


def _examined(state: State, score: Scored, weights: Weights) -> Findings:
    """On scenarios that nothing was tuned or chosen on, and the corners. Where few can be had, they are the score's."""
    allowance, count = state.allowance, None
    if allowance.is_capped or allowance.is_exact:
        count = len(score.returns)
    elif not state.recipe.specification.requirements and time.perf_counter() > allowance.deadline:
        count = 0
    fresh = None if count is None else state.validator.scorer.scenarios(count)
    found = state.examiner.closing(score.candidate.actor, weights, fresh)
    allowance.ledger.steps += steps_of(found)
    return found


def _has_learnt(state: State, score: Scored, found: Findings, before: Findings | None) -> bool:
    """Whether the policy beats the user's start or, without one, a policy that is all zeros."""
    if state.allowance.is_capped:
        return state.validator.has_advanced()
    delivered, examiner = score.candidate.weights, state.examiner
    start = state.start or delivered._replace(params=np.zeros_like(delivered.params))
    if state.validator.scorer.beats(score, start):
        return True
    if not (examiner.is_alert and examiner.checks.steers):
        return False
    before = before or _examined(state, score, start)  # It may have paid for meeting bounds.
    return examiner.standing(found) < examiner.standing(before)


def _remarks(state: State, best: Scored, score: Scored, learnt: bool) -> list[str]:
    record = state.validator.record
    notes = ["The task has no randomness, so each policy was played once."] * state.allowance.is_exact
    notes += [] if learnt else [_nothing_learnt(score, state.start is not None)]
    if record.forgone is not None and record.forgone > best.mean + _WORTH_TELLING * abs(best.mean):
        notes.append(_passed_over(state.recipe, record.forgone, record.was_unstable))
    if not learnt and state.recipe.task.termination_assumed and any(row["failures"] for row in state.history):
        notes.append(_ENDING_QUESTION)
    return notes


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
