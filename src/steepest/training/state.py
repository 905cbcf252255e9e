"""All that a run holds: put together, saved and restored."""

import dataclasses
import functools
import json
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

import steepest
from steepest.core import trees
from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.planning.plan import ENDLESS, Plan
from steepest.planning.recipe import Recipe
from steepest.planning.stage import Stage
from steepest.policy.actors.base import Weights
from steepest.policy.policy import Policy
from steepest.rollouts import Rollouts
from steepest.tasks.rationing import too_few
from steepest.training import migration
from steepest.training.allowance import Allowance
from steepest.training.behaviour import is_worth_recording
from steepest.training.capping import CountedRollouts
from steepest.training.centring import centred, first_observation
from steepest.training.checkpoint import Progress, departures
from steepest.training.driver import Candidate, Driver, open_driver
from steepest.training.examiner import Examiner
from steepest.training.folder import RunFolder, versions
from steepest.training.run import Row
from steepest.training.schedule import Schedule
from steepest.training.validation import Validator


class State:
    def __init__(self, recipe: Recipe, plan: Plan, rollouts: Rollouts, began: float, identity: Any) -> None:
        """`identity` is the task's, as first stored."""
        task, specification, self.counted = recipe.task, recipe.specification, None
        if plan.episodes or (task.is_deterministic and rollouts.path != "compiled"):
            records = specification.needs_episodes or specification.asked or is_worth_recording(task, plan.episodes)
            rollouts = CountedRollouts(rollouts, plan.episodes or ENDLESS, task.is_deterministic, bool(records))
            rollouts.charge(task.trials)
            self.counted = rollouts if plan.episodes else None
        self.recipe, self.plan, self.rollouts, self.began, self._identity = recipe, plan, rollouts, began, identity
        normalises = any(getattr(stage.method, "normalise", False) for stage in plan.stages)
        rollouts.charge(normalises)
        seen = first_observation(rollouts.task) if normalises else None
        self.examiner = Examiner(recipe, plan.checks, rollouts)
        self._inherited: dict[str, Weights] = {}
        make_driver = functools.partial(_driver, recipe, rollouts, self.examiner, seen, self._inherited)
        self.schedule, self.allowance = Schedule(plan.stages, make_driver), Allowance(recipe, plan, rollouts)
        self.validator = Validator(recipe, self.allowance, self.examiner)
        self.progress, self._about = Progress(), task.about()
        self.history: list[Row] = []
        self._first_versions: dict[str, str] = {}

    @functools.cached_property
    def record(self) -> dict[str, Any]:
        asked = self.recipe.to_json(self._identity)
        return {"recipe": asked | ({"gpu": self.plan.gpu} if self.plan.gpu else {}), "plan": self.plan.to_json()}

    @property
    def start(self) -> Weights | None:
        """Of the policy that the user gave."""
        return self.recipe.policy.weights if isinstance(self.recipe.policy, Policy) else None

    @property
    def seconds(self) -> float:
        return self.progress.seconds + time.perf_counter() - self.began

    def policy(self, candidate: Candidate) -> Policy:
        observed = self.validator.scorer.tries.observed
        return Policy(candidate.actor, candidate.weights, self._about | ({"observed": observed} if observed else {}))

    def keep_back(self, episodes: int) -> None:
        """Of a cap, for what must follow."""
        if self.counted:
            self.counted.limit = self.plan.episodes - episodes

    def save(self, folder: RunFolder) -> None:
        validation, best = self.validator.snapshot()
        overhead = self.progress.overhead_steps + self.rollouts.overhead_steps
        progress = dataclasses.replace(self.progress, seconds=self.seconds, overhead_steps=overhead)
        progress.episodes_begun = self.rollouts.task.episodes_begun
        progress.played = self.counted.played if self.counted else 0
        header = self.record | {"progress": dataclasses.asdict(progress), "validation": validation}
        header["versions"] = versions() | self._first_versions  # A race loads JAX only when it needs it.
        history = np.frombuffer(json.dumps(self.history).encode(), np.uint8)
        arrays = trees.flatten({"schedule": self.schedule.snapshot(), "best": best, "history": history})
        leader = self.validator.best
        folder.write_progress(self.policy(leader.candidate) if leader else None, header, arrays, self.history)

    def restore(self, header: Mapping[str, Any], arrays: Mapping[str, Array], is_ours: bool) -> list[str]:
        """`is_ours` says that this release wrote the checkpoint. Returns how going on would differ from no break."""
        progress = self.progress = migration.known(Progress, header["progress"])
        if progress.steps > self.plan.budget:
            raise SteepestError(f"This run has already taken {progress.steps:,} steps; --steps is its total.")
        if self.counted:
            self.counted.played += progress.played
            least = self.counted.played + self.plan.closing_episodes(self.recipe)[1]
            if least > self.plan.episodes:
                raise SteepestError(too_few(self.plan.episodes, least, progress.played))
            self.keep_back(least - self.counted.played)
        self.history, saved = json.loads(arrays["history"].tobytes()), trees.branch(arrays, "schedule")
        is_exact = self.schedule.restore(saved if is_ours else migration.fitted(saved, self.schedule, self._inherited))
        self.rollouts.task.skip(progress.episodes_begun)
        self.validator.restore(header["validation"], trees.branch(arrays, "best"))
        self._first_versions = dict(header.get("versions", {})) | {"steepest": steepest.__version__}
        return departures(progress.steps, self._first_versions, is_exact, is_ours)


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
