"""How Steepest runs JAX in a process that it shares with a host program."""

import contextlib
import contextvars
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from steepest.core.errors import whole_number
from steepest.core.program_cache import ProgramCache

Function: TypeAlias = Callable[..., Any]

MAX_WORKERS = 1024
MAX_PROGRAMS = 32  # Each holds megabytes and hundreds of memory maps, of which Linux allows a process 65,530.

# Without these, XLA picks kernels by timing them and adds in any order, so a seed's last bits would vary.
_REPEATABLE_ON_GPU = {"xla_gpu_autotune_level": 0, "xla_gpu_deterministic_ops": True}
_FAST_ON_CPU = {"xla_cpu_prefer_vector_width": 512}  # XLA otherwise uses half of an AVX-512 register.

_first_job_decides = False


class _Scope(NamedTuple):
    host_x64: bool
    views: dict[Any, Any]


_scope: contextvars.ContextVar[_Scope | None] = contextvars.ContextVar("scope", default=None)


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
    """For the user's JAX code too, in a process that is Steepest's own and in which JAX has computed nothing."""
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
def jax_scope(on_gpu: bool = False) -> Iterator[None]:
    """Settings for this thread only. Plant states and statistics may be float64; networks stay float32.

    A job runs on JAX's default device with `on_gpu`, and otherwise on the CPU, unless the host has chosen a device.
    """
    jax = _jax()
    config = jax.config
    with contextlib.ExitStack() as settings:
        settings.callback(_scope.reset, _scope.set(_Scope(_host_x64(), {})))
        settings.enter_context(jax.enable_x64(True))
        if config.jax_persistent_cache_min_compile_time_secs == 1.0:  # JAX's default would store none of ours.
            settings.enter_context(jax._src.config.persistent_cache_min_compile_time_secs(0.0))
        on_cpu = not on_gpu or jax.default_backend() == "cpu"
        if on_cpu and config.jax_default_device is None and "cpu" in (config.jax_platforms or "cpu"):
            settings.enter_context(jax.default_device(_own_cpu()))
        elif config.jax_default_matmul_precision is None:
            # A GPU would round a product's factors to 10 bits, and train another policy than the one delivered.
            settings.enter_context(jax.default_matmul_precision("highest"))
        yield


def _host_x64() -> bool:
    scope = _scope.get()
    return scope.host_x64 if scope else bool(_jax().config.jax_enable_x64)


class Precision(NamedTuple):
    """How the user's functions are called, in a `jax_scope`: on float64, or as the host program would call them."""

    wide: bool
    x64: bool

    @classmethod
    def of_host(cls) -> "Precision":
        return cls(wide=False, x64=_host_x64())

    def call(self, function: Function, *arguments: Any) -> Any:
        if self.x64:
            return function(*arguments)
        jax = _jax()

        def narrow(leaf: Any) -> Any:
            is_wide = isinstance(leaf, jax.Array) and str(leaf.dtype) in ("float64", "int64", "uint64")
            return leaf.astype(f"{leaf.dtype.kind}4") if is_wide else leaf

        arguments = jax.tree.map(narrow, arguments)
        with jax.enable_x64(False):
            return function(*arguments)


WIDE = Precision(wide=True, x64=True)


class _Program:
    """A function compiled for one set of static arguments. JAX frees the code when this object goes.

    They are bound here, since JAX's caches would keep its own static arguments, and the user's data with them.
    """

    def __init__(self, function: Function, static: dict[int, Any], on_gpu: bool, options: dict[str, Any]) -> None:
        traces: list[None] = []  # One for each set of shapes, which is compiled apart.

        @functools.wraps(function)
        def traced(*arguments: Any) -> Any:
            traces.append(None)
            with _lock:
                while sum(len(program.traces) for program in _programs.values()) > MAX_PROGRAMS:
                    del _programs[next(iter(_programs))]
            return function(*(static.get(at, value) for at, value in enumerate(arguments)))

        wanted: dict[str, Any] = _REPEATABLE_ON_GPU if on_gpu else _FAST_ON_CPU
        flags = {name: value for name, value in wanted.items() if name not in os.environ.get("XLA_FLAGS", "")}
        self.traces, self.run = traces, _jax().jit(traced, **{"compiler_options": flags or None} | options)


_programs: dict[Any, _Program] = {}  # The least recently used come first.
_lock = threading.RLock()


def jit(static_argnums: int | tuple[int, ...] = (), **options: Any) -> Callable[[Function], Function]:
    """`jax.jit` for an outermost program, called in a `jax_scope`, that gives the same bits each time.

    Equal static arguments share a program. Only the `MAX_PROGRAMS` most recently used stay in memory.
    """
    positions = (static_argnums,) if isinstance(static_argnums, int) else static_argnums

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def run(*arguments: Any) -> Any:
            on_gpu, static = has_gpu(), {at: arguments[at] for at in positions}
            key = (function, on_gpu, *static.values())
            with _lock:
                program = _programs.pop(key, None) or _Program(function, static, on_gpu, options)
                _programs[key] = program
            return program.run(*(None if at in static else value for at, value in enumerate(arguments)))

        return run

    return decorate


@functools.cache
def _jax() -> Any:
    # JAX would take three quarters of the GPU's memory, which other runs and the host may need.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    _keep_constants_apart(jax)
    _keep_programs_apart(jax)
    return jax


@functools.cache
def _own_cpu() -> Any:
    """A CPU device with one thread, apart from the host's, whose threads JAX fixes at its first computation.

    Our networks are small: more threads cost more than they save, take cores from the simulator, and make the last
    bits of a result depend on the machine's size. Two can also deadlock in batched linear algebra, such as MJX's.
    """
    with _lock, contextlib.ExitStack() as afterwards:
        if "PJRT_NPROC" not in os.environ:
            use_one_xla_thread()
            afterwards.callback(os.environ.pop, "PJRT_NPROC")
        return _jax()._src.xla_bridge.make_cpu_client().devices()[0]


def _keep_constants_apart(jax: Any) -> None:
    """JAX remembers what it made of a NumPy array by the array's identity, whichever precision is in force.

    So a table that the host's float32 code and our float64 code both use would reach one of them in the other's
    type. In a `jax_scope`, JAX is shown a view of each array instead. Outside one, nothing changes.
    """
    import numpy as np

    dtypes, convert = jax._src.dtypes, jax._src.dtypes.canonicalize_value

    def canonicalize_value(value: Any) -> Any:
        if type(value) is np.ndarray and (scope := _scope.get()):
            value, _ = scope.views.setdefault((id(value), jax.config.jax_enable_x64), (value.view(), value))
        return convert(value)

    dtypes.canonicalize_value = canonicalize_value


def _keep_programs_apart(jax: Any) -> None:
    """What is compiled in a `jax_scope` goes to our cache on disk, unless the host has named a cache for JAX."""
    ours = ProgramCache(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "steepest" / "jax")
    caches, hosts = jax._src.compilation_cache, jax._src.compilation_cache._get_cache

    def get_cache(backend: Any) -> Any:
        return ours if _scope.get() and jax.config.jax_compilation_cache_dir is None else hosts(backend)

    caches._get_cache = get_cache
