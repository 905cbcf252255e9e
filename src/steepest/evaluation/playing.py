"""Playing whatever the user calls a policy on given scenarios."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from steepest.core import seeds
from steepest.core.batch import Episodes
from steepest.core.runtime import cores_for, one_blas_thread
from steepest.core.trees import Array
from steepest.policy.actors.base import Actor, Weights
from steepest.policy.actors.callables import CallableActor
from steepest.policy.policy import Policy
from steepest.rollouts import Rollouts, open_rollouts
from steepest.rollouts.host import HostRollouts
from steepest.tasks.base import Task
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
        self.actor = self.actor.on(task.observations, task.actions, self._is_compiled)
        self._limit: int | None = None

    @property
    def group_size(self) -> int:
        if self.actor.shares_memory:
            return 1
        if not (self._is_compiled or (task := self.task.fastest(False)).copyable):
            return task.max_slots
        episode_bytes = 8 * self.task.horizon * (2 * self.actor.input_size + self.task.actions.size + 3)
        return int(np.clip(_GROUP_BYTES // episode_bytes, 1, _GROUP_EPISODES))

    def groups(self, scenarios: Array, record: bool, info: bool = False) -> Iterator[tuple[Array, Episodes]]:
        # Only a compiled plant's last bits depend on the grouping. Other tasks gain from larger groups.
        size = self.group_size if record or self._is_compiled or self.actor.stays_here else _GROUP_EPISODES
        with self._open(len(scenarios)) as rollouts:
            play = functools.partial(rollouts.play, self.actor, self.weights, purpose=seeds.Purpose.EVALUATE)
            for first in range(0, len(scenarios), size):
                group, traits = scenarios[first : first + size], rollouts.task.traits
                with one_blas_thread():
                    played = play(group, limit=self._limit, record=record, info=record or info)
                    if not self._limit and traits.longest and (cut := played.lengths == traits.guard).any():
                        # This policy outlasts the trials, and may be the first to reach the environment's own limit.
                        ends = play(group[cut][:1], limit=traits.longest).steps < traits.longest
                        self._limit = traits.longest if ends else traits.guard
                        played = play(group, limit=self._limit, record=record, info=record or info) if ends else played
                yield group, played

    def _open(self, episodes: int) -> Rollouts:
        if self._is_compiled:
            # Stepped from Python, so that the policy runs as it is delivered and a replay repeats to the bit.
            return HostRollouts(self.task, threads=1)
        steps = episodes * min(self.task.horizon, 1000)
        return open_rollouts(self.task, self.actor, self._workers, steps, allow_jax=False)
