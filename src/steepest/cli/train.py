"""`steepest train` and `steepest resume`."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from steepest.cli import options
from steepest.cli.progress import Display
from steepest.reports import requirements
from steepest.reports.tables import show

if TYPE_CHECKING:
    from steepest.training.run import Run


def train(
    task: Annotated[str, typer.Argument(metavar="TASK", help=options.TASK_HELP)],
    method: Annotated[str, typer.Option(metavar="NAME", help="See `steepest list`.")] = "auto",
    policy: Annotated[
        str | None,
        typer.Option(
            metavar="KIND",
            help="linear, bilinear or mlp, with any layers and history, as in mlp:128x128,history=4; pid or pi; "
            "a saved policy; or file.py:name.",
        ),
    ] = None,
    steps: options.Steps = None,
    episodes: options.Episodes = None,
    seconds: options.Seconds = None,
    target: options.Target = None,
    require: options.Require = None,
    objective: options.Objective = "mean",
    measures: options.Measures = None,
    corners: options.Corners = None,
    seed: options.Seed = 0,
    workers: options.Workers = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default a new folder under runs/.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting of the method.")
    ] = None,
    env_args: options.EnvArgs = None,
    cluster: options.Cluster = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print every value that the run would use, and stop.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Train a policy on a task."""
    from steepest.methods.registry import settings_for
    from steepest.training import api
    from steepest.training.folder import FolderTaken

    controller = policy if policy and ".py:" in policy else None
    with options.stdout_reserved():
        asked: dict[str, Any] = {
            "method": settings_for(method, options.parse_pairs("--set", settings)),
            "policy": options.named(controller) if controller else policy,
            "env_args": options.parse_pairs("--env-arg", env_args),
        } | {"steps": options.parse_steps(steps), "target": target, "seed": seed, "cluster": cluster}
        asked |= {"episodes": episodes, "seconds": seconds} | options.specification(
            measures, require, objective, corners
        )
        planned = api.dry_run(task, **asked) if dry_run else None
    if planned:
        options.print_json(planned) if as_json else print(*_plan_lines(planned), sep="\n")
        return
    with options.stdout_reserved(), Display(episodes, seconds) as display:
        asked |= {"workers": workers, "callback": display.update, "on_start": display.start}
        run = api.train(task, out=out, **asked) if out else None
        while run is None:
            with contextlib.suppress(FolderTaken):  # Runs that start together choose the same name.
                run = api.train(task, out=options.unused_folder(task), **asked)
    _conclude(run, as_json, task, controller, env_args, measures)


def resume(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")],
    task: options.TaskAgain = None,
    steps: options.Steps = None,
    episodes: options.Episodes = None,
    seconds: options.Seconds = None,
    workers: options.Workers = None,
    env_args: options.EnvArgs = None,
    controller: options.ControllerAgain = None,
    measures: options.Measures = None,
    cluster: options.Cluster = None,
    as_json: options.Json = False,
) -> None:
    """Go on with a run from its last checkpoint. --steps, --episodes and --seconds are new totals."""
    from steepest.training import api

    with options.stdout_reserved(), Display(episodes, seconds) as display:
        run = api.resume(
            folder,
            task,
            options.parse_steps(steps),
            episodes=episodes,
            seconds=seconds,
            workers=workers,
            env_args=options.parse_pairs("--env-arg", env_args),
            controller=options.named(controller),
            measures=options.named(measures),
            callback=display.update,
            on_start=display.start,
            cluster=cluster,
        )
    _conclude(run, as_json, task, controller, env_args, measures)


def _plan_lines(plan: dict[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in plan.items():
        for label, part in [("stage", stage) for stage in value] if name == "stages" else [(name, value)]:
            if isinstance(part, dict):
                yield from (f"{indent}{label}:", *_plan_lines(part, indent + "  "))
            else:
                yield f"{indent}{label}: {part}"


def _conclude(
    run: "Run",
    as_json: bool,
    task: str | None,
    controller: str | None,
    env_args: list[str] | None,
    measures: str | None,
) -> None:
    if as_json:
        options.print_json(run.summary())
    else:
        print(
            "\n".join([*_describe(run), "", "Next:", *_next_commands(run, task, controller, env_args or [], measures)])
        )
    if run.stopped == "interrupted":
        raise typer.Exit(1)
    if not run.met or (run.target is not None and run.stopped != "target"):
        raise typer.Exit(3)


def _describe(run: "Run") -> list[str]:
    from steepest.reports.run import headline

    return [
        *headline(run.summary()),
        *(f"{name.replace('_', ' ').capitalize()}: {show(value, digits=6)}" for name, value in run.facts.items()),
        *requirements.lines(run.requirements),
        *run.notes,
        f"The best policy, {run.policy.actor} from {run.chosen}, is in {run.out}, beside report.html.",
    ]


def _next_commands(
    run: "Run", task: str | None, controller: str | None, env_args: list[str], measures: str | None
) -> list[str]:
    from steepest.tasks.stored import is_inert, is_registered

    law = ["--controller", controller] if controller and run.policy.actor.controller else []
    again = (["--task", task] if task and not is_registered(task) else []) + law
    for pair in env_args:
        again += [] if is_inert(*options.parse_pairs("", [pair]).popitem()) else ["--env-arg", pair]
    again += ["--measures", measures] if measures else []
    out, asked = str(run.out), [row for row in run.requirements if not row["default"] and row["name"] != "failed"]
    checked = [word for row in asked for word in ("--require", row["requirement"])]
    commands = [["eval", out, *again, *checked], ["export", out, "policy.c", *law]]
    if run.stopped == "interrupted":
        commands.append(["resume", out, *again])
    elif run.stopped == "time":
        commands.append(["resume", out, *again, "--seconds", f"{2 * run.plan['seconds']:g}"])
    elif run.stopped == "budget" and run.episodes_played:
        commands.append(["resume", out, *again, "--episodes", str(2 * run.plan["episodes"])])
    elif run.stopped == "budget" and (run.learnt or run.steps < 10_000):  # Fewer are too few to tell.
        commands.append(["resume", out, *again, "--steps", str(2 * run.steps)])
    program = os.environ.get("STEEPEST_COMMAND", "steepest")  # The start script gives its own name.
    return ["  " + options.command_line([program, *command]) for command in commands]
