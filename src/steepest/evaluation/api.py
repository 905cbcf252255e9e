"""`evaluate` and `sweep`."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import gymnasium
import numpy as np

from steepest.core import seeds
from steepest.core.batch import Episodes
from steepest.core.errors import SteepestError, checked_seed, whole_number
from steepest.core.trees import Array
from steepest.evaluation.endings import check_episodes
from steepest.evaluation.playing import Player
from steepest.evaluation.results import Evaluation, Sweep
from steepest.evaluation.trajectory import Recording, Replays, Trajectory
from steepest.rollouts.pieces import join_episodes
from steepest.tasks.base import Task
from steepest.tasks.resolve import TaskLike, resolve

MAX_EPISODES = 1_000_000

Measures: TypeAlias = Mapping[str, Callable[[Trajectory], Any]]


def evaluate(
    policy: Any,
    task: TaskLike,
    episodes: int = 100,
    seed: int = 0,
    baseline: Any = None,
    measures: Measures | None = None,
    *,
    record: bool = False,
    workers: int | None = None,
    env_args: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Score a policy on scenarios that no run trains or selects on.

    Args:
        policy: A policy or its path, a `Controller`, a gain matrix K for u = -Kx, or any function of an
            observation. A function with `reset()` is copied and reset for each episode.
        baseline: Another of those, to meet the same scenarios.
        measures: {name: function from a `Trajectory` to one number}, such as overshoot.
        record: Keep every trajectory. Otherwise one is played again when it is asked for.
    """
    rng = seeds.generator(checked_seed(seed), seeds.Purpose.EVALUATE)
    scenarios = seeds.draw(rng, whole_number("episodes", episodes, most=MAX_EPISODES))
    if measures is not None and not (isinstance(measures, Mapping) and all(map(callable, measures.values()))):
        raise SteepestError("measures must be a dict from names to functions of a trajectory.")
    resolved = resolve(task, env_args)
    record = record or not resolved.repeatable  # Such episodes cannot be played again.
    player = Player(policy, resolved, workers)
    rival = None if baseline is None else Player(baseline, resolved.fork(), workers)
    result = _score(player, scenarios, measures or {}, record)
    return dataclasses.replace(result, baseline=_score(rival, scenarios, measures or {}, record)) if rival else result


def sweep(
    policy: Any,
    task: TaskLike,
    parameter: str,
    values: Iterable[Any],
    episodes: int = 100,
    seed: int = 0,
    baseline: Any = None,
    measures: Measures | None = None,
    *,
    workers: int | None = None,
    env_args: Mapping[str, Any] | None = None,
) -> Sweep:
    """`evaluate` at each value of a model parameter, on the same scenarios.

    `parameter` is an argument of the function or Gymnasium id that makes the task. For a `MujocoTask`
    it is a field that can be randomised, such as "mass:torso", and the values are factors.
    """
    values = list(values)
    if not values:
        raise SteepestError(f"A sweep needs at least one value of {parameter}.")
    tasks = [_varied(task, env_args or {}, parameter, value) for value in values]
    results = [evaluate(policy, each, episodes, seed, baseline, measures, workers=workers) for each in tasks]
    return Sweep(parameter, values, results)


def _varied(task: TaskLike, args: Mapping[str, Any], parameter: str, value: Any) -> Task:
    if hasattr(task, "scaled"):
        return resolve(task.scaled(parameter, value), args)
    if isinstance(task, Task | gymnasium.Env):
        raise SteepestError(f"To sweep {parameter}, pass a function that makes the task and takes {parameter}=...")
    return resolve(task, {**args, parameter: value})


def _score(player: Player, scenarios: Array, measures: Measures, record: bool) -> Evaluation:
    pieces, kept = [], []
    measured: dict[str, list[float]] = {name: [] for name in measures}
    for group, episodes in player.groups(scenarios, record or bool(measures)):
        pieces.append(episodes._replace(trajectories=None))
        if episodes.trajectories:
            for trajectory in map(Recording(player, group, episodes).trajectory, range(len(group))):
                kept += [trajectory] * record
                for name, measure in measures.items():
                    measured[name].append(_one_number(name, measure(trajectory)))
    played = join_episodes(pieces)

    def replay(chosen: Array) -> Episodes:
        return join_episodes([episodes for _, episodes in player.groups(scenarios[chosen], record=True)])

    check_episodes(player.task, played, replay, -np.inf)
    return Evaluation(
        player.task,
        scenarios,
        played.returns,
        played.lengths,
        played.failed,
        played.faults,
        {name: np.array(values) for name, values in measured.items()},
        kept or Replays(player, scenarios, played.returns),
        player.task.assess(player.policy) if player.policy else {},
        player.task.notes(played),
    )


def _one_number(name: str, value: Any) -> float:
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError) as error:
        raise SteepestError(f"The measure {name!r} must give one number for each episode: {error}.") from error
