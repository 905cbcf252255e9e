"""How far the task that a stored file names can be trusted."""

import json
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium

from steepest.core.errors import SteepestError
from steepest.tasks.base import Task
from steepest.tasks.facts import differences
from steepest.tasks.identity import start_identity
from steepest.tasks.repeat import REPEAT
from steepest.tasks.resolve import BUILT_IN, TaskLike, resolve


def from_record(identity: Mapping[str, Any], task: TaskLike, args: Mapping[str, Any] | None) -> Task:
    """The task of a stored run or policy.

    A file may come from anyone, so only a registered id and arguments that cannot be paths are taken from
    it. Code and files must be named again by the user.
    """
    identity = checked_identity(identity)
    name, stored = identity["name"], identity["args"]
    if identity.get(REPEAT, 1) != 1:
        args = {REPEAT: identity[REPEAT], **(args or {})}
    if task is not None and not (isinstance(task, str | Path) and _same_name(str(task), name)):
        return resolve(task, args)
    if task is None and not is_registered(name):
        again = f"--task {shlex.quote(name)}" if name else "task=... in Python, or --task file.py:name"
        raise SteepestError(
            f"This was trained on {identity.get('label')!r}. Steepest runs no code and opens no path that "
            f"only a stored file names. If you trust it, name the task again: {again}"
        )
    for key, value in stored.items():
        if key not in (args or {}) and not is_inert(key, value):
            raise SteepestError(
                f"This was trained with the task argument {key}={value!r}, which could name a file or code. "
                f"If you trust it, give it again: --env-arg {key}=..."
            )
    return resolve(task or name, stored | dict(args or {}))


def checked_identity(stored: Any) -> dict[str, Any]:
    """A stored task's identity with every field present, and each of the right type."""
    blank: dict[str, Any] = {"label": "an unnamed task", "name": None, "args": {}, "source": ""}
    kinds: dict[str, Any] = {"label": str, "name": str | None, "args": dict, "source": str, "facts": dict}
    if not isinstance(stored, dict) or not all(isinstance(stored[name], kinds[name]) for name in kinds.keys() & stored):
        raise SteepestError("The stored description of the task is damaged.")
    return blank | stored


def check_same_task(stored: Mapping[str, Any], task: Task) -> None:
    now = task.identity()
    changed = differences(stored["facts"], now["facts"]) if "facts" in stored else _changes_without_facts(stored, now)
    if stored["source"] and now["source"] and stored["source"] != now["source"]:
        changed.insert(0, "its source file")
    # Before format 3, a system's file was read as discrete and its other variables were left out, unasked.
    assumed = {} if "facts" in stored else {"continuous": False, "ignore": now["args"].get("ignore")}
    repeat = {REPEAT: 0} if task.action_repeat > 1 else {}  # It is among the facts, however it was asked for.
    before, after = (_as_stored(assumed | identity["args"] | repeat) for identity in (stored, now))
    if stored["name"] and now["name"] and before != after:
        changed.insert(0, f"its arguments (were {stored['args']}, are {now['args']})")
    if changed:
        raise SteepestError(
            f"The task has changed since this run began on {stored['label']}. {task.label} differs in {_some(changed)}."
        )


def check_same_start(stored: Any, policy: object) -> None:
    if changed := start_changes(stored, start_identity(policy)):
        raise SteepestError(f"This run began from another policy or Controller. This one differs in {_some(changed)}.")


def start_changes(stored: Any, now: Any) -> list[str]:
    """Between two results of `start_identity`. Before format 3 a Controller had a hash, which cannot be checked."""
    if isinstance(now, dict) and isinstance(stored, dict | str):
        return differences(stored, now) if isinstance(stored, dict) else []
    return [] if stored == now else ["its weights"]


def _changes_without_facts(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Before format 3 a record held one hash, which cannot be computed again. A registered task can be remade."""
    if is_registered(stored["name"]) and all(is_inert(*argument) for argument in stored["args"].items()):
        return differences(resolve(stored["name"], stored["args"]).identity()["facts"], now["facts"])
    named_alike = bool(stored["name"]) == bool(now["name"]) and not stored["source"]
    objects = [str(identity["name"]).rpartition(":")[2] for identity in (stored, now) if identity["source"]]
    return ["its name"] * (len(set(objects)) > 1 or (named_alike and not _same_name(now["label"], stored["label"])))


def _as_stored(args: Mapping[str, Any]) -> str:
    return json.dumps(json.loads(json.dumps(args)), sort_keys=True)


def _some(changes: list[str]) -> str:
    return "; ".join(changes[:4]) + (f"; and {len(changes) - 4} more" if len(changes) > 4 else "")


def is_registered(name: Any) -> bool:
    return isinstance(name, str) and (name in BUILT_IN or name in gymnasium.registry)


def is_inert(key: str, value: Any) -> bool:
    """Whether a stored argument is certainly plain data."""
    if isinstance(value, list | tuple):
        return all(is_inert(key, part) for part in value)
    if isinstance(value, dict):
        return all(is_inert(str(name), part) for name, part in value.items())
    if isinstance(value, str):
        return bool(re.fullmatch(r"[\w-]*", value)) and not re.search("file|path|dir|module|entry", key)
    return True


def _same_name(given: str, stored: Any) -> bool:
    """Whether two names mean one task, from whichever folder they were typed."""
    return isinstance(stored, str) and Path(given).name == Path(stored).name
