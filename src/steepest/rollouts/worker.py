"""A single-threaded worker process, which leaves signals to its parent and never outlives it."""

import _thread
import atexit
import contextlib
import faulthandler
import multiprocessing.connection
import multiprocessing.util
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle
from loky.backend import get_context
from loky.backend.utils import kill_process_tree

from steepest.core.runtime import let_first_job_decide
from steepest.tasks.gym import copying, global_random

_SINGLE_THREADED = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_GRACE_SECONDS = 5, 1  # To close its environments: for an idle worker, and for one that may have hung.

# A worker cannot watch for itself while C code holds its GIL. This reads "+pid" and "-pid" until the parent is gone.
_GUARDIAN = f"""
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
pids = set()
for line in iter(sys.stdin.readline, ""):
    if line == "\\n":
        break
    (pids.add if line[0] == "+" else pids.discard)(int(line[1:]))
time.sleep({_GRACE_SECONDS[1]} * bool(pids))
for pid in pids:
    try:
        os.kill(pid, 9)
    except OSError:
        pass
"""


class WorkerExited(RuntimeError):
    """The user's code ended a worker process."""

    def __init__(self, code: int) -> None:
        super().__init__(f"The environment ended its worker process; exit code {code}.")
        self.code = code


class _RemoteTraceback(Exception):
    pass


class Pool:
    """Each worker makes the calls that it is sent, in order. With `small_jobs`, none need start a GPU."""

    def __init__(self, count: int, small_jobs: bool = False) -> None:
        self._small_jobs = small_jobs
        with _signals_ignored():
            self._guardian = subprocess.Popen([sys.executable, "-ISc", _GUARDIAN], stdin=subprocess.PIPE, bufsize=0)
        self._workers: list[_Worker] = []
        # Also at exit, before multiprocessing waits for its children.
        self.close = multiprocessing.util.Finalize(self, _stop, (self._workers, self._guardian), exitpriority=0)
        self._workers += (_Worker(small_jobs, self._guardian) for _ in range(count))

    def __len__(self) -> int:
        return len(self._workers)

    def send(self, index: int, function: Callable[..., Any], *arguments: Any) -> None:
        worker = self._workers[index]
        worker.owed += 1
        with contextlib.suppress(OSError):  # If it is dead, `receive` says how.
            worker.connection.send_bytes(copying.dumps((function, arguments)))

    def ready(self, seconds: float | None = None) -> int | None:
        """Wait for a worker that has a result, or has died. None if no result is owed, or none comes in time."""
        busy = {index: worker for index, worker in enumerate(self._workers) if worker.owed}
        ends = {end: index for index, worker in busy.items() for end in (worker.connection, worker.process.sentinel)}
        return next((ends[end] for end in multiprocessing.connection.wait(list(ends), seconds)), None) if ends else None

    def receive(self, index: int) -> Any:
        worker = self._workers[index]
        try:
            if not worker.connection.poll():
                raise EOFError
            result, error, trace = cloudpickle.loads(worker.connection.recv_bytes())
        except (EOFError, OSError):
            worker.process.join()
            raise WorkerExited(worker.process.exitcode) from None
        worker.owed -= 1
        if error:
            raise error from _RemoteTraceback(f"\n{trace}")
        return result

    def replace(self, index: int) -> None:
        self._workers[index].end(0)
        self._workers[index] = _Worker(self._small_jobs, self._guardian)


class _Worker:
    def __init__(self, small_jobs: bool, guardian: Any) -> None:
        context, self._guardian, self.owed = get_context("loky"), guardian, 0
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, small_jobs), env=_SINGLE_THREADED)
        with _signals_ignored(), theirs:
            self.process.start()
        guardian.stdin.write(b"+%d\n" % self.process.pid)

    def end(self, seconds: float) -> None:
        self.connection.close()
        self.process.join(max(seconds, 0))
        if self.process.is_alive():
            kill_process_tree(self.process)
        with contextlib.suppress(OSError):
            self._guardian.stdin.write(b"-%d\n" % self.process.pid)


def _stop(workers: Sequence[_Worker], guardian: Any) -> None:
    began = time.monotonic()
    for worker in workers:
        worker.connection.close()
    try:
        for worker in workers:
            worker.end(began + _GRACE_SECONDS[worker.owed > 0] - time.monotonic())
    finally:
        guardian.communicate(b"\n")  # A process forked since would hold the pipe open.


@contextlib.contextmanager
def _signals_ignored() -> Iterator[None]:
    """Processes started meanwhile inherit this, which covers the time before they reach `_serve`."""
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {number: handler for number in _SIGNALS if is_main and (handler := signal.getsignal(number)) is not None}
    for number in handlers:
        signal.signal(number, signal.SIG_IGN)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


at_end = contextlib.ExitStack()
"""What a worker closes when its parent hangs up."""


def _serve(connection: Any, small_jobs: bool) -> None:
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    busy, hung_up = threading.Event(), threading.Event()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                calls.put(connection.recv_bytes())
        hung_up.set()
        calls.put(b"")
        _thread.interrupt_main(signal.SIGTERM)

    def unwind(*_: object) -> None:
        if hung_up.is_set() and busy.is_set():
            busy.clear()
            raise KeyboardInterrupt

    for number in _SIGNALS:  # Not ignored, since a simulator's own processes would inherit that.
        signal.signal(number, unwind)
    if small_jobs:
        let_first_job_decide()
    os.dup2(2, 1)  # What an environment prints must not end up in the parent's JSON.
    faulthandler.enable()
    threading.Thread(target=listen, daemon=True).start()
    with at_end, global_random.owning_process(), contextlib.suppress(KeyboardInterrupt, OSError):
        while (call := calls.get()) and not hung_up.is_set():
            busy.set()
            answer = _answer(call)
            busy.clear()
            connection.send_bytes(answer)
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)  # The parent is waiting, and tearing the interpreter down would take a tenth of a second.


def _answer(call: bytes) -> bytes:
    try:
        function, arguments = cloudpickle.loads(call)
        return copying.dumps((function(*arguments), None, ""))
    except Exception as error:
        trace = traceback.format_exc()
        try:
            cloudpickle.loads(answer := copying.dumps((None, error, trace)))
        except Exception:  # It could not be rebuilt in the parent.
            return copying.dumps((None, RuntimeError(traceback.format_exception_only(error)[0].strip()), trace))
        return answer
