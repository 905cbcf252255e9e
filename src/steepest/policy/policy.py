"""The delivered policy: raw observation in, the task's own action out."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from steepest.core import storage
from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.policy import distributions
from steepest.policy.actors.base import Actor, Weights

FILE_NAME = "policy.safetensors"


class Policy:
    """Call it with one observation. Call `reset()` when an episode starts, if it has memory.

    `about` describes the task that it was trained on: `task` (its identity), `dt` (the control period in
    seconds, or None), `observation_names` and `action_names`.
    """

    def __init__(self, actor: Actor, weights: Weights, about: Mapping[str, Any] | None = None) -> None:
        self.actor, self.weights, self.about = actor, weights, dict(about or {})
        self._bound, self._shortcut = actor.bind(np, weights), actor.shortcut(weights)
        self.reset()

    def __repr__(self) -> str:
        return f"Policy({self.actor}: {self.actor.observations.space} -> {self.actor.actions.space})"

    def __call__(self, observation: Any) -> Any:
        return self._shortcut(observation) if self._shortcut else self._act(observation, None)

    def sample(self, observation: Any, rng: np.random.Generator) -> Any:
        """An action with the exploration noise of training, where calling the policy gives the mode."""
        if not self.actor.has_distribution:
            raise SteepestError("A Controller has no action distribution to sample from.")
        return self._act(observation, self.weights.spread * distributions.unit_noise(rng, self.actor.actions, 1))

    def reset(self) -> None:
        self._memory = self.actor.blank(np, 1)

    @property
    def params(self) -> Any:
        """A Controller's parameters by name, or a network's as one vector."""
        return self.actor.named(self.weights.params.copy())

    def gain(self) -> tuple[Array, Array]:
        """(K, b) of a linear policy in the task's units: u = -Kx + b, before clipping to the bounds."""
        return self.actor.gain(self.weights)

    def save(self, path: str | Path) -> None:
        actor = self.actor
        header = {
            "observations": actor.observations.space.to_json(),
            "actions": actor.actions.space.to_json(),
            "about": self.about,
            actor.kind: actor.to_json(),
        }
        storage.write_arrays(Path(path), "policy", header, self.weights._asdict())

    def _act(self, observation: Any, noise: Array | None) -> Any:
        actor = self.actor
        inputs = actor.inputs(np, actor.observations.flatten(np, observation)[None], self._memory)
        _, action, self._memory = actor.act(np, self._bound, inputs, self._memory, noise)
        return actor.actions.decode(np, action[0])
