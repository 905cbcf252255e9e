"""Lending NumPy's and Python's global generators to environments that draw from them.

Their state is swapped, which serves every way of reaching them. But all threads share that state. So beside another
thread the modules' functions are routed instead: to private generators in the borrower, and as before elsewhere.
"""

import contextlib
import dataclasses
import inspect
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from steepest.tasks.base import exit_error

Made = TypeVar("Made")

_OURS = Path(__file__).parents[2]

# NumPy documents these two, but its type stubs do not export them.
_get_stream: Callable[[], Any] = vars(np.random)["get_bit_generator"]
_set_stream: Callable[[Any], None] = vars(np.random)["set_bit_generator"]


class _Thread(threading.local):
    is_kept = has_swapped = False
    owns_process = False
    private: dict[str, Any] | None = None  # By module name, while this thread is routed.


@dataclasses.dataclass(frozen=True)
class _Routed:
    module: str
    name: str
    original: Any

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        private = _thread.private
        return (getattr(private[self.module], self.name) if private else self.original)(*arguments, **options)

    def __reduce__(self) -> Any:
        return _routed, (self.module, self.name)


def _routed(module: str, name: str) -> _Routed:
    return _ROUTES[module][name]


_thread, _lock, _routed_threads = _Thread(), threading.Lock(), set[int]()
_ROUTES = {
    module.__name__: {
        name: _Routed(module.__name__, name, vars(module)[name]) for name in {*module.__all__} & {*dir(kind)}
    }
    for module, kind in ((np.random, np.random.RandomState), (random, random.Random))
}


def must_route() -> bool:
    return not (_thread.owns_process or threading.current_thread() is threading.main_thread())


def has_company() -> bool:
    """Whether another thread may be drawing. A library's background threads are taken not to."""

    def may_draw(thread: threading.Thread) -> bool:
        return not (thread.daemon and _is_library(inspect.getmodule(getattr(thread, "_target", None) or type(thread))))

    others = set(threading.enumerate()) - {threading.current_thread()}
    return not _thread.owns_process and any(map(may_draw, others))


@contextlib.contextmanager
def owning_process() -> Iterator[None]:
    """For a worker's thread, beside which nothing draws."""
    before, _thread.owns_process = _thread.owns_process, True
    try:
        yield
    finally:
        _thread.owns_process = before


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """Around many loans by a caller who draws nothing: NumPy's reserve is then read once, and not for each."""
    before, _thread.is_kept = _thread.is_kept, True
    reserve = None if before or must_route() else _reserve()
    try:
        yield
    finally:
        _thread.is_kept = before
        if reserve and _thread.has_swapped:
            np.random.set_state(reserve)
        _thread.has_swapped = before and _thread.has_swapped


def state() -> bytes:
    return pickle.dumps((_get_stream().state, random.getstate()))


def _reserve() -> Any:
    """NumPy's state, if it holds a second Gaussian, which a swap drops. Reading it costs as much as a cheap step."""
    whole: Any = np.random.get_state(legacy=False)
    return whole["has_gauss"] and whole


class Loan:
    """Within it, `lend` points the generators at an episode. `python` is False where `random` can be left alone."""

    def __init__(self, routed: bool, python: bool = True) -> None:
        self._routed, self._python = routed or must_route(), python

    def __enter__(self) -> Self:
        if self._routed:
            self._outer, _thread.private = _thread.private, {"random": random.Random(0)}
            _route()
        else:
            self._reserve, _thread.has_swapped = not _thread.is_kept and _reserve(), _thread.is_kept
            self._stream, self._state = _get_stream(), self._python and random.getstate()
        return self

    def lend(self, stream: Any, seed: int, time: int) -> None:
        """NumPy's stream runs on. Python's cannot be swapped, so it is seeded each time."""
        if self._routed and _thread.private:
            _thread.private["numpy.random"] = np.random.RandomState(stream)
        else:
            _set_stream(stream)
        if self._python or self._routed:
            random.seed(seed << 32 | time)

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if self._routed:
            _thread.private = self._outer
            _route()
        else:
            _set_stream(self._stream)
            if self._reserve:
                np.random.set_state(self._reserve)
            if self._state:
                random.setstate(self._state)
        if isinstance(error, SystemExit):  # Every call of an environment passes through here.
            raise exit_error(error) from error


def _route() -> None:
    """The modules hold routed functions for as long as any thread needs them."""
    with _lock:
        (_routed_threads.add if _thread.private else _routed_threads.discard)(threading.get_ident())
        for module, routes in _ROUTES.items():
            vars(sys.modules[module]).update(routes if _routed_threads else {n: r.original for n, r in routes.items()})


def make_repeatably(make: Callable[[], Made], routed: bool | None = None) -> Made:
    """Every copy of an environment must be the same one, even if its constructor draws random numbers."""
    with Loan(has_company() if routed is None else routed) as loan:
        loan.lend(np.random.MT19937(0), 0, 0)
        return make()


def may_use_random(kind: type) -> bool:
    """Whether `random` is imported by the modules that define a class, or by the user's modules that they use."""
    methods = [value for base in kind.__mro__ for value in vars(base).values() if inspect.isfunction(value)]
    waiting, seen = [method.__globals__ for method in methods], set()
    while waiting:
        if id(names := waiting.pop()) not in seen:
            seen.add(id(names))
            for value in list(names.values()):
                if value is random or (
                    inspect.isroutine(value) and type(getattr(value, "__self__", 0)) is random.Random
                ):
                    return True
                is_code = isinstance(value, types.ModuleType | types.FunctionType | type)
                if is_code and (module := inspect.getmodule(value)) and not _is_library(module):
                    waiting.append(vars(module))
    return any("random" in method.__code__.co_varnames for method in methods)


def _is_library(module: types.ModuleType | None) -> bool:
    if module is None:
        return False
    file, top = Path(str(vars(module).get("__file__"))), module.__name__.partition(".")[0]
    return "-packages" in str(file) or file.is_relative_to(_OURS) or top in sys.stdlib_module_names
