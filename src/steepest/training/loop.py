"""The training loop."""

import contextlib
import dataclasses
import functools
import json
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

import steepest
from steepest.core import trees
from steepest.core.errors import SteepestError
from steepest.core.objective import success_rate
from steepest.core.trees import Array
from steepest.planning.plan import ENDLESS, Plan
from steepest.planning.recipe import Recipe
from steepest.planning.stage import Stage
from steepest.policy.actors.base import Weights
from steepest.policy.policy import FILE_NAME, Policy
from steepest.rollouts import Rollouts
from steepest.tasks.rationing import too_few
from steepest.training import migration
from steepest.training.allowance import Allowance
from steepest.training.behaviour import is_worth_recording
from steepest.training.capping import CountedRollouts, Spent
from steepest.training.centring import centred, first_observation
from steepest.training.checkpoint import Progress, departures
from steepest.training.conclusion import conclude
from steepest.training.driver import Candidate, Driver, open_driver
from steepest.training.examiner import Examiner
from steepest.training.folder import RunFolder, versions
from steepest.training.interruption import interruption
from steepest.training.run import Row, Run
from steepest.training.schedule import Schedule
from steepest.training.scoring import Scored
from steepest.training.validation import Validator

Callback: TypeAlias = Callable[[Row], object]

_WRITING_SECONDS = 0.2  # For a run's files.
_ANALYSIS_SECONDS = 2.0  # For margins, which are compiled first.
_CHECKPOINT_SECONDS = 2.0
_CHECKPOINT_SHARE = 0.02  # Of the time. A large checkpoint is written less often.


