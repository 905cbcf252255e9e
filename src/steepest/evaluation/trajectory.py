"""Recorded episodes, in the task's own terms."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from steepest.core import trees
from steepest.core.batch import Episodes
from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.evaluation.playing import Player
from steepest.policy.actors.base import Actor
from steepest.policy.spaces import Fields, is_one_hot
from steepest.tasks.base import Task
from steepest.tasks.plant.task import Plant


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trajectory:
    """One episode of T steps. Observations, actions and states keep their nesting, with time as the first axis.

    Attributes:
        time: T + 1 instants, in seconds if the task has a control period and otherwise in steps.
        observations: What the policy saw at each instant.
        actions: The T actions that the task received, after clipping; each starts at `time[:-1]`.
        rewards: The T rewards.
        info: Each number in an environment's `info`, by name, for the T steps; NaN where a step did not give it.
    """

    time: Array
    observations: Any
    actions: Any
    rewards: Array
    failed: bool
    seed: int
    info: dict[str, Array]
    _recording: "Recording"
    _index: int

    def __repr__(self) -> str:
        return f"Trajectory(steps={len(self.rewards)}, return={self.rewards.sum():.6g}, failed={self.failed})"

    @functools.cached_property
    def states(self) -> Any:
        """The true state at each instant: a Plant's own, a MujocoTask's qpos and qvel, or else the observations."""
        return self._recording.states(self._index) if has_states(self._recording.task) else self.observations


def has_states(task: Task) -> bool:
    return isinstance(task, Plant) or task.path == "mujoco"


class Recording:
    """A group of episodes that were played side by side."""

    def __init__(self, task: Task, actor: Actor, scenarios: Array, episodes: Episodes) -> None:
        batch = episodes.trajectories
        assert batch is not None
        self.task, self._scenarios, self._lengths, self._failed = task, scenarios, episodes.lengths, episodes.failed
        if episodes.states is not None:
            self._states = episodes.states
        now = self.task.observations.size  # A policy's inputs go on with its window of history.
        self._observations = np.concatenate([batch.observation[:1, :, :now], batch.next_observation[..., :now]])
        self._actions = actor.legal(np, batch.action)
        self._rewards, self._info = batch.reward, episodes.step_info or {}

    def trajectory(self, index: int) -> Trajectory:
        task, steps = self.task, self._lengths[index]
        return Trajectory(
            np.arange(steps + 1) * (task.dt or 1.0),
            _observations(task, self._observations[: steps + 1, index]),
            _actions(task, self._actions[:steps, index]),
            self._rewards[:steps, index].copy(),
            bool(self._failed[index]),
            int(self._scenarios[index]),
            {name: values[:steps, index].copy() for name, values in self._info.items()},
            self,
            index,
        )

    def states(self, index: int) -> Any:
        return self._map(lambda rows: rows[: self._lengths[index] + 1, index].copy(), self._states)

    @functools.cached_property
    def _states(self) -> Any:
        """From replaying the actions. The same simulations in the same places repeat to the bit."""
        count = len(self._scenarios)
        simulations: Any = self.task.simulations(count, threads=1)
        simulations.reset(np.arange(count), self._scenarios)
        history = [simulations.true_states()]
        for step, actions in enumerate(self._actions):
            simulations.step(np.nan_to_num(actions), step < self._lengths)
            history.append(simulations.true_states())
        simulations.close()
        return self._map(_join_instants, *history)

    def _map(self, function: Any, *states: Any) -> Any:
        if isinstance(self.task, Plant):
            import jax

            return jax.tree.map(function, *states)
        return Fields({name: function(*(state[name] for state in states)) for name in states[0]})


class Replays(Sequence[Trajectory]):
    """An evaluation's episodes, played again from their seeds when they are asked for."""

    def __init__(self, player: Player, scenarios: Array, returns: Array) -> None:
        self._player, self._scenarios, self._returns = player, scenarios, returns
        self._latest: tuple[int, Recording] | None = None

    def __len__(self) -> int:
        return len(self._scenarios)

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index if isinstance(index, slice) else operator.index(index)]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        # Where steps are cheap, a group costs no more than one episode. A plant's last bits depend on the group's size.
        is_plant = isinstance(self._player.task, Plant) and self._player.task.traceable
        size = self._player.group_size if self._player.task.cheap or is_plant else 1
        first = chosen - chosen % size
        if self._latest is None or self._latest[0] != first:
            rows = np.arange(len(self))[first : first + size]
            rows = np.resize(rows, min(size, len(self))) if is_plant else rows
            ((group, episodes),) = self._player.groups(self._scenarios[rows], record=True)
            returns = self._returns[first : first + size]
            is_same = np.allclose(episodes.returns[: len(returns)], returns, rtol=1e-9, atol=0)
            if not (is_same and self._player.task.repeatable):
                raise SteepestError(
                    "This episode went differently when played again: the policy or the task does not repeat "
                    "from a seed. Pass record=True to evaluate, which keeps each trajectory as it is played."
                )
            self._latest = first, Recording(self._player.task, self._player.actor, group, episodes)
        return self._latest[1].trajectory(chosen - first)


def _join_instants(*instants: Array) -> Array:
    """A scalar that a one-element action has turned into an array keeps its first shape."""
    return np.stack([instant.reshape(instants[0].shape) for instant in instants])


def _observations(task: Task, rows: Array) -> Any:
    layout = task.observations
    if any(map(is_one_hot, layout.leaves)):
        return _stack([layout.unflatten(np, row) for row in rows])
    columns = np.split(rows, np.cumsum([leaf.elements for leaf in layout.leaves])[:-1], axis=1)
    parts = (part.reshape(-1, *leaf.shape).copy() for part, leaf in zip(columns, layout.leaves, strict=True))
    return layout.space.join(parts, Fields)


def _actions(task: Task, rows: Array) -> Any:
    space = task.actions.space
    if space.kind == "Box" and space.dtype.startswith("float"):
        return rows.astype(float).reshape(-1, *space.shape)
    return _stack([task.actions.decode(np, row) for row in np.nan_to_num(rows)])


def _stack(values: list[Any]) -> Any:
    leaves = list(map(trees.flatten, values))
    return trees.map_leaves(lambda path, _: np.array([each[path] for each in leaves]), values[0])
