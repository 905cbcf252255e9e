"""Options that several commands share, and how results reach the user."""

import contextlib
import ctypes
import itertools
import json
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from steepest.core.errors import SteepestError, whole_number

TASK_HELP = "A Gymnasium id, file.py:name, a linear system's file, a fitted model, or a built-in task."

Steps = Annotated[str | None, typer.Option(metavar="N", help="Budget of simulator steps, such as 1e6.")]
Episodes = Annotated[int | None, typer.Option(metavar="N", help="A cap on every episode, checks and scoring included.")]
Seconds = Annotated[float | None, typer.Option(metavar="T", help="Be done in this time, scoring included.")]
Target = Annotated[float | None, typer.Option(metavar="RETURN", help="Stop once this return is confirmed.")]
Seed = Annotated[int, typer.Option(metavar="S", help="Seeds every random choice.")]
Workers = Annotated[int | None, typer.Option(metavar="N", help="Threads or processes; results do not depend on it.")]
EnvArgs = Annotated[list[str] | None, typer.Option("--env-arg", metavar="KEY=VALUE", help="An argument of the task.")]
TaskAgain = Annotated[str | None, typer.Option("--task", metavar="TASK", help="The task, if it is code or a file.")]
ControllerAgain = Annotated[
    str | None,
    typer.Option("--controller", metavar="FILE.py:NAME", help="The Controller, if the policy is one."),
]
Cluster = Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler whose workers simulate.")]
Require = Annotated[
    list[str] | None, typer.Option(metavar='"NAME <= X"', help="A bound on a measure, a margin or a number in info.")
]
Objective = Annotated[str, typer.Option(metavar="KIND", help="mean, worst, or the worst share, such as 0.1.")]
Measures = Annotated[str | None, typer.Option(metavar="FILE.py:NAME", help="A dict of functions of an episode.")]
Corners = Annotated[
    list[str] | None,
    typer.Option("--corner", metavar="KEY=VALUE,...", help="A scenario to add, as entries of a Plant's first state."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on stdout.")]


def parse_steps(text: str | None) -> int | None:
    try:
        return None if text is None else whole_number("--steps", float(text))
    except ValueError:
        raise SteepestError(
            f"--steps must be a positive whole number, such as 1e6 or 1_000_000, not {text!r}."
        ) from None


def parse_pairs(option: str, pairs: Iterable[str] | None) -> dict[str, Any]:
    from steepest.tasks.resolve import parse_value, split_pair

    texts = (split_pair(pair, f"{option} takes KEY=VALUE") for pair in pairs or ())
    return {key: parse_value(text) for key, text in texts}


def specification(measures: str | None, require: list[str] | None, objective: str, corners: list[str] | None) -> Any:
    """The arguments of `train` and `evaluate` that these options stand for."""
    from steepest.tasks.resolve import parse_value

    entries = [parse_pairs("--corner", re.split(r",\s*(?=[\w.]+=)", corner)) for corner in corners or ()]
    return {"measures": named(measures), "require": require, "objective": parse_value(objective), "corners": entries}


def named(reference: str | None) -> Any:
    """The object that file.py:name points to, if one was given."""
    from steepest.tasks.resolve import import_named

    return None if reference is None else import_named(reference)


@contextlib.contextmanager
def stdout_reserved() -> Iterator[None]:
    """Send whatever the user's code prints, from C as well, to stderr: stdout is for the result."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    except SystemExit as error:  # Left alone, a 0 would pass for success.
        raise RuntimeError(f"Your code called sys.exit({error.code!r}) before the command had finished.") from error
    finally:
        sys.stdout.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)  # C would otherwise keep its output until exit.
        os.dup2(original, 1)
        os.close(original)


def print_json(result: dict[str, Any]) -> None:
    from steepest.core.storage import finite_or_null

    print(json.dumps(finite_or_null(result)))


def command_line(words: Iterable[str]) -> str:
    """As the user's shell takes it. cmd.exe keeps single quotes, so they are only for what double ones cannot hold."""

    def quoted(word: str) -> str:
        if sys.platform == "win32":
            return word if re.fullmatch(r"[\w.:/\\-]+", word) else '"' + word.replace('"', '""') + '"'
        return shlex.quote(word) if re.search(r'["$`!\\]', word) or word == shlex.quote(word) else f'"{word}"'

    return " ".join(map(quoted, words))


def unused_folder(name: str) -> Path:
    stem = re.sub(r"[^\w-]+", "-", Path(name).name).strip("-") or "run"
    folders = (Path("runs", f"{stem}-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())
