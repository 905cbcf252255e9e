"""Asking what an early ending means, where the task did not say and its rewards suggest a goal.

Such an ending is taken as a failure. Were it really the goal, every method would learn to avoid it.
"""

from collections.abc import Callable

import numpy as np

from steepest.core import tracing
from steepest.core.batch import Batch, Episodes
from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.tasks.base import Task
from steepest.tasks.plant.task import Plant

_REPLAYED = 8


def can_fail(task: Task) -> bool:
    """Whether it has early endings, and they are failures. A Plant's step may just return False."""
    if task.termination != "failure" or getattr(task, "terminated", True) is None:
        return False
    if not (isinstance(task, Plant) and task.traceable):
        return True
    import jax.numpy as jnp

    def ends(seed: Array, action: Array) -> Array:
        return task.advance(jnp, task.begin(jnp, seed), action)[2]

    return tracing.is_reached(tracing.trace(ends, np.uint64(0), np.zeros(task.actions.size, task.actions.dtype)))


def check_steps(task: Task, batch: Batch, has_faults: bool) -> None:
    """Refuse endings that pay clearly more than any other step, or that alone cost nothing."""
    if not task.termination_assumed or not batch.terminated.any():
        return
    valid = True if batch.valid is None else batch.valid
    ordinary, final = batch.reward[valid & ~batch.terminated], batch.reward[valid & batch.terminated]
    final = final[final != 0] if has_faults else final  # A step that was not finite pays 0.
    if ordinary.size < 2 or not final.size:
        return
    best, prize = ordinary.max(), final.max()
    if (prize > best + np.ptp(ordinary) + max(best, 0) and prize >= 0) or (best <= 0 < prize and ordinary.size >= 30):
        raise SteepestError(
            f"What does an early ending of {task.label} mean? One paid {prize:.4g}, and no other step more than "
            f'{best:.4g}. Give the task termination="goal" or "neutral" to let the rewards decide, or '
            'termination="failure" to rank every ending below surviving.'
        )


def check_episodes(task: Task, episodes: Episodes, replay: Callable[[Array], Episodes], cleared: float) -> float:
    """The same from totals. Only an ending that pays twice as much as any `cleared` so far is played again.

    `replay` records the episodes with the given indices. Returns what is cleared now.
    """
    if not task.termination_assumed or not episodes.failed.any():
        return cleared
    final, earlier = episodes.final_rewards, episodes.lengths - 1
    usual = ((episodes.returns - final)[earlier > 0] / earlier[earlier > 0]).max(initial=-np.inf)
    prizes = np.where(episodes.failed & ((final != 0) | (not episodes.faults)), final, -np.inf)
    if prizes.max() < 0 or prizes.max() <= 2 * max(usual, cleared):
        return cleared
    # The longest episodes show what an ordinary step can pay.
    chosen = np.append(np.argsort(-prizes)[: _REPLAYED // 2], np.argsort(-earlier)[: _REPLAYED // 2])
    again = replay(chosen)
    assert again.trajectories is not None
    check_steps(task, again.trajectories, bool(again.faults))
    return float(prizes.max())
