"""Whether a function may be compiled: JAX can trace it, and the trace is all that it does."""

import hashlib
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from steepest.core.errors import SteepestError
from steepest.core.runtime import jax_scope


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
        return f"JAX cannot trace it ({type(error).__name__})"
    if first != second or generators() != before:
        return "it draws random numbers without its key, or keeps state outside its state"
    return None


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
