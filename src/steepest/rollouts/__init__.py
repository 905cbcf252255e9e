"""Three ways to run a task behind one interface, and the choice among them."""

import time
from typing import TypeGuard

import numpy as np

from steepest.core.runtime import cores_for, forgo_gpu
from steepest.policy.actors.controller import ControllerActor
from steepest.policy.actors.network import Actor, Network
from steepest.rollouts.base import Rollouts
from steepest.rollouts.host import HostRollouts
from steepest.tasks.base import Task
from steepest.tasks.gym import copying
from steepest.tasks.gym.task import EnvironmentTask
from steepest.tasks.plant.task import Plant

__all__ = ["Rollouts", "compiles", "open_rollouts"]

_WORTH_WORKERS_SECONDS = 1.5  # Workers take about a third of this to start.
_PROBE_STEPS = 4


def open_rollouts(
    task: Task, actor: Actor, workers: int | None, steps: int, allow_jax: bool = True, large: bool = False
) -> Rollouts:
    """The fastest path for about `steps` steps. Without `allow_jax`, only a Plant is compiled."""
    cores = cores_for(workers)
    if not large:
        forgo_gpu(runs_users_jax=isinstance(task, Plant))
    task = task.fastest(allow_jax)
    if compiles(task, actor):
        from steepest.rollouts.compiled import CompiledRollouts

        return CompiledRollouts(task, large)
    rollouts = _open_on_host(task, actor, cores, workers, steps)
    rollouts.large = large
    return rollouts


def compiles(task: Task, actor: Actor) -> TypeGuard[Plant]:
    """Whether a task, in its fastest form, and an actor can make one compiled program."""
    if isinstance(task, Plant) and isinstance(actor, ControllerActor):
        from steepest.rollouts.compiled import can_trace

        return can_trace(actor, actor.initial())
    return isinstance(task, Plant) and isinstance(actor, Network)


def _open_on_host(task: Task, actor: Actor, cores: int, workers: int | None, steps: int) -> Rollouts:
    movable = isinstance(task, EnvironmentTask) and task.copyable and cores > 1
    if not (movable and copying.can_pickle((task, actor))):
        return HostRollouts(task, threads=cores)
    rollouts: Rollouts
    if workers is None and steps * _seconds_per_step(task) < _WORTH_WORKERS_SECONDS:
        rollouts = HostRollouts(task, threads=cores)
    else:
        from steepest.rollouts.processes import ProcessRollouts

        rollouts = ProcessRollouts(task, cores)
    rollouts.overhead_steps = _PROBE_STEPS if workers is None else 0
    return rollouts


def _seconds_per_step(task: Task) -> float:
    simulations, slot, times = task.simulations(1, threads=1), np.zeros(1, int), []
    resting = Network(task.observations, task.actions).units[0]
    ended = True
    for _ in range(_PROBE_STEPS):
        if ended:
            simulations.reset(slot, slot)
        began = time.perf_counter()
        step = simulations.step(resting, None)
        times.append(time.perf_counter() - began)
        ended = bool(step.terminated | step.truncated) or not np.isfinite(step.observation).all()
    simulations.close()
    return min(times)
