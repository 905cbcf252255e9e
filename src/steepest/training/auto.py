"""The rule behind `auto`. It reads sizes and kinds of space, and never a task's name."""

import math
from collections.abc import Callable, Sequence

from steepest.methods.declare import Method
from steepest.methods.off_policy.settings import DPG
from steepest.methods.on_policy.settings import NPG, TRPO
from steepest.methods.search.settings import ARS, CMA
from steepest.policy.actors.controller import ControllerActor
from steepest.policy.policy import Policy
from steepest.policy.shapes import MLP, Bilinear, Linear, Shape
from steepest.tasks.base import Task
from steepest.tasks.plant.task import Plant
from steepest.tasks.policies import network_for
from steepest.training.driver import Driver
from steepest.training.opening import Opening
from steepest.training.race import Entrant, Race

SEARCHABLE = 40
"""Up to this many parameters, a search over them competes with a gradient through the actions."""

_HEAD_START = 10_000
_OPENER_STEPS, _OPENER_PARAMETERS = 400_000, 12


def choose(task: Task, policy: Shape | Policy | None, has_target: bool = False) -> list[tuple[Method, Shape | Policy]]:
    """The methods to run, each with its policy: one; a learner and the search that races it; or those and an opener."""
    if isinstance(policy, Policy):
        small = isinstance(policy.actor, ControllerActor) or policy.actor.size <= SEARCHABLE
        return [(CMA() if small else TRPO(initial_std=0.2, max_kl=0.02), policy)]
    linear = policy if isinstance(policy, Linear | Bilinear) else Linear()
    searchable = not isinstance(policy, MLP) and network_for(linear, task).size <= SEARCHABLE
    if task.natural_scales():
        return [(CMA() if searchable else NPG(), policy or linear)]
    bounded = not task.actions.logits and task.actions.bounded.all()
    learner = DPG() if bounded else TRPO()
    # CMA-ES ends closer to an optimum; random search gets near one in fewer episodes.
    search = CMA(sigma=1.0) if task.fastest().cheap else ARS()
    if not searchable:
        return [(learner, policy or MLP())]
    racers: list[tuple[Method, Shape | Policy]] = [(learner, policy or MLP()), (search, linear)]
    return racers + _openers(task) if has_target and bounded and policy is None else racers


def _openers(task: Task) -> list[tuple[Method, Shape | Policy]]:
    """Where steps cost next to nothing, a search through a few products often ends before a learner could start.

    It takes ten times the learner's steps and finds a rougher policy, so it is only worth trying for a target.
    """
    has_few_products = task.observations.size > 1 and network_for(Bilinear(), task).size <= _OPENER_PARAMETERS
    if not (task.fastest().cheap and task.horizon <= 1000 and has_few_products):
        return []
    return [(CMA(sigma=1.0, population=16, episodes=min(max(800 // task.horizon, 1), 8)), Bilinear())]


def combine(task: Task, makers: Sequence[Callable[[], Driver]], names: Sequence[str]) -> Driver:
    """One driver from the several that `choose` gave."""
    main = _race(task, makers[:2], names)
    if len(makers) == 2:
        return main
    return Opening(makers[2](), main, _OPENER_STEPS, f"{main.description}, after a try of {names[2]}")


def _race(task: Task, makers: Sequence[Callable[[], Driver]], names: Sequence[str]) -> Race:
    """A learner against a search.

    Where episodes end early, each ending teaches the learner something and its plateaus pass. Where they never
    do, a plateau often means that the reward is sparse or that the discount hides the better behaviour, and a
    search over whole episodes minds neither. Where steps cost next to nothing and need no compiling, the search
    goes first.
    """
    learner, search = makers
    patience = int(500 * math.sqrt(min(max(task.horizon, 200), 1000)))
    entrants = [
        Entrant(learner, (1 if task.cheap else 5) * patience, 8 * patience),
        Entrant(search, 3 * patience, 3 * patience),
    ]
    head_start = _HEAD_START if task.cheap and not isinstance(task, Plant) else 0
    return Race(entrants, head_start, f"{names[0]}, raced against {names[1]}")
