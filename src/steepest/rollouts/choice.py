"""Choosing the fastest way to run a task."""

from typing import TypeGuard

from steepest.core.runtime import cores_for, forgo_gpu
from steepest.policy.actors.base import Actor
from steepest.rollouts.base import Rollouts
from steepest.rollouts.host import HostRollouts
from steepest.tasks.base import Task
from steepest.tasks.gym import copying
from steepest.tasks.gym.task import EnvironmentTask
from steepest.tasks.plant.task import Plant

_WORTH_WORKERS_SECONDS = 1.5  # Workers take about a third of this to start.


def open_rollouts(
    task: Task, actor: Actor, workers: int | None, steps: int, allow_jax: bool = True, on_gpu: bool = False
) -> Rollouts:
    """The fastest path for about `steps` steps. Without `allow_jax`, only a Plant is compiled."""
    cores = cores_for(workers)
    if not on_gpu:
        forgo_gpu(runs_users_jax=isinstance(task, Plant))
    task = task.fastest(allow_jax)
    if compiles(task, actor):
        from steepest.rollouts.compiled import CompiledRollouts

        return CompiledRollouts(task, on_gpu)
    rollouts = _open_on_host(task, actor, cores, workers, steps)
    rollouts.on_gpu = on_gpu
    rollouts.overhead_steps, task.overhead_steps = task.overhead_steps, 0
    return rollouts


def compiles(task: Task, actor: Actor) -> TypeGuard[Plant]:
    """Whether a task, in its fastest form, and an actor can make one compiled program."""
    return isinstance(task, Plant) and actor.traceable


def _open_on_host(task: Task, actor: Actor, cores: int, workers: int | None, steps: int) -> Rollouts:
    if isinstance(task, EnvironmentTask) and task.copyable and cores > 1 and not actor.stays_here:
        is_worth_it = workers or steps * task.findings.seconds_per_step >= _WORTH_WORKERS_SECONDS
        if is_worth_it and copying.can_pickle((task, actor)):
            from steepest.rollouts.processes import ProcessRollouts

            return ProcessRollouts(task, cores)
    return HostRollouts(task, threads=cores)
