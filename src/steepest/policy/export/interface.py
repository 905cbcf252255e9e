"""What a policy's inputs and outputs are called, and how often it acts."""

import math
import numbers
from typing import Any

import numpy as np

from steepest.core.trees import Array
from steepest.policy.policy import Policy
from steepest.policy.spaces import Actions, Observations, Space, element_names, is_one_hot


def observation_names(policy: Policy) -> list[str]:
    """A name for each element of the flat observation, in which a discrete part is one-hot."""
    names = []
    for path, leaf in policy.actor.observations.space.leaves():
        for index, name in enumerate(element_names(path or "x", leaf.elements)):
            values = range(int(leaf.low[index]), int(leaf.high[index]) + 1) if is_one_hot(leaf) else None
            names += [name] if values is None else [f"{name}={value}" for value in values]
    return _preferring(policy.about.get("observation_names"), names)


def observation_parts(observations: Observations) -> list[tuple[Space, slice]]:
    """Where each leaf lies in the flat observation. One that is one-hot has a part for each of its elements."""
    parts, at = [], 0
    for leaf in observations.leaves:
        for size in leaf.choices if is_one_hot(leaf) else [leaf.elements]:
            parts.append((leaf, slice(at, at := at + size)))
    return parts


def discrete_parts(observations: Observations) -> list[tuple[slice, bool]]:
    """The parts that hold only 0 and 1, and whether each must hold exactly one 1."""
    return [(part, is_one_hot(leaf)) for leaf, part in observation_parts(observations) if leaf.kind != "Box"]


def action_names(policy: Policy) -> list[str]:
    """A name for each element of the action, in the order of its space."""
    leaves = policy.actor.actions.space.leaves()
    names = [name for path, leaf in leaves for name in element_names(path or "u", leaf.elements)]
    return _preferring(policy.about.get("action_names"), names)


def action_order(actions: Actions) -> Array:
    """For each element of the action, its place in the network's flat action, which has the Boxes first."""
    is_choice = [leaf.kind != "Box" for leaf in actions.leaves for _ in range(leaf.elements)]
    return np.argsort(np.argsort(is_choice, kind="stable"))


def whole_valued(actions: Actions) -> Array:
    """Which elements of the action are whole numbers."""
    return np.array([not leaf.dtype.startswith("float") for leaf in actions.leaves for _ in range(leaf.elements)])


def control_period(policy: Policy) -> float | None:
    """In seconds. A file may hold anything here, so only a positive number passes."""
    dt = policy.about.get("dt")
    return float(dt) if isinstance(dt, numbers.Real) and 0 < float(dt) < math.inf else None


def timing(policy: Policy) -> dict[str, Any]:
    """`dt`, and `action_repeat` if each action is held for several steps of the simulator."""
    task = policy.about.get("task")
    repeat = task.get("action_repeat") if isinstance(task, dict) else None
    return {"dt": control_period(policy)} | ({"action_repeat": repeat} if type(repeat) is int and repeat > 1 else {})


def _preferring(given: Any, default: list[str]) -> list[str]:
    return list(map(str, given)) if isinstance(given, list | tuple) and len(given) == len(default) else default
