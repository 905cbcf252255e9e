"""A policy as an ONNX graph, built from its weights."""

import json
from typing import Any

import numpy as np

from steepest.core.errors import import_extra
from steepest.core.trees import Array
from steepest.policy.actors.network import INPUT_LIMIT, Network
from steepest.policy.export import interface
from steepest.policy.export.constants import Constants, constants_of, network_of, rounded_boxes
from steepest.policy.policy import Policy

# Runtimes lag behind the onnx package, whose defaults are its newest.
_OPSET = 17
_IR_VERSION = 8


class _Graph:
    """Calling it adds a node and returns the name of its output. An array among the inputs becomes a constant."""

    def __init__(self, onnx: Any) -> None:
        self._onnx = onnx
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *inputs: str | Array, output: str = "", **attributes: Any) -> str:
        names = [given if isinstance(given, str) else self._constant(given) for given in inputs]
        output = output or f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(self._onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def columns(self, rows: str, start: int, stop: int, output: str = "") -> str:
        return self("Slice", rows, *np.array([[start], [stop], [1]], np.int64), output=output)

    def _constant(self, values: Array) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(self._onnx.numpy_helper.from_array(np.asarray(values), name))
        return name


def serialised(policy: Policy) -> bytes:
    """`observation` [batch, size] gives `action`. With history, `state` (zeros at first) gives `next_state`."""
    network, constants = network_of(policy), constants_of(policy)
    onnx = import_extra("onnx", "Exporting to ONNX", "onnx")
    graph, now = _Graph(onnx), network.observations.size
    inputs, outputs = {"observation": now}, {"action": network.actions.size}
    window = _window(graph, network, constants) if network.history > 1 else "observation"
    chosen = _choose(graph, network, constants, window)
    if network.history > 1:
        size = inputs["state"] = outputs["next_state"] = network.input_size - now + 1
        joined = graph("Concat", "observation", chosen, graph.columns(window, now, network.input_size), axis=1)
        flagged = graph("Pad", joined, np.array([0, 1, 0, 0], np.int64), np.float32(1))
        graph.columns(flagged, 0, size, output="next_state")
    action = graph("Gather", chosen, interface.action_order(network.actions).astype(np.int64), axis=1)
    if (rounded := rounded_boxes(policy)).any():
        action = graph("Where", rounded, graph("Round", action), action)
    graph("Add", action, constants.first, output="action")

    helper = onnx.helper
    ends = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", size]) for name, size in end.items()]
        for end in (inputs, outputs)
    )
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", *ends, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="steepest",
    )
    about = {
        "observation_names": interface.observation_names(policy),
        "action_names": interface.action_names(policy),
        "dt": interface.control_period(policy),
    }
    helper.set_model_props(model, {name: json.dumps(value) for name, value in about.items()})
    return bytes(model.SerializeToString())


def _window(graph: _Graph, network: Network, constants: Constants) -> str:
    """The state's first column says that the episode has begun. Until then the past is padding."""
    now, actions = network.observations.size, network.actions.size
    blank = graph("Pad", "observation", np.array([0, 0, 0, actions], np.int64))
    pair = graph("Add", blank, np.append(np.zeros(now, np.float32), constants.offset))
    padding = graph("Tile", pair, np.array([1, network.history - 1], np.int64))
    begun = graph("Greater", graph.columns("state", 0, 1), np.float32(0))
    past = graph("Where", begun, graph.columns("state", 1, network.input_size - now + 1), padding)
    return graph("Concat", "observation", past, axis=1)


def _choose(graph: _Graph, network: Network, constants: Constants, window: str) -> str:
    """The network's flat action: legal Box elements, then the index of each choice."""
    x = graph("Mul", graph("Sub", graph("Sub", window, constants.centre), constants.centre_rest), constants.gain)
    if not network.is_linear:
        x = graph("Clip", x, np.float32(-INPUT_LIMIT), np.float32(INPUT_LIMIT))
    if len(network.pairs[0]):
        factors = [graph("Gather", x, inputs.astype(np.int64), axis=1) for inputs in network.pairs]
        x = graph("Concat", x, graph("Mul", *factors), axis=1)
    for depth, (matrix, bias) in enumerate(constants.layers):
        x = graph("Gemm", graph("Tanh", x) if depth else x, matrix, bias)
    if network.actions.logits:
        parts = [graph.columns(x, 0, network.actions.continuous)] if network.actions.continuous else []
        for part in network.actions.logits:
            best = graph("ArgMax", graph.columns(x, part.start, part.stop), axis=1)
            parts.append(graph("CastLike", best, x))
        x = graph("Concat", *parts, axis=1)
    x = graph("Add", graph("Mul", x, constants.scale), constants.offset)
    return graph("Min", graph("Max", x, constants.low), constants.high)
