"""A network's constants, which the C file and the ONNX graph share."""

from typing import Any, NamedTuple

import numpy as np

from steepest.core import trees
from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.policy.actors.network import Network, as_network
from steepest.policy.export import interface, precision
from steepest.policy.policy import Policy

_EXACT_INTEGERS = 2**24


class Constants(NamedTuple):
    """The layers are float32, and the other arrays have the type `real` of the inputs and outputs."""

    network: Network
    real: Any
    remarks: list[str]  # Why that is a double, if it is.
    layers: list[tuple[Array, Array]]  # Matrices are [inputs, outputs].
    # The normaliser is ((x - centre) - centre_rest) * gain. One float32 would round a centre of 1e6 by 0.03,
    # whereas x - centre is exact for an x near it.
    centre: Array
    centre_rest: Array
    gain: Array
    # For each element of the network's flat action: clip(offset + scale * sample, low, high).
    offset: Array
    scale: Array
    low: Array
    high: Array


def constants_of(policy: Policy, double: bool) -> Constants:
    if policy.actor.controller:
        raise SteepestError("A Controller has no ONNX form. Write its law to a .c file, or its parameters to .json.")
    network, weights, fine = as_network(policy.actor, "Export"), policy.weights, precision.too_fine(policy)
    real, remarks = (np.float64, [precision.explanation(fine)]) if double or fine else (np.float32, [])
    offset, scale, low, high = (row[0].astype(float) for row in network.units)
    with np.errstate(over="ignore", invalid="ignore"):
        layers = [
            (matrix, np.zeros(matrix.shape[1], np.float32) if bias is None else bias[0])
            for matrix, bias in network.layers(weights.params.astype(np.float32))
        ]
        rest = weights.centre - weights.centre.astype(real)
        wide = weights.centre, rest, weights.gain, offset, scale, *inward(low, high, real)
        arrays = [each.astype(real) for each in wide]
    if not all(np.isfinite(values).all() for values in trees.flatten([layers, arrays]).values()):
        raise SteepestError("This policy holds a number that is not finite in float32, so it cannot be exported.")
    return Constants(network, real, remarks, layers, *arrays)


def first_choices(policy: Policy) -> Array:
    """For each element of the task's action, the value of choice 0; zero in a Box."""
    leaves = policy.actor.actions.leaves
    if any(np.abs(leaf.low + leaf.high).max() > _EXACT_INTEGERS for leaf in leaves if leaf.kind != "Box"):
        raise SteepestError(f"A float cannot hold every discrete action beyond {_EXACT_INTEGERS:,}.")
    return np.concatenate([np.zeros(leaf.elements) if leaf.kind == "Box" else leaf.low for leaf in leaves])


def rounded_boxes(policy: Policy) -> Array:
    """Which elements of the action are in a Box of integers."""
    actions = policy.actor.actions
    return interface.whole_valued(actions) & (interface.action_order(actions) < actions.continuous)


def inward(low: Array, high: Array, real: Any) -> tuple[Array, Array]:
    """Bounds rounded so that they stay legal: the float32 nearest to 0.1 is above it."""
    largest = float(np.finfo(real).max)
    near_low, near_high = (np.clip(bound.astype(float), -largest, largest).astype(real) for bound in (low, high))
    return (
        np.where(near_low < low, np.nextafter(near_low, near_high), near_low),
        np.where(near_high > high, np.nextafter(near_high, near_low), near_high),
    )
