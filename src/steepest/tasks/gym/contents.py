"""What an environment holds: generators that its `reset` may not seed, and numbers that its copies may share."""

import contextlib
import inspect
import itertools
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import gymnasium
import numpy as np

Path: TypeAlias = tuple[Any, ...]
"""The attributes and keys that lead to a value from the environment."""

_DEPTH, _BREADTH, _MOST = 6, 256, 20_000  # Of the search, which must not wander through a data set.
_NUMBER = int | float | np.generic
_GLOBAL = (id(vars(np.random.mtrand)["_rand"]), id(vars(random)["_inst"]))


def generators(env: Any) -> dict[Path, Any]:
    return {path: value for path, value in _reached(env) if _is_generator(value)}


def shares_a_generator(layers: list[Any]) -> bool:
    """One in a class or a module, however rarely it is drawn from. Each worker's copy would give the same draws."""
    return any(_is_generator(value) for each in _outside(layers, but="__init__") for value in each.values())


def numbers(layers: list[Any], others: list[Any]) -> dict[Path, bytes]:
    """Those that an environment's layers reach, also by their classes and their methods' globals, but not `others`."""
    found = _reached([layers[0], _outside(layers)], map(id, others))
    plain = ((path, np.asarray(value)) for path, value in found if isinstance(value, _NUMBER | np.ndarray))
    return {path: value.tobytes() for path, value in plain if value.size <= _MOST and not value.dtype.hasobject}


def reseed(env: Any, paths: tuple[Path, ...], seed: int) -> None:
    """In place, since the environment may hold each under other names too."""
    for index, path in enumerate(paths):
        with contextlib.suppress(AttributeError, LookupError, TypeError):  # It is not made yet.
            value = env
            for key in path:
                value = value[key] if isinstance(value, dict | list | tuple) else getattr(value, key)
            if isinstance(value, np.random.Generator):
                value.bit_generator.state = type(value.bit_generator)([seed, index + 1]).state
            else:
                value.seed((seed << 32) + (index + 1 << 96) if isinstance(value, random.Random) else [seed, index + 1])


def _is_generator(value: Any) -> bool:
    is_numpys = isinstance(value, np.random.Generator | np.random.RandomState)
    return (is_numpys or type(value) is random.Random) and id(value) not in _GLOBAL


def _outside(layers: list[Any], but: str = "") -> list[dict[str, Any]]:
    """The members of their classes, and the globals that their methods name."""
    members = [dict(vars(base)) for layer in layers for base in type(layer).__mro__]
    methods = [
        member for each in members for name, member in each.items() if inspect.isfunction(member) and name != but
    ]
    return members + [{name: method.__globals__.get(name) for name in method.__code__.co_names} for method in methods]


def _reached(root: Any, avoided: Iterable[int] = ()) -> Iterator[tuple[Path, Any]]:
    seen = {*_GLOBAL, *avoided}
    waiting: list[tuple[Path, Any]] = [((), root)]
    for path, value in itertools.islice(waiting, _MOST):
        if isinstance(value, _NUMBER):
            yield path, value
        elif id(value) not in seen:
            seen.add(id(value))
            yield path, value
            if len(path) - path.count("env") < _DEPTH:
                waiting += [((*path, key), part) for key, part in itertools.islice(_parts(value), _BREADTH)]


def _parts(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return value.items() if isinstance(value, dict) else enumerate(value)
    if isinstance(value, type | types.ModuleType):
        return ()
    # Gymnasium's environments and spaces make theirs when the public name is first read.
    public = {"_np_random": "np_random"} if isinstance(value, gymnasium.Env | gymnasium.Space) else {}
    return [(public.get(name, name), part) for name, part in getattr(value, "__dict__", {}).items()]
