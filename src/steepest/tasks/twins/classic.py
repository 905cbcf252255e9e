"""Gymnasium's classic-control tasks as compiled plants, and in NumPy for jobs too short to compile."""

from typing import Any

import numpy as np

from steepest.core import seeds
from steepest.core.trees import Array
from steepest.tasks.base import ArraySimulations, Simulations, Step, Task
from steepest.tasks.plant.task import Plant
from steepest.tasks.twins.classic_dynamics import DEFINITIONS, Definition


def twin(env: Any, horizon: int) -> Plant | None:
    define = DEFINITIONS.get(type(env).__name__)
    definition = define(env) if define else None
    return None if definition is None else ClassicPlant(env, definition, horizon)


class ClassicPlant(Plant):
    is_twin = True

    def __init__(self, env: Any, definition: Definition, horizon: int) -> None:
        low, high, step, observe = definition

        def reset(key: Array) -> Array:
            seed = key[0].astype(np.uint64) << 32 | key[1]
            return np.array(low) + np.subtract(high, low) * seeds.uniform(key.__array_namespace__(), seed, len(low))

        super().__init__(
            reset,
            lambda state, action, key: step(key.__array_namespace__(), state, action),
            env.action_space,
            horizon,
            lambda state, key: observe(key.__array_namespace__(), state).astype(np.float32),
            termination="neutral",
        )
        # Both are known, and finding them by tracing would import JAX.
        self.observation_space, self.obstacle = env.observation_space, None
        self._uncompiled = ClassicArrays(self, definition)

    def fastest(self, allow_jax: bool = True) -> Task:
        return self if allow_jax else self._uncompiled


class ClassicArrays(Task):
    cheap = True
    max_slots = 1024
    may_need_memory = False

    def __init__(self, plant: Plant, definition: Definition) -> None:
        self.observation_space, self.action_space = plant.observation_space, plant.action_space
        self.horizon, self.label = plant.horizon, plant.label
        self._plant, self._definition = plant, definition

    def simulations(self, count: int, threads: int) -> Simulations:
        return ClassicSimulations(self._definition, count, discrete=bool(self.actions.logits))


class ClassicSimulations(ArraySimulations):
    def __init__(self, definition: Definition, count: int, discrete: bool) -> None:
        self._low, self._high, self._step, self._observe = definition
        self._discrete, self._columns = discrete, np.zeros((len(self._low), count))
        self.state = {"state": self._columns.T}

    def reset(self, slots: Array, seeds: Array) -> Array:
        for slot, seed in zip(slots.tolist(), seeds.tolist(), strict=True):
            self._columns[:, slot] = np.random.default_rng(seed).uniform(self._low, self._high)
        return self._observation()[slots]

    def step(self, actions: Array, running: Array | None) -> Step:
        action = actions[:, 0].astype(int) if self._discrete else actions.T.astype(float)
        state, reward, terminated = self._step(np, self._columns, action)
        np.copyto(self._columns, state, where=True if running is None else running)
        count = len(actions)
        return Step(self._observation(), np.full(count, reward, float), np.full(count, terminated, bool))

    def _observation(self) -> Array:
        return self._observe(np, self._columns).T.astype(np.float32, order="C").astype(float)
