"""How a method declares each setting once, for Python, `--set`, `steepest list` and a run's record."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

from steepest.core.errors import SteepestError, unknown, whole_number
from steepest.policy.actors.base import Actor
from steepest.tasks.base import Task

PYTHON_OBJECT = "<Python object>"
"""Stands in a run's record for a setting that only code can supply."""


class Rule(NamedTuple):
    help: str
    kind: type  # Of an ordinary value.
    low: float = 0.0
    high: float = math.inf
    above_low: bool = False
    choices: tuple[str, ...] = ()
    objects: bool = False  # Also takes a function or an optax optimiser.


def count(default: int | None, help: str, low: int = 1, high: int = 10_000_000) -> Any:
    return _field(default, Rule(help, int, low, high))


def positive(default: float | None, help: str, high: float = math.inf, objects: bool = False) -> Any:
    return _field(default, Rule(help, float, 0.0, high, above_low=True, objects=objects))


def number(default: float | None, help: str, high: float = math.inf) -> Any:
    return _field(default, Rule(help, float, 0.0, high))


def switch(default: bool | None, help: str) -> Any:
    return _field(default, Rule(help, bool))


def choice(default: str, help: str, *choices: str, objects: bool = False) -> Any:
    return _field(default, Rule(help, str, choices=choices, objects=objects))


def _field(default: Any, rule: Rule) -> Any:
    return dataclasses.field(default=default, metadata={"rule": rule})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """A method's settings. One that is None is left open, and a plan fills it in to suit the task."""

    name: ClassVar[str]
    family: ClassVar[str]  # Which driver runs it.

    def __post_init__(self) -> None:
        for name, (default, rule) in self.rules().items():
            if not (default is None and getattr(self, name) is None):
                object.__setattr__(self, name, _checked(f"{self.name}'s {name}", getattr(self, name), rule))

    def check(self, task: Task, actor: Actor) -> None:
        """Refuse what this method cannot do. Here and in `least_steps`, no setting is open."""

    def least_steps(self, size: int, episode_steps: int) -> int:
        """The budget that one iteration needs, for a policy of `size` parameters."""
        raise NotImplementedError

    @classmethod
    @functools.cache
    def rules(cls) -> dict[str, tuple[Any, Rule]]:
        """Each setting's default and rule. A subclass that only changes a default inherits the rule."""
        rules = {
            field.name: field.metadata["rule"]
            for base in cls.__mro__[-2::-1]
            for field in dataclasses.fields(base)
            if field.metadata
        }
        return {field.name: (field.default, rules[field.name]) for field in dataclasses.fields(cls)}

    def replace(self, changes: Mapping[str, Any]) -> Self:
        for name in changes:
            if name not in self.rules():
                raise unknown(f"{self.name} setting", name, self.rules())
        return dataclasses.replace(self, **changes)

    def to_json(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self.rules()}
        return {k: v if v is None or isinstance(v, str | int | float) else PYTHON_OBJECT for k, v in values.items()}

    def changes(self) -> dict[str, Any]:
        """The settings that differ from their defaults, as JSON values."""
        return {name: value for name, value in self.to_json().items() if value != self.rules()[name][0]}


def _checked(name: str, value: Any, rule: Rule) -> Any:
    if rule.objects and (callable(value) if rule.kind is float else hasattr(value, "init")):
        return value
    if rule.kind is int:
        return whole_number(name, value, int(rule.low), int(rule.high))
    if rule.kind is str:
        value = "none" if value is None else value
        if value not in rule.choices:
            raise unknown(f"value for {name}:", str(value), rule.choices)
        return value
    if rule.kind is bool:
        if value not in (True, False):
            raise SteepestError(f"{name} must be true or false, not {value!r}.")
        return bool(value)
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (is_number and rule.low <= value <= rule.high) or (rule.above_low and value == rule.low):
        most = f" and at most {rule.high:g}" if rule.high < math.inf else ""
        least = f"{'above' if rule.above_low else 'at least'} {rule.low:g}"
        raise SteepestError(f"{name} must be a number {least}{most}, not {value!r}.")
    return float(value)
