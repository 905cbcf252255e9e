"""A hash of what defines a task, equal from one process to the next."""

import contextlib
import functools
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

_LIBRARIES = ("builtins", "gymnasium", "jax", "mujoco", "numpy", "scipy", "steepest")
_MAX_DEPTH = 8


def fingerprint(*parts: Any) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(parts, 0):
        digest.update(piece if isinstance(piece, bytes) else piece.encode())
        digest.update(b"\0")
    return digest.hexdigest()[:16]


def _pieces(value: Any, depth: int) -> Iterator[str | bytes]:
    """Data by its value, the user's code by its source, and anything else by its type alone."""
    if depth > _MAX_DEPTH:
        return
    children: Any = ()
    if isinstance(value, bytes):
        yield value
    elif value is None or isinstance(value, str | int | float):
        yield repr(value)
    elif hasattr(value, "__array__") and not inspect.isclass(value) and np.asarray(value).dtype != object:
        yield np.asarray(value).tobytes()
    elif isinstance(value, Mapping):
        children = sorted(value.items(), key=lambda item: str(item[0]))
    elif isinstance(value, tuple | list):
        children = value
    elif isinstance(value, functools.partial):
        children = (value.func, value.args, value.keywords)
    elif inspect.isroutine(value) or inspect.isclass(value):
        yield getattr(value, "__qualname__", "")
        if (getattr(value, "__module__", None) or "").partition(".")[0] not in _LIBRARIES:
            with contextlib.suppress(OSError, TypeError):  # Code typed at a prompt has no source.
                yield inspect.getsource(value)
            children = _constants(value)
    else:
        yield type(value).__qualname__
    for child in children:
        yield from _pieces(child, depth + 1)


def _constants(code: Any) -> list[Any]:
    """The outer values that a function reads. Lists and dicts are left out: code keeps tallies in them."""
    if not inspect.isfunction(code):
        return []
    outer = inspect.getclosurevars(code)
    values = {**outer.globals, **outer.nonlocals}
    fixed = {name: value for name, value in values.items() if not isinstance(value, list | dict)}
    return [fixed, code.__defaults__]
