"""Stepping Gymnasium environments, one for each slot."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.policy.spaces import Actions, Observations
from steepest.tasks.base import Simulations, Step
from steepest.tasks.gym import global_random

TRANSPARENT = (gymnasium.wrappers.TimeLimit, gymnasium.wrappers.OrderEnforcing, gymnasium.wrappers.PassiveEnvChecker)
"""Wrappers that change no step."""


def layers(env: Any) -> Iterator[Any]:
    """Each wrapper from the outside in, then the environment itself."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    yield env


class Environments(Simulations):
    """A slot is saved as its episode's seed and actions, and restored by replaying them.

    Each slot has its own stream of the global random generators, so that an environment which draws
    from them repeats whatever shares its process. Python's cannot be swapped, and reseeding it costs as
    much as a cheap step, so that is done at each step only where the code imports it.
    """

    def __init__(self, envs: list[Any], observations: Observations, actions: Actions, owned: bool) -> None:
        self._envs, self._observations, self._actions = envs, observations, actions
        self._owned = owned
        self._uses_random = any(global_random.may_use_random(type(layer)) for layer in layers(envs[0]))
        self._streams = [np.random.MT19937(0) for _ in envs]
        self._seeds = [0] * len(envs)
        self._taken: list[list[Array]] = [[] for _ in envs]
        self._latest = np.zeros((len(envs), observations.size))

    def reset(self, slots: Array, seeds: Array) -> Array:
        with global_random.borrowed():
            for slot, seed in zip(slots.tolist(), seeds.tolist(), strict=True):
                self._seeds[slot], self._taken[slot] = seed, []
                global_random.set_stream(self._streams[slot])
                np.random.seed(seed)
                random.seed(seed << 32)
                result = self._envs[slot].reset(seed=seed)
                if not (isinstance(result, tuple) and len(result) == 2):
                    raise SteepestError("The environment's reset() must return (observation, info).")
                self._latest[slot] = self._observations.flatten(np, result[0])
        return self._latest[slots]

    def step(self, actions: Array, running: Array | None) -> Step:
        count = len(self._envs)
        rewards, terminated, truncated = np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)
        stream, state = global_random.get_stream(), self._uses_random and random.getstate()
        try:  # `borrowed`, without its cost at every step.
            for slot in range(count) if running is None else running.nonzero()[0].tolist():
                rewards[slot], terminated[slot], truncated[slot] = self._step_one(slot, actions[slot])
        finally:
            global_random.set_stream(stream)
            if state:
                random.setstate(state)
        return Step(self._latest.copy(), rewards, terminated, truncated)

    def snapshot(self, slot: int) -> dict[str, Array]:
        taken: Array = np.array(self._taken[slot], self._actions.dtype).reshape(-1, self._actions.size)
        return {"seed": np.uint64(self._seeds[slot]), "actions": taken, "latest": self._latest[slot].copy()}

    def restore(self, slot: int, saved: Mapping[str, Array]) -> bool:
        self.reset(np.array([slot]), np.reshape(saved["seed"], 1))
        with global_random.borrowed():
            ended = any(any(self._step_one(slot, action)[1:]) for action in saved["actions"])
        return not ended and np.array_equal(self._latest[slot], saved["latest"], equal_nan=True)

    def close(self) -> None:
        for env in self._envs if self._owned else ():
            env.close()

    def _step_one(self, slot: int, action: Array) -> tuple[float, bool, bool]:
        taken = self._taken[slot]
        taken.append(action)
        global_random.set_stream(self._streams[slot])
        if self._uses_random:
            random.seed(self._seeds[slot] << 32 | len(taken))
        result = self._envs[slot].step(self._actions.decode(np, action))
        try:
            observation, reward, terminated, truncated, _ = result
            if not isinstance(reward, float):
                reward = np.asarray(reward).item() + 0.0
        except (TypeError, ValueError) as error:
            raise SteepestError(
                "The environment's step() must return (observation, reward, terminated, truncated, info), "
                f"with one number as the reward: {error}"
            ) from error
        self._latest[slot] = self._observations.flatten(np, observation)
        return reward, bool(terminated), bool(truncated)
