"""Numbers and the user's names as C text, and the parts of a C file."""

import itertools
import re
import textwrap
import urllib.parse
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from steepest.core.trees import Array
from steepest.policy.export.self_test import SelfTest

TYPES = {"float32": "float", "float64": "double", "bool": "int"} | {
    f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)
}

_NAME_LENGTH = 40  # C99 tells identifiers apart by their first 63 characters.
_COMMENT_LENGTH = 200


class Body(NamedTuple):
    """What differs between kinds of actor. Its template fills the blocks of policy.c.jinja."""

    template: str
    context: dict[str, Any]
    real: Any  # The type of the inputs and outputs.
    tables: dict[str, Array]
    stack: int  # In bytes, as is the state.
    state: int
    test: SelfTest
    remarks: list[str]


def identifiers(prefix: str, names: Iterable[str]) -> list[tuple[str, str]]:
    """(identifier, name) pairs. The identifiers are distinct, also where the names differ only in what C forbids."""
    taken: dict[str, str] = {}
    for index, name in enumerate(names):
        stem = prefix + (re.sub("[^A-Za-z0-9]+", "_", name).strip("_")[:_NAME_LENGTH] or str(index))
        stem = stem.upper() if prefix.isupper() else stem
        choices = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(index)))
        taken[next(choice for choice in choices if choice not in taken)] = name
    return list(taken.items())


def comment(text: object) -> str:
    """Percent-encoded, so that no text can end a comment, join lines or form a trigraph."""
    return urllib.parse.quote(str(text)[:_COMMENT_LENGTH], safe=" []()=+,:/'", errors="replace")


def type_name(dtype: Any) -> str:
    return TYPES[np.dtype(dtype).name]


def literals(values: Array) -> str:
    return ", ".join(map(_literal, np.ravel(values)))


def definition(name: str, values: Array) -> str:
    head = f"static const {type_name(values.dtype)} {name}"
    if not values.shape:
        return f"{head} = {literals(values)};"
    rows = textwrap.fill(literals(values), 110, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
    return f"{head}[{' * '.join(map(str, values.shape))}] = {{\n{rows}\n}};"


def _literal(value: Any) -> str:
    """The shortest text that gives the same number. Compilers refuse some subnormals, so those become zero."""
    if value.dtype.kind != "f":
        return "INT64_MIN" if value == -(2**63) else f"{value}{'u' * (value.dtype.kind == 'u' and value.itemsize > 2)}"
    if not np.isfinite(value):
        return f"{'-' * bool(value < 0)}({type_name(value.dtype)}){'NAN' if np.isnan(value) else 'INFINITY'}"
    return f"{value * (abs(value) >= np.finfo(value.dtype).tiny)!s}{'f' * (value.dtype == np.float32)}"
