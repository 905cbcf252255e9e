"""The contestants: each a method's settings and a policy, under a label."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from steepest.core.errors import SteepestError
from steepest.methods.declare import PYTHON_OBJECT, Method
from steepest.methods.registry import settings_for
from steepest.planning.recipe import stored_method
from steepest.planning.start import PolicyLike, interpret
from steepest.policy import shapes
from steepest.policy.policy import Policy
from steepest.policy.shapes import Shape
from steepest.tasks.base import Task
from steepest.tasks.identity import start_identity
from steepest.tasks.linear.system import LinearSystem
from steepest.tasks.plant.smoothness import suits_gradients
from steepest.tasks.plant.task import Plant
from steepest.tasks.policies import network_for
from steepest.tasks.resolve import parse_value, split_pair


@dataclasses.dataclass(frozen=True)
class Entry:
    label: str
    method: Method
    policy: PolicyLike

    def to_json(self, tasks: Iterable[Task]) -> dict[str, Any]:
        """What must stay the same for runs under this label to be pooled."""
        policy = [interpret(self.policy, task) for task in tasks][0]  # noqa: RUF015 (it must fit every task)
        return {"method": self.method.name, "settings": self.method.changes(), "policy": _describe(policy)}


def entries_for(methods: Any) -> list[Entry]:
    named = labelled("method", methods, _default_label)
    return [Entry(label, *_method_and_policy(value)) for label, value in named.items()]


def default_entries(tasks: Sequence[Task], needs_search: bool = False) -> list[Entry]:
    """What `train` would choose; then the usual policy gradients and searches, and whatever uses a model."""
    if all(hasattr(task, "design") for task in tasks):  # On a Loop, the question is which kind of controller.
        network = shapes.MLP(history=4)
        return entries_for({"pid": ("auto", "pid"), "lqg": ("nominal", "lqg"), "network": ("auto", network)})
    if needs_search:
        return entries_for(["auto", "ars", "cma"])
    if all(isinstance(task, LinearSystem) for task in tasks):
        return entries_for(["auto", "npg", "ppo", "ars", "cma", "nominal"])
    plants = (isinstance(t, Plant) and suits_gradients(t.fastest(), network_for(shapes.MLP(), t)) for t in tasks)
    return entries_for(["auto", "trpo", "ppo", "ars", "cma", *["bptt"] * all(plants)])


def stored_entry(label: str, stored: Mapping[str, Any], given: Entry | None) -> Entry | None:
    """With the stored settings, so that all its runs share them. None if it needs code, and was not `given` again."""
    if given:
        return dataclasses.replace(given, method=stored_method(stored, given.method))
    if PYTHON_OBJECT in stored["settings"].values() or "start" in (stored["policy"] or {}):
        return None
    return Entry(label, stored_method(stored), stored["policy"] and shapes.from_json(stored["policy"]))


def labelled(kind: str, given: Any, name: Callable[[Any], str]) -> dict[str, Any]:
    """{label: value} from a mapping, a list or one value."""
    if isinstance(given, Mapping):
        pairs = [(str(label), value) for label, value in given.items()]
    else:
        pairs = [(name(value), value) for value in (given if isinstance(given, list | tuple) else [given])]
    labels = [label for label, _ in pairs]
    for label in labels:
        if labels.count(label) > 1:
            raise SteepestError(f"The {kind} {label!r} is named twice. In Python, {{label: {kind}}} tells them apart.")
    return dict(pairs)


def _method_and_policy(value: Any) -> tuple[Method, PolicyLike]:
    if isinstance(value, tuple) and len(value) == 2:
        return _method_and_policy(value[0])[0], value[1]
    if not isinstance(value, str):
        return settings_for(value), None
    name, _, variant = value.partition(":")
    pairs = re.split(r",(?!\s*(?:\d|history=|hidden=))", variant) if variant else []  # Those go on with a policy.
    texts = dict(split_pair(pair, f"Each setting in {value!r} must be KEY=VALUE") for pair in pairs)
    policy = texts.pop("policy", None)
    return settings_for(name.strip(), {key: parse_value(text) for key, text in texts.items()}), policy


def _default_label(value: Any) -> str:
    if isinstance(value, str):
        return value
    method, policy = _method_and_policy(value)
    changes = [f"{key}={setting}" for key, setting in method.changes().items()]
    if policy is not None:
        changes.append(f"policy={policy if isinstance(policy, str | Shape) else type(policy).__name__}")
    return f"{method.name}:{','.join(changes)}" if changes else method.name


def _describe(policy: Shape | Policy | None) -> dict[str, Any] | None:
    if isinstance(policy, Policy):
        return {"start": str(policy.actor), "weights": start_identity(policy)}
    return None if policy is None else shapes.to_json(policy)
