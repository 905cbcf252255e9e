"""Whole episodes on the workers of a Dask cluster, which share nothing with this machine but a connection."""

import contextlib
import functools
import threading
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NoReturn

import cloudpickle
import numpy as np

from steepest.core.batch import Episodes
from steepest.core.errors import SteepestError, import_extra
from steepest.core.runtime import one_blas_thread
from steepest.core.trees import Array
from steepest.policy.actors.base import Actor, Weights
from steepest.rollouts.base import Rollouts
from steepest.rollouts.choice import open_rollouts
from steepest.rollouts.pieces import join_episodes, select
from steepest.tasks.base import Task
from steepest.tasks.gym import copying, global_random
from steepest.tasks.plant.task import Plant

CONNECT_SECONDS = 15

ONE_AT_A_TIME = threading.Lock()
"""Held while a worker simulates. Its threads would share environments and NumPy's global generator."""


class ClusterRollouts(Rollouts):
    """Scores populations. Nothing lives on a worker between calls, so Dask can redo a lost piece anywhere."""

    path = "cluster"

    def __init__(self, task: Task, actor: Actor, cluster: Any) -> None:
        self.task, self._given, self._actor = task.fastest(), task, actor
        packed = pack(task, actor)
        self.overhead_steps, self.task.overhead_steps = self.task.overhead_steps, 0
        self._exits = contextlib.ExitStack()
        self._client = self._exits.enter_context(connected(cluster))
        # Sent once. Unlike scattered data, a task's result is made again if its worker dies.
        self._packed = self._client.submit(bytes, packed, pure=False)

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
        if actor != self._actor:
            self._actor, self._packed = actor, self._client.submit(bytes, pack(self._given, actor), pure=False)
        # A compiled program's last bits depend on its batch, so that is never cut.
        workers = sorted(self._client.nthreads())[: 1 if isinstance(self.task, Plant) else len(seeds)] or [None]
        futures = []
        for worker, piece in zip(workers, np.array_split(np.arange(len(seeds)), len(workers)), strict=True):
            own_weights, own_noise = select(weights, noise, piece)
            call = cloudpickle.dumps(((own_weights, seeds[piece], purpose), options | {"noise": own_noise}))
            # Left to itself, Dask would put every piece on the worker that already holds the task.
            place = {"workers": worker, "allow_other_workers": True} if worker else {}
            futures.append(self._client.submit(_play, self._packed, call, pure=False, **place))
        with lost_scheduler_named():
            return join_episodes([future.result() for future in futures])

    def snapshot(self) -> list[Mapping[str, Array]]:
        return []

    def start(self, *arguments: Any, **options: Any) -> NoReturn:
        raise SteepestError("A cluster plays whole episodes only, as a parameter search needs.")

    collect = restore = start

    def close(self) -> None:
        self._packed.release()
        self._exits.close()


def is_portable(task: Task, *others: Any) -> bool:
    return task.copyable and copying.can_pickle((task, others))


def pack(task: Task, *others: Any) -> bytes:
    if not task.repeatable:
        raise SteepestError(
            f"A seed does not decide the episodes of {task.label}, so a cluster's workers would replay each other's. "
            "Let reset(seed=...) set all of its state, or run it without a cluster."
        )
    if not is_portable(task, *others):
        raise SteepestError(
            f"{task.label}, or its policy, cannot be copied to a cluster's workers. "
            "Pass a function that makes an environment with a simulator of its own, or run it without a cluster."
        )
    return copying.dumps((task, *others))


@contextlib.contextmanager
def connected(cluster: Any) -> Iterator[Any]:
    """A client for a scheduler's address or a cluster object. The user's own client is left open."""
    distributed = import_extra("distributed", "A cluster", "cluster")
    if isinstance(cluster, distributed.Client):
        yield cluster
        return
    address = getattr(cluster, "scheduler_address", cluster)
    if not isinstance(address, str) or not address.strip():
        raise SteepestError(f"A cluster is a Dask scheduler's address, such as tcp://host:8786, not {cluster!r}.")
    try:
        client = distributed.Client(cluster, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise SteepestError(f"Cannot reach a Dask scheduler at {address}: {error}") from error
    with contextlib.closing(client):
        yield client


@contextlib.contextmanager
def lost_scheduler_named() -> Iterator[None]:
    from distributed.client import FutureCancelledError

    try:
        yield
    except FutureCancelledError as error:
        raise SteepestError(f"The cluster's scheduler dropped the work ({error.reason}).") from error


@functools.lru_cache(maxsize=2)
def _local_rollouts(packed: bytes) -> tuple[Rollouts, Actor]:
    task, actor = cloudpickle.loads(packed)
    return open_rollouts(task, actor, workers=1, steps=0), actor


def _play(packed: bytes, call: bytes) -> Episodes:
    with ONE_AT_A_TIME, global_random.owning_process(), one_blas_thread():
        arguments, options = cloudpickle.loads(call)
        rollouts, actor = _local_rollouts(packed)
        return rollouts.play(actor, *arguments, **options)
