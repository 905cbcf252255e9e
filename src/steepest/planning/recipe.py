"""What the user asked for."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from steepest.core.errors import SteepestError, checked_seed, finite_number, whole_number
from steepest.evaluation.requirements import Specification, specify
from steepest.methods.declare import PYTHON_OBJECT, Method
from steepest.methods.registry import settings_for
from steepest.planning import start
from steepest.policy import shapes
from steepest.policy.actors.base import Actor
from steepest.policy.policy import Policy
from steepest.policy.shapes import Shape
from steepest.tasks.base import Task
from steepest.tasks.facts import Facts, Survey
from steepest.tasks.identity import start_identity
from steepest.tasks.policies import network_for

NUMBERS = ("steps", "episodes", "seconds", "target", "seed", "validate_every")


@dataclasses.dataclass(frozen=True)
class Recipe:
    task: Task
    method: Method
    policy: Shape | Policy | None = None
    steps: Any = None
    target: float | None = None
    seed: int = 0
    validate_every: int | None = None
    specification: Specification = None  # type: ignore[assignment]  # By default the task's own.
    episodes: Any = None
    seconds: float | None = None
    units: Any = ...  # Of a new network's actions. By default they are derived; a resumed run keeps its own.

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", checked_seed(self.seed))
        specification = self.specification or specify(self.task)
        actor = self.policy.actor if isinstance(self.policy, Policy) else None
        if specification.requirements:
            specification = specification.suited(actor or network_for(shapes.Linear(), self.task))
        object.__setattr__(self, "specification", specification)
        for name, least in (("steps", 1), ("episodes", 1), ("validate_every", 0)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, value, least))
        for name in ("target", "seconds"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, finite_number(name, value, positive=name == "seconds"))
        if self.units is ...:
            object.__setattr__(self, "units", None if actor else start.starting_units(self.task))

    @property
    def is_hurried(self) -> bool:
        """Whether time counts for more than steps, as it does unless a budget is all that was given."""
        return self.target is not None or bool(self.seconds) or not (self.steps or self.episodes)

    def start(self, shape: Shape | None) -> start.Start:
        """Where a stage with this shape of policy begins."""
        if isinstance(self.policy, Policy):
            return start.warm(self.policy)
        if shape is None:
            raise SteepestError("This run's plan starts from a policy, and its recipe names none.")
        return start.fresh(shape, self.task, self.seed, self.units)

    def actor(self, shape: Shape | None) -> Actor:
        return network_for(shape, self.task, self.units) if shape else self.start(shape).actor

    def to_json(self, identity: Mapping[str, Any] | None = None) -> dict[str, Any]:
        policy = shapes.to_json(self.policy) if isinstance(self.policy, Shape) else self.policy and "start"
        return {
            "task": identity or self.task.identity(),
            "method": self.method.name,
            "settings": self.method.changes(),
            "policy": policy,
            "start": start_identity(self.policy),
            "units": self.units,
            **{name: getattr(self, name) for name in NUMBERS},
            **self.specification.to_json(),
            "measures": self.measure_facts(),
        }

    def measure_facts(self) -> Facts:
        """Of the user's measures that are required, since others would lead to another result."""
        specification, own = self.specification, self.task.measures()
        used = {name: specification.measures[name] for name in specification.names("measure") if name not in own}
        kinds = {f"the function {name}": getattr(f, "__name__", type(f).__name__) for name, f in used.items()}
        return Survey(used).facts | kinds if used else {}


def stored_method(stored: Mapping[str, Any], given: Method | None = None) -> Method:
    """The method of a stored recipe, less any settings that it no longer has. `given` supplies what was code."""
    method = settings_for(stored["method"])
    settings = {name: value for name, value in stored["settings"].items() if name in method.rules()}
    changes = given.changes() if given else {}
    if given and (given.name != method.name or not changes.items() <= settings.items()):
        raise SteepestError(f"This run used {method.name} with other settings: {stored['settings']}.")
    objects = [name for name, value in settings.items() if value == PYTHON_OBJECT]
    if missing := [name for name in objects if name not in changes]:
        raise SteepestError(
            f"This run's {' and '.join(missing)} came from Python code, which a run does not store. "
            "Give the same settings again: steepest.resume(out, method=...)."
        )
    return method.replace(settings | {name: getattr(given, name) for name in objects})
