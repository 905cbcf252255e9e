"""How far the task that a stored file names can be trusted."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium

from steepest.core.errors import SteepestError
from steepest.tasks.base import Task
from steepest.tasks.identity import fingerprint
from steepest.tasks.resolve import BUILT_IN, TaskLike, resolve


def from_record(identity: Mapping[str, Any], task: TaskLike, args: Mapping[str, Any] | None) -> Task:
    """The task of a stored run or policy.

    A file may come from anyone, so only a registered id and arguments that cannot be paths are taken from
    it. Code and files must be named again by the user.
    """
    identity = checked_identity(identity)
    name, stored = identity["name"], identity["args"]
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
    blank: dict[str, Any] = {"label": "an unnamed task", "name": None, "args": {}, "source": "", "fingerprint": ""}
    kinds: dict[str, Any] = {name: type(value) for name, value in blank.items()} | {"name": str | None}
    if not isinstance(stored, dict) or not all(isinstance((blank | stored)[name], kinds[name]) for name in blank):
        raise SteepestError("The stored description of the task is damaged.")
    return blank | stored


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
