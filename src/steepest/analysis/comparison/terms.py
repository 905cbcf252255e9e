"""The terms of a comparison, and how a new request joins those that its folder already holds."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from steepest.analysis.comparison.jobs import Key
from steepest.core.errors import SteepestError, finite_number, whole_number
from steepest.methods.registry import migrated
from steepest.tasks.base import Task
from steepest.tasks.stored import check_same_task, checked_identity

MAX_SEEDS, MAX_EPISODES = 1000, 100_000


@dataclasses.dataclass
class Arena:
    """One task's terms. `untrained` is the return of a policy that is all zeros, where there is one."""

    identity: dict[str, Any]
    steps: int
    episodes: int
    validate_every: int
    untrained: float | None = None


@dataclasses.dataclass
class Terms:
    tasks: dict[str, Arena]
    entries: dict[str, dict[str, Any]]
    seeds: int
    target: float | None

    def runs(self) -> list[Key]:
        return [Key(task, entry, seed) for task in self.tasks for entry in self.entries for seed in range(self.seeds)]


def fresh_arena(task: Task, steps: int | None, episodes: int | None) -> Arena:
    steps = steps or int(np.clip(500 * min(task.horizon, 1000), 50_000, 500_000))
    affordable = min(20_000, steps // 5) // min(task.horizon, 1000)
    # `train` paces validation by what a method's steps cost. Here every entry must be looked at equally often.
    looks = np.clip(2500 // task.horizon, 40, 200) if task.fastest().cheap else np.clip(steps // 25_000, 8, 40)
    return Arena(task.identity(), steps, episodes or int(np.clip(affordable, 10, 1000)), max(steps // int(looks), 1))


def stored_terms(stored: Mapping[str, Any], has_begun: Callable[[Key], bool]) -> Terms | None:
    """The terms that runs on disk depend on. What was asked for but never begun binds nobody."""
    arenas = {label: _stored_arena(**fields) for label, fields in stored["tasks"].items()}
    count = whole_number("The stored number of seeds", stored["seeds"], most=MAX_SEEDS)
    begun = [key for key in Terms(arenas, stored["entries"], count, None).runs() if has_begun(key)]
    if not begun:
        return None
    tasks, entries, seeds = map(set, zip(*begun, strict=True))
    return Terms(
        {label: arena for label, arena in arenas.items() if label in tasks},
        {label: migrated(entry) for label, entry in stored["entries"].items() if label in entries},
        max(seeds) + 1,
        None if stored["target"] is None else finite_number("The stored target", stored["target"]),
    )


def _stored_arena(identity: Any, steps: Any, episodes: Any, validate_every: Any, untrained: Any) -> Arena:
    return Arena(
        checked_identity(identity),
        whole_number("The stored number of steps", steps),
        whole_number("The stored number of episodes", episodes, least=2, most=MAX_EPISODES),
        whole_number("The stored interval between validations", validate_every),
        None if untrained is None else finite_number("The stored untrained return", untrained),
    )


def refuse_mismatch(
    stored: Terms, tasks: Mapping[str, Task], entries: Mapping[str, Any], asked: Mapping[str, float | None]
) -> None:
    """`asked` holds steps and episodes, each None if left to the folder. No run depends on the target."""
    advice = "Choose another folder."
    for label, arena in stored.tasks.items():
        if label not in tasks:
            raise SteepestError(f"This folder compares methods on {label}, which is not among the tasks. {advice}")
        check_same_task(arena.identity, tasks[label])
        for name, value in {"steps": arena.steps, "episodes": arena.episodes}.items():
            if asked[name] not in (None, value):
                raise SteepestError(f"This folder's comparison has {name} = {value}, not {asked[name]}. {advice}")
    for label, entry in stored.entries.items():
        if entries.get(label, entry) != entry:
            raise SteepestError(f"In this folder, {label!r} has other settings or another policy. {advice}")
