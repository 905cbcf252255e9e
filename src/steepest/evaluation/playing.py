"""Playing whatever the user calls a policy on given scenarios."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from steepest.core import seeds
from steepest.core.batch import Episodes
from steepest.core.runtime import cores_for, one_blas_thread
from steepest.core.trees import Array
from steepest.policy.actors.callables import CallableActor
from steepest.policy.actors.controller import ControllerActor
from steepest.policy.actors.network import Actor, Weights
from steepest.policy.policy import Policy
from steepest.rollouts import Rollouts, open_rollouts
from steepest.rollouts.host import HostRollouts
from steepest.tasks.base import Task
from steepest.tasks.gym.task import EnvironmentTask
from steepest.tasks.plant.task import Plant
from steepest.tasks.policies import as_policy

_GROUP_BYTES = 2**27  # The most that one group's recorded steps may take.
_GROUP_EPISODES = 1024


class Player:
    """One policy on one task. Scenarios are played in groups, which bounds the memory of a recording."""

    def __init__(self, policy: Any, task: Task, workers: int | None = None) -> None:
        self._is_compiled = isinstance(task, Plant) and task.traceable
        self.task, self.policy = task.fastest() if self._is_compiled else task, None
        self._workers = None if workers is None else cores_for(workers)
        self.actor: Actor
        if callable(policy) and not isinstance(policy, Policy):
            self.actor, self.weights = (
                CallableActor(policy, task.observations, task.actions),
                Weights(*np.zeros((4, 0))),
            )
        else:
            self.policy = as_policy(policy, task)
            self.actor, self.weights = self.policy.actor, self.policy.weights
        if isinstance(self.actor, ControllerActor):
            self.actor = ControllerActor(self.actor.controller, task.observations, task.actions, self._is_compiled)

    @property
    def group_size(self) -> int:
        if isinstance(self.actor, CallableActor) and self.actor.shares_memory:
            return 1
        if not (self._is_compiled or self.task.fastest(False).copyable):
            return 1
        inputs = getattr(self.actor, "input_size", self.task.observations.size)
        episode_bytes = 8 * self.task.horizon * (2 * inputs + self.task.actions.size + 3)
        return int(np.clip(_GROUP_BYTES // episode_bytes, 1, _GROUP_EPISODES))

    def groups(self, scenarios: Array, record: bool) -> Iterator[tuple[Array, Episodes]]:
        # Only a compiled plant's last bits depend on the grouping. Other tasks gain from larger groups.
        size = self.group_size
        if not (record or self._is_compiled or isinstance(self.actor, CallableActor)):
            size = _GROUP_EPISODES
        with self._open(len(scenarios)) as rollouts:
            for first in range(0, len(scenarios), size):
                group = scenarios[first : first + size]
                with one_blas_thread():
                    played = rollouts.play(self.actor, self.weights, group, seeds.Purpose.EVALUATE, record=record)
                yield group, played

    def _open(self, episodes: int) -> Rollouts:
        if self._is_compiled:
            # Stepped from Python, so that the policy runs as it is delivered and a replay repeats to the bit.
            return HostRollouts(self.task, threads=1)
        workers = self._workers
        if isinstance(self.actor, CallableActor) and isinstance(self.task.fastest(False), EnvironmentTask):
            workers = 1  # In a worker, the user's function would lose its side effects and repeat its random draws.
        return open_rollouts(self.task, self.actor, workers, episodes * min(self.task.horizon, 1000), allow_jax=False)
