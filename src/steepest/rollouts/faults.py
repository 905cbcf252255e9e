"""Finding and naming the numbers in a step that are not finite, alike on every path."""

import numpy as np

from steepest.core.batch import OVERFLOW
from steepest.core.trees import Array, Namespace
from steepest.tasks.base import Task


def is_finite(xp: Namespace, values: Array) -> Array:
    return xp.abs(values) < OVERFLOW


def first_fault(xp: Namespace, before: Array, action: Array, observation: Array, reward: Array) -> Array:
    """For each row, the first column that is not finite, or -1. `before` is what the policy saw."""
    size = observation.shape[1]
    sound = is_finite(xp, xp.column_stack([before[:, :size], xp.abs(action).max(1), observation, reward]))
    count = sound.shape[1]
    column = xp.where(sound, count, np.arange(count)[None]).min(1)
    return xp.where(column < count, column, -1)


def describe_fault(task: Task, seed: int, step: int, column: int, cause: str | None = None) -> str:
    """`column` comes from `first_fault`, and `cause` is the simulator's own account."""
    size, names = task.observations.size, task.observation_names
    if column == size:
        what = "the policy's action is not finite"
    elif column > 2 * size:
        what = cause or "reward is not finite"
    else:
        index = column % (size + 1)
        what = cause or f"observation[{names[index] if index < len(names) else index}] is not finite"
    return f"episode with seed {seed}, step {step if column >= size else 0}: {what}"
