"""The rule behind `auto`. It reads sizes and kinds of space, and never a task's name."""

from steepest.methods.declare import Method
from steepest.methods.learner_settings import NPG, TRPO
from steepest.methods.pathwise_settings import DPG
from steepest.methods.search_settings import CMA
from steepest.policy.controller import ControllerActor
from steepest.policy.policy import Policy
from steepest.policy.shapes import MLP, Linear
from steepest.tasks.base import Task
from steepest.tasks.policies import network_for

SEARCHABLE = 40
"""Up to this many parameters, a search over them competes with a gradient through the actions."""


def choose(task: Task, policy: Linear | MLP | Policy | None) -> list[tuple[Method, Linear | MLP | Policy]]:
    """The methods to run, each with its policy. A second one takes over where the first stalls."""
    if isinstance(policy, Policy):
        small = isinstance(policy.actor, ControllerActor) or policy.actor.size <= SEARCHABLE
        return [(CMA() if small else TRPO(initial_std=0.2, max_kl=0.02), policy)]
    linear = policy if isinstance(policy, Linear) else Linear()
    searchable = not isinstance(policy, MLP) and network_for(linear, task).size <= SEARCHABLE
    if task.natural_scales():
        return [(CMA() if searchable else NPG(), policy or linear)]
    bounded = not task.actions.logits and task.actions.bounded.all()
    learner = DPG() if bounded else TRPO()
    return [(learner, policy or MLP()), *([(CMA(), linear)] if searchable else [])]


def patience(task: Task, costs: list[int]) -> list[int]:
    return [max(20 * min(task.horizon, 1000), 10 * costs[0]), 5 * costs[1]]
