"""Rollouts that count episodes against a cap, and play none twice."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from steepest.core import trees
from steepest.core.batch import Batch, Episodes
from steepest.core.seeds import Purpose
from steepest.core.trees import Array
from steepest.policy.actors.base import Actor, Weights
from steepest.rollouts import Rollouts
from steepest.rollouts.pieces import join_episodes, select
from steepest.tasks.facts import digest

_KEPT = 1000  # Episodes that can be asked for again at no cost.


class Spent(Exception):
    """The episodes that were asked for would pass the limit, and were not begun."""


def _one(episodes: Episodes, index: int) -> Episodes:
    """The first of several takes all of their faults."""
    row, steps = slice(index, index + 1), episodes.lengths[index]
    whole = trees.map_leaves(
        lambda _, field: field[row], Episodes(*episodes[:6], info=episodes.info, successes=episodes.successes)
    )
    by_step = trees.map_leaves(lambda _, field: field[:steps, row].copy(), (episodes.trajectories, episodes.step_info))
    faults = () if index else episodes.faults
    return whole._replace(trajectories=by_step[0], step_info=by_step[1], faults=faults, states=episodes.states)


class CountedRollouts(Rollouts):
    """An episode that is asked for twice is played once. Without randomness, so is a policy."""

    is_counted = True

    def __init__(self, rollouts: Rollouts, limit: int, is_deterministic: bool, records: bool) -> None:
        self._inner, self.limit, self.is_deterministic, self._records = rollouts, limit, is_deterministic, records
        self.task, self.path, self.on_gpu = rollouts.task, rollouts.path, rollouts.on_gpu
        self.played, self.overhead_steps, self._is_disturbed = 0, rollouts.overhead_steps, False
        self._kept: dict[Hashable, Episodes] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def charge(self, episodes: int) -> None:
        if self.played + episodes > self.limit:
            raise Spent
        self.played += episodes

    def start(self, actor: Actor, seeds: Array, ages: Array) -> None:
        self.charge(len(seeds))
        self._inner.start(actor, seeds, ages)
        self._is_disturbed = False

    def collect(self, actor: Actor, weights: Weights, noise: Array, seeds: Array) -> tuple[Batch, list[str]]:
        """In pieces so short that every step could begin an episode."""
        self.charge(2 * self._is_disturbed)  # One environment replays its open episode or, failing that, starts anew.
        self._is_disturbed, done = False, 0
        pieces: list[Batch] = []
        faults: list[str] = []
        self.successes = np.zeros(0)
        while done < len(seeds):
            if (room := (self.limit - self.played) // seeds.shape[1]) < 1:
                self.overhead_steps += done * seeds.shape[1]
                raise Spent
            steps = slice(done, done + (1 << room.bit_length() - 1))  # Few shapes, since each may be compiled.
            batch, found = self._inner.collect(actor, weights, noise[steps], seeds[steps])
            self.played += int((batch.terminated | batch.truncated).sum())
            self.successes = np.append(self.successes, self._inner.successes)
            pieces, faults, done = [*pieces, batch], faults + found, steps.stop
        return Batch._make(map(np.concatenate, zip(*pieces, strict=True))), faults

    def play(self, actor: Actor, weights: Weights, seeds: Array, purpose: Hashable, **options: Any) -> Episodes:
        self._is_disturbed = not self.task.copyable
        is_new = purpose == Purpose.SEARCH and len(seeds) > 1 and not self.is_deterministic
        if is_new or options.get("noise") is not None:
            self.charge(len(seeds))
            return self._noted(self._inner.play(actor, weights, seeds, purpose, **options))
        record, limit = self._records or options.get("record", False), options.get("limit") or self.task.max_steps
        rows = (select(weights, None, index)[0] for index in np.arange(len(seeds)))
        keys = [
            (actor, digest(b"".join(map(np.ndarray.tobytes, row))), self.is_deterministic or str(seed), record)
            for row, seed in zip(rows, seeds, strict=True)
        ]
        known = {key: self._kept[key] for key in keys if key in self._kept and self._kept[key].steps <= limit}
        new = np.array([*{key: index for index, key in enumerate(keys) if key not in known}.values()], int)
        self.charge(len(new))
        for chosen in new[:, None] if self.path == "compiled" or not len(new) else [new]:  # One shape compiles once.
            wanted: dict[str, Any] = {"limit": limit, "record": record, "measure": True, "info": record}
            found = self._inner.play(actor, select(weights, None, chosen)[0], seeds[chosen], purpose, **wanted)
            self.overhead_steps += found.steps
            for place, index in enumerate(chosen):
                known[keys[index]] = episode = _one(found, place)
                if not episode.cut.any():
                    self._kept[keys[index]] = episode._replace(faults=())
        self._kept = dict([*self._kept.items()][-_KEPT:])
        played = self._noted(join_episodes([known[key] for key in keys]))
        self.overhead_steps -= played.steps  # Whoever asked counts them all.
        return played if options.get("measure") else played._replace(inputs=None)

    def snapshot(self) -> list[Mapping[str, Array]]:
        return self._inner.snapshot()

    def restore(self, actor: Actor, slots: list[Mapping[str, Array]]) -> bool:
        if self.played + len(slots) > self.limit:
            return False
        self.played += len(slots)
        return self._inner.restore(actor, slots)
