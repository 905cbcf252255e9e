"""`evaluate` and `sweep`."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from steepest.core import seeds, trees
from steepest.core.batch import Episodes
from steepest.core.errors import SteepestError, checked_seed, whole_number
from steepest.core.trees import Array
from steepest.evaluation.endings import check_episodes
from steepest.evaluation.findings import Findings, Loops, measured
from steepest.evaluation.playing import Player
from steepest.evaluation.requirements import Measures, Specification, specify
from steepest.evaluation.results import Evaluation, Sweep
from steepest.evaluation.trajectory import Recording, Replays, Trajectory
from steepest.rollouts.pieces import join_episodes
from steepest.tasks import rationing
from steepest.tasks.base import Task
from steepest.tasks.repeat import as_trained
from steepest.tasks.resolve import TaskLike, resolve

MAX_EPISODES = 1_000_000
_MOST_ANALYSED = 1000  # Scenarios whose margins are found when none are required.


def evaluate(
    policy: Any,
    task: TaskLike,
    episodes: int = 100,
    seed: int = 0,
    baseline: Any = None,
    measures: Measures | None = None,
    *,
    require: Iterable[str] | str | None = None,
    objective: str | float = "mean",
    corners: Sequence[Mapping[str, Any]] | None = None,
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
        require: Bounds to check on every scenario, and on the `corners`, as for `train`.
        objective: What the verdict compares: "mean", "worst", or the worst share of the returns.
        record: Keep every trajectory. Otherwise one is played again when it is asked for.
    """
    rng = seeds.generator(checked_seed(seed), seeds.Purpose.EVALUATE)
    scenarios = seeds.draw(rng, whole_number("episodes", episodes, most=MAX_EPISODES))
    resolved = resolve(task, env_args, policy)
    rationing.examine(resolved)
    specification = specify(resolved, measures, require, objective, corners)
    resolved = specification.task
    record = record or not resolved.repeatable  # Such episodes cannot be played again.
    player = Player(policy, resolved, workers)
    specification = specification.suited(player.actor)
    theirs = dataclasses.replace(specification, task=as_trained(resolved, baseline))
    rival = None if baseline is None else Player(baseline, theirs.task.fork(), workers)
    result = _score(player, scenarios, specification, record)
    return dataclasses.replace(result, baseline=_score(rival, scenarios, theirs, record)) if rival else result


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


def _score(player: Player, scenarios: Array, specification: Specification, record: bool) -> Evaluation:
    task, notes = specification.task, []
    # Any function may have a randomness of its own.
    if task.is_deterministic and not task.corners and player.policy and len(scenarios) > 1:
        played, values, kept = _play(player, scenarios[:1], specification, record=True)
        outcomes = Episodes(*played[:5], info=played.info, successes=played.successes), values
        copies, values = trees.map_leaves(lambda _, one: one.repeat(len(scenarios)), outcomes)
        played, kept = copies._replace(faults=played.faults), kept * len(scenarios)
        notes.append("The task has no randomness, so one episode stands for all.")
    else:
        played, values, kept = _play(player, scenarios, specification, record)

    def replay(chosen: Array) -> Episodes:
        return join_episodes([episodes for _, episodes in player.groups(scenarios[chosen], record=True)])

    def examine() -> Findings:
        examined, episodes, measures = scenarios, played, values
        if len(corners := task.corner_scenarios):
            more, theirs, _ = _play(player, corners, specification, record=False)
            examined, episodes = np.append(scenarios, corners), join_episodes([played, more])
            measures = {name: np.append(values[name], theirs[name]) for name in values}
        analysed = examined if specification.requirements or len(corners) else examined[:_MOST_ANALYSED]
        margins = Loops(specification, player.actor)(player.weights, analysed, to_show=True)
        return Findings(specification, examined.shape, episodes, measures, margins)

    check_episodes(player.task, played, replay, -np.inf)
    return Evaluation(
        player.task,
        scenarios,
        played.returns,
        played.lengths,
        played.failed,
        played.successes,
        played.faults,
        values,
        kept or Replays(player, scenarios, played.returns),
        player.task.assess(player.policy) if player.policy else {},
        player.task.notes(played) + notes,
        specification,
        functools.cache(examine),
    )


def _play(
    player: Player, scenarios: Array, specification: Specification, record: bool
) -> tuple[Episodes, dict[str, Array], list[Trajectory]]:
    """The episodes, their measures and, with `record`, their trajectories."""
    pieces, values, kept, measures = [], [], [], specification.measures
    for group, episodes in player.groups(scenarios, record or bool(measures), bool(specification.names("info"))):
        pieces.append(episodes._replace(trajectories=None))
        if episodes.trajectories:
            recorded = list(map(Recording(player.task, player.actor, group, episodes).trajectory, range(len(group))))
            kept += recorded * record
            values.append(measured(measures, recorded))
    return join_episodes(pieces), {name: np.hstack([each[name] for each in values]) for name in measures}, kept
