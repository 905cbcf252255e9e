"""Linear, bilinear and MLP policies: one forward pass, for NumPy on the host and for JAX under `jit`."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np

from steepest.core.errors import SteepestError
from steepest.core.trees import Array, Namespace
from steepest.policy import distributions
from steepest.policy.actors.base import Actor, Weights
from steepest.policy.shapes import Shape, from_json
from steepest.policy.spaces import Actions, Observations, Units

INPUT_LIMIT = 10.0
"""Unless a policy is linear, its normalised inputs are clipped to this many standard deviations."""

MAX_PARAMETERS = 50_000_000
_LEAST, _MOST = np.array(-INPUT_LIMIT, np.float32), np.array(INPUT_LIMIT, np.float32)  # NumPy takes arrays soonest.


class Bound(NamedTuple):
    layers: list[tuple[Array, Array | None]]
    centre: Array
    gain: Array


@dataclasses.dataclass(frozen=True)
class Network(Actor):
    """A tanh network, or one affine layer when `hidden` is empty. With `products`, it also sees pairs' products.

    With `history` h, its inputs are the observation, then h - 1 earlier (observation, action) pairs,
    newest first. Before an episode has that many, they are its first observation and the resting action.
    """

    kind: ClassVar = "network"
    has_distribution: ClassVar = True
    is_users: ClassVar = False

    observations: Observations
    actions: Actions
    hidden: tuple[int, ...] = ()
    history: int = 1
    bias: bool = True
    action_units: Units | None = None
    products: bool = False

    @classmethod
    def of(cls, shape: Shape, observations: Observations, actions: Actions, bias: bool, units: Units | None) -> Self:
        return cls(observations, actions, shape.hidden, shape.history, bias, units, shape.products)

    @classmethod
    def from_json(cls, stored: Any, observations: Observations, actions: Actions, path: Path, controller: Any) -> Self:
        if controller is not None:
            raise SteepestError(f"{path} holds a network, which takes no `controller`.")
        given = stored.get("action_units") or (stored["action_scale"] and (actions.units()[0], stored["action_scale"]))
        units = Units.of(*given) if given else None
        if len(actions.low) != actions.continuous or (units and len(units.scale) != actions.continuous):
            raise ValueError("its actions' bounds and scale do not fit their space")
        return cls.of(from_json(stored), observations, actions, bool(stored["bias"]), units)

    def to_json(self) -> dict[str, Any]:
        """With units of its own it has no "action_scale", so a release that would misread them refuses the file."""
        units = {"action_units": self.action_units} if self.action_units else {"action_scale": None}
        return {name: getattr(self, name) for name in ("hidden", "history", "bias", "products")} | units

    def __post_init__(self) -> None:
        if self.size > MAX_PARAMETERS:
            raise SteepestError(f"This policy has {self.size:,} parameters; the limit is {MAX_PARAMETERS:,}.")

    @property
    def is_gain(self) -> bool:
        return self.is_linear and not self.actions.logits

    @property
    def is_linear(self) -> bool:
        return not (self.hidden or self.products)

    @functools.cached_property
    def pairs(self) -> tuple[Array, ...]:
        """The two inputs of each product."""
        return np.triu_indices(self.input_size if self.products else 0, 1)

    @functools.cached_property
    def shapes(self) -> list[tuple[int, int]]:
        features = self.input_size + self.products * math.comb(self.input_size, 2)
        return list(itertools.pairwise((features, *self.hidden, self.actions.outputs)))

    @property
    def size(self) -> int:
        return sum((rows + self.bias) * columns for rows, columns in self.shapes)

    @property
    def width(self) -> int:
        return max(map(max, self.shapes))

    @property
    def fan_in(self) -> int:
        return max(rows for rows, _ in self.shapes)

    @property
    def weight_shapes(self) -> list[tuple[int, ...]]:
        return [(self.size,), (self.input_size,), (self.input_size,), (self.actions.outputs,)]

    def __str__(self) -> str:
        kind = f"mlp {'x'.join(map(str, self.hidden))}" if self.hidden else "bilinear" if self.products else "linear"
        return kind + (f", history {self.history}" if self.history > 1 else "")

    def initial(self, rng: np.random.Generator) -> Weights:
        """Orthogonal hidden layers, and outputs near zero (at zero without them)."""
        gains = [np.sqrt(2)] * len(self.hidden) + [0.01 if self.hidden else 0.0]
        parts = []
        for (rows, columns), gain in zip(self.shapes, gains, strict=True):
            parts += [gain * orthogonal(rng, rows, columns).ravel(), np.zeros(columns * self.bias)]
        params = np.concatenate(parts, dtype=np.float32)
        spread = np.ones(self.actions.outputs, np.float32)
        return Weights(params, np.zeros(self.input_size), np.ones(self.input_size), spread)

    def layers(self, params: Array) -> list[tuple[Array, Array | None]]:
        """Each layer's `[..., rows, columns]` matrix and `[..., 1, columns]` bias."""
        layers, at, lead = [], 0, params.shape[:-1]
        for rows, columns in self.shapes:
            end = at + rows * columns
            bias = params[..., None, end : end + columns] if self.bias else None
            layers.append((params[..., at:end].reshape(*lead, rows, columns), bias))
            at = end + columns * self.bias
        return layers

    def gain(self, weights: Weights) -> tuple[Array, Array]:
        if not self.is_gain:
            return super().gain(weights)
        ((matrix, bias),) = self.layers(weights.params.astype(float))
        offset, scale = (row[0].astype(float) for row in self.units[:2])
        k = -(weights.gain[:, None] * matrix * scale).T
        return k, offset + k @ weights.centre + (0 if bias is None else scale * bias[0])

    def normalise(self, xp: Namespace, inputs: Array, centre: Array, gain: Array) -> Array:
        x = ((inputs - centre) * gain).astype(xp.float32)
        return x if self.is_linear else xp.minimum(xp.maximum(x, _LEAST), _MOST)

    def features(self, xp: Namespace, x: Array) -> Array:
        """What the first layer sees."""
        return xp.concatenate([x, x[..., self.pairs[0]] * x[..., self.pairs[1]]], axis=-1) if self.products else x

    def forward(self, xp: Namespace, layers: list[tuple[Array, Array | None]], x: Array) -> Array:
        x = self.features(xp, x)
        for depth, (matrix, bias) in enumerate(layers):
            x = xp.tanh(x) if depth else x
            x = x.dot(matrix) if x.ndim == 1 else x @ matrix  # For one vector, NumPy's `dot` starts sooner.
            if bias is not None:
                x = x + bias
        return x

    @functools.cached_property
    def _vector_units(self) -> tuple[Array, ...]:
        return tuple(row[0] for row in self.units)

    @functools.cached_property
    def _rescales(self) -> bool:
        offset, scale, *_ = self.units
        return bool(offset.any() or (scale != 1).any())

    def legal(self, xp: Namespace, sample: Array) -> Array:
        offset, scale, low, high = self._vector_units if sample.ndim == 1 else self.units
        return xp.minimum(xp.maximum(offset + scale * sample if self._rescales else sample, low), high)

    def shortcut(self, weights: Weights) -> Callable[[Any], Any] | None:
        """Without memory there is no need for rows, and vectors take fewer and quicker operations."""
        layers = [(matrix, None if bias is None else bias[0]) for matrix, bias in self.layers(weights.params)]
        return functools.partial(self._respond, layers, weights.centre, weights.gain) if self.history == 1 else None

    def _respond(self, layers: list[tuple[Array, Array | None]], centre: Array, gain: Array, observation: Any) -> Any:
        x = self.normalise(np, self.observations.flatten(np, observation), centre, gain)
        sample = distributions.mode(np, self.actions, self.forward(np, layers, x))
        return self.actions.decode(np, self.legal(np, sample))

    def bind(self, xp: Namespace, weights: Weights, rows: int = 1) -> Bound:
        layers, centre, gain = self.layers(weights.params), weights.centre[None], weights.gain[None]
        if rows == 1:
            return Bound(layers, centre, gain)
        # NumPy is several times quicker on small arrays where it need not broadcast.
        layers = [(matrix, None if bias is None else bias.repeat(rows, 0)) for matrix, bias in layers]
        return Bound(layers, centre.repeat(rows, 0), gain.repeat(rows, 0))

    def blank(self, xp: Namespace, count: int) -> Array:
        """A flag for "the episode has begun", then the window's earlier entries."""
        return xp.zeros((count, self.input_size - self.observations.size + (self.history > 1)))

    def inputs(self, xp: Namespace, observation: Array, memory: Array) -> Array:
        if self.history == 1:
            return observation
        resting = xp.broadcast_to(self.units[0], (len(observation), self.actions.size))
        padding = xp.concatenate([observation, resting] * (self.history - 1), axis=1)
        return xp.concatenate([observation, xp.where(memory[:, :1] > 0, memory[:, 1:], padding)], axis=1)

    def perturbed(self, xp: Namespace, outputs: Array, noise: Array | None) -> Array:
        return outputs if noise is None else outputs + noise

    def act(
        self, xp: Namespace, bound: Bound, inputs: Array, memory: Array, noise: Array | None
    ) -> tuple[Array, Array, Array]:
        x = self.normalise(xp, inputs, bound.centre, bound.gain)
        if bound.layers[0][0].ndim == 3:  # A population: each member takes an equal run of the rows.
            members = x.reshape(len(bound.layers[0][0]), -1, x.shape[1])
            outputs = self.forward(xp, bound.layers, members).reshape(len(x), -1)
        elif xp is np and len(x) > len(bound.centre):
            # A row of a NumPy matrix product changes in its last bits with the rows beside it. One product
            # for each row keeps results independent of how simulations are grouped.
            outputs = self.forward(xp, bound.layers, x[:, None])[:, 0]
        else:
            outputs = self.forward(xp, bound.layers, x)
        sample = distributions.mode(xp, self.actions, self.perturbed(xp, outputs, noise))
        action = self.legal(xp, sample)
        if self.history > 1:
            now = self.observations.size
            window = [xp.ones((len(x), 1)), inputs[:, :now], action, inputs[:, now:]]
            memory = xp.concatenate(window, axis=1)[:, : memory.shape[1]]
        return sample, action, memory


def as_network(actor: Actor, needed_by: str) -> Network:
    if not actor.has_distribution:
        raise SteepestError(
            f"{needed_by} needs a policy with an action distribution, which a Controller lacks. "
            "Tune it with cma, es, ars, fd, ga or uniform."
        )
    return cast(Network, actor)


def orthogonal(rng: np.random.Generator, rows: int, columns: int) -> Array:
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q = q * np.sign(np.diag(r))
    return q if rows >= columns else q.T
