"""A policy as a file that runs without Steepest: C99, ONNX or JSON."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from steepest.core import storage
from steepest.core.errors import SteepestError
from steepest.policy.actors.controller import Controller, Law, NeedsController
from steepest.policy.export import c99, gains, onnx_graph
from steepest.policy.loading import load
from steepest.policy.policy import Policy

_WRITERS: dict[str, Callable[[Policy, bool], tuple[bytes | str, list[str]]]] = {
    ".c": c99.source,
    ".onnx": onnx_graph.serialised,
    ".json": lambda policy, _: (gains.to_json(policy), []),
}


def export(
    policy: Policy | str | Path, out: str | Path, *, controller: Controller | Law | None = None, double: bool = False
) -> Path:
    """Write a policy, or the one in a file or a run's folder, to `out`: a .c, .onnx or .json file.

    C and ONNX take raw observations and give legal actions. JSON holds u = -Kx + b for a linear policy, or
    a tuned Controller's parameters. Inputs and outputs are doubles if they need the digits, or with `double`.
    To write a stored Controller as C, give its function again as `controller`.
    """
    write(exportable(policy, Path(out), controller), Path(out), double)
    return Path(out)


def write(policy: Policy, out: Path, double: bool) -> list[str]:
    """Returns what the user should know about the file."""
    if out.suffix.lower() not in _WRITERS:
        raise SteepestError(f"Cannot tell what to write to {out}: its name must end in .c, .onnx or .json.")
    content, remarks = _WRITERS[out.suffix.lower()](policy, double)
    _refuse_record(out)
    with storage.writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    storage.write_atomically(out, content)
    return remarks


def exportable(given: Any, out: Path, controller: Controller | Law | None) -> Policy:
    """The policy to export. Only C needs a Controller's function."""
    if isinstance(given, Policy):
        if controller is not None:
            raise SteepestError("`controller` goes with the path of a policy. This one is loaded already.")
        return given
    if not isinstance(given, str | Path):
        raise SteepestError(f"Export takes a policy, such as run.policy, or its path; not a {type(given).__name__}.")
    try:
        return load(given, controller)
    except NeedsController:
        if out.suffix.lower() == ".c":
            raise
        return load(given, controller=_absent_law)


def _absent_law(*_: Any) -> NoReturn:
    raise SteepestError("This Controller was loaded without its function.")


def _refuse_record(out: Path) -> None:
    """A run's own record is JSON too, and nothing could bring it back."""
    kind = None
    if out.suffix.lower() == ".json":
        with contextlib.suppress(OSError, ValueError, AttributeError, RecursionError):
            kind = json.loads(out.read_bytes()).get("format")
    if str(kind).startswith("steepest-"):
        raise SteepestError(f"{out} is a {kind} record, which exporting would destroy. Choose another name.")
