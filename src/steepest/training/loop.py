"""The training loop."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from steepest.core.objective import success_rate
from steepest.core.trees import Array
from steepest.training.capping import Spent
from steepest.training.conclusion import conclude, write
from steepest.training.driver import Report
from steepest.training.folder import RunFolder
from steepest.training.interruption import interruption
from steepest.training.run import Row, Run
from steepest.training.state import State

Callback: TypeAlias = Callable[[Row], object]

_WRITING_SECONDS = 0.2  # For a run's files.
_ANALYSIS_SECONDS = 2.0  # For margins, which are compiled first.
_PATIENT_ITERATIONS = 30  # The fewest without an advance that may end a run.
_CHECKPOINT_SECONDS = 2.0
_CHECKPOINT_SHARE = 0.02  # Of the time. A large checkpoint is written less often.


class Trainer:
    def __init__(self, state: State) -> None:
        self.state, self._is_spent = state, False
        self._durations = 0.0, 0.0  # Of the last two iterations.

    def restore(self, header: Mapping[str, Any], arrays: Mapping[str, Array], is_ours: bool) -> None:
        notes, progress = self.state.restore(header, arrays, is_ours), self.state.progress
        if not self._reason_to_stop():
            progress.notes += [note for note in notes if note not in progress.notes]

    def run(self, folder: RunFolder | None, callback: Callback | None, on_start: Callable[..., Any] | None) -> Run:
        state, plan, allowance = self.state, self.state.plan, self.state.allowance
        if plan.seconds:
            allowance.deadline = state.began + plan.seconds - state.progress.seconds - _WRITING_SECONDS * bool(folder)
        allowance.recorder.is_on = bool(folder)
        if on_start:
            on_start(plan.describe(state.recipe), plan.budget)
        with interruption() as interrupted:
            self._begin(folder)
            save_at = time.perf_counter() + _CHECKPOINT_SECONDS
            while not (stopped := self._reason_to_stop()) and not interrupted.is_set():
                row = self._iterate()
                if callback and row:
                    callback(dict(row))
                if folder and (now := time.perf_counter()) >= save_at:
                    state.save(folder)
                    save_at = now + max(_CHECKPOINT_SECONDS, (time.perf_counter() - now) / _CHECKPOINT_SHARE)
            return self._close(stopped, folder)

    def _begin(self, folder: RunFolder | None) -> None:
        state, best = self.state, self.state.validator.best
        check, score = state.plan.closing_episodes(state.recipe)
        if folder and best:  # After Ctrl-C, the folder's policy is newer than the checkpoint's.
            folder.saved = best.candidate.weights
        if (state.start or state.counted) and not best:
            state.keep_back(score)
            state.validator.check(state.schedule.candidate(), 0, thorough=True)
        state.keep_back(score + check * (1 + bool(best and state.recipe.specification.needs_episodes)))

    def _close(self, stopped: str | None, folder: RunFolder | None) -> Run:
        state, validator, allowance = self.state, self.state.validator, self.state.allowance
        if folder and not stopped:
            state.save(folder)  # Before the closing validation, which an unbroken run would not make.
        if stopped != "target" and state.progress.closed_at != state.progress.steps:
            state.keep_back(state.plan.closing_episodes(state.recipe)[1])
            for place, candidate in enumerate(state.schedule.candidates()):
                if not validator.is_confirmed and (place == 0 or allowance.has_time(allowance.ledger.size)):
                    with contextlib.suppress(Spent):
                        validator.check(candidate, state.progress.steps, thorough=True)
            state.progress.closed_at = state.progress.steps
        if folder and stopped:
            folder.saved = None
            state.save(folder)
        state.keep_back(0)
        run, score = conclude(state, "target" if validator.is_confirmed else stopped or "interrupted", folder)
        if folder and state.counted:  # The score's episodes count in a resume too.
            state.save(folder)
        return write(state, run, score, folder) if folder else run

    def _reason_to_stop(self) -> str | None:
        state, steps, schedule = self.state, self.state.progress.steps, self.state.schedule
        if state.validator.is_confirmed:
            return "target"
        if self._is_spent or not schedule.upcoming(state.plan.budget - steps):
            return "converged" if steps and schedule.driver(schedule.role).is_finished else "budget"
        if self._is_late():
            return "time"
        if not (state.plan.patience and steps) or schedule.is_trying:
            return None
        patience = max(state.plan.patience, _PATIENT_ITERATIONS * schedule.driver(schedule.role).cost)
        closed = state.progress.closed_at == steps  # The closing validation must not revive a run on resume.
        return "converged" if closed or schedule.is_creeping or state.validator.has_converged(patience) else None

    def _is_late(self) -> bool:
        """Whether another iteration would leave too little time to close. One of the last two may have compiled."""
        seconds, allowance = self.state.plan.seconds, self.state.allowance
        closing = allowance.closing_seconds + _ANALYSIS_SECONDS * self.state.plan.checks.validates
        kept = min(closing, seconds / 3) + seconds / 50 + min(self._durations)
        return time.perf_counter() + kept >= allowance.deadline

    def _iterate(self) -> Row | None:
        state, progress, schedule, plan = self.state, self.state.progress, self.state.schedule, self.state.plan
        share = max(progress.steps / plan.budget, state.counted.played / plan.episodes if state.counted else 0)
        share, began = max(share, min(state.seconds / (plan.seconds or math.inf), 1)), time.perf_counter()
        try:
            report = schedule.advance(plan.budget - progress.steps, share)
        except Spent:
            self._is_spent = True
            return None
        self._durations = self._durations[1], time.perf_counter() - began
        if report.is_fresh_start:
            state.validator.marks.begin_again(progress.steps + 1)
            state.plan = dataclasses.replace(plan, stages=tuple(schedule.stages.values()))
            state.record["plan"] = state.plan.to_json()
        progress.steps += report.steps
        state.allowance.ledger.credit += report.steps * schedule.stages[schedule.role].step_cost
        validation, succeeded = None, success_rate(state.rollouts.successes) if len(report.returns) else None
        if state.allowance.is_due(progress.steps, report):
            with contextlib.suppress(Spent):
                validation = state.validator.check(schedule.candidate(), progress.steps).mean
        progress.note_faults([*report.faults, *state.allowance.take_faults()])
        state.history.append(_row(state, report, validation, succeeded))
        return state.history[-1]


def _row(state: State, report: Report, validation: float | None, succeeded: float | None) -> Row:
    best, schedule, count = state.validator.best, state.schedule, len(report.returns)
    return {
        "iteration": len(state.history) + 1,
        "steps": state.progress.steps,
        "seconds": round(state.seconds, 4),
        "return": float(report.returns.mean()) if count else None,
        "episodes": count,
        "failures": report.failures,
        "validation": validation,
        "best": best.mean if best else None,
        "method": schedule.stages[schedule.role].method.name,
        **({"episodes_played": state.counted.played} if state.counted else {}),
        **({} if succeeded is None else {"success_rate": succeeded}),
        **({} if count else {"estimated_return": report.level}),
        **report.info,
    }
