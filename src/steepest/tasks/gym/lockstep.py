"""Slots on a vector environment, whose copies can be neither paused nor reset one by one."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from steepest.core.trees import Array
from steepest.policy.spaces import Actions
from steepest.tasks.base import Simulations, Step
from steepest.tasks.gym import silence
from steepest.tasks.gym.copies import Copies, joint_seed


class Lockstep(Simulations):
    """A slot whose episode is over is `idle` until its copy begins the next. So whole episodes are played in rounds.

    `source(count, seed, runs_on)` gives the copies. Up to `replayed` steps are kept, from which to restore the slots.
    """

    is_lockstep = True
    idle: Array

    def __init__(
        self,
        source: Callable[[int, int, bool], Copies],
        count: int,
        actions: Actions,
        repeat: int = 1,
        limit: int | None = None,
        replayed: int = 0,
    ) -> None:
        self._source, self._count, self._actions = source, count, actions
        self._repeat, self._limit, self._replayed = repeat, limit, replayed
        self._copies: Any = None  # Until the first reset, whose seeds they may need.
        self._watch = silence.Watch("The vector environment")
        self._rest: Array = np.append(actions.units()[0], np.zeros(len(actions.logits))).astype(actions.dtype)

    @property
    def disturbed(self) -> bool:
        """Also when the slots had better start afresh: the log is long, or most wait for copies that do not end."""
        if self._copies is None or self._copies.user is not self:
            return True
        stuck = np.count_nonzero(self.idle & self._was_idle)
        return bool(0 < self._replayed < len(self._log) or 2 * stuck > self._count)

    def reset(self, slots: Array, seeds: Array) -> Array:
        """Of every copy. Where they outnumber the slots, those in use are drawn at random, since they may differ."""
        count, self._seeds = self._count, np.resize(seeds, self._count).astype(np.uint64)
        copies = self._copies = self._copies or self._source(count, joint_seed(seeds), self.runs_on)
        rng = np.random.default_rng(joint_seed(self._seeds))
        self._rows: Any = slice(None) if len(slots) == copies.count else rng.permutation(copies.count)[:count]
        every = rng.integers(2**32, size=copies.count, dtype=np.uint64)
        every[self._rows] = self._seeds
        self._seed = int(seeds[0])
        self._watch.call, copies.user = (self._seed, 0), self
        copies.reset(every)
        self._watch.call = None
        self._is_new = self.idle = self._was_idle = np.zeros(count, bool)
        self._going, self._time, self._steps = np.arange(count) < len(slots), np.zeros(count, int), 0
        self._success: Array | None = None
        self._log: list[Array] = []
        return self._now[slots]

    def renew(self, slots: Array, seeds: Array) -> Array:
        if len(slots) == self._count and not self._is_new.all():
            return self.reset(slots, seeds)
        self._going[slots], self._time[slots] = self._is_new[slots], 0
        return self._now[slots]

    def step(self, actions: Array, running: Array | None) -> Step:
        """Under an action repeat, a copy that begins its next episode early rests for the remaining steps."""
        going = self._going if running is None else self._going & running
        self._was_idle, self.idle = self.idle, ~going
        whole, self._is_new, ended = self._own_step(actions, going)
        for _ in range(1, self._repeat):
            going = going & ~ended
            step, begun, ended = self._own_step(actions, going)
            whole, self._is_new = whole.then(step, going), begun | (self._is_new & ~ended)
        self._going = going & ~ended
        return whole

    def successes(self, slots: Array) -> Array | None:
        return None if self._success is None else np.abs(np.sign(self._success[slots]))

    def _own_step(self, actions: Array, going: Array) -> tuple[Step, Array, Array]:
        """Also which slots' copies have just begun an episode, and which have ended one."""
        copies, rows = self._copies, self._rows
        if np.count_nonzero(going) < len(going):
            actions = np.where(going[:, None], actions, self._rest)
        step, begun, ended = self._advance(actions), copies.begun, copies.ended
        if not isinstance(rows, slice):
            step, begun, ended = Step(*(field[rows] for field in step if field is not None)), begun[rows], ended[rows]
        if self._limit:
            self._time += going
            is_cut = self._time == self._limit
            step, ended = step._replace(truncated=step.truncated | is_cut), ended | is_cut
        if self.reports or self._success is not None or copies.mentions("is_success"):
            numbers = {name: column[rows] for name, column in copies.numbers().items()}
            step = step._replace(info=numbers if self.reports else None)
            if self._success is not None or "is_success" in numbers:
                before = np.nan if self._success is None else self._success
                self._success = np.where(going, numbers.get("is_success", np.nan), before)
        return step, begun, ended

    def _advance(self, actions: Array) -> Step:
        """The copies that no slot uses rest."""
        if self._replayed and self.runs_on:
            self._log.append(actions)
        if not isinstance(self._rows, slice):
            used, actions = actions, np.tile(self._rest, (self._copies.count, 1))
            actions[self._rows] = used
        self._steps += 1
        self._watch.call = self._seed, self._steps
        try:
            step: Step = self._copies.step(actions)
        finally:
            self._watch.call = None
        return step

    @property
    def _now(self) -> Array:
        return self._copies.now[self._rows]

    def snapshot(self, slot: int) -> dict[str, Array]:
        """The first slot's holds what restores them all."""
        if slot or self.disturbed or not self._replayed:
            return {"is_disturbed": np.array(self.disturbed)}
        log: Array = np.array(self._log, self._actions.dtype).reshape(-1, self._count, self._actions.size)
        slots = {"going": self._going.copy(), "time": self._time.copy(), "idle": self.idle, "now": self._now}
        return slots | {"seeds": self._seeds, "log": log}

    def restore(self, slot: int, saved: Mapping[str, Array]) -> bool:
        if slot or "log" not in saved:
            return bool(slot or saved["is_disturbed"])  # Those start afresh, as they would have.
        self.reset(np.arange(self._count), saved["seeds"])
        for actions in saved["log"]:
            self._advance(actions)
        self._going, self._time, self.idle = (np.array(saved[name]) for name in ("going", "time", "idle"))
        return np.array_equal(self._now, saved["now"], equal_nan=True)

    def close(self) -> None:
        self._watch.close()
        if self._copies and self._copies.owned:
            self._copies.vector.close()
