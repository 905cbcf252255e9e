"""Rollouts of a plant as one compiled program, which a learner's update can join."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from steepest.core import trees
from steepest.core.batch import Batch, Episodes
from steepest.core.runtime import jax_scope, jit
from steepest.core.trees import Array
from steepest.policy import normaliser
from steepest.policy.actors.base import Actor, Weights
from steepest.rollouts.base import Rollouts
from steepest.rollouts.faults import describe_fault, first_fault, is_finite
from steepest.rollouts.pieces import episode_moments, pad
from steepest.tasks.plant.dynamics import Episode
from steepest.tasks.plant.task import Plant

Tap: TypeAlias = Callable[[Array, Array], Array]  # Of (sample, action). It gives the action, with another derivative.

_BLOCK, _BLOCK_ON_GPU = 16, 256  # Episodes of a physics engine at a time.
_MOST_RECORDED = 2**24  # Of the inputs in a block, unless a record was asked for.


class Slots(NamedTuple):
    episode: Episode
    inputs: Array
    memory: Array
    age: Array


class Faults(NamedTuple):
    """For each step or episode: the column that was not finite (or -1), the seed, and the step."""

    column: Array
    seed: Array
    step: Array


class CompiledRollouts(Rollouts):
    path = "compiled"
    task: Plant

    def __init__(self, plant: Plant, on_gpu: bool = False) -> None:
        self.task, self.on_gpu, self.groups_episodes = plant, on_gpu, on_gpu
        self.slots: Slots | None = None

    def start(self, actor: Actor, seeds: Array, ages: Array) -> None:
        with jax_scope(self.on_gpu):
            self.slots = _begin(self.task, actor, seeds)._replace(age=jax.device_put(ages))

    def collect(self, actor: Actor, weights: Weights, noise: Array, seeds: Array) -> tuple[Batch, list[str]]:
        with jax_scope(self.on_gpu):
            self.slots, batch, faults = _collect(self.task, actor, self.slots, weights, noise, seeds)
        batch = jax.device_get(batch)
        return batch, self.describe(faults, batch.failed)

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
        info: bool = False,  # A plant's steps carry none, but a record then has its states.
    ) -> Episodes:
        task, count, size = self.task, len(seeds), _BLOCK_ON_GPU if self.on_gpu else _BLOCK
        kept, blocks, played = (record, record and info, measure), [(weights, seeds)], []
        is_dear = not (task.cheap or task.is_rationed or (self.on_gpu and weights.params.ndim == 2)) and noise is None
        if is_dear:
            # A physics engine is slow to compile. So one program, of one size, does all that any caller may ask.
            kept = record or task.horizon * size * actor.input_size <= _MOST_RECORDED, record and info, True
            params = np.broadcast_to(weights.params, (count, weights.params.shape[-1]))
            rows = np.resize(np.arange(count), (math.ceil(count / size), size))
            blocks = [(weights._replace(params=params[chosen]), seeds[chosen]) for chosen in rows]
        unasked = {name: None for name, is_asked in (("trajectories", record), ("inputs", measure)) if not is_asked}
        with jax_scope(self.on_gpu):
            for block in blocks:
                found, faults = _play(task, actor, *kept, *block, limit or task.horizon, noise)
                played.append((jax.device_get(found._replace(**unasked)), faults))
        episodes, faults = _joined(played, count) if is_dear else played[0]
        trajectories = episodes.trajectories and pad(episodes.trajectories, episodes.lengths.max())
        return episodes._replace(trajectories=trajectories, faults=tuple(self.describe(faults, episodes.failed)))

    def describe(self, faults: Faults, failed: Array) -> list[str]:
        """Every fault is a failure, so without `failed` ones nothing need leave the device."""
        if not failed.any() or not (faulty := np.asarray(faults.column) >= 0).any():
            return []
        column, seed, step = (np.asarray(field)[faulty] for field in faults)
        return list(map(functools.partial(describe_fault, self.task), seed, step, column))

    def snapshot(self) -> list[Mapping[str, Array]]:
        leaves = jax.device_get(jax.tree.leaves(self.slots))
        return [trees.flatten(row) for row in zip(*leaves, strict=True)]

    def restore(self, actor: Actor, slots: list[Mapping[str, Array]]) -> bool:
        self.start(actor, np.zeros(len(slots), np.uint64), np.zeros(len(slots), int))
        structure: Any = jax.tree.structure(self.slots)
        leaves = [np.array([slot[str(index)] for slot in slots]) for index in range(structure.num_leaves)]
        self.slots = jax.tree.unflatten(structure, leaves)
        return True


def _joined(blocks: list[tuple[Episodes, Faults]], count: int) -> tuple[Episodes, Faults]:
    """The first `count` episodes."""

    def join(axis: int, parts: list[Any]) -> Any:
        return jax.tree.map(lambda *rows: np.concatenate(rows, axis).take(np.arange(count), axis), *parts)

    trajectories, states = join(1, [(episodes.trajectories, episodes.states) for episodes, _ in blocks])
    whole, faults = join(0, [(episodes._replace(trajectories=None, states=None), found) for episodes, found in blocks])
    return whole._replace(trajectories=trajectories, states=states), faults


def _fresh(plant: Plant, actor: Actor, seeds: Array) -> Slots:
    episode = jax.vmap(functools.partial(plant.begin, jnp))(seeds)
    memory = actor.blank(jnp, len(seeds))
    inputs = actor.inputs(jnp, jax.vmap(functools.partial(plant.see, jnp))(episode), memory)
    return Slots(episode, inputs, memory, jnp.zeros(len(seeds), int))


_begin = jit(static_argnums=(0, 1))(_fresh)


def _step(
    plant: Plant, actor: Actor, bound: Any, slots: Slots, noise: Array | None, tap: Tap | None = None
) -> tuple[Slots, Batch, Faults]:
    sound = is_finite(jnp, slots.inputs)  # Only an episode's first inputs can fail this.
    seen = jnp.where(sound, slots.inputs, 0.0)
    sample, action, memory = actor.act(jnp, bound, seen, slots.memory, noise)
    action = tap(sample, action) if tap else action
    episode, reward, terminated = jax.vmap(functools.partial(plant.advance, jnp))(slots.episode, action)
    observation = jax.vmap(functools.partial(plant.see, jnp))(episode)
    column = first_fault(jnp, slots.inputs, action, observation, reward)
    faulty = column >= 0
    observation = jnp.where(faulty[:, None], seen[:, : observation.shape[1]], observation)
    inputs, age = actor.inputs(jnp, observation, memory), slots.age + 1
    terminated |= faulty
    failed = terminated if plant.termination == "failure" else faulty
    outcome = (jnp.where(faulty, 0.0, reward), terminated, age >= plant.horizon, failed)
    row = Batch(seen, sample, *outcome, inputs, slots.age, sound.all(1))
    return Slots(episode, inputs, memory, age), row, Faults(column, episode.seed, episode.time)


def _where(chosen: Array, new: trees.Tree, old: trees.Tree) -> trees.Tree:
    def pick(a: Array, b: Array) -> Array:
        return jnp.where(chosen.reshape(-1, *[1] * (a.ndim - 1)), a, b)

    picked: trees.Tree = jax.tree.map(pick, new, old)
    return picked


def collect(
    plant: Plant, actor: Actor, slots: Slots, weights: Weights, noise: Array, seeds: Array
) -> tuple[Slots, Batch, Faults]:
    bound = actor.bind(jnp, weights)

    def step(slots: Slots, draws: tuple[Array, Array]) -> tuple[Slots, Any]:
        slots, row, faults = _step(plant, actor, bound, slots, draws[0])
        ended = row.terminated | row.truncated

        def renewed() -> Slots:
            return _where(ended, _fresh(plant, actor, draws[1]), slots)

        # A physics engine's reset costs as much as its step, and a cheap one less than a branch.
        return renewed() if plant.cheap else jax.lax.cond(ended.any(), renewed, lambda: slots), (row, faults)

    scanned: Any = jax.lax.scan(step, slots, (noise * weights.spread[None, None], seeds))
    slots, (batch, faults) = scanned
    return slots, batch, faults


_collect = jit(static_argnums=(0, 1))(collect)


class _Playing(NamedTuple):
    time: Array
    slots: Slots
    running: Array
    returns: Array
    lengths: Array
    failed: Array
    final_rewards: Array
    fault: Array
    sums: tuple[Array, ...]
    trajectories: Batch | None
    states: Any


def play(
    plant: Plant,
    actor: Actor,
    record: bool,
    with_states: bool,
    measure: bool,
    weights: Weights,
    seeds: Array,
    limit: Array,
    noise: Array | None,
    loop: Callable[..., Any] = jax.lax.while_loop,
    tap: Tap | None = None,
) -> tuple[Episodes, Faults]:
    bound, first = actor.bind(jnp, weights), _fresh(plant, actor, seeds)

    def visible(slots: Slots) -> Any:
        return slots.episode.state if with_states else None

    def step(now: _Playing) -> _Playing:
        kick = None if noise is None else noise[now.time] * weights.spread[None]
        slots, row, faults = _step(plant, actor, bound, now.slots, kick, tap)
        running, trajectories = now.running, now.trajectories
        if trajectories is not None:
            row = row._replace(truncated=row.age + 1 >= limit)
            kept = _where(running, row, jax.tree.map(jnp.zeros_like, row))
            trajectories = jax.tree.map(lambda rows, new: rows.at[now.time].set(new), trajectories, kept)
        moved = jnp.where(running[:, None], row.observation - first.inputs, 0.0)
        return _Playing(
            now.time + 1,
            slots,
            running & ~row.terminated,
            now.returns + jnp.where(running, row.reward, 0.0),
            now.lengths + running,
            now.failed | (running & row.failed),
            jnp.where(running & row.terminated, row.reward, now.final_rewards),
            jnp.where(running, faults.column, now.fault),
            tuple(total + moved**power for power, total in enumerate(now.sums, 1)),
            trajectories,
            jax.tree.map(lambda rows, new: rows.at[now.time + 1].set(new), now.states, visible(slots)),
        )

    blank = None
    if record:
        row = jax.eval_shape(lambda: _step(plant, actor, bound, first, None)[1])
        blank = jax.tree.map(lambda field: jnp.zeros((plant.horizon, *field.shape), field.dtype), row)
    zero, sums = first.age, (jnp.zeros_like(first.inputs),) * 2 * measure
    states = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (plant.horizon + 1, *leaf.shape)), visible(first))
    begun = _Playing(
        jnp.zeros((), int), first, zero == 0, zero * 0.0, zero, zero != 0, zero * 0.0, zero - 1, sums, blank, states
    )
    end = loop(lambda now: (now.time < limit) & now.running.any(), step, begun)
    moments = episode_moments(jnp, end.lengths, end.fault >= 0, first.inputs, *end.sums) if measure else None
    if moments and weights.params.ndim == 2 and (members := len(weights.params)) < len(seeds):
        groups = jax.tree.map(lambda field: field.reshape(members, -1, *field.shape[1:]), moments)
        moments = jax.vmap(functools.partial(normaliser.pool, jnp))(groups)
    cut = end.running & (limit < plant.horizon)
    episodes = Episodes(end.returns, end.lengths, end.failed, cut, end.final_rewards, moments, end.trajectories)
    return episodes._replace(states=end.states), Faults(end.fault, seeds, end.lengths)


_play = jit(static_argnums=(0, 1, 2, 3, 4))(play)
