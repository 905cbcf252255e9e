"""`steepest train` and `steepest resume`."""

import contextlib
import functools
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from steepest.cli import options
from steepest.cli.progress import Display
from steepest.reports.tables import show

if TYPE_CHECKING:
    from steepest.training.run import Run

_ENDINGS = {
    "budget": "The budget is spent",
    "target": "The target is confirmed",
    "converged": "Training has converged",
    "interrupted": "Interrupted",
}


def train(
    task: Annotated[str, typer.Argument(metavar="TASK", help=options.TASK_HELP)],
    method: Annotated[str, typer.Option(metavar="NAME", help="See `steepest list`.")] = "auto",
    policy: Annotated[
        str | None,
        typer.Option(metavar="KIND", help="linear, bilinear, mlp, a saved policy to start from, or file.py:name."),
    ] = None,
    steps: options.Steps = None,
    target: options.Target = None,
    seed: options.Seed = 0,
    workers: options.Workers = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default a new folder under runs/.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting of the method.")
    ] = None,
    env_args: options.EnvArgs = None,
    cluster: options.Cluster = None,
    as_json: options.Json = False,
) -> None:
    """Train a policy on a task."""
    from steepest.methods.registry import settings_for
    from steepest.training import api
    from steepest.training.folder import FolderTaken

    controller = policy if policy and ".py:" in policy else None
    with options.stdout_reserved(), Display() as display:
        train_into = functools.partial(
            api.train,
            task,
            settings_for(method, options.parse_pairs("--set", settings)),
            options.named(controller) if controller else policy,
            options.parse_steps(steps),
            target,
            seed,
            workers,
            env_args=options.parse_pairs("--env-arg", env_args),
            callback=display.update,
            on_start=display.start,
            cluster=cluster,
        )
        run = train_into(out) if out else None
        while run is None:
            with contextlib.suppress(FolderTaken):  # Runs that start together choose the same name.
                run = train_into(options.unused_folder(task))
    _conclude(run, as_json, task, controller, env_args)


def resume(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")],
    task: options.TaskAgain = None,
    steps: options.Steps = None,
    workers: options.Workers = None,
    env_args: options.EnvArgs = None,
    controller: options.ControllerAgain = None,
    cluster: options.Cluster = None,
    as_json: options.Json = False,
) -> None:
    """Go on with a run from its last checkpoint. --steps is the new total."""
    from steepest.training import api

    with options.stdout_reserved(), Display() as display:
        run = api.resume(
            folder,
            task,
            options.parse_steps(steps),
            workers=workers,
            env_args=options.parse_pairs("--env-arg", env_args),
            controller=options.named(controller),
            callback=display.update,
            on_start=display.start,
            cluster=cluster,
        )
    _conclude(run, as_json, task, controller, env_args)


def _conclude(run: "Run", as_json: bool, task: str | None, controller: str | None, env_args: list[str] | None) -> None:
    if as_json:
        options.print_json(run.summary())
    else:
        print("\n".join([*_describe(run), "", "Next:", *_next_commands(run, task, controller, env_args or [])]))
    if run.stopped == "interrupted":
        raise typer.Exit(1)


def _describe(run: "Run") -> list[str]:
    failures = f", of which {run.failure_rate:.0%} failed" if run.failure_rate else ""
    return [
        f"{_ENDINGS[run.stopped]} after {run.steps:,} steps ({run.evaluation_steps:,} more for evaluation) "
        f"and {run.seconds:.1f} s.",
        f"Return {run.score:.6g} (sd {run.returns.std(ddof=1):.3g}) on {len(run.returns)} fresh episodes{failures}.",
        *(f"{name.replace('_', ' ').capitalize()}: {show(value, digits=6)}" for name, value in run.facts.items()),
        *run.notes,
        f"The best policy, {run.policy.actor} from {run.chosen}, is in {run.out}, beside report.html.",
    ]


def _next_commands(run: "Run", task: str | None, controller: str | None, env_args: list[str]) -> list[str]:
    from steepest.policy.actors.network import Network
    from steepest.tasks.stored import is_inert, is_registered

    is_network = isinstance(run.policy.actor, Network)
    again = ["--task", task] if task and not is_registered(task) else []
    again += ["--controller", controller] if controller and not is_network else []
    for pair in env_args:
        again += [] if is_inert(*options.parse_pairs("", [pair]).popitem()) else ["--env-arg", pair]
    out = str(run.out)
    commands = [["eval", out, *again], ["export", out, "policy.c" if is_network else "params.json"]]
    if run.stopped != "target":
        more = [] if run.stopped == "interrupted" else ["--steps", str(2 * run.steps)]
        commands.append(["resume", out, *again, *more])
    program = shlex.quote(os.environ.get("STEEPEST_COMMAND", "steepest"))  # The start script gives its own name.
    return [f"  {program} {shlex.join(command)}" for command in commands]
