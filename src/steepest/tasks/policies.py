"""Fitting what the user hands over to a task's spaces."""

from pathlib import Path
from typing import Any

import numpy as np

from steepest.core.errors import SteepestError
from steepest.policy.actors.base import Weights
from steepest.policy.actors.controller import Controller, ControllerActor
from steepest.policy.actors.network import Network
from steepest.policy.loading import load
from steepest.policy.policy import Policy
from steepest.policy.shapes import Linear, Shape
from steepest.policy.spaces import Units
from steepest.tasks.base import Task


def network_for(shape: Shape, task: Task, units: Units | None = None) -> Network:
    if scales := task.natural_scales():
        units = Units.of(task.actions.units()[0], scales[1])
    return Network.of(shape, task.observations, task.actions, not scales, units)


def as_policy(given: Any, task: Task) -> Policy:
    """From a policy, its path, a `Controller`, or a gain matrix K for u = -Kx."""
    if isinstance(given, Controller):
        actor = ControllerActor(given, task.observations, task.actions)
        return Policy(actor, actor.initial())
    if isinstance(given, np.ndarray | list | tuple | float | int) or hasattr(given, "__array__"):
        return _from_gain(given, task)
    policy = load(given) if isinstance(given, str | Path) else given
    if not isinstance(policy, Policy):
        raise SteepestError(
            'A policy is "linear", "bilinear", "mlp", Linear(), Bilinear(), MLP(), a Controller, a saved policy or '
            f"a gain matrix; not a {type(given).__name__}. To tune a function of your own, wrap it in a Controller."
        )
    task.check_fits(policy.actor)
    return policy


def _from_gain(given: Any, task: Task) -> Policy:
    network = network_for(Linear(), task)
    shape = (task.actions.size, task.observations.size)
    try:
        k = np.array(given, float)
    except (TypeError, ValueError) as error:
        raise SteepestError(f"A gain matrix must hold numbers: {error}") from error
    if k.ndim < 2 and 1 in shape and k.size == max(shape):
        k = k.reshape(shape)
    if task.actions.logits or k.shape != shape or not np.isfinite(k).all():
        raise SteepestError(
            f"A gain matrix K for u = -Kx needs continuous actions, finite entries and shape {shape}, not {k.shape}."
        )
    offset, scale = (row[0].astype(float) for row in network.units[:2])
    matrix = -k.T / np.where(scale > 0, scale, 1)
    # Inputs are scaled so that each one's weights are near 1: tuning then changes gains in proportion.
    gain = np.abs(matrix).max(axis=1)
    gain = np.where(gain > 0, gain, gain[gain > 0].min() if gain.any() else 1.0)
    bias = -offset / np.where(scale > 0, scale, 1) if network.bias else []
    params = np.concatenate([(matrix / gain[:, None]).ravel(), bias], dtype=np.float32)
    return Policy(network, Weights(params, np.zeros(len(gain)), gain, np.ones(shape[0], np.float32)))
