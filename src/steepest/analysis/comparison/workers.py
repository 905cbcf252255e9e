"""Three places to do a comparison's jobs: this process, a process for each core, or a Dask cluster."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import cloudpickle

from steepest.analysis.comparison.entries import Entry
from steepest.analysis.comparison.jobs import Job
from steepest.rollouts import cluster as dask
from steepest.rollouts.worker import Pool, WorkerExited
from steepest.tasks.base import Task
from steepest.tasks.gym import global_random

Function: TypeAlias = Callable[[Task, Entry, Job], Any]
Group: TypeAlias = tuple[str, str]
"""The labels of a task and an entry. A group's jobs differ only in their seed."""
Results: TypeAlias = Iterator[tuple[Job, Any]]
Workers: TypeAlias = Callable[[Function, Sequence[Job]], Results]
"""Gives each job with its result, as they finish."""


class Died(str):
    """Stands for the result of a job that ended its worker's process, and says how."""


@contextlib.contextmanager
def open_workers(
    groups: Mapping[Group, tuple[Task, Entry]], count: int, cluster: Any, small_jobs: bool, are_stored: bool
) -> Iterator[Workers]:
    """With `small_jobs`, none suits a GPU, and local workers do not start one. Only stored runs need an identity."""
    can_spread = count > 1 and all(dask.is_portable(*pair) for pair in groups.values())
    if not groups or (cluster is None and not can_spread):
        yield lambda function, jobs: ((job, function(*groups[job.key[:2]], job)) for job in jobs)
        return
    packed = {
        group: dask.pack(task, entry, task.identity() if are_stored else {}) for group, (task, entry) in groups.items()
    }
    if cluster is None:
        with contextlib.closing(Pool(count, small_jobs)) as pool:
            yield functools.partial(_in_processes, packed, pool)
    else:
        with dask.connected(cluster) as client:
            yield functools.partial(_on_cluster, packed, client)


def next_job(waiting: Sequence[Job], own: set[Group], others: set[Group]) -> Job:
    """First what this worker has compiled already, then what no worker has, and only then another's."""
    return min(waiting, key=lambda job: (job.key[:2] not in own, job.key[:2] in others))


def _in_processes(packed: Mapping[Group, bytes], pool: Pool, function: Function, jobs: Sequence[Job]) -> Results:
    """A worker has one job at a time, so that a crash is charged to the job that caused it."""
    waiting, idle = list(jobs), list(range(len(pool)))
    met: list[set[Group]] = [set() for _ in idle]
    running: dict[int, Job] = {}
    while waiting or running:
        while waiting and idle:
            worker = idle.pop(0)
            job = next_job(waiting, met[worker], set().union(*met[:worker], *met[worker + 1 :]))
            waiting.remove(job)
            met[worker].add(job.key[:2])
            running[worker] = job
            pool.send(worker, _call, function, packed[job.key[:2]], job)
        done = pool.ready()
        assert done is not None
        idle.append(done)
        try:
            result = cloudpickle.loads(pool.receive(done))
        except WorkerExited as error:
            result = Died(f"The run ended its worker process; exit code {error.code}.")
            pool.replace(done)
        yield running.pop(done), result


def _on_cluster(packed: Mapping[Group, bytes], client: Any, function: Function, jobs: Sequence[Job]) -> Results:
    from distributed import KilledWorker, as_completed

    running = {client.submit(_call, function, packed[job.key[:2]], job, pure=False): job for job in jobs}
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
    with dask.ONE_AT_A_TIME, global_random.owning_process():
        result: bytes = cloudpickle.dumps(function(*_unpack(packed), job))
        return result
