"""From a method's settings to a driver on open rollouts."""

import functools

from steepest.methods.declare import Method
from steepest.methods.on_policy.settings import LearnerMethod
from steepest.methods.registry import Auto, Nominal
from steepest.methods.search.settings import ARS, SearchMethod
from steepest.policy.policy import Policy
from steepest.policy.shapes import MLP, Linear, Shape
from steepest.rollouts import Rollouts
from steepest.tasks.base import Task
from steepest.training import auto, start
from steepest.training.driver import Driver
from steepest.training.searching import SearchDriver, default_scenarios
from steepest.training.start import Start

_WIDE_PARAMETERS, _WIDE_GENERATIONS = 30, 8


def plan(
    task: Task, method: Method, policy: Shape | Policy | None, seed: int, has_target: bool = False
) -> list[tuple[Method, Start]]:
    if isinstance(method, Auto):
        chosen = auto.choose(task, policy, has_target)
    else:
        default = MLP() if isinstance(method, LearnerMethod) and not task.natural_scales() else Linear()
        chosen = [(method, policy or default)]
    return [
        (settings, start.warm(given) if isinstance(given, Policy) else start.fresh(given, task, seed))
        for settings, given in chosen
    ]


def widened(task: Task, method: Method, begun: Start, steps: int) -> Method:
    """Default `ars` with twice the directions, where the policy and the budget are large enough to use them.

    A simulator's threads stay full for longer as uneven episodes end, and the better half bear a longer step.
    """
    if not isinstance(method, ARS) or task.fastest().cheap or begun.warm:
        return method
    if method.directions or method.top or method.step_size or begun.weights.params.size < _WIDE_PARAMETERS:
        return method
    wide = {"directions": 16, "top": 8, "step_size": 2.5}
    cost = 2 * wide["directions"] * (method.episodes or default_scenarios(task, begun)) * task.horizon
    return method.replace(wide) if steps >= _WIDE_GENERATIONS * cost else method


def compiles(method: Method) -> bool:
    """Whether a task that also runs in NumPy is worth compiling. `auto` often ends before JAX could load."""
    return not isinstance(method, Auto)


def assemble(planned: list[tuple[Method, Start]], rollouts: Rollouts, seed: int) -> Driver:
    makers = [functools.partial(_driver, settings, begun, rollouts, seed) for settings, begun in planned]
    if len(makers) == 1:
        return makers[0]()
    return auto.combine(rollouts.task, makers, [f"{settings.name} ({begun.actor})" for settings, begun in planned])


def _driver(settings: Method, begun: Start, rollouts: Rollouts, seed: int) -> Driver:
    # Only learners need JAX, which takes longer to import than many searches take to finish.
    if isinstance(settings, SearchMethod):
        return SearchDriver(settings, begun, rollouts, seed)
    if isinstance(settings, LearnerMethod):
        from steepest.training import learning

        return learning.drive(settings, begun, rollouts, seed)
    from steepest.training.nominal import NominalDriver

    assert isinstance(settings, Nominal)
    return NominalDriver(settings, begun, rollouts, seed)
