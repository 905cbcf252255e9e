"""The policy that a run starts from."""

from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from steepest.core import seeds
from steepest.core.errors import SteepestError, unknown
from steepest.policy import shapes
from steepest.policy.actors.base import Actor, Weights
from steepest.policy.policy import Policy
from steepest.policy.shapes import Shape
from steepest.policy.spaces import Units
from steepest.tasks.base import Task
from steepest.tasks.plant.probing import is_users_plant, steady_output
from steepest.tasks.plant.task import Plant
from steepest.tasks.policies import as_policy, network_for

PolicyLike: TypeAlias = Any
"""A kind (a `Shape`, or its name), a `Controller`, a policy or its path, or a gain K for u = -Kx."""

DESIGNS = ("pid", "pi", "lqg")


class Start(NamedTuple):
    actor: Actor
    weights: Weights
    adapts: bool  # Whether the normaliser may follow the data. Moving it would spoil a working policy.
    warm: bool


def interpret(policy: PolicyLike, task: Task, method: str = "") -> Shape | Policy | None:
    """A kind of network to start afresh, a policy to start from, or None to let the method choose."""
    if policy is None and hasattr(task, "design"):  # Without memory, a network could have no integral action.
        policy = {"auto": "pid", "nominal": "lqg"}.get(method)
    if policy is None or isinstance(policy, Shape):
        return policy
    if isinstance(policy, str) and (shape := shapes.parse(policy)):
        return shape
    if isinstance(policy, str) and policy.lower() in DESIGNS:
        if not hasattr(task, "design"):
            raise SteepestError(f"policy={policy!r} needs the model that a Loop has. Here, write it as a Controller.")
        return as_policy(task.design(policy.lower()), task)
    if isinstance(policy, str) and not Path(policy).exists() and not Path(policy).suffix and "/" not in policy:
        raise unknown("policy", policy.partition(":")[0], [*shapes.KINDS, *DESIGNS])
    return as_policy(policy, task)


def starting_units(task: Task) -> Units | None:
    """For a new network, whose outputs start at zero: about the action that holds a robot's pose, or a plant steady."""
    if hasattr(robot := task.unheld or task, "servo_units"):
        return robot.servo_units(may_play=not task.is_rationed)  # type: ignore[no-any-return]
    if not isinstance(task, Plant) or task.natural_scales() or not is_users_plant(plant := task.fastest(False)):
        return None
    middle, scale = task.actions.units()
    return Units.of(middle + scale * steady, scale) if (steady := steady_output(plant)).any() else None


def fresh(shape: Shape, task: Task, seed: int, units: Units | None = None) -> Start:
    network = network_for(shape, task, units)
    weights = network.initial(seeds.generator(seed, seeds.Purpose.START))
    if scales := task.natural_scales():
        earlier = [*scales] * (shape.history - 1)
        weights = weights._replace(gain=1 / np.concatenate([scales[0], *earlier]))
    return Start(network, weights, adapts=not scales, warm=False)


def warm(policy: Policy) -> Start:
    return Start(policy.actor, policy.weights, adapts=False, warm=True)
