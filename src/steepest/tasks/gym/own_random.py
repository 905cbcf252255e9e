"""The generators that an environment keeps for itself, which its `reset` may not seed."""

import contextlib
import itertools
import random
import types
from typing import Any, TypeAlias

import gymnasium
import numpy as np

Path: TypeAlias = tuple[Any, ...]
"""The attributes and keys that lead to a generator from the environment."""

_DEPTH, _BREADTH, _MOST = 6, 256, 20_000  # Of the search, which must not wander through a data set.
_GLOBAL = (id(vars(np.random.mtrand)["_rand"]), id(vars(random)["_inst"]))


def find(env: Any) -> dict[Path, Any]:
    found, seen = {}, set(_GLOBAL)
    waiting: list[tuple[Path, Any]] = [((), env)]
    for path, value in itertools.islice(waiting, _MOST):
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, np.random.Generator | np.random.RandomState) or type(value) is random.Random:
            found[path] = value
        elif len(path) - path.count("env") < _DEPTH:
            waiting += [((*path, key), part) for key, part in itertools.islice(_parts(value), _BREADTH)]
    return found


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


def _parts(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        return value.items() if isinstance(value, dict) else enumerate(value)
    if isinstance(value, type | types.ModuleType):
        return ()
    # Gymnasium's environments and spaces make theirs when the public name is first read.
    public = {"_np_random": "np_random"} if isinstance(value, gymnasium.Env | gymnasium.Space) else {}
    return [(public.get(name, name), part) for name, part in getattr(value, "__dict__", {}).items()]
