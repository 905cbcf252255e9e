"""Scoring a controller on unseen scenarios, alone or against another on the same ones."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from steepest import seeds
from steepest.batch import Episodes
from steepest.errors import whole_number
from steepest.policy.controller import CallableActor
from steepest.policy.network import Actor, Weights
from steepest.policy.policy import Policy
from steepest.rollouts import open_rollouts
from steepest.tasks.base import Task
from steepest.tasks.policies import as_policy
from steepest.tasks.resolve import TaskLike, resolve
from steepest.trees import Array

MAX_EPISODES = 1_000_000


@dataclasses.dataclass(frozen=True)
class Evaluation:
    returns: Array
    lengths: Array
    failed: Array
    seeds: Array
    faults: tuple[str, ...]

    @property
    def mean(self) -> float:
        return float(self.returns.mean())


def evaluate(
    policy: Any,
    task: TaskLike,
    episodes: int = 100,
    seed: int = 0,
    *,
    workers: int | None = None,
    env_args: Mapping[str, Any] | None = None,
) -> Evaluation:
    rng = seeds.generator(whole_number("seed", seed, least=0, most=2**64), seeds.Purpose.EVALUATE)
    scenarios = seeds.draw(rng, whole_number("episodes", episodes, most=MAX_EPISODES))
    played = play(policy, resolve(task, env_args), scenarios, workers)
    return Evaluation(played.returns, played.lengths, played.failed, scenarios, played.faults)


def play(policy: Any, task: Task, scenarios: Array, workers: int | None, record: bool = False) -> Episodes:
    actor: Actor
    if callable(policy) and not isinstance(policy, Policy):
        actor, weights = CallableActor(policy, task.observations, task.actions), Weights(*np.zeros((4, 0)))
    else:
        fitted = as_policy(policy, task)
        actor, weights = fitted.actor, fitted.weights
    steps = len(scenarios) * min(task.horizon, 1000)
    with open_rollouts(task, actor, workers, steps, allow_jax=False) as rollouts:
        return rollouts.play(actor, weights, scenarios, seeds.Purpose.EVALUATE, record=record)
