"""Whole rollouts inside worker processes. Slot s always lives in worker s mod W."""

import concurrent.futures
import contextlib
import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import loky
import numpy as np

from steepest.core.batch import Batch, Episodes
from steepest.core.runtime import let_first_job_decide
from steepest.core.trees import Array
from steepest.policy.actors.base import Actor, Weights
from steepest.rollouts.base import Rollouts
from steepest.rollouts.host import HostRollouts
from steepest.rollouts.pieces import join_batches, join_episodes, select
from steepest.tasks.base import Task
from steepest.tasks.gym import copying

SINGLE_THREADED = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class WorkerExited(RuntimeError):
    """The user's code ended a worker process."""


class ProcessRollouts(Rollouts):
    path = "processes"

    def __init__(self, task: Task, workers: int) -> None:
        self.task = task
        workers = min(workers, task.max_slots)
        # One executor each, because a slot's environment must stay in one process.
        self._executors = [worker_pool(1) for _ in range(workers)]
        self._open: list[Array] = []
        pickled = copying.dumps(task)
        with _ctrl_c_ignored():
            self._pending = [
                executor.submit(_load, pickled, len(slots))
                for executor, slots in zip(self._executors, self._deal(task.max_slots), strict=True)
            ]

    def start(self, actor: Actor, seeds: Array, ages: Array) -> None:
        self._open = self._deal(len(seeds))
        self._call("start", [(actor, seeds[slots], ages[slots]) for slots in self._open])

    def collect(self, actor: Actor, weights: Weights, noise: Array, seeds: Array) -> tuple[Batch, list[str]]:
        results = self._call("collect", [(actor, weights, noise[:, s], seeds[:, s]) for s in self._open])
        batch = join_batches([batch for batch, _ in results], _undeal(self._open))
        return batch, [fault for _, faults in results for fault in faults]

    def play(
        self,
        actor: Actor,
        weights: Weights,
        seeds: Array,
        purpose: Hashable,
        *,
        noise: Array | None = None,
        **options: Any,
    ) -> Episodes:
        hands = self._deal(len(seeds), wrap=self.task.max_slots)
        pieces = [select(weights, noise, hand) for hand in hands]
        pool = (purpose, min(len(seeds), self.task.max_slots))  # The same environments as one process would use.
        jobs = [(actor, own, seeds[hand], pool) for (own, _), hand in zip(pieces, hands, strict=True)]
        results = self._call("play", jobs, [options | {"noise": own} for _, own in pieces])
        return join_episodes(results, _undeal(hands))

    def snapshot(self) -> list[Mapping[str, Array]]:
        slots = [slot for own in self._call("snapshot", [()] * len(self._open)) for slot in own]
        return [slots[index] for index in _undeal(self._open)] if slots else []

    def restore(self, actor: Actor, slots: list[Mapping[str, Array]]) -> bool:
        self._open = self._deal(len(slots))
        self.overhead_steps += sum(len(slot["simulation.actions"]) for slot in slots)
        return all(self._call("restore", [(actor, [slots[index] for index in own]) for own in self._open]))

    def close(self) -> None:
        if not self._pending:  # Idle workers can close their environments first.
            with contextlib.suppress(loky.BrokenProcessPool):
                concurrent.futures.wait(
                    [e.submit(_run, "close", copying.dumps(((), {}))) for e in self._executors], timeout=5
                )
        for executor in self._executors:
            executor.shutdown(kill_workers=True)

    def _deal(self, count: int, wrap: int | None = None) -> list[Array]:
        """The indices that each worker takes, leaving out the workers that get none."""
        owners = np.arange(count) % (wrap or count) % len(self._executors)
        return [np.flatnonzero(owners == worker) for worker in range(owners.max() + 1)]

    def _call(self, name: str, jobs: Sequence[tuple[Any, ...]], options: Sequence[Mapping[str, Any]] = ()) -> list[Any]:
        try:
            futures = [
                self._executors[worker].submit(_run, name, copying.dumps((job, options[worker] if options else {})))
                for worker, job in enumerate(jobs)
            ]
            self._pending += futures
            for future in concurrent.futures.as_completed(self._pending):
                future.result()
        except loky.process_executor.TerminatedWorkerError as error:
            raise WorkerExited(f"The environment ended its worker process; exit code {exit_codes(error)}.") from None
        self._pending = []
        return [future.result() for future in futures]


def exit_codes(error: Exception) -> str:
    """From the message of loky's TerminatedWorkerError, which alone has them."""
    return str(error).partition("The exit codes of the workers are")[2].strip().partition("\n")[0]


def worker_pool(count: int, small_jobs: bool = False) -> Any:
    """Single-threaded workers that leave Ctrl-C to their parent and never outlive it.

    With `small_jobs` they will never be given one that suits a GPU, and so need not start it.
    """
    return loky.ProcessPoolExecutor(count, initializer=_serve, initargs=(os.getpid(), small_jobs), env=SINGLE_THREADED)


@contextlib.contextmanager
def _ctrl_c_ignored() -> Iterator[None]:
    """Processes started meanwhile inherit this, which covers the time before they reach `_serve`."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _undeal(hands: Sequence[Array]) -> Array:
    return np.argsort(np.concatenate(hands))


def _serve(parent: int, small_jobs: bool) -> None:
    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    if small_jobs:
        let_first_job_decide()
    # loky would take growth for a leak and restart the worker, losing its environments and compiled programs.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # What an environment prints must not end up in the parent's JSON.
    threading.Thread(target=watch, daemon=True).start()


_local: list[HostRollouts] = []


def _load(pickled_task: bytes, slots: int) -> None:
    _local[:] = [HostRollouts(cloudpickle.loads(pickled_task), threads=1, max_slots=slots)]


def _run(name: str, pickled: bytes) -> Any:
    arguments, options = cloudpickle.loads(pickled)
    try:
        return getattr(_local[0], name)(*arguments, **options)
    except SystemExit as error:
        raise WorkerExited(f"The environment ended its worker process; exit code {error.code}.") from error
    except Exception as error:
        try:
            cloudpickle.loads(cloudpickle.dumps(error))
        except Exception:  # It would break the pool on its way to the parent, and its traceback would be lost.
            raise RuntimeError(traceback.format_exception_only(error)[0].strip()) from error
        raise
