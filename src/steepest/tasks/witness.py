"""What a task does, as facts: they show a change in a data file or a compiled library, which no text does."""

from typing import Any

import numpy as np

from steepest.core import tracing
from steepest.core.trees import Array
from steepest.tasks.facts import Facts, scattered, summary

_EPISODES = 3
_TOLERANCES = {3: 1e-6, 20: 1e-4}  # By the number of steps, since rounding errors grow.


def played(task: Any, simulations: Any) -> Facts:
    """A few short episodes with fixed seeds and actions, in one slot."""
    facts = {}
    for seed, actions in enumerate(_actions(task.actions, min(max(_TOLERANCES), task.horizon))):
        seen, rewards = [simulations.reset(np.zeros(1, int), np.full(1, seed, np.uint64))], []
        for action in actions:
            step = simulations.step(action[None], None)
            task.overhead_steps += 1
            seen.append(step.observation)
            rewards.append(step.reward)
            if np.any(step.terminated) or np.any(step.truncated) or not np.isfinite(step.observation).all():
                break
        for count, tolerance in _TOLERANCES.items():
            for name, rows in (("rewards", rewards), ("observations", seen)):
                facts[f"the {name} in {count} steps of trial episode {seed + 1}"] = summary(rows[:count], tolerance)
    return facts


def traced(plant: Any) -> Facts:
    """The numbers built into a compiled plant's step, in every branch. To play it would mean compiling it."""
    import jax

    def first_step(seed: Array, action: Array) -> Any:
        episode, *outcome = plant.advance(jax.numpy, plant.begin(jax.numpy, seed), action)
        return plant.see(jax.numpy, episode), outcome

    program = tracing.trace(first_step, np.uint64(0), np.zeros(plant.actions.size, plant.actions.dtype))
    arrays = [np.ravel(part) for part in tracing.contents(program) if not isinstance(part, str)]
    tolerance = 2e-7 if any(array.dtype == np.float32 for array in arrays) else 1e-9
    return {f"the numbers in its step, as JAX {jax.__version__} traces it": summary(np.hstack(arrays).real, tolerance)}


def _actions(layout: Any, steps: int) -> Array:
    draws = scattered(_EPISODES * steps * layout.size).reshape(_EPISODES, steps, layout.size)
    offset, scale = layout.units()
    levels = np.clip(offset + scale * (2 * draws[..., : layout.continuous] - 1), layout.low, layout.high)
    choices = np.floor(draws[..., layout.continuous :] * [span.stop - span.start for span in layout.logits])
    return np.concatenate([levels, choices], axis=-1).astype(layout.dtype)
