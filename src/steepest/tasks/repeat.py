"""Action repeat: each action is held for several of a task's own steps, whose rewards are summed."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from steepest.core.errors import SteepestError, whole_number
from steepest.core.trees import Array, Namespace
from steepest.policy.loading import load
from steepest.policy.policy import FILE_NAME, Policy
from steepest.tasks.base import Simulations, Step, Task
from steepest.tasks.plant.dynamics import Episode
from steepest.tasks.plant.task import Plant

REPEAT = "action_repeat"
MAX_REPEAT = 10_000


def held(task: Task, repeat: Any) -> Task:
    """`task` with this action repeat, in place of any that it has."""
    repeat, task = whole_number(REPEAT, repeat, most=MAX_REPEAT), task.unheld or task
    if repeat == 1:
        return task
    if hasattr(task, "design"):
        raise SteepestError("A Loop holds its inputs for any period. In place of action_repeat, give it a longer dt.")
    holder = task.holding(repeat) or (HeldPlant(task, repeat) if isinstance(task, Plant) else Held(task, repeat))
    holder.unheld, holder.action_repeat, holder.origin, holder.label = task, repeat, task.origin, task.label
    return holder


def as_trained(task: Task, policy: Any) -> Task:
    """With the action repeat of a trained policy. Anything else acts at the task's own rate."""
    if (repeat := repeat_of(policy)) in (None, task.action_repeat):
        return task
    own = held(task, repeat)
    return own.with_corners(task.corners) if task.corners and isinstance(own, Plant) else own


def repeat_of(policy: Any) -> Any:
    """What a policy, or the one at a path, was trained with; None for anything else."""
    if isinstance(policy, str | Path) and (Path(policy).is_file() or Path(policy, FILE_NAME).is_file()):
        policy = load(policy)
    trained_on = policy.about.get("task") if isinstance(policy, Policy) else None
    return trained_on.get(REPEAT, 1) if isinstance(trained_on, dict) else None


class Held(Task):
    """Any task that has `Simulations`. What is known exactly of a linear system no longer holds."""

    unheld: Task

    def __init__(self, task: Task, repeat: int) -> None:
        for name in ("observation_space", "action_space", "observation_names", "action_names", "termination"):
            setattr(self, name, getattr(task, name))
        for name in ("termination_assumed", "finite_horizon", "path", "cheap", "max_slots"):
            setattr(self, name, getattr(task, name))
        self.horizon, self.dt = math.ceil(task.horizon / repeat), task.dt and task.dt * repeat

    def __getattr__(self, name: str) -> Any:
        """A robot is still a robot, with a model and servos."""
        if vars(self).get("path") != "mujoco" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.unheld, name)

    def simulations(self, count: int, threads: int) -> Simulations:
        return HeldSimulations(self.unheld.simulations(count, threads), count, self.action_repeat, self.unheld.horizon)

    def facts(self) -> dict[str, Any]:
        return self.unheld.facts()


class HeldSimulations(Simulations):
    def __init__(self, inner: Simulations, count: int, repeat: int, horizon: int) -> None:
        self._inner, self._repeat, self._horizon = inner, repeat, horizon
        self._time = np.zeros(count, int)

    def __getattr__(self, name: str) -> Any:
        """Such as the true states, which recordings read."""
        return getattr(self._inner, name)

    def reset(self, slots: Array, seeds: Array) -> Array:
        self._time[slots] = 0
        return self._inner.reset(slots, seeds)

    def step(self, actions: Array, running: Array | None) -> Step:
        self._inner.reports = self.reports
        going, whole = np.ones(len(actions), bool) if running is None else running, None
        for _ in range(self._repeat):
            step = self._inner.step(actions, None if going.all() else going)
            whole = step if whole is None else whole.then(step, going)
            self._time += going
            going = going & ~step.terminated & np.isfinite(step.reward) & (self._time != self._horizon)
            if not going.any():
                break
        assert whole is not None
        return whole

    def snapshot(self, slot: int) -> dict[str, Array]:
        return self._inner.snapshot(slot) | {"own_steps": self._time[slot].copy()}

    def restore(self, slot: int, saved: Mapping[str, Array]) -> bool:
        self._time[slot] = saved["own_steps"]
        return self._inner.restore(slot, saved)

    def successes(self, slots: Array) -> Array | None:
        return self._inner.successes(slots)

    def fault(self, slot: int) -> str | None:
        return self._inner.fault(slot)

    def close(self) -> None:
        self._inner.close()


class HeldPlant(Plant):
    """Its episodes count actions. Each inner step has the key that it would have had without a repeat."""

    unheld: Plant

    def __init__(self, plant: Plant, repeat: int) -> None:
        self.obstacle = plant.obstacle  # Finding it settles the precision.
        vars(self).update(plant.__getstate__(), is_twin=plant.is_twin, cheap=plant.cheap, wants_gpu=plant.wants_gpu)
        self.horizon, self.dt = math.ceil(plant.horizon / repeat), plant.dt and plant.dt * repeat

    def advance(self, xp: Namespace, episode: Episode, action: Array) -> tuple[Episode, Array, Array]:
        inner, total, ended = self._in_own_steps(episode), xp.zeros((), xp.float64), xp.zeros((), bool)
        if xp is np:
            for _ in range(self.action_repeat):
                inner, reward, ended = super().advance(xp, inner, action)
                total = total + reward
                if ended or inner.time == self.unheld.horizon:
                    break
        else:
            inner, total, ended = self._scan(inner, total, ended, action)
        return inner._replace(time=episode.time + 1), total, ended

    def _scan(self, inner: Episode, total: Array, ended: Array, action: Array) -> Any:
        import jax

        def once(now: Any, index: Array) -> Any:
            inner, total, ended = now
            after, reward, terminated = Plant.advance(self, jax.numpy, inner, action)
            is_over = ended | ((index > 0) & (inner.time == self.unheld.horizon))
            later = after, total + reward, terminated
            return jax.tree.map(lambda old, new: jax.numpy.where(is_over, old, new), now, later), None

        return jax.lax.scan(once, (inner, total, ended), np.arange(self.action_repeat))[0]

    def sight(self, xp: Namespace, episode: Episode) -> Any:
        return super().sight(xp, self._in_own_steps(episode))

    def _in_own_steps(self, episode: Episode) -> Episode:
        return episode._replace(time=episode.time * np.uint64(self.action_repeat))

    def fastest(self, allow_jax: bool = True) -> Task:
        if not self.is_twin:
            return super().fastest(allow_jax)
        fastest = self.unheld.fastest(allow_jax)
        return self if fastest is self.unheld else held(fastest, self.action_repeat)

    def facts(self) -> dict[str, Any]:
        return self.unheld.facts()
