"""The numbers that a person types into their own controller: u = -Kx + b, or a Controller's parameters."""

import functools
import json
import math
from typing import Any

import numpy as np

from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.policy.export import interface, precision
from steepest.policy.policy import Policy

_SHOWN = 400  # Any more numbers would scroll off the screen.


def has_gains(policy: Policy) -> bool:
    return policy.actor.is_gain or policy.actor.controller is not None


def to_json(policy: Policy) -> str:
    if not has_gains(policy):
        raise SteepestError(
            "JSON holds u = -Kx + b, which only a linear policy with continuous actions has. "
            "Export this one to a .c or .onnx file."
        )
    content = _linear_law(policy) if policy.actor.is_gain else _parameters(policy)
    try:
        return json.dumps(content, indent=2, allow_nan=False) + "\n"
    except ValueError as error:
        raise SteepestError("This policy holds a number that is not finite, so it cannot be exported.") from error


def describe(policy: Policy) -> list[str]:
    """The same numbers as lines for a terminal."""
    if not policy.actor.is_gain:
        return [f"{_printable(name)} = {value!s:.{_SHOWN}}" for name, value in _parameters(policy).items()]
    law = _linear_law(policy)
    limited = any(bound is not None for bound in law["low"] + law["high"])
    title = "u = -Kx + b, in the task's units" + (", then clipped to [low, high]" if limited else "")
    if np.size(law["K"]) > _SHOWN:
        return [f"{title}. K is {len(law['u'])}x{len(law['x'])}: export to a .json file to read it."]
    # Where x has a large offset, b must cancel most of Kx.
    digits = functools.partial(_digits, 17 if "precision" in law else 9)
    title += ", in double precision" if "precision" in law else ""
    rows = [["", *map(_printable, law["u"])]]
    rows += [[f"K: {_printable(name)}", *map(digits, gains)] for name, *gains in zip(law["x"], *law["K"], strict=True)]
    rows += [[name, *map(digits, law[name])] for name in ("b", "low", "high")[: 3 if limited else 1]]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [f"{title}:", *("  ".join(["", name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows)]


def _parameters(policy: Policy) -> dict[str, Any]:
    return {name: np.asarray(value).tolist() for name, value in policy.params.items()}


def _linear_law(policy: Policy) -> dict[str, Any]:
    network, (gain, offset) = policy.actor, policy.gain()
    observations, actions = interface.observation_names(policy), interface.action_names(policy)
    earlier = [f"{name}(t-{lag})" for lag in range(1, network.history) for name in observations + actions]
    law = {
        "law": "u = clip(-K x + b, low, high)",
        "K": (gain + 0.0).tolist(),  # Adding zero takes the sign off -0.0.
        "b": (offset + 0.0).tolist(),
        "low": _bounds(network.actions.low),
        "high": _bounds(network.actions.high),
        "x": observations + earlier,
        "u": actions,
        **interface.timing(policy),
    }
    resting, scale = network.units[0][0], network.units[1][0]
    cancelled = np.abs(gain) @ np.abs(policy.weights.centre) + np.abs(resting)
    if (np.finfo(np.float32).eps * cancelled > precision.RESOLUTION * scale)[scale > 0].any():
        law["precision"] = "double"
    if earlier:
        law |= {"history": network.history, "resting_u": resting.tolist()}
    if (whole := interface.whole_valued(network.actions)).any():
        law["rounded"] = whole.tolist()
    return law


def _bounds(values: Array) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def _digits(count: int, value: float | None) -> str:
    return "none" if value is None else f"{value:.{count}g}"


def _printable(name: str) -> str:
    return name if str(name).isprintable() else ascii(name)
