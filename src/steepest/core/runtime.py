"""The process-wide settings under which Steepest runs JAX."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from steepest.core.errors import whole_number

MAX_WORKERS = 1024

# Without these, XLA picks kernels by timing them and adds in any order, so a seed's last bits would vary.
_REPEATABLE_ON_GPU = {"xla_gpu_autotune_level": 0, "xla_gpu_deterministic_ops": True}
_FAST_ON_CPU = {"xla_cpu_prefer_vector_width": 512}  # XLA otherwise uses half of an AVX-512 register.

_first_job_decides = False


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores_for(workers: int | None) -> int:
    return available_cores() if workers is None else whole_number("workers", workers, most=MAX_WORKERS)


def one_blas_thread() -> contextlib.AbstractContextManager[Any]:
    """BLAS threads would only fight the simulator's for the cores, and change last bits with their number."""
    import threadpoolctl

    limit: contextlib.AbstractContextManager[Any] = threadpoolctl.threadpool_limits(1, "blas")
    return limit


def use_one_xla_thread() -> None:
    """Takes effect if JAX has not yet computed anything, and the host has not chosen otherwise.

    Our networks are small: more threads cost more than they save, take cores from the simulator, and make
    the last bits of a result depend on the machine's size.
    """
    os.environ.setdefault("PJRT_NPROC", "1")


def let_first_job_decide() -> None:
    """Declare that this process is Steepest's own, and that no large job will follow a small one in it."""
    global _first_job_decides
    _first_job_decides = True


def forgo_gpu(runs_users_jax: bool) -> None:
    """Spare a small job the start of a GPU. JAX cannot undo this, so a host program's process is left alone.

    So is one where the user's code has imported JAX, perhaps for a simulator on the GPU, unless `runs_users_jax`
    says that Steepest is what runs that code.
    """
    jax = sys.modules.get("jax")
    if not _first_job_decides or "JAX_PLATFORMS" in os.environ:
        return
    if jax is None:
        os.environ["JAX_PLATFORMS"] = "cpu"
    elif runs_users_jax and not any(map(jax.config.values.get, ("jax_platforms", "jax_default_device"))):
        jax.config.update("jax_platforms", "cpu")


def has_gpu() -> bool:
    """Whether a large job would run on a GPU. Asking starts it."""
    jax = _jax()
    device = jax.config.jax_default_device or jax.default_backend()
    return str(getattr(device, "platform", device)) == "gpu"


@contextlib.contextmanager
def jax_scope(large: bool = False) -> Iterator[None]:
    """Settings for this thread only. Plant states and statistics may be float64; networks stay float32.

    A `large` job runs on JAX's default device and any other on the CPU, unless the host has chosen a device.
    """
    jax = _jax()
    config = jax.config
    with contextlib.ExitStack() as settings:
        settings.enter_context(jax.enable_x64(True))
        if not large and config.jax_default_device is None and "cpu" in (config.jax_platforms or "cpu"):
            settings.enter_context(jax.default_device("cpu"))
        elif config.jax_default_matmul_precision is None:
            # A GPU would round a product's factors to 10 bits, and train another policy than the one delivered.
            settings.enter_context(jax.default_matmul_precision("highest"))
        yield


def jit(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`jax.jit` for an outermost program, called in a `jax_scope`, that gives the same bits each time."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.cache
        def program(on_gpu: bool) -> Any:
            chosen = os.environ.get("XLA_FLAGS", "")
            wanted: dict[str, Any] = _REPEATABLE_ON_GPU if on_gpu else _FAST_ON_CPU
            flags = {name: value for name, value in wanted.items() if name not in chosen}
            return _jax().jit(function, compiler_options=flags or None, **options)

        return functools.wraps(function)(lambda *arguments: program(has_gpu())(*arguments))

    return decorate


@functools.cache
def _jax() -> Any:
    use_one_xla_thread()
    # JAX would take three quarters of the GPU's memory, which other runs and the host may need.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    _enable_compilation_cache(jax)
    return jax


def _enable_compilation_cache(jax: Any) -> None:
    """Keep compiled programs between processes, unless the host has made its own arrangements."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "steepest" / "jax"
        with contextlib.suppress(OSError):  # A read-only home only costs compilation time.
            folder.mkdir(parents=True, exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(folder))
    # Ours are small programs, which JAX by default would not store.
    setting = "jax_persistent_cache_min_compile_time_secs"
    if jax.config.values[setting] == 1.0 and setting.upper() not in os.environ:
        jax.config.update(setting, 0.0)
