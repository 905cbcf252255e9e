"""The policy as it acts in training: with one more output for each continuous element: how widely to explore there."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from steepest.core.trees import Array, Namespace
from steepest.policy.actors.network import Network

_REACH = 1.5  # The noise stays within a factor e to this power of its usual size.


@dataclasses.dataclass(frozen=True)
class Explorer(Network):
    @classmethod
    def around(cls, network: Network) -> Self:
        return cls(**{field.name: getattr(network, field.name) for field in dataclasses.fields(network)})

    @functools.cached_property
    def shapes(self) -> list[tuple[int, int]]:
        *hidden, (rows, columns) = super().shapes
        return [*hidden, (rows, columns + self.actions.continuous)]

    def split(self, xp: Namespace, outputs: Array) -> tuple[Array, Array]:
        """The policy's own outputs, and the factor on each continuous one's noise."""
        size = self.actions.outputs
        return outputs[..., :size], xp.exp(_REACH * xp.tanh(outputs[..., size:] / 2))

    def perturbed(self, xp: Namespace, outputs: Array, noise: Array | None) -> Array:
        own, factor = self.split(xp, outputs)
        if noise is not None and self.actions.logits:
            factor = xp.concatenate([factor, xp.ones_like(own[..., self.actions.continuous :])], axis=-1)
        return own if noise is None else own + factor * noise

    def widened(self, layers: list[Any]) -> list[Any]:
        """Its layers from a policy's, with the same noise in every state."""
        return _with_last(layers, lambda part: np.pad(part, [(0, 0), (0, self.actions.continuous)]))

    def evened(self, layers: list[Any], whether: Array) -> list[Any]:
        """Its layers, with the same noise in every state if `whether`."""
        for_noise = np.arange(self.shapes[-1][1])[None] >= self.actions.outputs
        return _with_last(layers, lambda part: part * ~(whether & for_noise))

    def narrowed(self, layers: list[Any]) -> list[Any]:
        """A policy's layers from its own."""
        return _with_last(layers, lambda part: part[:, : self.actions.outputs])


def _with_last(layers: list[Any], change: Callable[[Array], Array]) -> list[Any]:
    return [*layers[:-1], tuple(None if part is None else change(part) for part in layers[-1])]
