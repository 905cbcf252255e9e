"""Three places to do a comparison's jobs: this process, a process for each core, or a Dask cluster."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import cloudpickle
from loky.process_executor import TerminatedWorkerError

from steepest.analysis.comparison.entries import Entry
from steepest.analysis.comparison.jobs import Job
from steepest.rollouts import cluster as dask
from steepest.rollouts.processes import exit_codes, worker_pool
from steepest.tasks.base import Task

Function: TypeAlias = Callable[[Task, Entry, Job], Any]
Group: TypeAlias = tuple[str, str]
"""The labels of a task and an entry. A group's jobs differ only in their seed."""


class Died(str):
    """Stands for the result of a job that ended its worker's process, and says how."""


class Workers(Protocol):
    def map(self, function: Function, jobs: Sequence[Job]) -> Iterator[tuple[Job, Any]]:
        """Each job with its result, as they finish."""


@contextlib.contextmanager
def open_workers(
    groups: Mapping[Group, tuple[Task, Entry]], count: int, cluster: Any, small_jobs: bool
) -> Iterator[Workers]:
    """With `small_jobs`, none suits a GPU, and local workers do not start one."""
    can_spread = count > 1 and all(dask.is_portable(*pair) for pair in groups.values())
    if not groups or (cluster is None and not can_spread):
        yield _ThisProcess(groups)
        return
    packed = {group: dask.pack(task, entry, task.identity()) for group, (task, entry) in groups.items()}
    if cluster is None:
        with contextlib.closing(_Processes(packed, count, small_jobs)) as processes:
            yield processes
    else:
        with dask.connected(cluster) as client:
            yield _Cluster(packed, client)


def next_job(waiting: Sequence[Job], own: set[Group], others: set[Group]) -> Job:
    """First what this worker has compiled already, then what no worker has, and only then another's."""
    return min(waiting, key=lambda job: (job.key[:2] not in own, job.key[:2] in others))


class _ThisProcess:
    def __init__(self, groups: Mapping[Group, tuple[Task, Entry]]) -> None:
        self._groups = groups

    def map(self, function: Function, jobs: Sequence[Job]) -> Iterator[tuple[Job, Any]]:
        for job in jobs:
            yield job, function(*self._groups[job.key[:2]], job)


class _Processes:
    """An executor for each worker, so that a crash is charged to the one job that caused it."""

    def __init__(self, packed: Mapping[Group, bytes], count: int, small_jobs: bool) -> None:
        self._packed, self._start = packed, functools.partial(worker_pool, 1, small_jobs=small_jobs)
        self._executors = [self._start() for _ in range(count)]

    def map(self, function: Function, jobs: Sequence[Job]) -> Iterator[tuple[Job, Any]]:
        waiting, idle = list(jobs), list(range(len(self._executors)))
        met: list[set[Group]] = [set() for _ in idle]
        running: dict[concurrent.futures.Future[bytes], tuple[int, Job]] = {}
        while waiting or running:
            while waiting and idle:
                worker = idle.pop(0)
                job = next_job(waiting, met[worker], set().union(*met[:worker], *met[worker + 1 :]))
                waiting.remove(job)
                met[worker].add(job.key[:2])
                running[self._executors[worker].submit(_call, function, self._packed[job.key[:2]], job)] = worker, job
            future = next(concurrent.futures.as_completed(running))
            worker, job = running.pop(future)
            idle.append(worker)
            try:
                result = cloudpickle.loads(future.result())
            except TerminatedWorkerError as error:
                result = Died(f"The run ended its worker process; exit code {exit_codes(error)}.")
                self._executors[worker].shutdown(kill_workers=True)
                self._executors[worker] = self._start()
            yield job, result

    def close(self) -> None:
        for executor in self._executors:
            executor.shutdown(kill_workers=True)


class _Cluster:
    def __init__(self, packed: Mapping[Group, bytes], client: Any) -> None:
        self._packed, self._client = packed, client

    def map(self, function: Function, jobs: Sequence[Job]) -> Iterator[tuple[Job, Any]]:
        from distributed import KilledWorker, as_completed

        client = self._client
        running = {client.submit(_call, function, self._packed[job.key[:2]], job, pure=False): job for job in jobs}
        try:
            for future in as_completed(list(running), loop=client.loop):
                try:
                    with dask.lost_scheduler_named():
                        result = cloudpickle.loads(future.result())
                except KilledWorker:
                    result = Died("The run ended every worker that the cluster tried it on.")
                future.release()
                yield running.pop(future), result
        finally:
            for future in running:
                future.release()


@functools.lru_cache(maxsize=32)
def _unpack(packed: bytes) -> tuple[Task, Entry]:
    """Kept between jobs: compiled programs are found again by the identity of the task and its functions."""
    task, entry, identity = cloudpickle.loads(packed)
    task.identity = identity.copy  # It hashes source files, which a worker may lack.
    return task, entry


def _call(function: Function, packed: bytes, job: Job) -> bytes:
    with dask.ONE_AT_A_TIME:
        result: bytes = cloudpickle.dumps(function(*_unpack(packed), job))
        return result
