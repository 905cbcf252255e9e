"""Mistakes of the user's, and the checks that name them."""

import difflib
import importlib
import math
import numbers
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class SteepestError(ValueError):
    """A mistake that the user can correct. The command prints it without a traceback."""


def unknown(kind: str, name: str, known: Iterable[str]) -> SteepestError:
    """The error for a name that does not exist, with the nearest one that does."""
    by_lower_case = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    hint = ""
    if nearest:
        hint = f" Did you mean {by_lower_case[nearest[0]]!r}?"
    elif 0 < len(by_lower_case) <= 30:
        hint = f" Choose from: {', '.join(by_lower_case.values())}."
    return SteepestError(f"Unknown {kind} {name!r}.{hint}")


def missing_extra(purpose: str, extra: str) -> SteepestError:
    return SteepestError(
        f'{purpose} needs the "{extra}" extra. In a checkout of Steepest, run: pip install ".[{extra}]"'
    )


def import_extra(module: str, purpose: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(purpose, extra) from error


def whole_number(name: str, value: Any, least: int = 1, most: int = 10**15) -> int:
    """`value` as an int. Floats such as 1e6 pass when they are whole."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and least <= value <= most and value == int(value)):
        raise SteepestError(f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}.")
    return int(value)


def checked_seed(seed: Any) -> int:
    return whole_number("seed", seed, least=0, most=2**64)


def finite_number(name: str, value: Any, positive: bool = False) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value) or (positive and value <= 0):
        raise SteepestError(f"{name} must be a {'positive' if positive else 'finite'} number, not {value!r}.")
    return float(value)
