"""Numbers and the user's names as C text."""

import itertools
import re
import textwrap
import urllib.parse
from collections.abc import Iterable
from typing import Any

import numpy as np

from steepest.core.trees import Array

_NAME_LENGTH = 40  # C99 tells identifiers apart by their first 63 characters.
_COMMENT_LENGTH = 200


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
    return {"float32": "float", "float64": "double"}[np.dtype(dtype).name]


def literals(values: Array) -> str:
    """The shortest texts that give the same numbers. Compilers refuse some subnormals, so those become zero."""
    values = np.ravel(values)
    values = np.where(abs(values) < np.finfo(values.dtype).tiny, 0, values)
    return ", ".join(f"{value!s}{'f' * (values.dtype == np.float32)}" for value in values)


def definition(name: str, values: Array) -> str:
    rows = textwrap.fill(literals(values), 110, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
    return f"static const {type_name(values.dtype)} {name}[{' * '.join(map(str, values.shape))}] = {{\n{rows}\n}};"