class Trainer:
    def __init__(self, recipe: Recipe, plan: Plan, rollouts: Rollouts, began: float, identity: Any) -> None:
        """`identity` is the task's, as first stored."""
        task, specification, self._counted = recipe.task, recipe.specification, None
        if plan.episodes or (task.is_deterministic and rollouts.path != "compiled"):
            records = bool(specification.needs_episodes or specification.asked) or is_worth_recording(
                task, plan.episodes
            )
            rollouts = CountedRollouts(rollouts, plan.episodes or ENDLESS, task.is_deterministic, records)
            rollouts.charge(task.trials)
            self._counted = rollouts if plan.episodes else None
        self._recipe, self._plan, self._rollouts, self._began, self._identity = recipe, plan, rollouts, began, identity
        self._inherited: dict[str, Weights] = {}
        normalises = any(getattr(stage.method, "normalise", False) for stage in plan.stages)
        rollouts.charge(normalises)
        seen = first_observation(rollouts.task) if normalises else None
        self._examiner = examiner = Examiner(recipe, plan.checks, rollouts)
        self._schedule = Schedule(
            plan.stages, functools.partial(_driver, recipe, rollouts, examiner, seen, self._inherited)
        )
        self._allowance = Allowance(recipe, plan, rollouts)
        self._validator = Validator(recipe, self._allowance, examiner)
        self._is_spent, self._durations = False, (0.0, 0.0)
        self._progress, self._about = Progress(), recipe.task.about()
        self.history: list[Row] = []
        self._first_versions: dict[str, str] = {}

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        asked = self._recipe.to_json(self._identity)
        return {"recipe": asked | ({"gpu": self._plan.gpu} if self._plan.gpu else {}), "plan": self._plan.to_json()}

    def run(self, folder: RunFolder | None, callback: Callback | None, on_start: Callable[..., Any] | None) -> Run:
        progress, validator, allowance = self._progress, self._validator, self._allowance
        if self._plan.seconds:
            allowance.deadline = self._began + self._plan.seconds - progress.seconds - _WRITING_SECONDS * bool(folder)
        allowance.recorder.is_on = bool(folder)
        if on_start:
            on_start(self._plan.describe(self._recipe), self._plan.budget)
        with interruption() as interrupted:
            check, score = self._plan.closing_episodes(self._recipe)
            is_resumed = bool(validator.best)
            if folder and validator.best:  # After Ctrl-C, the folder's policy is newer than the checkpoint's.
                folder.saved = validator.best.candidate.weights
            if (isinstance(self._recipe.policy, Policy) or self._counted) and not is_resumed:
                self._keep_back(score)
                validator.check(self._schedule.candidate(), 0, thorough=True)
            self._keep_back(score + check * (1 + (is_resumed and self._recipe.specification.needs_episodes)))
            save_at = time.perf_counter() + _CHECKPOINT_SECONDS
            while not (stopped := self._reason_to_stop()) and not interrupted.is_set():
                row = self._iterate()
                if callback and row:
                    callback(dict(row))
                if folder and (now := time.perf_counter()) >= save_at:
                    self._save(folder)
                    save_at = now + max(_CHECKPOINT_SECONDS, (time.perf_counter() - now) / _CHECKPOINT_SHARE)
            if folder and not stopped:
                self._save(folder)  # Before the closing validation, which an unbroken run would not make.
            if stopped != "target" and progress.closed_at != progress.steps:
                self._keep_back(score)
                for place, candidate in enumerate(self._schedule.candidates()):
                    if not validator.is_confirmed and (place == 0 or allowance.has_time(allowance.ledger.size)):
                        with contextlib.suppress(Spent):
                            validator.check(candidate, progress.steps, thorough=True)
                progress.closed_at = progress.steps
            if folder and stopped:
                folder.saved = None
                self._save(folder)
            self._keep_back(0)
            run, scored = self._result("target" if validator.is_confirmed else stopped or "interrupted", folder)
            if folder and self._counted:  # The score's episodes count in a resume too.
                self._save(folder)
            return self._write(folder, run, scored) if folder else run

    def _write(self, folder: RunFolder, run: Run, score: Scored) -> Run:
        run.policy.save(folder.path / FILE_NAME)
        scenarios, given = self._validator.scorer.scenarios(len(score.returns)), self._recipe.policy
        start = given.weights if isinstance(given, Policy) else None
        shown = self._allowance.recorder.show(
            run, score, scenarios, start, self._allowance.deadline - time.perf_counter()
        )
        run = dataclasses.replace(run, evaluation_steps=run.evaluation_steps + shown.steps)
        try:
            folder.write_result(self.record, run, shown)
        except SteepestError as error:  # The policy is safe, and its score must not be lost with the report.
            run.notes.append(f"{error} A resume writes it again.")
        return run

    def _is_late(self) -> bool:
        """Whether another iteration would leave too little time to close. One of the last two may have compiled."""
        seconds, allowance = self._plan.seconds, self._allowance
        closing = allowance.closing_seconds + _ANALYSIS_SECONDS * self._plan.checks.validates
        kept = min(closing, seconds / 3) + seconds / 50 + min(self._durations)
        return time.perf_counter() + kept >= allowance.deadline

    def _keep_back(self, episodes: int) -> None:
        if self._counted:
            self._counted.limit = self._plan.episodes - episodes

    def _reason_to_stop(self) -> str | None:
        steps, schedule = self._progress.steps, self._schedule
        if self._validator.is_confirmed:
            return "target"
        if self._is_spent or not schedule.upcoming(self._plan.budget - steps):
            return "converged" if steps and schedule.driver(schedule.role).is_finished else "budget"
        if self._is_late():
            return "time"
        if not (self._plan.patience and steps) or schedule.is_trying:
            return None
        patience = max(self._plan.patience, 30 * schedule.driver(schedule.role).cost)
        closed = self._progress.closed_at == steps  # The closing validation must not revive a run on resume.
        return "converged" if closed or self._validator.has_converged(patience) else None

    def _iterate(self) -> Row | None:
        progress, validator, schedule, budget = self._progress, self._validator, self._schedule, self._plan.budget
        share = max(progress.steps / budget, self._counted.played / self._plan.episodes if self._counted else 0)
        share, began = max(share, min(self._seconds / (self._plan.seconds or math.inf), 1)), time.perf_counter()
        try:
            report = schedule.advance(budget - progress.steps, share)
            self._durations = self._durations[1], time.perf_counter() - began
        except Spent:
            self._is_spent = True
            return None
        if report.is_fresh_start:
            validator.marks.begin_again(progress.steps + 1)
            self._plan = dataclasses.replace(self._plan, stages=tuple(schedule.stages.values()))
            self.record["plan"] = self._plan.to_json()
        progress.steps += report.steps
        self._allowance.ledger.credit += report.steps * schedule.stages[schedule.role].step_cost
        validation, succeeded = None, success_rate(self._rollouts.successes) if len(report.returns) else None
        if self._allowance.is_due(progress.steps, report):
            with contextlib.suppress(Spent):
                validation = validator.check(schedule.candidate(), progress.steps).mean
        progress.note_faults([*report.faults, *self._allowance.take_faults()])
        self.history.append(
            {
                "iteration": len(self.history) + 1,
                "steps": progress.steps,
                "seconds": round(self._seconds, 4),
                "return": float(report.returns.mean()) if len(report.returns) else None,
                "episodes": len(report.returns),
                "failures": report.failures,
                "validation": validation,
                "best": validator.best.mean if validator.best else None,
                "method": schedule.stages[schedule.role].method.name,
                **({"episodes_played": self._counted.played} if self._counted else {}),
                **({} if succeeded is None else {"success_rate": succeeded}),
                **({} if len(report.returns) else {"estimated_return": report.level}),
                **report.info,
            }
        )
        return self.history[-1]

    @property
    def _seconds(self) -> float:
        return self._progress.seconds + time.perf_counter() - self._began

    def _policy(self, candidate: Candidate) -> Policy:
        observed = self._validator.scorer.tries.observed
        return Policy(candidate.actor, candidate.weights, self._about | ({"observed": observed} if observed else {}))

    def _result(self, stopped: str, folder: RunFolder | None) -> tuple[Run, Scored]:
        recipe, progress, best = self._recipe, self._progress, self._validator.best
        assert best is not None
        has_failed = any(row["failures"] for row in self.history)
        found = conclude(recipe, self._validator, self._examiner, progress.steps, stopped, has_failed)
        score, policy = found.score, self._policy(best.candidate)
        facts = recipe.task.assess(policy)
        progress.note_faults(self._allowance.take_faults())
        notes = [*self._plan.notes(recipe), *progress.notes, *(folder.unsaved.values() if folder else ())]
        notes += [*self._rollouts.task.notes(score), *progress.fault_notes()]
        is_sound = (found.learnt or isinstance(recipe.policy, Policy)) and facts.get("stable", True)
        overhead = progress.overhead_steps + self._rollouts.overhead_steps
        return Run(
            policy=policy,
            last_policy=self._policy(self._schedule.candidate()),
            score=score.mean,
            returns=score.returns,
            failure_rate=float(score.failed.mean()),
            success_rate=success_rate(score.successes),
            validated=best.mean,
            steps=progress.steps,
            evaluation_steps=max(self._allowance.ledger.steps + overhead, 0),
            seconds=self._seconds,
            history=self.history,
            method=self._recipe.method.name,
            description=self._plan.describe(self._recipe, self._schedule.begun),
            chosen=best.candidate.method,
            stopped="stalled" if stopped == "converged" and not is_sound else stopped,
            target=recipe.target,
            learnt=found.learnt,
            path=self._rollouts.path,
            facts=facts,
            notes=notes + found.notes,
            out=folder.path if folder else None,
            plan=self._plan.to_json(),
            requirements=found.requirements,
            margins=found.margins,
            episodes_played=self._counted.played if self._counted else None,
        ), score

    def _save(self, folder: RunFolder) -> None:
        validation, best = self._validator.snapshot()
        overhead = self._progress.overhead_steps + self._rollouts.overhead_steps
        progress = dataclasses.replace(self._progress, seconds=self._seconds, overhead_steps=overhead)
        progress.episodes_begun = self._rollouts.task.episodes_begun
        progress.played = self._counted.played if self._counted else 0
        header = self.record | {"progress": dataclasses.asdict(progress), "validation": validation}
        header["versions"] = versions() | self._first_versions  # A race loads JAX only when it needs it.
        history = np.frombuffer(json.dumps(self.history).encode(), np.uint8)
        arrays = trees.flatten({"schedule": self._schedule.snapshot(), "best": best, "history": history})
        leader = self._validator.best
        folder.write_progress(self._policy(leader.candidate) if leader else None, header, arrays, self.history)

    def restore(self, header: Mapping[str, Any], arrays: Mapping[str, Array], is_ours: bool) -> None:
        """`is_ours` says that this release wrote the checkpoint."""
        progress = self._progress = migration.known(Progress, header["progress"])
        if progress.steps > self._plan.budget:
            raise SteepestError(f"This run has already taken {progress.steps:,} steps; --steps is its total.")
        if self._counted:
            self._counted.played += progress.played
            least = self._counted.played + self._plan.closing_episodes(self._recipe)[1]
            if least > self._plan.episodes:
                raise SteepestError(too_few(self._plan.episodes, least, progress.played))
            self._keep_back(least - self._counted.played)
        self.history, saved = json.loads(arrays["history"].tobytes()), trees.branch(arrays, "schedule")
        is_exact = self._schedule.restore(
            saved if is_ours else migration.fitted(saved, self._schedule, self._inherited)
        )
        self._rollouts.task.skip(progress.episodes_begun)
        self._validator.restore(header["validation"], trees.branch(arrays, "best"))
        self._first_versions = dict(header.get("versions", {})) | {"steepest": steepest.__version__}
        if not self._reason_to_stop():
            notes = departures(progress.steps, self._first_versions, is_exact, is_ours)
            progress.notes += [note for note in notes if note not in progress.notes]


def _driver(
    recipe: Recipe, rollouts: Rollouts, examiner: Examiner, seen: Array, inherited: Mapping[str, Weights], stage: Stage
) -> Driver:
    """`inherited` has the last policy of each stage that another release began."""
    start = recipe.start(stage.policy)
    start = start if seen is None else centred(start, seen)
    if (last := inherited.get(stage.role)) and last.params.shape == start.weights.params.shape:
        start = start._replace(weights=last)
    driver = open_driver(stage.method, start, rollouts, recipe.seed)
    driver.examiner = examiner
    return driver
