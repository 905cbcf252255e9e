"""Rollouts that act in NumPy: MuJoCo on its threads, linear systems, and environments in this process."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from steepest.core import trees
from steepest.core.batch import Batch, Episodes
from steepest.core.seeds import derive
from steepest.core.trees import Array
from steepest.policy.actors.base import Actor, Weights
from steepest.rollouts.base import Rollouts
from steepest.rollouts.pieces import if_any, join_episodes, select
from steepest.rollouts.stepping import Stepper
from steepest.rollouts.whole_episodes import play_round
from steepest.tasks.base import Simulations, Task, exit_named
from steepest.tasks.gym import global_random
from steepest.tasks.mujoco.timers import untimed


class _Slots(NamedTuple):
    inputs: Array
    memory: Array
    seed: Array
    age: Array
    head_start: Array  # The age at which the episode began.


@contextlib.contextmanager
def _stepping(actor: Actor) -> Iterator[None]:
    draws: Any = contextlib.nullcontext() if actor.is_users else global_random.kept()
    with untimed(), exit_named(), draws:
        yield


class HostRollouts(Rollouts):
    _slots: _Slots

    def __init__(self, task: Task, threads: int, max_slots: int | None = None) -> None:
        self.task, self.path = task, task.path
        self._threads, self._max_slots = threads, max_slots or task.max_slots
        self._pools: dict[Hashable, tuple[Simulations, int]] = {}  # With their numbers of slots.
        self._open: Simulations | None = None
        self._opened = 0

    @exit_named()
    def start(self, actor: Actor, seeds: Array, ages: Array) -> None:
        count, simulations = len(seeds), self._open_slots(len(seeds))
        inputs, memory = Stepper(self.task, simulations, actor, count).reset(np.arange(count), seeds)
        ages = ages * (not simulations.is_lockstep)  # There, an episode that is cut short only leaves its slot idle.
        self._slots = _Slots(inputs, memory, seeds.copy(), ages.copy(), ages.copy())

    def collect(self, actor: Actor, weights: Weights, noise: Array, seeds: Array) -> tuple[Batch, list[str]]:
        with _stepping(actor):
            is_disturbed = self._open and self._open.disturbed
            if is_disturbed and not (self.task.repeatable and self.restore(actor, self.snapshot())):
                self.start(actor, derive(seeds[0], np.uint64(0)) >> np.uint64(32), np.zeros_like(self._slots.age))
            return self._collect(actor, weights, noise, seeds)

    def _collect(self, actor: Actor, weights: Weights, noise: Array, seeds: Array) -> tuple[Batch, list[str]]:
        simulations = self._open
        assert simulations is not None
        inputs, memory, seed, age, head_start = self._slots
        stepper, max_steps = Stepper(self.task, simulations, actor, len(age)), self.task.max_steps
        last, is_staggered = np.where(head_start > 0, self.task.horizon, max_steps), head_start.any()
        bound = actor.bind(np, weights, len(age) if simulations.is_lockstep else 1)
        inputs, rows, successes, never = stepper.admit(inputs), [], [np.zeros(0)], np.zeros(len(age), bool)
        for t, kick in enumerate(noise * weights.spread):
            times = age - head_start if is_staggered else age
            sample, memory, step, faulty = stepper.step(bound, inputs, memory, kick, seed, times)
            following, older = actor.inputs(np, step.observation, memory), age + 1
            truncated, idle = older >= last, never if simulations.idle is None else simulations.idle
            if step.truncated is not None:
                truncated |= step.truncated
            rows.append((inputs, sample, step.reward, step.terminated, truncated, faulty, following, age, idle))
            inputs, age = following, older
            is_over = step.terminated | truncated
            (ended,) = (is_over if idle is never else is_over | idle).nonzero()
            if len(ended):
                if (flags := simulations.successes(ended)) is not None:
                    successes.append(flags[(~idle & (step.terminated | (head_start == 0)))[ended]])
                inputs, fresh = inputs.copy(), seeds[t][ended]
                seed[ended], age[ended] = fresh, 0
                if is_staggered:
                    head_start[ended], last[ended] = 0, max_steps
                inputs[ended], memory[ended] = stepper.reset(ended, fresh, others_go_on=True)
        self._slots = _Slots(inputs, memory, seed, age, head_start)
        *fields, idle = map(np.array, zip(*rows, strict=True))
        batch = Batch._make([*fields, ~idle])
        batch.reward[idle], batch.terminated[idle], batch.truncated[idle] = 0.0, False, False
        self.successes = np.zeros(0) if (flags := if_any(np.concatenate(successes))) is None else flags
        return stepper.finish(batch), stepper.faults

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
        info: bool = False,
    ) -> Episodes:
        count = min(len(seeds), self._max_slots)
        limit, rounds = limit or self.task.max_steps, []
        limit = limit if noise is None else min(limit, len(noise))
        with _stepping(actor):
            simulations, capacity = self._pool(purpose, count)
            simulations.reports = info
            for first in range(0, len(seeds), count):
                chosen = slice(first, first + count)
                own_weights, own_noise = select(weights, noise, chosen)
                stepper, options = Stepper(self.task, simulations, actor, capacity), (limit, own_noise, record, measure)
                rounds.append(play_round(self.task, stepper, actor, own_weights, seeds[chosen], *options))
        return self._noted(join_episodes(rounds))

    def snapshot(self) -> list[Mapping[str, Array]]:
        simulations = self._open
        if simulations is None:
            return []
        return [
            trees.flatten({"simulation": simulations.snapshot(slot)})
            | {name: rows[slot].copy() for name, rows in self._slots._asdict().items()}
            for slot in range(len(self._slots.age))
        ]

    @exit_named()
    def restore(self, actor: Actor, slots: list[Mapping[str, Array]]) -> bool:
        simulations = self._open_slots(len(slots))
        self._slots = _Slots._make(np.array([slot[name] for slot in slots]) for name in _Slots._fields)
        self.overhead_steps += sum(len(slot.get("simulation.actions", ())) for slot in slots)
        return all(simulations.restore(i, trees.branch(slot, "simulation")) for i, slot in enumerate(slots))

    def close(self) -> None:
        for simulations in (*(pool for pool, _ in self._pools.values()), self._open):
            if simulations:
                simulations.close()
        self._pools, self._open = {}, None

    def _open_slots(self, count: int) -> Simulations:
        """Copies are used again, since one may take a tenth of a second to make, and many megabytes."""
        if self._open and (self.task.copyable or not self.task.repeatable) and self._opened == count:
            return self._open
        if self._open:
            self._open.close()
        self._open, self._opened = self.task.simulations(count, self._threads), count
        self._open.runs_on = True
        return self._open

    def _pool(self, purpose: Hashable, count: int) -> tuple[Simulations, int]:
        """One for each purpose, which at least doubles when it is too small."""
        pool, capacity = self._pools.get(purpose, (None, 0))
        if capacity < count:
            if pool:
                pool.close()
            capacity = min(max(count, 2 * capacity), self._max_slots)
            self._pools[purpose] = self.task.simulations(capacity, self._threads), capacity
        return self._pools[purpose]
