"""The training loop."""

import dataclasses
import json
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from steepest.core import storage, trees
from steepest.core.errors import SteepestError
from steepest.policy.policy import FILE_NAME, Policy
from steepest.rollouts import Rollouts
from steepest.training.driver import Candidate, Driver
from steepest.training.folder import CHECKPOINT, RunFolder, versions
from steepest.training.interruption import interruption
from steepest.training.recipe import Recipe
from steepest.training.run import Row, Run
from steepest.training.validation import Validator

Callback: TypeAlias = Callable[[Row], object]

DEFAULT_STEPS = 1_000_000
_CHECKPOINT_SECONDS = 2.0
_CHECKPOINT_SHARE = 0.02  # Of the time. A large checkpoint is written less often.


def default_budget(iteration_cost: int) -> int:
    return max(DEFAULT_STEPS, 300 * iteration_cost)


@dataclasses.dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    closed_at: int = -1  # The step count at which the closing validation was last made.
    overhead_steps: int = 0
    faults: int = 0
    first_fault: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)


class Trainer:
    def __init__(self, recipe: Recipe, rollouts: Rollouts, driver: Driver, began: float) -> None:
        self._recipe, self._rollouts, self._driver, self._began = recipe, rollouts, driver, began
        self.description = driver.description
        self.budget = recipe.steps or default_budget(driver.cost) * (1 if recipe.target is None else 3)
        if not driver.fits(self.budget):
            raise SteepestError(
                f"A budget of {self.budget:,} steps is too small: one iteration of {driver.description} "
                f"on this task needs {driver.cost:,}."
            )
        self._validator = Validator(rollouts, recipe.seed, self.budget, recipe.target, recipe.validate_every)
        self._progress, self._about = Progress(), recipe.task.about()
        self.record = recipe.to_json()
        self.history: list[Row] = []
        self._saved_best: Candidate | None = None
        self._first_versions: dict[str, str] = {}

    def run(self, folder: RunFolder | None, callback: Callback | None) -> Run:
        progress, validator = self._progress, self._validator
        with interruption() as interrupted:
            if isinstance(self._recipe.policy, Policy) and not validator.best:
                validator.check(self._driver.candidate(), 0, thorough=True)
            save_at = time.perf_counter() + _CHECKPOINT_SECONDS
            while not (stopped := self._reason_to_stop()) and not interrupted.is_set():
                row = self._iterate()
                if callback:
                    callback(dict(row))
                if folder and (now := time.perf_counter()) >= save_at:
                    self._save(folder)
                    save_at = now + max(_CHECKPOINT_SECONDS, (time.perf_counter() - now) / _CHECKPOINT_SHARE)
            if folder and not stopped:
                self._save(folder)  # Before the closing validation, which an unbroken run would not make.
            if stopped != "target" and progress.closed_at != progress.steps:
                for candidate in self._driver.candidates():
                    if not validator.ledger.confirmed:
                        validator.check(candidate, progress.steps, thorough=True)
                progress.closed_at = progress.steps
            self._saved_best = None
            if folder and stopped:
                self._save(folder)
            elif folder:
                self._save_best(folder)
            return self._result("target" if validator.ledger.confirmed else stopped or "interrupted", folder)

    def _reason_to_stop(self) -> str | None:
        recipe, steps, task = self._recipe, self._progress.steps, self._rollouts.task
        if self._validator.ledger.confirmed:
            return "target"
        if not self._driver.fits(self.budget - steps):
            return "budget"
        patience = max(150 * min(task.horizon, 1000), 30 * self._driver.cost)
        open_ended = recipe.steps is None and recipe.target is None and recipe.validate_every != 0
        closed = self._progress.closed_at == steps  # The closing validation must not revive a run on resume.
        return "converged" if open_ended and (closed or self._validator.has_converged(patience)) else None

    def _iterate(self) -> Row:
        progress, validator = self._progress, self._validator
        report = self._driver.advance(self.budget - progress.steps, progress.steps / self.budget)
        progress.steps += report.steps
        validator.ledger.credit += report.steps * self._driver.effort
        validation = None
        if validator.is_due(progress.steps, report):
            validation = validator.check(self._driver.candidate(), progress.steps)
        self._note_faults([*report.faults])
        self.history.append(
            {
                "iteration": len(self.history) + 1,
                "steps": progress.steps,
                "seconds": round(self._seconds, 4),
                "return": float(report.returns.mean()) if len(report.returns) else None,
                "episodes": len(report.returns),
                "failures": report.failures,
                "validation": validation,
                "best": validator.best_return,
                **report.info,
            }
        )
        return self.history[-1]

    @property
    def _seconds(self) -> float:
        return self._progress.seconds + time.perf_counter() - self._began

    def _note_faults(self, faults: list[str]) -> None:
        faults += self._validator.faults
        self._validator.faults = []
        self._progress.faults += len(faults)
        self._progress.first_fault = self._progress.first_fault or min(faults, default=None)

    def _policy(self, candidate: Candidate) -> Policy:
        return Policy(candidate.actor, candidate.weights, self._about)

    def _result(self, stopped: str, folder: RunFolder | None) -> Run:
        best, progress, task = self._validator.best, self._progress, self._rollouts.task
        validated = self._validator.best_return
        assert best is not None and validated is not None
        episodes = self._validator.score(best)
        self._note_faults([*episodes.faults])
        notes = list(progress.notes)
        if progress.faults:
            notes.append(
                f"{progress.faults:,} episodes gave a number that was not finite, and counted as failures. "
                f"The first: {progress.first_fault}."
            )
        notes += task.notes(episodes)
        policy = self._policy(best)
        overhead = progress.overhead_steps + self._rollouts.overhead_steps
        return Run(
            policy=policy,
            last_policy=self._policy(self._driver.candidate()),
            score=float(episodes.returns.mean()),
            returns=episodes.returns,
            failure_rate=float(episodes.failed.mean()),
            validated=validated,
            steps=progress.steps,
            evaluation_steps=self._validator.steps + episodes.steps + overhead,
            seconds=self._seconds,
            history=self.history,
            method=self._recipe.method.name,
            description=self.description,
            chosen=best.method,
            stopped=stopped,
            path=self._rollouts.path,
            facts=self._recipe.task.assess(policy),
            notes=notes,
            out=folder.path if folder else None,
        )

    def _save(self, folder: RunFolder) -> None:
        ledger, best = self._validator.snapshot()
        overhead = self._progress.overhead_steps + self._rollouts.overhead_steps
        progress = dataclasses.replace(self._progress, seconds=self._seconds, overhead_steps=overhead)
        header = {"recipe": self.record, "progress": dataclasses.asdict(progress), "ledger": ledger}
        header["versions"] = versions() | self._first_versions  # A race loads JAX only when it needs it.
        history = np.frombuffer(json.dumps(self.history).encode(), np.uint8)
        arrays = trees.flatten({"driver": self._driver.snapshot(), "best": best, "history": history})
        storage.write_arrays(folder.path / CHECKPOINT, "checkpoint", header, arrays)
        folder.write_history(self.history)
        self._save_best(folder)

    def _save_best(self, folder: RunFolder) -> None:
        best = self._validator.best
        if best and best is not self._saved_best:
            self._policy(best).save(folder.path / FILE_NAME)
            self._saved_best = best

    def restore(self, header: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
        self._progress = Progress(**header["progress"])
        if self._progress.steps > self.budget:
            raise SteepestError(f"This run has already taken {self._progress.steps:,} steps; --steps is its total.")
        self.history = json.loads(arrays["history"].tobytes())
        if not self._driver.restore(trees.branch(arrays, "driver")):
            self._progress.notes.append(
                f"The environment could not be replayed to where it was at step {self._progress.steps:,}, so "
                "training went on from fresh episodes and differs from an unbroken run."
            )
        self._validator.restore(header["ledger"], trees.branch(arrays, "best"), self._driver.candidates())
        self._saved_best = self._validator.best  # After Ctrl-C, the folder's policy is newer than this one.
        self._first_versions = dict(header.get("versions", {}))  # Steepest 0.1.0 stored none.
        self._note_other_versions()

    def _note_other_versions(self) -> None:
        first, notes = self._first_versions, self._progress.notes
        changes = [f"{name} {first[name]} to {now}" for name, now in versions().items() if first.get(name, now) != now]
        note = f"Versions changed during this run ({', '.join(changes)}), so it may differ from an unbroken one."
        if changes and note not in notes and not self._reason_to_stop():
            notes.append(note)
