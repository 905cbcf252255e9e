"""Whether a function may be compiled: JAX can trace it, and the trace is all that it does."""

import functools
import gc
import hashlib
import inspect
import os
import pickle
import random
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from steepest.core.errors import SteepestError
from steepest.core.runtime import WIDE, Function, Precision, jax_scope

_OURS = str(Path(__file__).parents[1]) + os.sep
_LIBRARIES = (_OURS, "<frozen", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def obstacle(function: Function, *arguments: Any, watched: Any = None) -> str | None:
    """Why `function` cannot be compiled, or None if it can. `watched` holds the user's functions that it calls.

    A number drawn from NumPy, or a counter, traces without complaint but as a constant: every step would get the
    same one. So a second trace must equal the first, and leave the generators and the user's variables as they were.
    """
    variables = reader(watched)
    try:
        first, before, second = digest(function, *arguments), variables(), digest(function, *arguments)
    except SteepestError:
        raise
    except Exception as error:  # A real fault in the user's code is raised again, plainly, step by step.
        words = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".: ")
        return f"JAX cannot trace {_place(error)} ({words})"
    if first != second or variables() != before:
        return "it draws random numbers without its key, or keeps state outside its state"
    return None


def reader(watched: Any) -> Callable[[], list[bytes]]:
    """A function that hashes the global generators, and each variable that `watched` reaches."""
    lengths: dict[int, int] = {}

    def read() -> list[bytes]:
        values = np.random.get_state(legacy=False), random.getstate(), *_variables(watched, {}, lengths)
        return [hashlib.sha256(pickle.dumps(value)).digest() for value in values]

    return read


def precision(attempt: Callable[[Precision], Any]) -> Precision:
    """Float64, unless `attempt` fails with it and gets further in the host's own precision.

    Code written for float32 stops at a loop's carry or a branch whose type float64 arguments have changed.
    """

    def failure(tried: Precision) -> tuple[type, str] | None:
        try:
            with jax_scope():
                attempt(tried)
        except Exception as error:  # It is raised again, plainly, when the function is really called.
            return type(error), _place(error)
        return None

    wide, own = failure(WIDE), Precision.of_host()
    return own if wide and failure(own) != wide else WIDE


def trace(function: Function, *arguments: Any) -> Any:
    import jax

    with jax_scope():
        return jax.make_jaxpr(lambda *traced: function(*traced))(*arguments)  # JAX has no trace of a new lambda.


def is_reached(program: Any, arguments: slice = slice(None)) -> bool:
    """Whether any result of a traced program may depend on these of its arguments."""
    reached = set(map(id, program.jaxpr.invars[arguments]))
    for equation in program.jaxpr.eqns:
        if reached.intersection(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    return bool(reached.intersection(map(id, program.jaxpr.outvars)))


def digest(function: Function, *arguments: Any) -> bytes:
    """A hash of what `function` computes now."""
    parts = (
        part.encode() if isinstance(part, str) else part.tobytes() for part in contents(trace(function, *arguments))
    )
    return hashlib.sha256(b"".join(parts)).digest()


def contents(program: Any) -> Iterator[Any]:
    """The names of the operations in a traced program and in those that it calls, and the arrays built into them."""
    yield from _arrays(getattr(program, "consts", ()))
    for equation in program.eqns:
        yield equation.primitive.name
        yield from _arrays(operand.val for operand in equation.invars if hasattr(operand, "val"))
        for setting in equation.params.values():
            for inner in setting if isinstance(setting, tuple) else (setting,):
                yield from contents(inner) if hasattr(inner, "eqns") else ()


def _arrays(values: Any) -> Iterator[Any]:
    """JAX's typed keys are not arrays of numbers."""
    return (np.asarray(value) for value in values if not str(getattr(value, "dtype", "")).startswith("key"))


def _variables(value: Any, seen: dict[int, Any], lengths: dict[int, int]) -> Iterator[Any]:
    """The numbers and generators that `value` reaches through the user's own functions and objects.

    A list is read as far as when it was first met, because adding to a log changes no result.
    """
    is_numbers = isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject
    if is_numbers or type(value) in (bool, int, float, str, *_GENERATORS):
        yield np.asarray(value) if is_numbers else value
    elif id(value) not in seen:
        seen[id(value)] = value
        for part in _parts(value, lengths):
            yield from _variables(part, seen, lengths)


def _parts(value: Any, lengths: dict[int, int]) -> Any:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple):
        return value[: lengths.setdefault(id(value), len(value))] if isinstance(value, list) else value
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if inspect.isfunction(value):
        is_own = not value.__code__.co_filename.startswith(_LIBRARIES)
        names = [value.__globals__.get(name) for name in value.__code__.co_names]
        return (*names, *(value.__closure__ or ()), value.__defaults__) if is_own else ()
    if isinstance(value, types.CellType):
        return gc.get_referents(value)  # Nothing, if the variable has no value yet.
    if inspect.isroutine(value):
        return getattr(value, "__self__", None), getattr(value, "__func__", None)
    file = getattr(sys.modules.get(type(value).__module__), "__file__", None) or ""
    is_own = not (file.startswith(_LIBRARIES) or isinstance(value, type | types.ModuleType))
    return [getattr(value, "__dict__", None)] if is_own or isinstance(value, types.SimpleNamespace) else ()


def _place(error: Exception) -> str:
    """The last line of the user's own that led to `error`, or else the first in a library that we called."""
    callers = (_OURS, str(Path(sys.modules["jax"].__path__[0])) + os.sep)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(callers)]
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)] or frames[:1]
    if not own:
        return "it"
    return f"line {own[-1].lineno} of {Path(own[-1].filename).name}" + (f", `{own[-1].line}`" if own[-1].line else "")
