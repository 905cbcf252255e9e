"""`gradients`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from steepest.analysis.gradients import files, measuring, plan
from steepest.analysis.gradients.result import Study
from steepest.analysis.gradients.sampling import Meter
from steepest.analysis.gradients.subject import Subject
from steepest.core.errors import SteepestError, checked_seed, finite_number, whole_number
from steepest.core.runtime import one_blas_thread
from steepest.methods.on_policy.settings import REINFORCE
from steepest.methods.search.settings import ES
from steepest.policy.actors.controller import ControllerActor
from steepest.policy.actors.network import Network
from steepest.policy.policy import Policy
from steepest.policy.shapes import Linear
from steepest.rollouts import open_rollouts
from steepest.tasks.base import Task
from steepest.tasks.resolve import TaskLike, resolve
from steepest.training import start
from steepest.training.searching import default_sigma
from steepest.training.start import PolicyLike, Start

MAX_PARAMETERS = 100_000
MAX_EPISODE_NUMBERS = 10_000_000
_NOISE_RANGE = (1e-5, 1e5)


def gradients(
    task: TaskLike,
    policy: PolicyLike = None,
    steps: float | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    *,
    action_std: float | None = None,
    sigma: float | None = None,
    workers: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    callback: Callable[[str], object] | None = None,
) -> Study:
    """Measure how noisy each gradient estimator is at one policy, on an equal number of simulator steps.

    Args:
        task: As for `train`. `env_args` go to whatever makes it.
        policy: "linear" (the default), "mlp", `Linear` or `MLP` for a fresh one; or a policy, its path,
            a `Controller` or a gain matrix.
        steps: That each estimator is measured on. With references, a study simulates up to 17 times as many.
        out: A new or empty folder for the page, the CSV and the JSON.
        action_std: Exploration noise on actions; by default the policy's own, or else a learner's first.
        sigma: Exploration noise on parameters; by default a search's first.
        callback: Called with a description of each stage as it begins.
    """
    budget = None if steps is None else whole_number("steps", steps)
    seed, path = checked_seed(seed), None if out is None else Path(out)
    if path:
        files.claim(path)
    resolved = resolve(task, env_args)
    given = start.interpret(policy, resolved) or Linear()
    begun = start.warm(given) if isinstance(given, Policy) else start.fresh(given, resolved, seed)
    _check_size(begun, resolved)
    weights = begun.weights._replace(spread=_spread(begun, resolved, _noise("action_std", action_std)))
    sigma = _noise("sigma", sigma) or default_sigma(ES(), begun)
    with (
        one_blas_thread(),
        open_rollouts(resolved, begun.actor, workers, 6 * (budget or 40_000)) as rollouts,
        np.errstate(over="ignore", invalid="ignore"),  # What overflows is found and reported afterwards.
    ):
        subject = Subject(rollouts, begun.actor, weights, sigma, resolved.horizon)
        subject, planned = plan.prepare(subject, budget, begun.adapts, seed)
        found = measuring.measure(subject, planned, seed, callback or (lambda _: None))
    notes = [*found.notes, *_about_failures(subject.meter)]
    if not found.estimators:
        raise SteepestError(" ".join(["Nothing could be measured at this policy.", *notes]))
    stds = weights.spread[: begun.actor.actions.continuous]
    settings = {
        "task": resolved.label,
        "policy": str(begun.actor),
        "start": "given" if begun.warm else "fresh",
        "parameters": subject.size,
        "steps": planned.steps,
        "seed": seed,
        "action_std": float(stds.mean()) if len(stds) else None,
        "sigma": sigma,
        "episodes_in_a_group": planned.episodes,
        "rollouts": rollouts.path,
    }
    batch = planned.steps // planned.batches
    study = Study(settings, batch, subject.meter.steps, found.estimators, found.references, notes, path)
    if path:
        files.write(study, path)
    return study


def _noise(name: str, given: float | None) -> float | None:
    """Networks are float32, which would round a smaller perturbation away."""
    low, high = _NOISE_RANGE
    if given is not None and not low <= finite_number(name, given) <= high:
        raise SteepestError(f"{name} must be from {low:g} to {high:g}, not {given!r}.")
    return None if given is None else float(given)


def _spread(begun: Start, task: Task, action_std: float | None) -> Any:
    """A policy that no learner trained has a spread of ones, which is no choice of anyone's."""
    spread = begun.weights.spread.copy()
    stds = spread[: begun.actor.actions.continuous]
    if action_std and not len(stds):
        raise SteepestError("action_std needs a network with continuous actions.")
    if len(stds) and (action_std or (stds == 1).all() or not stds.all()):
        from steepest.training.learning import learner_for  # A Controller's study needs no JAX.

        stds[:] = action_std or learner_for(REINFORCE(), begun, task).settings.initial_std
    return spread


def _check_size(begun: Start, task: Task) -> None:
    size = len(begun.weights.params)
    if isinstance(begun.actor, ControllerActor) and not size:
        raise SteepestError("This Controller has no parameters, and so no gradient.")
    if size > MAX_PARAMETERS:
        raise SteepestError(f"This policy has {size:,} parameters; a study takes up to {MAX_PARAMETERS:,}.")
    numbers = task.horizon * (len(begun.weights.gain) + task.actions.outputs)
    if isinstance(begun.actor, Network) and numbers > MAX_EPISODE_NUMBERS:
        raise SteepestError(
            f"An episode of {task.horizon:,} steps would hold {numbers:,} numbers; a study takes up to "
            f"{MAX_EPISODE_NUMBERS:,}. Give the task a shorter horizon."
        )


def _about_failures(meter: Meter) -> list[str]:
    if not meter.failures:
        return []
    note = (
        f"{meter.failures:,} of {meter.episodes:,} episodes failed. These are gradients of the raw return, "
        "without the penalty that training gives a failure."
    )
    return [note + (f" The first fault: {meter.fault}." if meter.fault else "")]
