"""One step of an actor on simulations, in NumPy. This is the hot loop: a sound step pays for one check."""

from typing import Any

import numpy as np

from steepest.core.batch import OVERFLOW, Batch
from steepest.core.trees import Array
from steepest.policy.actors.base import Actor
from steepest.rollouts.faults import describe_fault, first_fault, is_finite
from steepest.tasks.base import Simulations, Step, Task

_LARGEST_SQUARE = OVERFLOW**2


class Stepper:
    """Ends each episode that gives a number which is not finite, and keeps that number out of the results.

    Arguments and results have a row for each of the `live` slots, so that the others cost nothing.
    """

    def __init__(self, task: Task, simulations: Simulations, actor: Actor, capacity: int) -> None:
        self._task, self._simulations, self._actor, self._capacity = task, simulations, actor, capacity
        self._is_users = actor.is_users
        self._bad_start = False
        self.faults: list[str] = []
        self.keep(np.arange(capacity))

    def keep(self, live: Array) -> None:
        self._live, self._never = live, np.zeros(len(live), bool)
        self._running: Array | None = None
        if len(live) < self._capacity:
            self._running = np.zeros(self._capacity, bool)
            self._running[live] = True

    def reset(self, slots: Array, seeds: Array, others_go_on: bool = False) -> tuple[Array, Array]:
        """The first inputs and memory of new episodes."""
        self._task.episodes_begun += len(slots)
        seen = (self._simulations.renew if others_go_on else self._simulations.reset)(slots, seeds)
        memory = self._actor.blank(np, len(slots))
        return self.admit(self._actor.inputs(np, seen, memory)), memory

    def successes(self, slots: Array) -> Array:
        flags = self._simulations.successes(slots)
        return np.full(len(slots), np.nan) if flags is None else flags

    def admit(self, inputs: Array) -> Array:
        """Inputs that no step has checked. A bad one is kept as NaN, and fails its episode at the next step."""
        if np.vdot(inputs, inputs) < _LARGEST_SQUARE:
            return inputs
        self._bad_start = True
        return np.where(is_finite(np, inputs), inputs, np.nan)

    def step(
        self, bound: Any, inputs: Array, memory: Array, noise: Array | None, seeds: Array, times: Any
    ) -> tuple[Array, Array, Step, Array]:
        """The raw sample, the next memory, the step, and which rows were faulty. Seeds and times name a fault."""
        seen = np.nan_to_num(inputs) if self._bad_start else inputs
        sample, action, memory = self._actor.act(np, bound, seen, memory, noise)
        taken = action
        if self._is_users and not is_finite(np, action.astype(float)).all():
            sample = taken = np.where(is_finite(np, action.astype(float)), action, self._actor.units[0])
        step = self._simulations.step(taken, None) if self._running is None else self._step_some(taken)
        observation, reward = step.observation, step.reward
        is_sound = np.vdot(observation, observation) + np.vdot(reward, reward) < _LARGEST_SQUARE
        if is_sound and taken is action and not self._bad_start:
            return sample, memory, step, self._never
        columns = first_fault(np, inputs, action, observation, reward)
        faulty = columns >= 0
        if (idle := self._simulations.idle) is not None:  # Such a copy may be left with anything.
            observation[idle[self._live]], faulty = 0.0, faulty & ~idle[self._live]
        for row in np.flatnonzero(faulty):
            time, cause = np.broadcast_to(times, len(faulty))[row] + 1, self._simulations.fault(self._live[row])
            self.faults.append(describe_fault(self._task, seeds[row], time, columns[row], cause))
        observation[faulty], reward[faulty] = seen[faulty, : observation.shape[1]], 0.0
        return sample, memory, step._replace(terminated=step.terminated | faulty), faulty

    def finish(self, batch: Batch) -> Batch:
        """From steps whose `failed` marks only the faulty ones."""
        if self._bad_start:
            valid = batch.valid & ~np.isnan(batch.observation).any(-1)
            observation, following = np.nan_to_num(batch.observation), np.nan_to_num(batch.next_observation)
            batch = batch._replace(observation=observation, next_observation=following, valid=valid)
        return batch._replace(failed=batch.terminated) if self._task.termination == "failure" else batch

    def _step_some(self, action: Array) -> Step:
        live = self._live
        actions = np.zeros((self._capacity, action.shape[1]), action.dtype)
        actions[live] = action
        observation, reward, terminated, truncated, info = self._simulations.step(actions, self._running)
        truncated = None if truncated is None else truncated[live]
        info = info and {name: values[live] for name, values in info.items()}
        return Step(observation.take(live, axis=0), reward[live], terminated[live], truncated, info)
