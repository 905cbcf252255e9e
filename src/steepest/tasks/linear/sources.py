"""Linear systems by name: the built-in ones, and .toml, .npz and .mat files."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from steepest.core.errors import SteepestError, unknown
from steepest.tasks.linear import files, matrices, variables
from steepest.tasks.linear.system import LinearSystem

_BUILT_IN: dict[str, dict[str, Any]] = {
    # Both are the test problems of Recht (2018); the Laplacian is due to Dean et al.
    "lqr/double-integrator": {
        "A": [[1, 1], [0, 1]],
        "B": [0, 1],
        "Q": [1, 0],
        "R": 1,
        "x0": [-1, 0],
        "noise_std": 0.01,
        "horizon": 10,
        "state_names": ["position", "velocity"],
        "input_names": ["force"],
    },
    "lqr/laplacian": {
        "A": [[1.01, 0.01, 0], [0.01, 1.01, 0.01], [0, 0.01, 1.01]],
        "B": np.eye(3),
        "Q": 1,
        "R": 1000,
        "noise_std": 1,
        "horizon": 100,
    },
}
_KEYS = {name.lower().replace("_", ""): name for name in inspect.signature(LinearSystem).parameters}
_KEYS |= dict.fromkeys(("ts", "tsample", "tsamp", "sampletime", "samplingtime", "timestep", "deltat"), "dt")
_KEYS |= {"sampleperiod": "dt", "samplingperiod": "dt", "maxepisodesteps": "horizon"}


def from_name(name: str, args: Mapping[str, Any]) -> LinearSystem:
    """`args` replace what the built-in system or the file says."""
    if name in _BUILT_IN:
        return LinearSystem(**_BUILT_IN[name] | _arguments(args, "task argument"))
    path = Path(name)
    if path.suffix.lower() not in files.READERS:
        raise unknown("task", name, _BUILT_IN)
    ignored = re.findall(r"\w+", str(args.get("ignore", "")))
    changes = _arguments({key: value for key, value in args.items() if key != "ignore"}, "task argument")
    try:
        return _from_file(path, changes, ignored)
    except SteepestError as error:
        raise SteepestError(f"{path}: {error}") from error


def _from_file(path: Path, changes: dict[str, Any], ignored: list[str]) -> LinearSystem:
    # An argument may name a variable of the file, as R=r does.
    texts = {key: value for key, value in changes.items() if isinstance(value, str) and value.isidentifier()}
    named = {key: name for key, name in texts.items() if key not in ("continuous", "state_names", "input_names")}
    content = files.read(path, lambda name: bool(_key(name)) or variables.may_matter(name) or name in named.values())
    for name in set(named.values()) - content.keys():
        raise unknown("variable", name, content)
    changes |= {key: content[name] for key, name in named.items()}
    content = {name: value for name, value in content.items() if name not in (*ignored, *named.values())}
    # A .toml file is written for Steepest, so every key must mean something. State feedback needs no C or D.
    is_toml = path.suffix.lower() == ".toml"
    own = [name for name in content if name.lower() not in ("c", "d")] if is_toml else _own(content)
    marks = {name: content[name] for name in own if _key(name) == "dt" and _is_mark(content[name])}
    kept = {name: content[name] for name in own if name not in marks and _key(name) not in changes}
    arguments = _arguments(kept, "key") | changes
    for name, mark in marks.items():
        if arguments.setdefault("continuous", mark == 0) != (mark == 0):
            raise SteepestError(f"{name} = {mark} contradicts continuous = {arguments['continuous']}.")
    if is_toml and "dt" not in arguments:  # This format's default, and a continuous system would have a sample time.
        arguments.setdefault("continuous", False)
    for key in (key for key in "ABQR" if key not in arguments):
        advice = (
            f"If its {key.lower()} is that matrix, give --env-arg {key}={key.lower()}."
            if key.lower() in content
            else f"Save it as a plain matrix, as from MATLAB's ssdata, or give --env-arg {key}=VALUE or {key}=VARIABLE."
        )
        raise SteepestError(f"{key} is missing; the file holds {', '.join(list(content)[:12]) or 'nothing'}. {advice}")
    _check_meaning(arguments, {name: value for name, value in content.items() if name not in own})
    return LinearSystem(**arguments)


def _key(name: str) -> str | None:
    return _KEYS.get(name.lower().replace("_", ""))


def _is_mark(period: Any) -> bool:
    """As its sample time, MATLAB gives a continuous system 0, and a discrete one with no stated period -1."""
    return type(period) in (int, float) and period in (0, -1)


def _arguments(given: Mapping[str, Any], kind: str) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    spelling: dict[str, str] = {}
    for name, value in given.items():
        key = _key(name)
        if key is None:
            raise unknown(kind, name, _KEYS.values())
        if key in arguments and not (key == "dt" and np.array_equal(value, arguments[key])):
            raise SteepestError(f"{key} is given twice, as {spelling[key]} and as {name}.")
        arguments[key], spelling[key] = value, name
    return arguments


def _own(content: Mapping[str, Any]) -> list[str]:
    """The arguments among a workspace's variables. Beside A and B, an r is a radius or a reference and not R."""
    is_lower = {"a", "b"} <= content.keys() and not any(re.fullmatch("[AB]_?[cd]?", name) for name in content)
    strays = {*"abqre"} if not is_lower else set() if content.keys().isdisjoint("QR") else {*"qre"}
    if np.ndim(content.get("E", 0)) == 1 and np.iscomplexobj(content["E"]):  # The poles, from [K, S, E] = lqr(...).
        strays.add("E")
    keys = {name: _key(name) for name in content if name not in strays and np.size(content[name])}
    return [name for name, key in keys.items() if key and (key in (name, "dt") or key not in content)]


def _check_meaning(arguments: dict[str, Any], others: dict[str, Any]) -> None:
    """Settle the time base, and refuse what would be dropped."""
    e, dt = arguments.get("E"), arguments.get("dt")
    try:
        a, b = matrices.dynamics(arguments["A"], arguments["B"], e)
    except SteepestError as error:
        advice = " If E is something else, give --env-arg ignore=E." if str(error).startswith("E") else ""
        raise SteepestError(f"{error}{advice}") from error
    found = variables.unused(others, b.shape, has_dt=dt is not None)
    if {"Ad", "Bd"} <= found.keys() and isinstance(dt, int | float) and arguments.get("continuous", True):
        pairs = zip(matrices.hold(a, b, dt), matrices.dynamics(others["Ad"], others["Bd"]), strict=True)
        if all(ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-6, 1e-12) for ours, theirs in pairs):
            arguments["continuous"] = True  # Ad and Bd are A and B, sampled.
            del found["Ad"], found["Bd"]
    if found:
        raise variables.refusal(
            found,
            "To use a variable, name it, as in --env-arg E=M. "
            f"If the system is right without, give --env-arg ignore={','.join(found)}.",
        )
    if arguments.get("continuous") is None:
        raise SteepestError(
            "It does not say whether the system is continuous or discrete. If it is dx/dt = Ax + Bu, give "
            f"--env-arg continuous=true{'' if dt else ' --env-arg dt=SECONDS'}. If it is x' = Ax + Bu, give "
            "--env-arg continuous=false. Or save `continuous` in the file."
        )
