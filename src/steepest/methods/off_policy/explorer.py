"""The policy as it acts in training: with a second set of outputs that say how widely to explore in each state."""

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
        return [*hidden, (rows, 2 * columns)]

    def split(self, xp: Namespace, outputs: Array) -> tuple[Array, Array]:
        """The policy's own outputs, and the factor on each one's noise."""
        size = self.actions.outputs
        return outputs[..., :size], xp.exp(_REACH * xp.tanh(outputs[..., size:] / 2))

    def perturbed(self, xp: Namespace, outputs: Array, noise: Array | None) -> Array:
        mean, factor = self.split(xp, outputs)
        return mean if noise is None else mean + factor * noise


def widened(layers: list[Any]) -> list[Any]:
    """An explorer's layers from a policy's, with the same noise in every state."""
    return _with_last(layers, lambda part: np.hstack([part, 0 * part]))


def evened(layers: list[Any], whether: Array) -> list[Any]:
    """An explorer's layers, with the same noise in every state if `whether`."""
    return _with_last(layers, lambda part: part * ~(whether & (np.arange(part.shape[1]) >= part.shape[1] // 2))[None])


def narrowed(layers: list[Any]) -> list[Any]:
    """A policy's layers from an explorer's."""
    return _with_last(layers, lambda part: part[:, : part.shape[1] // 2])


def _with_last(layers: list[Any], change: Callable[[Array], Array]) -> list[Any]:
    return [*layers[:-1], tuple(None if part is None else change(part) for part in layers[-1])]
