"""Rollouts that act in NumPy: MuJoCo on its threads, linear systems, and environments in this process."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from steepest import trees
from steepest.batch import OVERFLOW, Batch, Episodes
from steepest.policy.network import Actor, Weights
from steepest.rollouts.base import Rollouts, describe_fault
from steepest.rollouts.pieces import episode_moments, join_episodes, select
from steepest.tasks.base import Simulations, Step, Task
from steepest.trees import Array

_MAX_POOLS = 8


class HostRollouts(Rollouts):
    def __init__(self, task: Task, threads: int, max_slots: int | None = None) -> None:
        self.task, self.path = task, task.path
        self._threads, self._max_slots = threads, max_slots or task.max_slots
        self._pools: dict[Hashable, Simulations] = {}
        self._open: Simulations | None = None
        self._slots: dict[str, Array] = {}
        self._lent: list[Mapping[str, Array]] | None = None

    def start(self, actor: Actor, seeds: Array, ages: Array) -> None:
        observation = self._open_slots(len(seeds)).reset(np.arange(len(seeds)), seeds)
        memory = actor.blank(np, len(seeds))
        inputs = actor.inputs(np, observation, memory)
        self._slots = {"inputs": inputs, "memory": memory, "age": ages.copy(), "seed": seeds.copy()}

    def collect(self, actor: Actor, weights: Weights, noise: Array, seeds: Array) -> tuple[Batch, list[str]]:
        if self._lent and not self.restore(actor, self._lent):
            self.start(actor, self._slots["seed"], np.zeros_like(self._slots["age"]))
        assert self._open is not None
        simulations, task, slots = self._open, self.task, self._slots
        inputs, memory, age = slots["inputs"], slots["memory"], slots["age"]
        bound, noise, rows = actor.bind(np, weights), noise * weights.spread, []
        faults: list[str] = []
        never = np.zeros(len(age), bool)
        for t in range(len(seeds)):
            sample, action, memory = actor.act(np, bound, inputs, memory, noise[t])
            step, faulty = simulations.step(action, None), never
            if _is_suspect(step):
                step, faulty = self._mend(simulations, step, inputs, ~never, slots["seed"], age, faults)
            following = actor.inputs(np, step.observation, memory)
            older = age + 1
            truncated = older >= task.horizon
            if step.truncated is not None:
                truncated |= step.truncated
            rows.append((inputs, sample, step.reward, step.terminated, truncated, faulty, following, age))
            inputs, age = following, older
            (ended,) = (step.terminated | truncated).nonzero()
            if len(ended):
                inputs, age = inputs.copy(), age.copy()
                memory[ended], age[ended], slots["seed"][ended] = (
                    actor.blank(np, len(ended)),
                    0,
                    seeds[t, ended],
                )
                inputs[ended] = actor.inputs(np, simulations.reset(ended, seeds[t, ended]), memory[ended])
        slots.update(inputs=inputs, memory=memory, age=age)
        return self._batch(Batch._make([*map(np.array, zip(*rows, strict=True)), np.ones(seeds.shape, bool)])), faults

    def play(
        self,
        actor: Actor,
        weights: Weights,
        seeds: Array,
        purpose: Hashable,
        *,
        limit: int | None = None,
        noise: Array | None = None,
        record: bool = False,
        measure: bool = False,
    ) -> Episodes:
        count = min(len(seeds), self._max_slots)
        simulations = self._pool((purpose, count), count)
        rounds = []
        for first in range(0, len(seeds), count):
            chosen = np.arange(first, min(first + count, len(seeds)))
            own_weights, own_noise = select(weights, noise, chosen)
            options = (limit or self.task.horizon, own_noise, record, measure)
            rounds.append(self._play_round(simulations, count, actor, own_weights, seeds[chosen], *options))
        return join_episodes(rounds)

    def _play_round(
        self,
        simulations: Simulations,
        capacity: int,
        actor: Actor,
        weights: Weights,
        seeds: Array,
        limit: int,
        noise: Array | None,
        record: bool,
        measure: bool,
    ) -> Episodes:
        """Each array here has a row for each episode still running, so that finished ones cost nothing."""
        task, count = self.task, len(seeds)
        live = np.arange(count)
        running = np.arange(capacity) < count
        bound, memory = actor.bind(np, weights), actor.blank(np, count)
        first = inputs = actor.inputs(np, simulations.reset(live, seeds), memory)
        actions = np.zeros((capacity, actor.actions.size), actor.actions.dtype)
        lengths, failed, faulted = np.full(count, limit), np.zeros(count, bool), np.zeros(count, bool)
        # Sums are taken from each episode's first inputs, which keeps a large offset out of the variance.
        totals = [np.zeros(count), *np.zeros((2, *first.shape))][: 3 if measure else 1]
        sums, origin, rows = [total.copy() for total in totals], first, []
        faults: list[str] = []
        for t in range(limit):
            everyone = len(live) == capacity
            kick = None if noise is None else noise[t, live] * weights.spread
            sample, action, memory = actor.act(np, bound, inputs, memory, kick)
            if everyone:
                step = simulations.step(action, None)
            else:
                actions[live] = action
                stepped = simulations.step(actions.copy(), running)
                step = Step._make(None if field is None else field[live] for field in stepped)
            if _is_suspect(step):
                step, faulted[live] = self._mend(simulations, step, inputs, running, seeds[live], t, faults)
            sums[0] += step.reward
            if measure:
                moved = inputs - origin
                sums[1] += moved
                sums[2] += moved * moved
            following = actor.inputs(np, step.observation, memory)
            ended = step.terminated if step.truncated is None else step.terminated | step.truncated
            if record:
                truncated = (t + 1 == limit) | (False if step.truncated is None else step.truncated)
                fields = (inputs, sample, step.reward, step.terminated, truncated, faulted[live], following)
                rows.append((live, (*fields, t, True)))
            inputs = following
            if np.count_nonzero(ended):
                done, going = live[ended], ~ended
                lengths[done], running[done] = t + 1, False
                failed[done] = step.terminated[ended] & (task.termination == "failure")
                for total, partial in zip(totals, sums, strict=True):
                    total[done] = partial[ended]
                live, inputs, memory, origin, *sums = (a[going] for a in (live, inputs, memory, origin, *sums))
                if not len(live):
                    break
                bound = actor.bind(np, select(weights, None, live)[0])
        for total, partial in zip(totals, sums, strict=True):
            total[live] = partial
        moments = episode_moments(np, lengths, faulted, first, *totals[1:]) if measure else None
        trajectories = self._batch(_scatter(rows, count)) if record else None
        cut = running[:count] & (limit < task.horizon)
        return Episodes(totals[0], lengths, failed | faulted, cut, moments, trajectories, tuple(faults))

    def snapshot(self) -> list[Mapping[str, Array]]:
        simulations = self._open
        if self._lent or simulations is None:
            return self._lent or []
        return [
            trees.flatten({"simulation": simulations.snapshot(slot)})
            | {name: rows[slot].copy() for name, rows in self._slots.items()}
            for slot in range(len(self._slots["age"]))
        ]

    def restore(self, actor: Actor, slots: list[Mapping[str, Array]]) -> bool:
        simulations = self._open_slots(len(slots))
        self._slots = {name: np.array([slot[name] for slot in slots]) for name in ("inputs", "memory", "age", "seed")}
        self.overhead_steps += sum(len(slot.get("simulation.actions", ())) for slot in slots)
        return all(simulations.restore(i, trees.branch(slot, "simulation")) for i, slot in enumerate(slots))

    def close(self) -> None:
        for simulations in (*self._pools.values(), self._open):
            if simulations:
                simulations.close()
        self._pools, self._open = {}, None

    def _open_slots(self, count: int) -> Simulations:
        if self._open:
            self._open.close()
        self._open, self._lent = self.task.simulations(count, self._threads), None
        return self._open

    def _pool(self, key: Hashable, count: int) -> Simulations:
        if not self.task.copyable:
            self._lent = self.snapshot()  # The one environment's open episode is replayed afterwards.
        if key not in self._pools:
            if len(self._pools) == _MAX_POOLS:
                self._pools.pop(next(iter(self._pools))).close()
            self._pools[key] = self.task.simulations(count, self._threads)
        self._pools[key] = self._pools.pop(key)  # Most recently used last.
        return self._pools[key]

    def _batch(self, batch: Batch) -> Batch:
        return batch._replace(failed=batch.terminated) if self.task.termination == "failure" else batch

    def _mend(
        self,
        simulations: Simulations,
        step: Step,
        inputs: Array,
        running: Array,
        seeds: Array,
        ages: Any,
        faults: list[str],
    ) -> tuple[Step, Array]:
        """End each episode that gave a non-finite number, and keep that number out of the results."""
        bad = ~(np.abs(np.column_stack([step.observation, step.reward])) < OVERFLOW)
        faulty = bad.any(axis=1)
        for row in np.flatnonzero(faulty):
            cause = simulations.fault(np.flatnonzero(running)[row])
            at = np.broadcast_to(ages, len(bad))[row] + 1
            faults.append(describe_fault(self.task, seeds[row], at, bad[row].argmax(), cause))
        step.observation[faulty], step.reward[faulty] = inputs[faulty, : step.observation.shape[1]], 0.0
        return step._replace(terminated=step.terminated | faulty), faulty


def _is_suspect(step: Step) -> bool:
    """A cheap test, made at every step, that no faulty step passes."""
    return not np.vdot(step.observation, step.observation) + np.vdot(step.reward, step.reward) < OVERFLOW**2


def _scatter(rows: list[tuple[Array, tuple[Any, ...]]], count: int) -> Batch:
    """The live episodes' fields at each step, as `[T, N]` arrays padded with zeros."""
    fields = [np.zeros((len(rows), count, *np.shape(one)[1:]), np.asarray(one).dtype) for one in rows[0][1]]
    for t, (live, values) in enumerate(rows):
        for field, value in zip(fields, values, strict=True):
            field[t, live] = value
    return Batch._make(fields)
