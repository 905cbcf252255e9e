"""Whole rollouts inside worker processes. Slot s always lives in worker s mod W."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from steepest.core.batch import Batch, Episodes
from steepest.core.trees import Array
from steepest.policy.actors.base import Actor, Weights
from steepest.rollouts.base import Rollouts
from steepest.rollouts.host import HostRollouts
from steepest.rollouts.pieces import join_batches, join_episodes, select
from steepest.rollouts.worker import Pool, at_end
from steepest.tasks.base import Task


class ProcessRollouts(Rollouts):
    path = "processes"

    def __init__(self, task: Task, workers: int) -> None:
        self.task = task
        self._pool = Pool(min(workers, task.max_slots))
        self._open: list[Array] = []
        self._unsent = [(task, len(slots)) for slots in self._deal(task.max_slots)]

    def start(self, actor: Actor, seeds: Array, ages: Array) -> None:
        self._open = self._deal(len(seeds))
        self._call("start", [(actor, seeds[slots], ages[slots]) for slots in self._open])

    def collect(self, actor: Actor, weights: Weights, noise: Array, seeds: Array) -> tuple[Batch, list[str]]:
        results = self._call("collect", [(actor, weights, noise[:, s], seeds[:, s]) for s in self._open])
        batches, faults, successes = zip(*results, strict=True)
        self.successes = np.concatenate(successes)
        return join_batches(batches, _undeal(self._open)), [fault for own in faults for fault in own]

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
        jobs = [(actor, own, seeds[hand], purpose) for (own, _), hand in zip(pieces, hands, strict=True)]
        results = self._call("play", jobs, [options | {"noise": own} for _, own in pieces])
        return self._noted(join_episodes(results, _undeal(hands)))

    def snapshot(self) -> list[Mapping[str, Array]]:
        slots = [slot for own in self._call("snapshot", [()] * len(self._open)) for slot in own]
        return [slots[index] for index in _undeal(self._open)] if slots else []

    def restore(self, actor: Actor, slots: list[Mapping[str, Array]]) -> bool:
        self._open = self._deal(len(slots))
        self.overhead_steps += sum(len(slot["simulation.actions"]) for slot in slots)
        return all(self._call("restore", [(actor, [slots[index] for index in own]) for own in self._open]))

    def close(self) -> None:
        self._pool.close()

    def _deal(self, count: int, wrap: int | None = None) -> list[Array]:
        """The indices that each worker takes, leaving out the workers that get none."""
        owners = np.arange(count) % (wrap or count) % len(self._pool)
        return [np.flatnonzero(owners == worker) for worker in range(owners.max() + 1)]

    def _call(self, name: str, jobs: Sequence[tuple[Any, ...]], options: Sequence[Mapping[str, Any]] = ()) -> list[Any]:
        while self._unsent:  # Not before, since sending a large task waits for the worker to start.
            self._pool.send(len(self._unsent) - 1, _load, *self._unsent.pop())
        for worker, job in enumerate(jobs):
            self._pool.send(worker, _run, name, job, options[worker] if options else {})
        results = {}
        while (ready := self._pool.ready()) is not None:
            results[ready] = self._pool.receive(ready)
        return [results[worker] for worker in range(len(jobs))]


def _undeal(hands: Sequence[Array]) -> Array:
    return np.argsort(np.concatenate(hands))


_local: list[HostRollouts] = []


def _load(task: Task, slots: int) -> None:
    _local[:] = [at_end.enter_context(HostRollouts(task, threads=1, max_slots=slots))]


def _run(name: str, arguments: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
    result = getattr(_local[0], name)(*arguments, **options)
    return (*result, _local[0].successes) if name == "collect" else result
