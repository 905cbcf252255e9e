"""Whether a function may be compiled: JAX can trace it, and the trace is all that it does."""

import hashlib
import os
import pickle
import random
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from steepest.core.errors import SteepestError
from steepest.core.runtime import WIDE, Precision, jax_scope


def obstacle(function: Callable[..., Any], *arguments: Any) -> str | None:
    """Why `function` cannot be compiled, or None if it can.

    A number drawn from NumPy traces without complaint, but as a constant: every episode would get the same one.
    """

    def generators() -> bytes:
        return pickle.dumps((np.random.get_state(legacy=False), random.getstate()))

    before = generators()
    try:
        first, second = digest(function, *arguments), digest(function, *arguments)
    except SteepestError:
        raise
    except Exception as error:  # A real fault in the user's code is raised again, plainly, step by step.
        return f"JAX cannot trace {_place(error)} ({_summary(error)})"
    if first != second or generators() != before:
        return "it draws random numbers without its key, or keeps state outside its state"
    return None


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


def _place(error: Exception) -> str:
    """The last line of the user's own that led to `error`, or else the first in a library that we called."""
    import jax

    ours = tuple(str(Path(file).parents[up]) + os.sep for file, up in ((__file__, 1), (jax.__file__, 0)))
    libraries = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    own = [frame for frame in frames if not frame.filename.startswith((*libraries, "<frozen"))] or frames[:1]
    if not own:
        return "it"
    return f"line {own[-1].lineno} of {Path(own[-1].filename).name}" + (f", `{own[-1].line}`" if own[-1].line else "")


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}".rstrip(".: ")


def digest(function: Callable[..., Any], *arguments: Any) -> bytes:
    """A hash of what `function` computes now."""
    import jax

    with jax_scope():
        program = jax.make_jaxpr(lambda *traced: function(*traced))(*arguments)  # JAX has no trace of a new lambda.
    return hashlib.sha256(b"".join(_contents(program))).digest()


def _contents(program: Any) -> Iterator[bytes]:
    """The operations and numbers built into a traced program, and into those that it calls."""
    values = list(getattr(program, "consts", ()))
    for equation in program.eqns:
        yield equation.primitive.name.encode()
        values += [operand.val for operand in equation.invars if hasattr(operand, "val")]
        for setting in equation.params.values():
            for inner in setting if isinstance(setting, tuple) else (setting,):
                if hasattr(inner, "eqns"):
                    yield from _contents(inner)
    for value in values:
        if not str(getattr(value, "dtype", "")).startswith("key"):  # JAX's typed keys are not arrays of numbers.
            yield np.asarray(value).tobytes()
