"""Faithful copies of a live environment, for other slots and other processes."""

import functools
import io
import marshal
import pickle
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle
import gymnasium
from gymnasium.utils import EzPickle


def copier(env: gymnasium.Env[Any, Any]) -> Callable[[], gymnasium.Env[Any, Any]] | None:
    """A function that makes copies of `env` as it is now, or None if it cannot be copied."""
    buffer = io.BytesIO()
    try:
        pickler = _Pickler(buffer)
        pickler.dump(env)
        make = functools.partial(_unpickle, buffer.getvalue(), pickler.classes)
        weakref.finalize(make, make().close)  # Closed late, since it may share a resource with `env`.
    except Exception:  # Sockets, locks and foreign handles each refuse in their own way.
        return None
    return make


def dumps(value: Any) -> bytes:
    """For another process."""
    buffer = io.BytesIO()
    _KeepingFileNames(buffer).dump(value)
    return buffer.getvalue()


def can_pickle(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True


class _KeepingFileNames(cloudpickle.Pickler):  # type: ignore[misc]
    """Plain cloudpickle drops the names of source files, which tracebacks need."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class _Pickler(_KeepingFileNames):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.classes: dict[int, type] = {}

    def persistent_id(self, value: Any) -> int | None:
        """Classes stay outside: unpickling one from a script would overwrite the original's attributes."""
        if not isinstance(value, type):
            return None
        self.classes[id(value)] = value
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        """EzPickle rebuilds an object from its constructor's arguments, and so loses every later change."""
        if not isinstance(value, EzPickle):
            return super().reducer_override(value)
        attributes = {name: part for name, part in vars(value).items() if can_pickle(part)}
        construct = functools.partial(type(value), *value._ezpickle_args, **value._ezpickle_kwargs)
        return construct, (), attributes, None, None, _overlay


def _unpickle(pickled: bytes, classes: dict[int, type]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: int) -> type:
            return classes[key]

    return Unpickler(io.BytesIO(pickled)).load()


def _overlay(value: Any, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)
