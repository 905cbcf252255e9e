"""A policy as an ONNX graph, built from its weights with only the operators that small runtimes have."""

import json
from typing import Any

import numpy as np

from steepest.core.errors import import_extra
from steepest.core.trees import Array
from steepest.policy.actors.network import INPUT_LIMIT, Network
from steepest.policy.export import interface
from steepest.policy.export.constants import Constants, constants_of, first_choices, rounded_boxes
from steepest.policy.policy import Policy

# Runtimes lag behind the onnx package, whose defaults are its newest.
_OPSET = 17
_IR_VERSION = 8


class _Graph:
    """Calling it adds a node and returns the name of its output. An array among the inputs becomes a constant."""

    def __init__(self, onnx: Any, real: type) -> None:
        self._onnx, self.real = onnx, real
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *inputs: str | Array, output: str = "", **attributes: Any) -> str:
        names = [given if isinstance(given, str) else self._constant(given) for given in inputs]
        output = output or f"{operator.lower()}_{len(self.nodes)}"
        self.nodes.append(self._onnx.helper.make_node(operator, names, [output], **attributes))
        return output

    def input(self, name: str) -> str:
        """OpenCV takes an open batch size for 0 until it meets a constant, and then cannot join the two."""
        return self("Add", name, self.row(0))

    def columns(self, rows: str, start: int, stop: int, output: str = "") -> str:
        return self("Slice", rows, *np.array([[start], [stop], [1]], np.int64), output=output)

    def join(self, parts: list[str]) -> str:
        return self("Concat", *parts, axis=1) if parts[1:] else parts[0]

    def cast(self, rows: str, dtype: type) -> str:
        return self("Cast", rows, to=self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def row(self, values: Any) -> Array:
        return np.array(values, self.real, ndmin=2)

    def _constant(self, values: Array) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(self._onnx.numpy_helper.from_array(np.asarray(values), name))
        return name


def serialised(policy: Policy, double: bool) -> tuple[bytes, list[str]]:
    """`observation` [batch, size] gives `action`. With history, `state` (zeros at first) gives `next_state`."""
    constants, first = constants_of(policy, double), first_choices(policy)
    network, real = constants.network, constants.real
    onnx = import_extra("onnx", "Exporting to ONNX", "onnx")
    graph, now = _Graph(onnx, real), network.observations.size
    inputs, outputs = {"observation": now}, {"action": network.actions.size}
    seen = graph.input("observation")
    window, one = _window(graph, constants, seen) if network.history > 1 else (seen, "")
    chosen = _choose(graph, constants, window)
    if network.history > 1:
        size = inputs["state"] = outputs["next_state"] = network.input_size - now + 1
        joined = graph.join([one, seen, chosen, graph.columns(window, now, network.input_size)])
        graph.columns(joined, 0, size, output="next_state")
    action, order, rounded = chosen, interface.action_order(network.actions), rounded_boxes(policy)
    if rounded.any() or (np.diff(order) < 0).any():
        parts = [graph.columns(chosen, place, place + 1) for place in order]
        action = graph.join([graph("Round", part) if rounded[at] else part for at, part in enumerate(parts)])
    if interface.discrete_parts(network.observations):
        action = graph("Add", action, _nan_if_illegal(graph, network, seen))
    graph("Add", action, graph.row(first), output="action")

    helper = onnx.helper
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(real))
    ends = (
        [helper.make_tensor_value_info(name, kind, ["batch", size]) for name, size in end.items()]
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
        **interface.timing(policy),
    }
    helper.set_model_props(model, {name: json.dumps(value) for name, value in about.items()})
    caution = "OpenCV 4 would round them to floats: use ONNX Runtime or OpenCV 5."
    return model.SerializeToString(), [*constants.remarks, caution] if constants.remarks else []


def _window(graph: _Graph, constants: Constants, seen: str) -> tuple[str, str]:
    """The inputs, and a column of ones. The state's first column is 1 once the episode has begun."""
    network, state = constants.network, graph.input("state")
    begun, size = graph.columns(state, 0, 1), network.input_size - network.observations.size + 1
    fresh = graph("Add", graph("Mul", begun, graph.row(-1)), graph.row(1))
    one = graph("Add", begun, fresh)
    padding = graph.join([seen, graph("Mul", one, graph.row(constants.offset))] * (network.history - 1))
    past = graph("Add", graph("Mul", graph.columns(state, 1, size), begun), graph("Mul", padding, fresh))
    return graph.join([seen, past]), one


def _choose(graph: _Graph, constants: Constants, window: str) -> str:
    """The network's flat action: legal Box elements, then the index of each choice."""
    network, is_double = constants.network, graph.real is np.float64
    size = network.input_size
    x = graph("Mul", graph("Sub", graph("Sub", window, constants.centre), constants.centre_rest), constants.gain)
    x = graph.cast(x, np.float32) if is_double else x
    if not network.is_linear:
        x = graph("Clip", x, np.float32(-INPUT_LIMIT), np.float32(INPUT_LIMIT))
    if network.products:
        pairs = [(graph.columns(x, at, size), graph.columns(x, at - 1, at)) for at in range(1, size)]
        x = graph.join([x, *(graph("Mul", *pair) for pair in pairs)])
    for depth, (matrix, bias) in enumerate(constants.layers):
        x = graph("Gemm", graph("Tanh", x) if depth else x, matrix, bias)
    if network.actions.logits:
        parts = [graph.columns(x, 0, network.actions.continuous)] if network.actions.continuous else []
        for part in network.actions.logits:
            parts.append(graph.cast(graph("ArgMax", graph.columns(x, part.start, part.stop), axis=1), np.float32))
        x = graph.join(parts)
    x = graph("Add", graph("Mul", graph.cast(x, np.float64) if is_double else x, constants.scale), constants.offset)
    x = graph("Min", graph("Max", x, constants.low), constants.high)
    # History remembers the action as the task took it.
    return graph.cast(graph.cast(x, np.float32), np.float64) if is_double and network.actions.dtype is np.float32 else x


def _nan_if_illegal(graph: _Graph, network: Network, seen: str) -> str:
    """A column of zeros, with NaN in each row whose discrete parts stand for no value of their spaces."""
    errors, width = [], 0
    for part, one_hot in interface.discrete_parts(network.observations):
        x, size = graph.columns(seen, part.start, part.stop), part.stop - part.start
        errors.append(graph("Sub", graph("Mul", x, x), x))
        errors += [graph("Gemm", x, np.ones((size, 1), graph.real), -np.ones(1, graph.real))] if one_hot else []
        width += size + one_hot
    error = graph.join(errors)
    negated = graph("Gemm", graph("Mul", error, error), -np.ones((width, 1), graph.real), np.zeros(1, graph.real))
    return graph("Sqrt", negated)
