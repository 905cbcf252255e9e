"""The contract that every rollout path meets."""

import abc
from collections.abc import Hashable, Mapping
from typing import Any, Self

import numpy as np

from steepest.core.batch import Batch, Episodes
from steepest.core.trees import Array
from steepest.policy.actors.base import Actor, Weights
from steepest.tasks.base import Task


class Rollouts(abc.ABC):
    """Runs actors on a task. Results depend on the arguments alone, never on threads or workers.

    `noise` is always in unit form, `[steps, slots or episodes, outputs]`: `weights.spread` scales it.
    """

    path: str
    task: Task
    overhead_steps = 0  # Spent on neither training nor scoring: examining the task, replaying episodes.
    is_counted = False  # Whether episodes count against a cap, so that none may be played to fill a shape.
    on_gpu = False  # Whether this job's programs belong on a GPU, where there is one.
    successes: Array = np.zeros(0)  # As `Episodes.successes`, of the whole episodes that ended in the latest call.
    groups_episodes = False  # Whether, for a network, `play` takes a row of parameters for each group of episodes.

    @abc.abstractmethod
    def start(self, actor: Actor, seeds: Array, ages: Array) -> None:
        """Open one slot for each seed. A first episode is truncated as though it began at its age."""

    @abc.abstractmethod
    def collect(self, actor: Actor, weights: Weights, noise: Array, seeds: Array) -> tuple[Batch, list[str]]:
        """Go on with every slot's episode. One that ends at `[t, n]` is followed by one from `seeds[t, n]`.

        Also returns a description of each step that was not finite.
        """

    @abc.abstractmethod
    def play(
        self,
        actor: Actor,
        weights: Weights,
        seeds: Array,
        purpose: Hashable,
        *,
        limit: int | None = None,
        noise: Array | None = None,
        record: bool = False,
        measure: bool = False,
        info: bool = False,
    ) -> Episodes:
        """One whole episode for each seed, of at most `limit` steps, leaving the open slots untouched.

        `weights.params` may have a row for each episode, which scores a population. `record` keeps the
        trajectories and `measure` the inputs' moments. Different purposes share no simulator. With
        `groups_episodes`, a row may serve several consecutive episodes, whose moments then come pooled.
        `info` asks for the numbers that an environment gives beside its reward; other tasks have none.
        """

    @abc.abstractmethod
    def snapshot(self) -> list[Mapping[str, Array]]:
        """Each open slot, as arrays."""

    @abc.abstractmethod
    def restore(self, actor: Actor, slots: list[Mapping[str, Array]]) -> bool:
        """Reopen the slots. False means that the task could not be put back, and `start` is needed."""

    def _noted(self, episodes: Episodes) -> Episodes:
        self.successes = np.zeros(0) if episodes.successes is None else episodes.successes[~episodes.cut]
        return episodes

    def charge(self, episodes: int) -> None:  # noqa: B027 (only a cap counts them)
        """Announce episodes that are about to be played by other means."""

    def close(self) -> None:  # noqa: B027 (a path may hold nothing to release)
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self.close()
