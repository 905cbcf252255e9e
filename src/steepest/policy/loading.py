"""Reading a policy file. Nothing in the file is ever imported, opened or run."""

from pathlib import Path

import numpy as np

from steepest.core import storage
from steepest.policy.actors.base import Actor, Weights
from steepest.policy.actors.controller import Controller, ControllerActor, Law
from steepest.policy.actors.network import Network
from steepest.policy.actors.ready import ReadyActor
from steepest.policy.policy import FILE_NAME, Policy
from steepest.policy.spaces import Actions, Observations, Space

ACTORS: tuple[type[Actor], ...] = (Network, ControllerActor, ReadyActor)
"""The kinds that a file can hold."""


def load(path: str | Path, controller: Controller | Law | None = None) -> Policy:
    """The policy in a file or a run's folder. A tuned Controller needs its function again."""
    path = Path(path)
    if path.is_dir():
        path /= FILE_NAME
    header, arrays = storage.read_arrays(path, "policy")
    with storage.damage_named(path):
        weights = Weights(**arrays)
        observations = Observations(Space.from_json(header["observations"]))
        actions = Actions(Space.from_json(header["actions"]))
        (stored,) = (each for each in ACTORS if each.kind in header)
        actor = stored.from_json(header[stored.kind], observations, actions, path, controller)
        if [array.shape for array in weights] != actor.weight_shapes:
            raise ValueError("its arrays do not fit its description")
        if not all(array.dtype.kind == "f" and np.isfinite(array).all() for array in weights):
            raise ValueError("its weights are not all finite numbers")
        return Policy(actor, weights, header["about"])
