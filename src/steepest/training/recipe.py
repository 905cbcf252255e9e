"""Everything that decides a run's result."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from steepest.errors import SteepestError, checked_seed, finite_number, whole_number
from steepest.methods.catalogue import as_stored, settings_for
from steepest.methods.declare import PYTHON_OBJECT, Method
from steepest.policy import shapes
from steepest.policy.controller import ControllerActor
from steepest.policy.policy import Policy
from steepest.policy.shapes import Shape
from steepest.tasks.base import Task
from steepest.tasks.fingerprint import fingerprint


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
            "start": start_fingerprint(policy),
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


def check_same_start(stored: str | None, policy: Shape | Policy | None) -> None:
    if stored != start_fingerprint(policy):
        raise SteepestError(
            "This run began from another policy: its weights, or the Controller's function, memory, bounds "
            "or scale, have changed."
        )


def start_fingerprint(policy: object) -> str | None:
    if not isinstance(policy, Policy):
        return None
    if not isinstance(policy.actor, ControllerActor):
        return fingerprint(policy.weights)
    law = policy.actor.controller
    return fingerprint(policy.weights, law.function, law.memory, law.low, law.high, law.scale)


def check_same_task(stored: Mapping[str, Any], task: Task) -> None:
    now = task.identity()
    if stored["source"] and now["source"] and stored["source"] != now["source"]:
        raise SteepestError(f"The source file of {task.label} has changed since this run began.")
    other_arguments = stored["name"] and now["name"] and fingerprint(stored["args"]) != fingerprint(now["args"])
    if other_arguments or stored["fingerprint"] != now["fingerprint"]:
        raise SteepestError(
            f"This run began on {stored['label']} with the arguments {stored['args']}. The task given, "
            f"{task.label} with {now['args']}, differs from that in its class, arguments, wrappers or source."
        )
