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
    workers: options.Workers = None,
    env_args: options.EnvArgs = None,
    controller: options.ControllerAgain = None,
    as_json: options.Json = False,
) -> None:
    """Score a policy on unseen episodes."""
    from steepest import evaluation
    from steepest.policy.loading import load
    from steepest.tasks.resolve import from_record

    with options.stdout_reserved():
        policy = load(path, options.named(controller))
        resolved = from_record(policy.about.get("task", {}), task, options.parse_pairs("--env-arg", env_args))
        result = evaluation.evaluate(policy, resolved, episodes, seed, workers=workers)
    if as_json:
        options.print_json({"return": result.mean, "episodes": episodes})
    else:
        print(f"Return {result.mean:.6g} on {episodes} episodes.")
