"""`train` and `resume`."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from steepest.core import storage
from steepest.core.errors import SteepestError, whole_number
from steepest.core.runtime import has_gpu, one_blas_thread
from steepest.methods.declare import Method
from steepest.methods.registry import migrated, settings_for
from steepest.methods.search.settings import SearchMethod
from steepest.policy.actors.controller import Controller
from steepest.policy.loading import load
from steepest.policy.policy import Policy
from steepest.rollouts import Rollouts, open_rollouts
from steepest.tasks.base import Task
from steepest.tasks.resolve import TaskLike, resolve
from steepest.tasks.stored import check_same_start, check_same_task, checked_identity, from_record
from steepest.training import assembly
from steepest.training.folder import CHECKPOINT, RECORD, START, RunFolder, refuse_taken
from steepest.training.loop import DEFAULT_STEPS, Callback, Trainer
from steepest.training.recipe import (
    Recipe,
    stored_method,
    stored_shape,
    stored_sizes,
)
from steepest.training.run import Run
from steepest.training.sizing import gpu_sizes
from steepest.training.start import PolicyLike, Start, interpret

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
        policy: "linear", "bilinear", "mlp", `Linear`, `Bilinear`, `MLP`; or a start: a `Controller`, a policy
            or a gain matrix.
        steps: The budget of simulator steps. Without it, the run ends when it has converged.
        target: Stop once fresh episodes confirm this return.
        workers: Threads or processes for the simulator. The result does not depend on it.
        out: A folder for the policy, history, report and checkpoint.
        callback: Called with each row of the history.
        on_start: Called with what was chosen and the budget, before the first step.
        validate_every: Steps between validations; 0 for only at the end. By default they are paced by cost.
        cluster: A Dask scheduler's address or a `distributed.Client`, whose workers score a search's population.
    """
    began = time.perf_counter()
    settings = settings_for(method)
    path = None if out is None else Path(out)
    if path:
        refuse_taken(path)
    resolved = resolve(task, env_args)
    recipe = Recipe(resolved, settings, interpret(policy, resolved), _budget(steps), target, seed, validate_every)
    with _trainer(recipe, workers, cluster, began, fresh=True) as trainer:
        if path is None:
            return _finish(trainer, None, callback, on_start)
        start = recipe.policy if isinstance(recipe.policy, Policy) else None
        with RunFolder.create(path, trainer.record, start) as folder:
            return _finish(trainer, folder, callback, on_start)


def resume(
    out: str | Path,
    task: TaskLike = None,
    steps: float | None = None,
    *,
    workers: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    method: Method | None = None,
    controller: Controller | None = None,
    callback: Callback | None = None,
    on_start: Announce | None = None,
    cluster: Any = None,
) -> Run:
    """Go on with the run in `out`, to end exactly where an unbroken one would.

    A folder holds no code, so give again whatever was code: the `task` unless it is a registered id, the
    `controller`, and a `method` whose settings hold functions. `steps` is a new total budget.
    """
    began = time.perf_counter()
    folder = RunFolder(Path(out))
    folder.read_record()
    with folder:
        with storage.damage_named(folder.path / RECORD):
            stored = migrated(folder.read_record()["recipe"])
            identity, settings, start = checked_identity(stored["task"]), stored_method(stored, method), stored["start"]
            warm = stored["policy"] == "start"
            policy = load(folder.path / START, controller) if warm else stored_shape(stored["policy"])
            numbers = [stored[name] for name in ("steps", "target", "seed", "validate_every")]
            sizes = stored_sizes(stored, settings)
        if controller is not None and not isinstance(controller, Controller):
            raise SteepestError("To resume, give the whole Controller again: its bounds and scale matter.")
        recipe = Recipe(from_record(identity, task, env_args), settings, policy, *numbers)
        recipe = dataclasses.replace(recipe, gpu=sizes)
        check_same_task(identity, recipe.task)
        check_same_start(start, policy)
        if steps is not None:
            recipe = dataclasses.replace(recipe, steps=_budget(steps))
        with _trainer(recipe, workers, cluster, began, fresh=False) as trainer:
            trainer.record["task"] = identity
            if (checkpoint := folder.path / CHECKPOINT).exists():
                header, arrays = storage.read_arrays(checkpoint, "checkpoint")
                with storage.damage_named(checkpoint):
                    if migrated(header["recipe"]) | {"steps": None} != stored | {"steps": None}:
                        raise SteepestError(f"{checkpoint} does not belong to the run that {RECORD} describes.")
                    trainer.restore(header, arrays)
                del arrays
            folder.write_record(trainer.record)
            return _finish(trainer, folder, callback, on_start)


def suits_gpu(task: Task, method: Method, policy: PolicyLike, steps: int | None) -> bool:
    """Whether `train` would use a GPU, where there is one. A run that it would refuse does not."""
    try:
        return gpu_sizes(task, method, assembly.plan(task, method, interpret(policy, task), 0)[0][1], steps) is not None
    except SteepestError:
        return False


@contextlib.contextmanager
def _trainer(recipe: Recipe, workers: int | None, cluster: Any, began: float, fresh: bool) -> Iterator[Trainer]:
    with one_blas_thread():
        planned = assembly.plan(recipe.task, recipe.method, recipe.policy, recipe.seed, recipe.target is not None)
        if fresh and cluster is None:
            sizes = gpu_sizes(recipe.task, recipe.method, planned[0][1], recipe.steps)
            if sizes is not None and has_gpu():
                recipe = dataclasses.replace(recipe, gpu=sizes)
        if recipe.gpu:
            planned = [(settings.replace(recipe.gpu), start) for settings, start in planned]
        elif len(planned) == 1:
            ((settings, start),) = planned
            planned = [(assembly.widened(recipe.task, settings, start, recipe.steps or DEFAULT_STEPS), start)]
        with _rollouts(recipe, planned, workers, cluster) as rollouts:
            yield Trainer(recipe, rollouts, assembly.assemble(planned, rollouts, recipe.seed), began)


def _rollouts(recipe: Recipe, planned: list[tuple[Method, Start]], workers: int | None, cluster: Any) -> Rollouts:
    actor = planned[0][1].actor
    if cluster is None:
        steps = recipe.steps or DEFAULT_STEPS
        return open_rollouts(
            recipe.task, actor, workers, steps, assembly.compiles(recipe.method), recipe.gpu is not None
        )
    if not all(isinstance(method, SearchMethod) for method, _ in planned):
        raise SteepestError("A cluster scores the population of a parameter search. Name one, such as --method cma.")
    from steepest.rollouts.cluster import ClusterRollouts

    return ClusterRollouts(recipe.task, actor, cluster)


def _finish(trainer: Trainer, folder: RunFolder | None, callback: Callback | None, on_start: Announce | None) -> Run:
    if on_start:
        on_start(trainer.description, trainer.budget)
    run = trainer.run(folder, callback)
    if folder:
        folder.write_result(trainer.record, run)
    return run


def _budget(steps: float | None) -> int | None:
    return None if steps is None else whole_number("steps", steps)
