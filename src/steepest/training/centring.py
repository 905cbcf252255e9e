"""A fresh policy's first normaliser."""

import contextlib

import numpy as np

from steepest.core.batch import OVERFLOW
from steepest.core.runtime import jax_scope, jit
from steepest.core.trees import Array
from steepest.planning.start import Start
from steepest.tasks.base import Task
from steepest.tasks.plant.task import Plant

_FAR = 10.0  # Further from zero, an input that is not centred drives the first actions to their bounds, or beyond.


def first_observation(task: Task) -> Array:
    if isinstance(task := task.fastest(allow_jax=False), Plant):
        with jax_scope():
            return np.asarray(_first_sight(task, np.uint64(0)))
    with contextlib.closing(task.simulations(1, threads=1)) as simulations:
        return simulations.reset(np.zeros(1, int), np.zeros(1, np.uint64))


@jit(static_argnums=0)
def _first_sight(plant: Plant, seed: Array) -> Array:
    """Without the state, most of a physics engine's reset is never compiled."""
    xp = seed.__array_namespace__()
    return plant.see(xp, plant.begin(xp, seed))[None]


def centred(start: Start, observation: Array) -> Start:
    """With each input that starts far from zero measured from there, until the first batch gives its moments."""
    (inputs,) = start.actor.inputs(np, observation, start.actor.blank(np, 1))
    centre = np.where((np.abs(inputs) > _FAR) & (np.abs(inputs) < OVERFLOW), inputs, 0.0)
    return start._replace(weights=start.weights._replace(centre=centre))
