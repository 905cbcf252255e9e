"""`gradients`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from steepest.analysis.gradients import budget, files, measuring
from steepest.analysis.gradients.result import Study
from steepest.analysis.gradients.subject import Subject, recorded_numbers
from steepest.core.errors import SteepestError, checked_seed, finite_number, whole_number
from steepest.core.runtime import one_blas_thread
from steepest.methods.on_policy.settings import REINFORCE
from steepest.methods.search.settings import ES
from steepest.planning import start
from steepest.planning.defaults import filled
from steepest.planning.start import PolicyLike, Start
from steepest.policy.actors.base import Actor, Weights
from steepest.policy.policy import Policy
from steepest.policy.shapes import Linear
from steepest.rollouts import open_rollouts
from steepest.tasks.base import Task
from steepest.tasks.resolve import TaskLike, resolve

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
        steps: That each estimator is measured on. With references, a study simulates up to 22 times as many.
        out: A new or empty folder for the page, the CSV and the JSON.
        action_std: Exploration noise on actions; by default the policy's own, or else a learner's first.
        sigma: Exploration noise on parameters; by default a search's first.
        callback: Called with a description of each stage as it begins.
    """
    steps = None if steps is None else whole_number("steps", steps)
    seed, path = checked_seed(seed), None if out is None else Path(out)
    if path:
        files.claim(path)
    resolved = resolve(task, env_args, policy)
    given = start.interpret(policy, resolved) or Linear()
    begun = (
        start.warm(given)
        if isinstance(given, Policy)
        else start.fresh(given, resolved, seed, start.starting_units(resolved))
    )
    _check_size(begun.actor, resolved.horizon)
    weights, gamma = _as_a_learner(begun, resolved, _noise("action_std", action_std))
    sigma = _noise("sigma", sigma) or filled(ES(), resolved, begun).sigma
    with (
        one_blas_thread(),
        open_rollouts(resolved, begun.actor, workers, 6 * (steps or 40_000)) as rollouts,
        np.errstate(over="ignore", invalid="ignore"),  # What overflows is found and reported afterwards.
    ):
        subject = Subject(rollouts, begun.actor, weights, sigma, resolved.horizon)
        subject, shares = budget.prepare(subject, steps, begun.adapts, seed)
        references, notes = measuring.measure(subject, shares, gamma, seed, callback or (lambda _: None))
    notes += subject.totals.notes()
    if not any(reference.judged for reference in references):
        raise SteepestError(" ".join(["Nothing could be measured at this policy.", *notes]))
    stds = weights.spread[: begun.actor.actions.continuous]
    settings = {
        "task": resolved.label,
        "policy": str(begun.actor),
        "start": "given" if begun.warm else "fresh",
        "parameters": subject.size,
        "steps": shares.steps,
        "seed": seed,
        "action_std": float(stds.mean()) if len(stds) else None,
        "sigma": sigma,
        "episodes_in_a_group": shares.episodes,
        "rollouts": rollouts.path,
    }
    study = Study(settings, shares.steps // shares.batches, subject.totals.steps, references, notes, path)
    if path:
        files.write(study, path)
    return study


def _noise(name: str, given: float | None) -> float | None:
    """Networks are float32, which would round a smaller perturbation away."""
    low, high = _NOISE_RANGE
    if given is not None and not low <= finite_number(name, given) <= high:
        raise SteepestError(f"{name} must be from {low:g} to {high:g}, not {given!r}.")
    return None if given is None else float(given)


def _as_a_learner(begun: Start, task: Task, action_std: float | None) -> tuple[Weights, float]:
    """The weights with their noise on actions, and the discount that training would use."""
    weights = begun.weights._replace(spread=begun.weights.spread.copy())
    stds = weights.spread[: begun.actor.actions.continuous]
    if action_std and not len(stds):
        raise SteepestError("action_std needs a network with continuous actions.")
    if not begun.actor.has_distribution:
        return weights, 1.0
    usual = filled(REINFORCE(), task, begun)
    if action_std or (stds == 1).all() or not stds.all():  # Ones are the spread of a policy that no learner trained.
        stds[:] = action_std or usual.initial_std
    return weights, usual.gamma


def _check_size(actor: Actor, horizon: int) -> None:
    if not actor.size:
        raise SteepestError("This Controller has no parameters, and so no gradient.")
    if actor.size > MAX_PARAMETERS:
        raise SteepestError(f"This policy has {actor.size:,} parameters; a study takes up to {MAX_PARAMETERS:,}.")
    if actor.has_distribution and (numbers := recorded_numbers(actor, horizon)) > MAX_EPISODE_NUMBERS:
        raise SteepestError(
            f"An episode of {horizon:,} steps would hold {numbers:,} numbers; a study takes up to "
            f"{MAX_EPISODE_NUMBERS:,}. Give the task a shorter horizon."
        )
