"""Reading a run's checkpoint, and what a resume must say of it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import steepest
from steepest.core import storage
from steepest.core.errors import SteepestError
from steepest.methods.registry import settings_for
from steepest.planning.recipe import Recipe
from steepest.training import migration
from steepest.training.folder import CHECKPOINT, RECORD, RunFolder, versions

_CHANGING = ("stages", "budget", "patience", "episodes", "seconds")  # Of a plan: what a resume may change.
_FIXED = ("task", "policy", "start", "target", "seed", "validate_every")  # Of a recipe: what it may not.
_SPECIFICATION = {"require": [], "objective": 1, "corners": []}  # As it was before runs stored one.


@dataclasses.dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0
    closed_at: int = -1  # The step count at which the closing validation was last made.
    overhead_steps: int = 0
    episodes_begun: int = 0  # On a task whose episodes no seed decides.
    played: int = 0  # Every episode, under a cap.
    faults: int = 0
    first_fault: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)

    def note_faults(self, faults: list[str]) -> None:
        self.faults += len(faults)
        self.first_fault = self.first_fault or min(faults, default=None)

    def fault_notes(self) -> list[str]:
        counted = f"{self.faults:,} episodes gave a number that was not finite, and counted as failures."
        return [f"{counted} The first: {self.first_fault}."] if self.faults else []


def episodes_played(folder: RunFolder) -> int:
    if not (path := folder.path / CHECKPOINT).exists():
        return 0
    with storage.damage_named(path):
        return int(storage.read_arrays(path, "checkpoint")[0]["progress"]["played"])


def read(folder: RunFolder, record: dict[str, Any], recipe: Recipe) -> migration.Checkpoint:
    """Without one, the record stands for its header."""
    if not (path := folder.path / CHECKPOINT).exists():
        return {"plan": {"stages": [{"policy": None}]}} | record, {}
    header, arrays = storage.read_arrays(path, "checkpoint")
    with storage.damage_named(path):
        if not _is_one_run(header, record):
            raise SteepestError(f"{path} does not belong to the run that {RECORD} describes.")
        return migration.in_format_3(header, arrays, recipe)


def same_method(stored: Mapping[str, Any], given: Mapping[str, Any], with_defaults: bool = False) -> bool:
    """Whether two records name one method with the same settings, leaving aside any that it no longer has.

    `with_defaults` says that `stored` also lists the defaults of its time, which cannot be told from choices.
    """
    defaults = settings_for(given["method"]).to_json()
    theirs, ours = (
        {name: value for name, value in each["settings"].items() if value != defaults.get(name, value)}.items()
        for each in (stored, given)
    )
    return bool(stored["method"] == given["method"] and (ours <= theirs if with_defaults else ours == theirs))


def departures(steps: int, first_versions: Mapping[str, str], is_exact: bool, is_ours: bool) -> list[str]:
    """Each reason why a run that goes on from `steps` differs from an unbroken one."""
    changes = [
        f"{name} {first_versions[name]} to {now}"
        for name, now in versions().items()
        if first_versions.get(name, now) != now
    ]
    notes = {
        f"The environment could not be replayed to where it was at step {steps:,}, so training went on "
        "from fresh episodes and differs from an unbroken run.": not is_exact,
        f"Another release of Steepest trained this run to step {steps:,}. It went on from those policies "
        f"with the method and defaults of {steepest.__version__}, so it differs from an unbroken run.": not is_ours,
        f"Versions changed during this run ({', '.join(changes)}), so it may differ from an unbroken one.": changes,
    }
    return [note for note, holds in notes.items() if holds]


def _is_one_run(header: Mapping[str, Any], record: Mapping[str, Any]) -> bool:
    """By what stays the same through resumes, in any release; and by the plan, within one."""
    one, other = (_SPECIFICATION | stored["recipe"] for stored in (header, record))
    plans = [stored.get("plan", {}) | dict.fromkeys(_CHANGING) for stored in (header, record)]
    is_planned_alike = plans[0] == plans[1] or plans[0].get("release") != plans[1].get("release")
    return same_method(one, other) and is_planned_alike and all(one[n] == other[n] for n in (*_FIXED, *_SPECIFICATION))
