"""`steepest gradients`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from steepest.cli import options


def gradients(
    task: Annotated[str, typer.Argument(metavar="TASK", help=options.TASK_HELP)],
    policy: Annotated[
        str, typer.Option(metavar="KIND", help="A fresh linear or mlp policy, a saved policy, or file.py:name.")
    ] = "linear",
    steps: Annotated[
        str | None, typer.Option(metavar="N", help="Simulator steps for each estimator, such as 1e5.")
    ] = None,
    action_std: Annotated[float | None, typer.Option(metavar="SD", help="Exploration noise on actions.")] = None,
    sigma: Annotated[float | None, typer.Option(metavar="SD", help="Exploration noise on parameters.")] = None,
    seed: options.Seed = 0,
    workers: options.Workers = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default a new folder under runs/.")] = None,
    env_args: options.EnvArgs = None,
    as_json: options.Json = False,
) -> None:
    """Measure how noisy each gradient estimator is on a task."""
    from steepest.analysis.gradients import api

    folder = out or options.unused_folder(f"{Path(task).name}-gradients")
    with options.stdout_reserved():
        study = api.gradients(
            task,
            options.named(policy) if ".py:" in policy else policy,
            options.parse_steps(steps),
            seed,
            folder,
            action_std=action_std,
            sigma=sigma,
            workers=workers,
            env_args=options.parse_pairs("--env-arg", env_args),
            callback=lambda stage: print(f"{stage}...", file=sys.stderr),
        )
    if as_json:
        options.print_json(study.summary())
    else:
        print(f"{study}\n\nThe report is {folder / 'report.html'}.")
