"""Everything that decides a run's result."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from steepest.core.errors import SteepestError, checked_seed, finite_number, whole_number
from steepest.methods.declare import PYTHON_OBJECT, Method
from steepest.methods.registry import as_stored, settings_for
from steepest.policy import shapes
from steepest.policy.policy import Policy
from steepest.policy.shapes import Shape
from steepest.tasks.base import Task
from steepest.tasks.identity import start_identity


@dataclasses.dataclass(frozen=True)
class Recipe:
    task: Task
    method: Method
    policy: Shape | Policy | None
    steps: int | None
    target: float | None
    seed: int
    validate_every: int | None
    gpu: Mapping[str, float] | None = None  # For a run that began on a GPU, the settings that were sized for it.

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", checked_seed(self.seed))
        for name, least in (("steps", 1), ("validate_every", 0)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole_number(name, value, least))
        if self.target is not None:
            object.__setattr__(self, "target", finite_number("target", self.target))

    def to_json(self) -> dict[str, Any]:
        policy: Any = self.policy
        if isinstance(policy, Shape):
            policy = shapes.to_json(policy)
        return {
            "task": self.task.identity(),
            "method": self.method.name,
            "settings": self.method.to_json(),
            "policy": "start" if isinstance(policy, Policy) else policy,
            "start": start_identity(policy),
            "steps": self.steps,
            "target": self.target,
            "seed": self.seed,
            "validate_every": self.validate_every,
        } | ({} if self.gpu is None else {"gpu": dict(self.gpu)})


def stored_method(stored: Mapping[str, Any], given: Method | None) -> Method:
    if given is not None:
        given = as_stored(given, stored["settings"])
        if (given.name, given.to_json()) != (stored["method"], stored["settings"]):
            raise SteepestError(f"This run used {stored['method']} with other settings: {stored['settings']}.")
        return given
    if objects := [name for name, value in stored["settings"].items() if value == PYTHON_OBJECT]:
        raise SteepestError(
            f"This run's {' and '.join(objects)} came from Python code, which a run does not store. "
            "Give the same settings again: steepest.resume(out, method=...)."
        )
    return settings_for(stored["method"], stored["settings"])


def stored_sizes(stored: Mapping[str, Any], method: Method) -> Mapping[str, float] | None:
    if stored.get("gpu") is None:
        return None
    sized = method.replace(stored["gpu"])  # Which checks them.
    return {name: getattr(sized, name) for name in stored["gpu"]}


def stored_shape(stored: Mapping[str, Any] | None) -> Shape | None:
    return None if stored is None else shapes.from_json(stored)
