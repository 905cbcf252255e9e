"""`steepest compare`."""

import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from steepest.cli import options
from steepest.core.errors import SteepestError

if TYPE_CHECKING:
    from steepest.analysis.comparison.jobs import Key, Outcome


def compare(
    tasks: Annotated[list[str], typer.Argument(metavar="TASK...", help=options.TASK_HELP)],
    methods: Annotated[
        list[str] | None,
        typer.Option(
            "--method",
            metavar="NAME[:KEY=VALUE,...]",
            help="An entry, such as ppo:policy=mlp:128x128,history=4,epochs=4. By default auto (what train would "
            "choose), a natural gradient, ppo, ars, cma, and nominal or bptt where they apply.",
        ),
    ] = None,
    seeds: Annotated[int, typer.Option(metavar="N", help="Runs of each entry on each task.")] = 10,
    steps: options.Steps = None,
    target: Annotated[
        float | None, typer.Option(metavar="RETURN", help="Count steps and seconds to this return.")
    ] = None,
    require: options.Require = None,
    objective: options.Objective = "mean",
    references: Annotated[
        list[str] | None,
        typer.Option("--reference", metavar="LABEL=VALUE", help="A line: a return, a saved policy or file.py:name."),
    ] = None,
    episodes: Annotated[int | None, typer.Option(metavar="N", help="Episodes that score each policy.")] = None,
    margin: Annotated[float, typer.Option(metavar="SHARE", help="How far behind still counts as good.")] = 0.05,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Cores to use; by default all.")] = None,
    cluster: Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to do the runs.")] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default a new folder under runs/. Name it again to go on.")
    ] = None,
    env_args: options.EnvArgs = None,
    as_json: options.Json = False,
) -> None:
    """Compare methods over many seeds, and give a verdict."""
    from steepest.analysis.comparison import api
    from steepest.tasks.resolve import parse_value

    out = out or options.unused_folder(f"compare-{Path(tasks[0]).name}")
    try:
        with options.stdout_reserved():
            comparison = api.compare(
                tasks,
                methods or None,
                seeds,
                options.parse_steps(steps),
                target,
                dict(map(_reference, references or [])) or None,
                out,
                require=require,
                objective=parse_value(objective),
                env_args=options.parse_pairs("--env-arg", env_args),
                episodes=episodes,
                margin=margin,
                workers=workers,
                cluster=cluster,
                callback=functools.partial(_progress, set()),
            )
    except KeyboardInterrupt:
        print(f"Interrupted. To go on, run the same command with --out {out}", file=sys.stderr)
        raise typer.Exit(1) from None
    if as_json:
        options.print_json(comparison.summary())
    else:
        print(f"{comparison}\n\nThe report is {out / 'report.html'}, with the data beside it.")
    if all(outcome.error for outcome in comparison.outcomes.values()):
        raise typer.Exit(1)


def _reference(text: str) -> tuple[str, Any]:
    from steepest.tasks.resolve import parse_value

    label, equals, value = text.partition("=")
    if not (label and equals and value):
        raise SteepestError(f"--reference takes LABEL=VALUE, not {text!r}.")
    return label, options.named(value) if ".py:" in value else parse_value(value)


def _progress(seen: set[str], key: "Key", outcome: "Outcome", done: int, total: int) -> None:
    """A line on stderr for each run, and each different failure's traceback once."""
    result = f"return {outcome.delivered.mean:.5g}" if outcome.delivered else f"failed: {outcome.error}"
    print(f"[{done}/{total}] {key.task}, {key.entry}, seed {key.seed}: {result}", file=sys.stderr)
    if outcome.error and outcome.error not in seen:
        seen.add(outcome.error)
        print(outcome.trace, end="", file=sys.stderr)
