"""Stepping a `Plant` from Python, compiled or not."""

import functools
from typing import Any

import gymnasium
import numpy as np

from steepest.core import trees
from steepest.core.runtime import jax_scope, jit
from steepest.core.trees import Array
from steepest.tasks.base import ArraySimulations, Step
from steepest.tasks.gym.simulations import Environments
from steepest.tasks.plant.dynamics import Dynamics, Episode


class PlantEnvironment(gymnasium.Env[Any, Any]):
    """A plant that JAX cannot trace, on the general path."""

    def __init__(self, plant: Dynamics) -> None:
        self._plant = plant
        self.observation_space, self.action_space = plant.observation_space, plant.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        with jax_scope():
            self.episode = self._plant.begin(np, np.array(seed or 0, np.uint64))
            return self._plant.sight(np, self.episode), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        plant = self._plant
        with jax_scope():
            self.episode, reward, terminated = plant.advance(np, self.episode, plant.actions.encode(np, action))
            return plant.sight(np, self.episode), float(reward), bool(terminated), False, {}


class StepwiseSimulations(Environments):
    """Such environments, with their true states in view."""

    def __init__(self, plant: Dynamics, count: int) -> None:
        self._plants = [PlantEnvironment(plant) for _ in range(count)]
        super().__init__(list(self._plants), plant.observations, plant.actions, owned=True)

    def true_states(self) -> Any:
        """A row for each slot. What is not a number, such as a simulator's handle, is left out."""
        states = [trees.flatten(env.episode.state) for env in self._plants]

        def rows(path: str, leaf: Any) -> Array:
            is_numeric = isinstance(leaf, int | float) or hasattr(leaf, "dtype")
            return np.array([state[path] for state in states]) if is_numeric else None

        return trees.map_leaves(rows, self._plants[0].episode.state)


class PlantSimulations(ArraySimulations):
    """A compiled plant stepped from Python, for controllers that JAX cannot trace and for evaluation."""

    def __init__(self, plant: Dynamics, count: int) -> None:
        import jax

        self._plant, self._seeds, self._leaves = plant, np.zeros(count, np.uint64), jax.tree.leaves
        episodes, _ = _run(_begin, plant, self._seeds)
        self._structure: Any = jax.tree.structure(episodes)
        self._store(episodes)

    def reset(self, slots: Array, seeds: Array) -> Array:
        self._seeds[slots] = seeds
        episodes, observations = _run(_begin, self._plant, self._seeds)
        for rows, fresh in zip(self.state.values(), self._leaves(episodes), strict=True):
            rows[slots] = np.asarray(fresh)[slots]
        return np.asarray(observations)[slots]

    def step(self, actions: Array, running: Array | None) -> Step:
        episodes, *step = _run(_advance, self._plant, self._episodes(), actions.astype(self._plant.actions.dtype))
        self._store(episodes)
        observation, reward, terminated = map(np.array, step)
        return Step(observation, reward, terminated)

    def true_states(self) -> Any:
        return self._episodes().state

    def _episodes(self) -> Any:
        return self._structure.unflatten(self.state.values())

    def _store(self, episodes: Episode) -> None:
        self.state = {str(index): np.array(rows) for index, rows in enumerate(self._leaves(episodes))}


def _run(program: Any, *arguments: Any) -> Any:
    with jax_scope():
        return program(*arguments)


@jit(static_argnums=0)
def _begin(plant: Dynamics, seeds: Array) -> Any:
    import jax

    episodes = jax.vmap(functools.partial(plant.begin, jax.numpy))(seeds)
    return episodes, jax.vmap(functools.partial(plant.see, jax.numpy))(episodes)


@jit(static_argnums=0)
def _advance(plant: Dynamics, episodes: Episode, actions: Array) -> Any:
    import jax

    episodes, *outcome = jax.vmap(functools.partial(plant.advance, jax.numpy))(episodes, actions)
    return episodes, jax.vmap(functools.partial(plant.see, jax.numpy))(episodes), *outcome
