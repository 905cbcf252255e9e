"""The process-wide settings under which Steepest runs JAX."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def use_one_xla_thread() -> None:
    """Takes effect if JAX has not yet computed anything, and the host has not chosen otherwise.

    Our networks are small: more threads cost more than they save, take cores from the simulator, and make
    the last bits of a result depend on the machine's size.
    """
    os.environ.setdefault("PJRT_NPROC", "1")


@contextlib.contextmanager
def jax_scope() -> Iterator[None]:
    """Allow float64 for plant states and statistics, in this thread only. Networks stay float32."""
    use_one_xla_thread()
    import jax

    _enable_compilation_cache()
    with jax.enable_x64(True):
        yield


@functools.cache
def _enable_compilation_cache() -> None:
    """Keep compiled programs between processes, unless the host has made its own arrangements."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "steepest" / "jax"
        with contextlib.suppress(OSError):  # A read-only home only costs compilation time.
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
    # Ours are small programs, which JAX by default would not store.
    setting = "jax_persistent_cache_min_compile_time_secs"
    if jax.config.values[setting] == 1.0 and setting.upper() not in os.environ:
        jax.config.update(setting, 0.0)
