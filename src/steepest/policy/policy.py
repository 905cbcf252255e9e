"""The delivered policy: raw observation in, the task's own action out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from steepest.core import storage
from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.policy import distributions
from steepest.policy.actors.controller import ControllerActor
from steepest.policy.actors.network import Network, Weights

FILE_NAME = "policy.safetensors"


class Policy:
    """Call it with one observation. Call `reset()` when an episode starts, if it has memory.

    `about` describes the task that it was trained on: `task` (its identity), `dt` (the control period in
    seconds, or None), `observation_names` and `action_names`.
    """

    def __init__(
        self, actor: Network | ControllerActor, weights: Weights, about: Mapping[str, Any] | None = None
    ) -> None:
        self.actor, self.weights, self.about = actor, weights, dict(about or {})
        self._bound: Any = actor.bind(np, weights)
        self._layers = None
        if isinstance(actor, Network) and actor.history == 1:
            self._layers = [(matrix, None if bias is None else bias[0]) for matrix, bias in self._bound.layers]
        self.reset()

    def __repr__(self) -> str:
        return f"Policy({self.actor}: {self.actor.observations.space} -> {self.actor.actions.space})"

    def __call__(self, observation: Any) -> Any:
        if self._layers is None:
            return self._act(observation, None)
        # Without memory there is no need for rows, and vectors take fewer and quicker operations.
        network: Any = self.actor
        actions, weights = network.actions, self.weights
        x = network.normalise(np, network.observations.flatten(np, observation), weights.centre, weights.gain)
        sample = distributions.mode(np, actions, network.forward(np, self._layers, x))
        return actions.decode(np, network.legal(np, sample))

    def sample(self, observation: Any, rng: np.random.Generator) -> Any:
        """An action with the exploration noise of training, where calling the policy gives the mode."""
        if isinstance(self.actor, ControllerActor):
            raise SteepestError("A Controller has no action distribution to sample from.")
        return self._act(observation, self.weights.spread * distributions.unit_noise(rng, self.actor.actions, 1))

    def reset(self) -> None:
        self._memory = self.actor.blank(np, 1)

    @property
    def params(self) -> Any:
        """A Controller's parameters by name, or a network's as one vector."""
        if isinstance(self.actor, ControllerActor):
            return self.actor.controller.named(self.weights.params.copy())
        return self.weights.params.copy()

    def gain(self) -> tuple[Array, Array]:
        """(K, b) of a linear policy in the task's units: u = -Kx + b, before clipping to the bounds."""
        network = self.actor
        if not isinstance(network, Network) or not network.is_linear or network.actions.logits:
            raise SteepestError("Only a linear policy with continuous actions has the form u = -Kx + b.")
        ((matrix, bias),) = network.layers(self.weights.params.astype(float))
        offset, scale = (row[0].astype(float) for row in network.units[:2])
        k = -(self.weights.gain[:, None] * matrix * scale).T
        return k, offset + k @ self.weights.centre + (0 if bias is None else scale * bias[0])

    def save(self, path: str | Path) -> None:
        actor = self.actor
        header: dict[str, Any] = {
            "observations": actor.observations.space.to_json(),
            "actions": actor.actions.space.to_json(),
            "about": self.about,
        }
        if isinstance(actor, Network):
            fields = ("hidden", "history", "bias", "action_scale", "products")
            header["network"] = {name: getattr(actor, name) for name in fields}
        else:
            shapes = list(actor.controller.shapes.items())
            header["controller"] = {"shapes": shapes, "memory": actor.memory_to_json()}
        storage.write_arrays(Path(path), "policy", header, self.weights._asdict())

    def _act(self, observation: Any, noise: Array | None) -> Any:
        actor = self.actor
        inputs = actor.inputs(np, actor.observations.flatten(np, observation)[None], self._memory)
        _, action, self._memory = actor.act(np, self._bound, inputs, self._memory, noise)
        return actor.actions.decode(np, action[0])
