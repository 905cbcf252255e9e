"""Reading a policy file. Nothing in the file is ever imported, opened or run."""

from pathlib import Path
from typing import Any

import numpy as np

from steepest.core import storage
from steepest.core.errors import SteepestError
from steepest.policy import shapes
from steepest.policy.actors.controller import Controller, ControllerActor, Law, memory_from_json
from steepest.policy.actors.network import Network, Weights
from steepest.policy.policy import FILE_NAME, Policy
from steepest.policy.spaces import Actions, Observations, Space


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
        actor: Network | ControllerActor
        if "controller" in header:
            actor = ControllerActor(_controller(path, header["controller"], controller), observations, actions)
            expected = [array.shape for array in actor.initial()]
        else:
            if controller is not None:
                raise SteepestError(f"{path} holds a network, which takes no `controller`.")
            actor = _network(header["network"], observations, actions)
            expected = [(actor.size,), (actor.input_size,), (actor.input_size,), (actions.outputs,)]
        if [array.shape for array in weights] != expected:
            raise ValueError("its arrays do not fit its description")
        if not all(array.dtype.kind == "f" and np.isfinite(array).all() for array in weights):
            raise ValueError("its weights are not all finite numbers")
        return Policy(actor, weights, header["about"])


class NeedsController(SteepestError):
    """The file holds a Controller's parameters, and its function was not given."""


def _network(stored: dict[str, Any], observations: Observations, actions: Actions) -> Network:
    shape = shapes.from_json(stored)
    scale = None if stored["action_scale"] is None else tuple(map(float, stored["action_scale"]))
    if len(actions.low) != actions.continuous or (scale and len(scale) != actions.continuous):
        raise ValueError("its actions' bounds and scale do not fit their space")
    return Network.of(shape, observations, actions, bool(stored["bias"]), scale)


def _controller(path: Path, stored: dict[str, Any], given: Controller | Law | None) -> Controller:
    sizes = {name: tuple(shape) for name, shape in stored["shapes"]}
    if given is None:
        raise NeedsController(
            f"{path} holds the parameters of a Controller ({', '.join(sizes)}) but, as it holds no code, "
            "not its function. Pass that as `controller=`, or on the command line as --controller file.py:name."
        )
    if not isinstance(given, Controller):
        params = {name: np.broadcast_to(0.0, shape) for name, shape in sizes.items()}
        return Controller(given, params, memory_from_json(stored["memory"]))
    if list(given.shapes.items()) != list(sizes.items()):
        raise SteepestError(f"{path} holds the parameters {sizes}, but the Controller has {given.shapes}.")
    return given
