"""What single steps of a plant show: the action that holds it steady, and the most that a step can pay."""

import functools
from typing import Any, TypeGuard

import numpy as np

from steepest.core.runtime import jax_scope, jit
from steepest.core.trees import Array
from steepest.tasks.base import Task
from steepest.tasks.plant import vectors
from steepest.tasks.plant.task import Plant

# A plant's many small operations then compile a quarter sooner and run as fast, and still repeat on a GPU.
QUICK_TO_COMPILE = {
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    "xla_gpu_autotune_level": 0,
    "xla_gpu_deterministic_ops": True,
}

_SEEDS = np.arange(256, dtype=np.uint64)
_NUDGE = 0.02  # Of half an action's range. A steady action nearer than this to its middle or to a bound is not used.
_LEFT = 0.1  # The share of a drift that a steady action may leave.
_GENERATIONS, _ELITES = 60, 32


def is_users_plant(task: Task) -> TypeGuard[Plant]:
    """With continuous actions, for a task in its fastest form."""
    return isinstance(task, Plant) and not task.is_twin and not task.actions.logits


@functools.lru_cache(maxsize=4)
@np.errstate(all="ignore")
def steady_output(plant: Plant) -> Array:
    """The action that stops the mean start from drifting, by Gauss-Newton, as a network's output; zeros if none does.

    Entries of the state that the action does not move within a step, such as a clock, are free to drift.
    """
    rest = output = np.zeros(plant.actions.size)
    state = _clear_mean(_starts(plant))

    def drifts(output: Array) -> Array:
        return _step(plant, state, output)[1] - state

    for _ in range(6):
        here = drifts(output)
        slopes = np.array([(drifts(output + nudge) - here).mean(0) for nudge in _NUDGE * np.eye(len(rest))]).T / _NUDGE
        drift = _clear_mean(here) * slopes.any(axis=1)
        if not (np.isfinite(slopes).all() and np.isfinite(drift).all() and (drift.any() or output.any())):
            return rest
        if output is rest:
            first = drift
        output = output - np.linalg.lstsq(slopes, drift, rcond=1e-6)[0]
    is_inside = (np.abs(output) < 1 - _NUDGE) | ~plant.actions.bounded
    holds = np.linalg.norm(drift) <= _LEFT * np.linalg.norm(first) and is_inside.all()
    return output * (np.abs(output) > _NUDGE) if holds else rest


@functools.lru_cache(maxsize=4)
@np.errstate(all="ignore")
def best_reward(plant: Plant) -> float:
    """The most that a step pays from any state, by the cross-entropy method, which needs no slope to see a prize.

    Infinite if it has a second peak, as an angle's reward has. Reaching one then does not show that the way was best.
    """
    rng, starts, size = np.random.default_rng(0), _starts(plant), plant.actions.size
    mean = np.append(starts.mean(0), np.zeros(size))
    spread, best = np.append(np.maximum(3 * starts.std(0), 1), np.ones(size)), -np.inf
    for generation in range(_GENERATIONS):
        reach = 1.0 if generation else np.geomspace(0.1, 10, len(_SEEDS))[:, None]
        points = mean + reach * spread * rng.standard_normal((len(_SEEDS), len(mean)))
        rewards = np.nan_to_num(_step(plant, points[:, :-size], points[:, -size:])[2], nan=-np.inf)
        elites = points[np.argsort(-rewards)[:_ELITES]]
        mean, spread, best = elites.mean(0), np.sqrt(((elites - mean) ** 2).mean(0)), max(best, rewards.max())
    return np.inf if _has_second_peak(plant, starts, mean[:-size], mean[-size:], best) else float(best)


def _has_second_peak(plant: Plant, starts: Array, peak: Array, output: Array, best: float) -> bool:
    """Whether the reward falls and then recovers along one entry of the state, before the episode would end."""
    usual = best - np.median(_step(plant, starts, output)[2])
    reaches = 3 * np.abs(starts - peak).max(0)
    for ray in np.diag(reaches):
        states = peak + np.outer([1, -1], np.linspace(0, 1, len(_SEEDS) // 2)).reshape(-1, 1) * ray
        rewards, ended = (part.reshape(2, -1) for part in _step(plant, states, output, 0 * _SEEDS)[2:])
        shortfall = np.where(np.maximum.accumulate(ended, axis=1), np.nan, best - rewards)
        if (np.maximum.accumulate(shortfall, axis=1) > 2 * shortfall + 0.1 * usual).any():
            return True
    return False


def _clear_mean(rows: Array) -> Array:
    """The mean, with zero where chance could explain it."""
    mean = rows.mean(0)
    return mean * (np.abs(mean) > 3.5 * rows.std(0) / np.sqrt(len(rows)))


def _starts(plant: Plant) -> Array:
    import jax

    with jax_scope():
        state = jax.eval_shape(lambda seed: plant.begin(jax.numpy, seed).state, _SEEDS[0])
    size = sum(jax.tree.leaves(state)[at].size for at in vectors.float_leaves(state))
    return _step(plant, np.zeros(size), np.zeros(plant.actions.size))[0]


def _step(plant: Plant, states: Array, outputs: Array, seeds: Array = _SEEDS) -> tuple[Array, ...]:
    """For each seed: its own start, and the state, the reward and the ending after a step from `states`."""
    offset, scale = plant.actions.units()
    actions = np.clip(offset + scale * outputs, plant.actions.low, plant.actions.high).astype(plant.actions.dtype)
    with jax_scope():
        rows = (np.broadcast_to(part, (len(_SEEDS), part.shape[-1])) for part in (states, actions))
        return tuple(map(np.asarray, _advance(plant, seeds, *rows)))


@jit(static_argnums=0, compiler_options=QUICK_TO_COMPILE)
def _advance(plant: Plant, *rows: Array) -> Any:
    import jax

    def advance(seed: Array, state: Array, action: Array) -> tuple[Array, ...]:
        episode = plant.begin(jax.numpy, seed)
        first, floats = episode.state, vectors.float_leaves(episode.state)
        episode, *outcome = plant.advance(
            jax.numpy, episode._replace(state=vectors.unpack(state, first, floats)), action
        )
        return *(vectors.pack(jax.numpy, each, floats) for each in (first, episode.state)), *outcome

    return jax.vmap(advance)(*rows)
