"""`steepest eval`."""

from pathlib import Path
from typing import Annotated

import typer

from steepest.cli import options


def evaluate(
    path: Annotated[Path, typer.Argument(metavar="DIR|FILE", help="A run's folder or a policy file.")],
    task: options.TaskAgain = None,
    episodes: Annotated[int, typer.Option(metavar="N", help="How many episodes.")] = 100,
    seed: options.Seed = 0,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="POLICY", help="A run's folder, a policy file or file.py:name, to meet the same episodes."
        ),
    ] = None,
    require: options.Require = None,
    objective: options.Objective = "mean",
    measures: options.Measures = None,
    corners: options.Corners = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot the worst episode to a .png, .svg or .pdf.")
    ] = None,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Film the first episode to a .gif or .mp4.")
    ] = None,
    workers: options.Workers = None,
    env_args: options.EnvArgs = None,
    controller: options.ControllerAgain = None,
    as_json: options.Json = False,
) -> None:
    """Score a policy on unseen episodes."""
    from steepest import evaluation
    from steepest.core.errors import SteepestError
    from steepest.evaluation import plots
    from steepest.evaluation import video as videos
    from steepest.policy.actors.controller import NeedsController
    from steepest.policy.loading import load
    from steepest.tasks.stored import from_record

    with options.stdout_reserved():
        law = options.named(controller)
        policy = load(path, law)
        resolved = from_record(policy.about.get("task", {}), task, options.parse_pairs("--env-arg", env_args))
        try:
            rival = baseline and (options.named(baseline) if ".py:" in baseline else load(baseline))
        except NeedsController:
            rival = load(str(baseline), law)
        # What cannot be written is refused before the episodes are spent.
        for file in (plot, video):
            if file and not file.parent.is_dir():
                raise SteepestError(f"Cannot write {file}: there is no folder {file.parent}.")
        if plot:
            plots.check(plot)
        if video:
            videos.check(video, resolved)
        wanted = options.specification(measures, require, objective, corners)
        result = evaluation.evaluate(policy, resolved, episodes, seed, rival, workers=workers, **wanted)
        summary = result.summary()  # Finding the margins runs the user's code.
        if plot:
            result.plot(plot)
        if video:
            videos.write(policy, resolved, int(result.seeds[0]), video)
    written = {name: str(file) for name, file in (("plot", plot), ("video", video)) if file}
    if as_json:
        options.print_json(summary | written)
    else:
        print("\n".join([str(result), *(f"The {name} is in {file}." for name, file in written.items())]))
    if not result.met:
        raise typer.Exit(3)
