"""Switching off the profiler that MuJoCo's Python bindings install.

It reads the clock some thirty times in each evaluation of the dynamics, which is a fifth to a half of a small
model's step. It only fills `MjData.timer`, so every other result is the same without it.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """Does nothing unless MuJoCo is loaded, and leaves alone a timer that the host has set."""
    mujoco = sys.modules.get("mujoco")
    callback = _callback(mujoco._structs.__file__) if mujoco and mujoco.get_mjcb_time() is None else None
    if callback is None or callback.value is None:
        yield
        return
    default, callback.value = callback.value, None
    try:
        yield
    finally:
        callback.value = callback.value or default


@functools.cache
def _callback(extension: str) -> ctypes.c_void_p | None:
    """The C library's `mjcb_time`. The bindings' own setter takes None to mean their default timer."""
    try:
        return ctypes.c_void_p.in_dll(ctypes.CDLL(extension), "mjcb_time")
    except ValueError:  # Windows does not search the libraries that an extension links.
        return None
