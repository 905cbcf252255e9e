"""The terms of a comparison, and how a new request joins those that its folder already holds."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from steepest.analysis.comparison.jobs import Key
from steepest.core.errors import SteepestError, finite_number, whole_number
from steepest.tasks.base import Task
from steepest.tasks.identity import naming
from steepest.tasks.stored import check_same_task, checked_identity, start_changes
from steepest.training.checkpoint import same_method

MAX_SEEDS, MAX_EPISODES = 1000, 100_000


@dataclasses.dataclass
class TaskTerms:
    """One task's terms. `untrained` is the return of a policy that is all zeros, where there is one."""

    identity: dict[str, Any]
    steps: int
    episodes: int
    validate_every: int
    untrained: float | None = None


@dataclasses.dataclass
class Terms:
    tasks: dict[str, TaskTerms]
    entries: dict[str, dict[str, Any]]
    seeds: int
    target: float | None
    wanted: dict[str, Any] = dataclasses.field(default_factory=dict)  # `require` and `objective`, if they were given.

    def runs(self) -> list[Key]:
        return [Key(task, entry, seed) for task in self.tasks for entry in self.entries for seed in range(self.seeds)]


def fresh_task_terms(task: Task, steps: int | None, episodes: int | None, is_stored: bool) -> TaskTerms:
    steps = steps or int(np.clip(500 * min(task.horizon, 1000), 50_000, 500_000))
    affordable = min(20_000, steps // 5) // min(task.horizon, 1000)
    # `train` paces validation by what a method's steps cost. Here every entry must be looked at equally often.
    looks = np.clip(2500 // task.horizon, 40, 200) if task.fastest().cheap else np.clip(steps // 25_000, 8, 40)
    identity = task.identity() if is_stored else naming(task)
    return TaskTerms(identity, steps, episodes or int(np.clip(affordable, 10, 1000)), max(steps // int(looks), 1))


def stored_terms(stored: Mapping[str, Any], has_begun: Callable[[Key], bool]) -> Terms | None:
    """The terms that runs on disk depend on. What was asked for but never begun binds nobody."""
    by_task = {label: _stored_task_terms(**fields) for label, fields in stored["tasks"].items()}
    count = whole_number("The stored number of seeds", stored["seeds"], most=MAX_SEEDS)
    begun = [key for key in Terms(by_task, stored["entries"], count, None).runs() if has_begun(key)]
    if not begun:
        return None
    # Before format 3 an entry listed the defaults of its time as well, so its settings cannot be told from those.
    marked = {"with_defaults": True} if stored["version"] < 3 else {}
    tasks, entries, seeds = map(set, zip(*begun, strict=True))
    return Terms(
        {label: own for label, own in by_task.items() if label in tasks},
        {label: entry | marked for label, entry in stored["entries"].items() if label in entries},
        max(seeds) + 1,
        None if stored["target"] is None else finite_number("The stored target", stored["target"]),
        dict(stored.get("wanted", {})),
    )


def _stored_task_terms(identity: Any, steps: Any, episodes: Any, validate_every: Any, untrained: Any) -> TaskTerms:
    return TaskTerms(
        checked_identity(identity),
        whole_number("The stored number of steps", steps),
        whole_number("The stored number of episodes", episodes, least=2, most=MAX_EPISODES),
        whole_number("The stored interval between validations", validate_every),
        None if untrained is None else finite_number("The stored untrained return", untrained),
    )


def refuse_mismatch(
    stored: Terms, tasks: Mapping[str, Task], entries: Mapping[str, Any], asked: Mapping[str, Any]
) -> None:
    """`asked` holds steps and episodes, each None if left to the folder. No run depends on the target."""
    advice = "Choose another folder."
    if asked["wanted"] != stored.wanted:
        raise SteepestError(f"This folder's comparison has {stored.wanted or 'no requirements or objective'}. {advice}")
    for label, own in stored.tasks.items():
        if label not in tasks:
            raise SteepestError(f"This folder compares methods on {label}, which is not among the tasks. {advice}")
        check_same_task(own.identity, tasks[label])
        for name, value in {"steps": own.steps, "episodes": own.episodes}.items():
            if asked[name] not in (None, value):
                raise SteepestError(f"This folder's comparison has {name} = {value}, not {asked[name]}. {advice}")
    for label, entry in stored.entries.items():
        if label in entries and not _is_same(entry, entries[label]):
            raise SteepestError(f"In this folder, {label!r} has other settings or another policy. {advice}")


def _is_same(stored: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    policies = [dict(entry["policy"] or {}) for entry in (stored, given)]
    changes = start_changes(*(policy.pop("weights", None) for policy in policies))
    return same_method(stored, given, stored.get("with_defaults", False)) and not changes and policies[0] == policies[1]
