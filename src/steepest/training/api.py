"""`train` and `resume`."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import steepest
from steepest.core import storage
from steepest.core.errors import SteepestError
from steepest.core.runtime import has_gpu, one_blas_thread
from steepest.evaluation.requirements import Measures, Specification, specify
from steepest.methods.declare import Method
from steepest.methods.registry import settings_for
from steepest.planning.plan import Plan, plan
from steepest.planning.recipe import NUMBERS, Recipe, stored_method
from steepest.planning.start import PolicyLike, interpret
from steepest.policy import shapes
from steepest.policy.actors.controller import Controller
from steepest.policy.loading import load
from steepest.policy.policy import Policy
from steepest.policy.spaces import Units
from steepest.rollouts import Rollouts, open_rollouts
from steepest.tasks.base import Task
from steepest.tasks.facts import differences
from steepest.tasks.rationing import examine
from steepest.tasks.resolve import TaskLike, resolve
from steepest.tasks.stored import check_same_start, check_same_task, checked_identity, from_record
from steepest.training import checkpoint, migration
from steepest.training.folder import CHECKPOINT, RECORD, START, RunFolder, refuse_taken
from steepest.training.interruption import stop_signals
from steepest.training.loop import Callback, Trainer
from steepest.training.run import Run
from steepest.training.state import State

Announce: TypeAlias = Callable[[str, int], object]


def train(
    task: TaskLike,
    method: str | Method = "auto",
    policy: PolicyLike = None,
    steps: float | None = None,
    target: float | None = None,
    seed: int = 0,
    workers: int | None = None,
    out: str | Path | None = None,
    *,
    episodes: float | None = None,
    seconds: float | None = None,
    measures: Measures | None = None,
    require: Iterable[str] | str | None = None,
    objective: str | float = "mean",
    corners: Sequence[Mapping[str, Any]] | None = None,
    env_args: Mapping[str, Any] | None = None,
    callback: Callback | None = None,
    on_start: Announce | None = None,
    validate_every: int | None = None,
    cluster: Any = None,
) -> Run:
    """Train a policy, and return the best one validated. Ctrl-C ends the run early and still returns it.

    Args:
        task: A Gymnasium id, environment or function that makes one; a `LinearSystem`, `Plant` or
            `MujocoTask`; or "file.py:name". `env_args` go to whatever makes it.
        method: A name, or settings such as `TRPO(max_kl=0.02)`.
        policy: "linear", "bilinear" or "mlp", with any layers and history, as in "mlp:128x128,history=4";
            `Linear`, `Bilinear` or `MLP`; or a start: a `Controller`, a policy or a gain matrix.
        steps: The budget of simulator steps. Without it, the run ends when it has converged.
        target: Stop once fresh episodes confirm this return.
        workers: Threads or processes for the simulator. The result does not depend on it.
        out: A folder for the policy, history, report and checkpoint.
        episodes: A cap on every episode played, checks and scoring included.
        seconds: Be done by then, scoring included. The result then depends on the computer's speed.
        measures: {name: function from a `Trajectory` to one number}, for `require` to name.
        require: Bounds to hold on every scenario, such as "overshoot <= 0.1": on measures, margins, "return" or
            numbers in an environment's `info`. The run's `met` and `requirements` give the answer.
        objective: Of the returns: "mean", "worst", or a share, where 0.1 is the mean of the worst tenth.
        corners: Further scenarios that must meet the requirements, as entries of a Plant's first state.
        callback: Called with each row of the history.
        on_start: Called with what was chosen and the budget, before the first step.
        validate_every: Steps between validations; 0 for only at the end. By default they are paced by cost.
        cluster: A Dask scheduler's address or a `distributed.Client`, whose workers score a search's population.
    """
    began = time.perf_counter()
    if path := None if out is None else Path(out):
        refuse_taken(path)
    numbers = dict(zip(NUMBERS, (steps, episodes, seconds, target, seed, validate_every), strict=True))
    recipe = _recipe(task, env_args, method, policy, measures, require, objective, corners, **numbers)
    planned, identity = plan(recipe, _gpu_unless(cluster)), recipe.task.identity() if path else None
    with _trainer(recipe, planned, workers, cluster, began, identity) as trainer:
        start = recipe.policy if isinstance(recipe.policy, Policy) else None
        with RunFolder.create(path, trainer.state.record, start) if path else contextlib.nullcontext() as folder:
            return trainer.run(folder, callback, on_start)


def dry_run(task: TaskLike, cluster: Any = None, **asked: Any) -> dict[str, Any]:
    """The plan that `train` would store for these arguments."""
    return plan(_recipe(task, **asked), _gpu_unless(cluster)).to_json()


def resume(
    out: str | Path,
    task: TaskLike = None,
    steps: float | None = None,
    *,
    episodes: float | None = None,
    seconds: float | None = None,
    workers: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    method: Method | None = None,
    controller: Controller | None = None,
    measures: Measures | None = None,
    callback: Callback | None = None,
    on_start: Announce | None = None,
    cluster: Any = None,
) -> Run:
    """Go on with the run in `out`, to end exactly where an unbroken one would.

    A folder holds no code, so give again whatever was code: the `task` unless it is a registered id, the
    `controller`, the `measures` that are required, and a `method` whose settings hold functions.
    `steps`, `episodes` and `seconds` are new totals.
    """
    began = time.perf_counter()
    folder = RunFolder(Path(out))
    folder.read_record()
    with folder:
        if controller is not None and not isinstance(controller, Controller):
            raise SteepestError("To resume, give the whole Controller again: its bounds and scale matter.")
        with storage.damage_named(folder.path / RECORD):
            record = folder.read_record()
            stored = record["recipe"]
            identity, settings = checked_identity(stored["task"]), stored_method(stored, method)
            shape, start = stored["policy"], stored["start"]
            policy = load(folder.path / START, controller) if shape == "start" else shape and shapes.from_json(shape)
            numbers = {name: ({"episodes": None, "seconds": None} | stored)[name] for name in NUMBERS}
            units = Units.of(*stored["units"]) if stored.get("units") else None
            wanted = {name: stored[name] for name in ("require", "objective", "corners") if name in stored}
            facts = dict(stored.get("measures", {}))
        if facts and not measures:
            raise SteepestError(
                "This run's measures are code. Give them again: measures=..., or --measures file.py:name."
            )
        if episodes is not None and not numbers["episodes"]:
            raise SteepestError("This run began without a cap, so its episodes were not counted. Give steps instead.")
        numbers |= {name: n for name, n in (("episodes", episodes), ("seconds", seconds)) if n is not None}
        played = checkpoint.episodes_played(folder) if numbers["episodes"] else 0
        specification = _specified(
            from_record(identity, task, env_args), numbers["episodes"], played, measures, **wanted
        )
        recipe = Recipe(specification.task, settings, policy, specification=specification, units=units, **numbers)
        if changed := differences(facts, recipe.measure_facts()):
            raise SteepestError(f"This run's measures have changed, in {changed[0]}.")
        check_same_task(identity, recipe.task)
        check_same_start(start, policy)
        header, arrays = checkpoint.read(folder, record, recipe)
        recipe = recipe if steps is None else dataclasses.replace(recipe, steps=steps)
        with storage.damage_named(folder.path / (CHECKPOINT if arrays else RECORD)):
            is_ours = header["plan"].get("release") == steepest.__version__
            planned = Plan.from_json(header["plan"], settings) if is_ours else None
        if planned is None:
            planned = migration.replanned(recipe, header, _gpu_unless(cluster))
        else:
            planned = planned.with_budget(recipe)
        with _trainer(recipe, planned, workers, cluster, began, identity) as trainer:
            if arrays:
                with storage.damage_named(folder.path / CHECKPOINT):
                    trainer.restore(header, arrays, is_ours)
                del arrays
            folder.write_record(trainer.state.record)
            return trainer.run(folder, callback, on_start)


def _recipe(
    task: TaskLike,
    env_args: Any,
    method: str | Method,
    policy: PolicyLike,
    measures: Any = None,
    require: Any = None,
    objective: Any = "mean",
    corners: Any = None,
    **numbers: Any,
) -> Recipe:
    settings, resolved = settings_for(method), resolve(task, env_args, policy)
    wanted = _specified(resolved, numbers.get("episodes"), 0, measures, require, objective, corners)
    return Recipe(wanted.task, settings, interpret(policy, wanted.task, settings.name), specification=wanted, **numbers)


def _specified(task: Task, episodes: Any, played: int, *asked: Any, **named: Any) -> Specification:
    """A cap must reach the task before anything examines it."""
    examine(task, episodes, played)
    begun, specification = task.episodes_begun, specify(task, *asked, **named)
    own = specification.task
    own.trials, own.is_deterministic = own.trials + own.episodes_begun - begun, own.is_deterministic and not own.corners
    return specification


def _gpu_unless(cluster: Any) -> Callable[[], bool]:
    return lambda: cluster is None and has_gpu()


@contextlib.contextmanager
def _trainer(
    recipe: Recipe, planned: Plan, workers: int | None, cluster: Any, began: float, identity: Any
) -> Iterator[Trainer]:
    with stop_signals(), one_blas_thread(), _rollouts(recipe, planned, workers, cluster) as rollouts:
        yield Trainer(State(recipe, planned, rollouts, began, identity))


def _rollouts(recipe: Recipe, planned: Plan, workers: int | None, cluster: Any) -> Rollouts:
    actor = recipe.actor(planned.stages[0].policy)
    if cluster is None:
        return open_rollouts(recipe.task, actor, workers, planned.budget, planned.compiles, planned.gpu is not None)
    if any(stage.method.family != "search" for stage in planned.stages):
        raise SteepestError("A cluster scores the population of a parameter search. Name one, such as --method cma.")
    from steepest.rollouts.cluster import ClusterRollouts

    return ClusterRollouts(recipe.task, actor, cluster)
