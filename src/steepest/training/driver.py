"""A driver joins one method to the rollouts. The loop sees nothing else of either."""

import abc
import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from steepest.core.batch import Batch, Episodes
from steepest.core.seeds import Purpose
from steepest.core.trees import Array
from steepest.evaluation.endings import check_episodes
from steepest.methods.declare import Method
from steepest.planning.start import Start
from steepest.policy.actors.base import Actor, Weights
from steepest.rollouts import Rollouts
from steepest.rollouts.pieces import select
from steepest.tasks.base import Task
from steepest.training.examiner import Examiner

# For each family of methods. They are named and not imported, since only learners need JAX.
_DRIVERS = {
    "search": "searching:drive",
    "learner": "learning:drive",
    "model": "nominal:drive",
    "first_order": "differentiating:GradientDriver",
}


class Candidate(NamedTuple):
    method: str
    actor: Actor
    weights: Weights


class Report(NamedTuple):
    """One iteration."""

    steps: int
    returns: Array  # Of the episodes that finished in it.
    failures: int
    level: float  # How well the method is doing, as a return, judged from training alone.
    info: Mapping[str, Any]
    faults: tuple[str, ...] = ()
    ends_early: bool = False  # Whether episodes have been terminating.
    promise: float | None = None  # The return to hope for without exploration noise, if above `level`.
    settled: float = 0.0  # The share of recent episodes that ended up paying about as much as any state could.
    batch: Batch | None = None  # Its transitions, if it learns from a batch of them.
    is_fresh_start: bool = False  # Whether a new policy began with it, which is not stalled for being behind.

    @classmethod
    def of(cls, episodes: Episodes, level: float, **info: Any) -> "Report":
        finished = episodes.returns[~episodes.cut]
        return cls(episodes.steps, finished, int(episodes.failed.sum()), level, info, episodes.faults)


class Driver(abc.ABC):
    examiner: Examiner | None = None  # Ranks populations by the run's specification.

    @property
    @abc.abstractmethod
    def cost(self) -> int:
        """The budget that the next iteration needs."""

    @abc.abstractmethod
    def advance(self, remaining: int, progress: float) -> Report:
        """One iteration of at most `remaining` steps. `progress` is the share of the budget spent."""

    @abc.abstractmethod
    def candidates(self) -> list[Candidate]:
        """The policy that the method would deliver now, and any others that are worth a last validation."""

    @abc.abstractmethod
    def snapshot(self) -> dict[str, Array]:
        """Another release takes the `delivered` weights, and each part of `state` that it can use."""

    @abc.abstractmethod
    def restore(self, saved: Mapping[str, Array]) -> bool:
        """False if training goes on from fresh episodes, and so not exactly as it would have."""

    def adopt(self, weights: Weights) -> None:
        """Begin again from another method's policy, as a finish does."""
        raise NotImplementedError

    @property
    def is_finished(self) -> bool:
        """Whether the method has an end of its own, and has reached it."""
        return False

    def fits(self, remaining: int) -> bool:
        return self.cost <= remaining


def open_driver(settings: Method, start: Start, rollouts: Rollouts, seed: int) -> Driver:
    make = pkgutil.resolve_name(f"steepest.training.{_DRIVERS[settings.family]}")
    driver: Driver = make(settings, start, rollouts, seed)
    return driver


def check_endings(
    rollouts: Rollouts, actor: Actor, weights: Weights, scenarios: Array, episodes: Episodes, cleared: float
) -> float:
    """`check_episodes`, for one policy or for a population whose members share out the scenarios."""

    def replay(chosen: Array) -> Episodes:
        chosen = np.unique(chosen)
        own = select(weights, None, chosen * len(weights.params) // len(scenarios))[0]
        again = rollouts.play(actor, own, scenarios[chosen], Purpose.SEARCH, record=True)
        rollouts.overhead_steps += again.steps
        return again

    return check_episodes(rollouts.task, episodes, replay, cleared)


class EpisodeBudget:
    """Keeps a batch of whole episodes within the budget.

    With a time limit the worst case must fit. Without one it never would, so the longest episode so far
    must, and episodes are cut where the budget ends.
    """

    def __init__(self, task: Task, episodes: int) -> None:
        self.episodes, self._most = episodes, task.max_steps
        self.longest = task.horizon if task.time_limited else 1

    @property
    def cost(self) -> int:
        return self.episodes * self.longest

    def limit(self, remaining: int) -> int:
        return min(self._most, remaining // self.episodes)

    def note(self, episodes: Episodes) -> None:
        self.longest = max(self.longest, int(episodes.lengths.max()))
