"""A policy as one C99 file."""

import importlib.resources
import itertools
import re
import textwrap
import urllib.parse
from typing import NamedTuple

import numpy as np

from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.policy.actors.network import INPUT_LIMIT
from steepest.policy.export import interface
from steepest.policy.export.constants import constants_of, network_of, rounded_boxes
from steepest.policy.export.self_test import self_test
from steepest.policy.policy import Policy

MAX_PARAMETERS = 5_000_000

_FLOAT = 4
_NAME_LENGTH = 40  # C99 tells identifiers apart by their first 63 characters.
_COMMENT_LENGTH = 200


class Footprint(NamedTuple):
    """In bytes, without the code itself, libm and the self-test."""

    flash: int
    stack: int
    state: int

    def __str__(self) -> str:
        state = f" and {self.state:,} of state" if self.state else ""
        return f"{self.flash:,} bytes of constants in flash; in RAM, {self.stack:,} bytes of arrays on the stack{state}"


def footprint(policy: Policy) -> Footprint:
    network = network_of(policy)
    stack = network.shapes[0][0] + sum(network.hidden) + network.actions.outputs + network.actions.size
    remembered = network.input_size - network.observations.size
    flash = sum(table.size for table in _tables(policy).values())
    return Footprint(_FLOAT * flash, _FLOAT * stack, _FLOAT * (remembered + 1) if remembered else 0)


def source(policy: Policy) -> str:
    import jinja2

    network = network_of(policy)
    if network.size > MAX_PARAMETERS:
        raise SteepestError(f"A C file is limited to {MAX_PARAMETERS:,} parameters, not {network.size:,}. Use ONNX.")
    tables, test, task = _tables(policy), self_test(policy), policy.about.get("task")
    environment = jinja2.Environment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
    )
    environment.filters.update(literal=_literals, initialiser=_initialiser, comment=_comment)
    template = importlib.resources.files(__package__).joinpath("policy.c.jinja").read_text(encoding="ascii")
    order, first = interface.action_order(network.actions), constants_of(policy).first
    return environment.from_string(template).render(
        network=network,
        remembers=network.history > 1,
        label=task.get("label") if isinstance(task, dict) else None,
        period=interface.control_period(policy),
        footprint=footprint(policy),
        observations=_enumerators("POLICY_OBS_", interface.observation_names(policy)),
        actions=_enumerators("POLICY_ACT_", interface.action_names(policy)),
        outputs=list(zip(order, first, rounded_boxes(policy), strict=True)),
        tables=tables,
        input_limit=INPUT_LIMIT,
        test=test,
        test_bytes=_FLOAT * sum(table.size for table in test),
    )


def _tables(policy: Policy) -> dict[str, Array]:
    network, constants = network_of(policy), constants_of(policy)
    tables = {"centre": constants.centre, "centre_rest": constants.centre_rest, "gain": constants.gain}
    for depth, (matrix, bias) in enumerate(constants.layers):
        tables |= {f"weights_{depth}": matrix.T, f"bias_{depth}": bias}
    if boxes := network.actions.continuous:
        tables |= {name: getattr(constants, name)[:boxes] for name in ("offset", "scale", "low", "high")}
    return tables


def _enumerators(prefix: str, names: list[str]) -> list[tuple[str, str]]:
    """(identifier, name) pairs. The identifiers are distinct, also where the names differ only in what C forbids."""
    identifiers: dict[str, str] = {}
    for index, name in enumerate(names):
        stem = prefix + (re.sub("[^A-Za-z0-9]+", "_", name).strip("_").upper()[:_NAME_LENGTH] or str(index))
        choices = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(index)))
        identifiers[next(choice for choice in choices if choice not in identifiers)] = name
    return list(identifiers.items())


def _comment(text: object) -> str:
    """Percent-encoded, so that no text can end a comment, join lines or form a trigraph."""
    return urllib.parse.quote(str(text)[:_COMMENT_LENGTH], safe=" []()=+,:/", errors="replace")


def _literals(values: Array) -> str:
    """The shortest texts that give the same float32s. Compilers refuse some subnormals, so those become zero."""
    with np.errstate(over="ignore"):
        limits, singles = np.finfo(np.float32), np.ravel(values).astype(np.float32)
    singles = np.where(abs(singles) >= limits.tiny, singles.clip(limits.min, limits.max), 0)
    return ", ".join(f"{single!s}f" for single in singles)


def _initialiser(values: Array) -> str:
    return textwrap.fill(
        _literals(values), 110, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
    )
