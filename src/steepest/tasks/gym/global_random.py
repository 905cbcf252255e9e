"""Taking charge of NumPy's and Python's global generators, for environments that draw from them."""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

Made = TypeVar("Made")

# NumPy documents these two, but its type stubs do not export them.
get_stream: Callable[[], Any] = vars(np.random)["get_bit_generator"]
set_stream: Callable[[Any], None] = vars(np.random)["set_bit_generator"]


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Give both generators back as they were."""
    stream, state = get_stream(), random.getstate()
    try:
        yield
    finally:
        set_stream(stream)
        random.setstate(state)


def make_repeatably(make: Callable[[], Made]) -> Made:
    """Every copy of an environment must be the same one, even if its constructor draws random numbers."""
    with borrowed():
        set_stream(np.random.MT19937(0))
        random.seed(0)
        return make()


def may_use_random(kind: type) -> bool:
    """Whether a module that defines a class, or one of its bases, imports `random` or anything from it."""
    methods = [value for base in kind.__mro__ for value in vars(base).values() if inspect.isfunction(value)]
    modules = {id(method.__globals__): method.__globals__ for method in methods}
    return any("random" in method.__code__.co_varnames for method in methods) or any(
        value is random or (inspect.isroutine(value) and isinstance(getattr(value, "__self__", 0), random.Random))
        for names in modules.values()
        for value in names.values()
    )
