"""A specification: bounds that must hold on every scenario, and what to make of the returns."""

import contextlib
import dataclasses
import math
import numbers
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from steepest.core.errors import SteepestError, unknown
from steepest.core.objective import Objective
from steepest.core.trees import Array
from steepest.evaluation.margins import NAMES, STABLE, obstacle
from steepest.evaluation.trajectory import Trajectory
from steepest.policy.actors.base import Actor
from steepest.policy.shapes import Linear
from steepest.rollouts.host import HostRollouts
from steepest.tasks.base import Task
from steepest.tasks.plant.task import Plant
from steepest.tasks.policies import network_for

Measures: TypeAlias = Mapping[str, Callable[[Trajectory], Any]]

_FORM = re.compile(r"(?P<name>[^<>]+?)\s*(?P<relation>[<>]=?)\s*(?P<bound>[^<>%]+?)\s*(?P<percent>%?)")
_PROBED_STEPS = 2000


class Requirement(NamedTuple):
    text: str
    name: str
    sign: int  # 1 for an upper bound, and -1 for a lower one.
    bound: float  # The last value that passes.
    source: str = "margin"  # Or "measure", "info" or "return".
    is_default: bool = False  # The task's own, which gives way to the user's.

    def excess(self, values: Array) -> Array:
        """How far each value is beyond the bound, as a share of it. A value that is missing never passes."""
        size = abs(self.bound) if abs(self.bound) > 1e-300 else 1.0
        return np.nan_to_num(self.sign * (values - self.bound) / size, nan=1e6, posinf=1e6).clip(-1e6, 1e6)


@dataclasses.dataclass(frozen=True)
class Specification:
    """`task` is in the form that can show all of it: with its corners, and giving its `info`."""

    task: Task
    requirements: tuple[Requirement, ...] = ()
    measures: Measures = dataclasses.field(default_factory=dict)
    objective: Objective = dataclasses.field(default_factory=Objective)

    @property
    def asked(self) -> list[str]:
        return [each.text for each in self.requirements if not each.is_default]

    @property
    def needs_search(self) -> bool:
        """Whether the user asked for what no gradient of the mean return can give."""
        return bool(self.asked or self.objective.share < 1 or self.task.corners)

    @property
    def needs_episodes(self) -> bool:
        return bool(self.names("measure", "info", "return") or self.objective.share == 0 or self.task.corners)

    @property
    def needs_stability(self) -> bool:
        """Only the user's own bound on the spectral radius can waive it."""
        return not any(each.name == "spectral_radius" and each.bound >= 1 for each in self.requirements)

    def names(self, *sources: str) -> list[str]:
        return list({each.name: None for each in self.requirements if each.source in sources})

    def suited(self, actor: Actor) -> "Specification":
        """Less the task's own bounds on margins, if this actor has none."""
        if not (self.names("margin") and (reason := obstacle(self.task, actor))):
            return self
        for each in self.requirements:
            if each.source == "margin" and not each.is_default:
                raise SteepestError(f"{each.text!r} cannot be checked, since there are no margins: {reason}.")
        return dataclasses.replace(self, requirements=tuple(r for r in self.requirements if r.source != "margin"))

    def to_json(self) -> dict[str, Any]:
        """The arguments of `specify`, less the code."""
        corners = [{name: value.tolist() for name, value in corner.items()} for corner in self.task.corners]
        return {"require": self.asked, "objective": self.objective.share, "corners": corners}


def specify(
    task: Task, measures: Measures | None = None, require: Any = None, objective: Any = "mean", corners: Any = None
) -> Specification:
    """From the arguments of `train` or `evaluate`."""
    if measures is not None and not (isinstance(measures, Mapping) and all(map(callable, measures.values()))):
        raise SteepestError("measures must be a dict from names to functions of a trajectory.")
    if corners:
        if not isinstance(task, Plant):
            raise SteepestError(f"Corners set entries of a Plant's first state, and {task.label} is not a Plant.")
        task = task.with_corners(corners)
    known = {**task.measures(), **(measures or {})}
    sources = dict.fromkeys(NAMES, "margin") | {"return": "return"} | dict.fromkeys(known, "measure")
    is_several = isinstance(require, Iterable) and not isinstance(require, str)
    asked = [] if require is None else list(map(_parsed, require if is_several else [require]))
    if any(each.name not in sources for each in asked) and task.has_info:
        task = task.reporting()
        sources = dict.fromkeys(_info_names(task), "info") | sources
    for each in asked:
        if each.name not in sources:
            raise unknown("measure, margin or number in info:", each.name, sources)
    defaults = [each._replace(is_default=True) for each in map(_parsed, task.requirements())]
    asked += [each for each in defaults if each.name not in {own.name for own in asked}]
    requirements = tuple(each._replace(source=sources[each.name]) for each in asked)
    wanted = {*(measures or ()), *(each.name for each in asked)}
    return Specification(task, requirements, {n: f for n, f in known.items() if n in wanted}, _objective(objective))


def _parsed(text: Any) -> Requirement:
    if text == "stable":
        return Requirement(text, "spectral_radius", 1, STABLE)
    if isinstance(text, str) and (found := _FORM.fullmatch(text.strip().replace("≤", "<=").replace("≥", ">="))):
        with contextlib.suppress(ValueError):
            sign, bound = (
                1 if "<" in found["relation"] else -1,
                float(found["bound"]) / (100 if found["percent"] else 1),
            )
            if math.isfinite(bound) and found["name"] != "stable":
                last = bound if "=" in found["relation"] else math.nextafter(bound, -sign * math.inf)
                return Requirement(text.strip(), found["name"], sign, last)
    raise SteepestError(f'A requirement reads like "overshoot <= 0.1", "phase_margin >= 45" or "stable", not {text!r}.')


def _objective(given: Any) -> Objective:
    share = {"mean": 1.0, "worst": 0.0}.get(given) if isinstance(given, str) else given
    if isinstance(share, bool) or not (isinstance(share, numbers.Real) and 0 <= float(share) <= 1):
        raise SteepestError(
            f'objective must be "mean", "worst" or a share from 0 to 1, such as 0.1 for the worst tenth; not {given!r}.'
        )
    return Objective(float(share))


def _info_names(task: Task) -> Iterable[str]:
    """Those of one episode at the resting action."""
    actor = network_for(Linear(), task)
    idle = actor.initial(np.random.default_rng(0))
    with HostRollouts(task, threads=1) as rollouts:
        limit, seed = min(task.max_steps, _PROBED_STEPS), np.zeros(1, np.uint64)
        return rollouts.play(actor, idle, seed, "names", limit=limit, info=True).info or ()
