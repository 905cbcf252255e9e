"""Any Gymnasium environment, as a task."""

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import gymnasium
import numpy as np
from gymnasium import wrappers

from steepest.errors import SteepestError, whole_number
from steepest.policy.spaces import Actions, Observations
from steepest.tasks.base import MAX_HORIZON, Simulations, Step, Task
from steepest.tasks.fingerprint import fingerprint
from steepest.trees import Array

Env: TypeAlias = gymnasium.Env[Any, Any]

EPISODE_CAP = 10_000
"""Episodes of an environment with no time limit are truncated after this many steps."""

_TRANSPARENT = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)


class EnvironmentTask(Task):
    """`env` is only inspected, unless `make` is None: then it is the one copy that there can be."""

    path = "in-process"
    max_slots = 16

    def __init__(self, env: Env, make: Callable[[], Env] | None) -> None:
        self.env, self.make = env, make
        if make is None:
            self.copyable, self.max_slots = False, 1
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.label = env.spec.id if env.spec else type(env.unwrapped).__name__
        for layer in layers(env):
            if isinstance(layer, wrappers.NormalizeObservation | wrappers.NormalizeReward):
                raise SteepestError(
                    f"Remove the {type(layer).__name__} wrapper: its statistics would not be part of the "
                    "policy. Steepest's built-in normaliser already scales observations and rewards."
                )
        limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, wrappers.TimeLimit)]
        self.time_limited = bool(limits)
        self.horizon = whole_number("The time limit", min(limits, default=EPISODE_CAP), most=MAX_HORIZON)
        period = getattr(env.unwrapped, "dt", None)
        self.dt = float(period) if isinstance(period, float) else None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("env", "_twin")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, env=state["make"]())

    def simulations(self, count: int, threads: int) -> Simulations:
        envs = [self.make() for _ in range(count)] if self.make else [self.env]
        if len({id(env.unwrapped) for env in envs}) < count:
            raise SteepestError("The task's function returned the same environment twice. Make a new one each time.")
        return Environments(envs, self.observations, self.actions, owned=self.make is not None)

    def fingerprint(self) -> str:
        return fingerprint(self.horizon, [(type(layer), _arguments(layer)) for layer in layers(self.env)])

    def fastest(self, allow_jax: bool = True) -> Task:
        is_compiled = type(self.env.unwrapped).__module__.startswith("gymnasium.envs.classic_control.")
        return (self._twin if allow_jax or not is_compiled else None) or self

    @functools.cached_property
    def _twin(self) -> Task | None:
        core = self.env.unwrapped
        *outer, _ = layers(self.env)
        patched = any(inspect.isroutine(value) for layer in layers(self.env) for value in vars(layer).values())
        if patched or core.render_mode == "human" or any(type(layer) not in _TRANSPARENT for layer in outer):
            return None
        twin: Task | None = None
        if type(core).__module__.startswith("gymnasium.envs.mujoco."):
            from steepest.tasks import mujoco_v5

            twin = mujoco_v5.twin(core, self.horizon)
        elif type(core).__module__.startswith("gymnasium.envs.classic_control."):
            from steepest.tasks import classic

            twin = classic.twin(core, self.horizon)
        fits = twin and twin.observations.space.fits(self.observations.space) and twin.actions == self.actions
        return twin if fits else None


def layers(env: Env) -> Iterator[Any]:
    """Each wrapper from the outside in, then the environment itself."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    yield env


def _arguments(layer: Any) -> dict[str, Any]:
    """The present values of a layer's constructor arguments, and a MuJoCo environment's model."""
    names = set(inspect.signature(type(layer).__init__).parameters) - {"env", "render_mode"}
    if type(layer).__module__.startswith("gymnasium.envs.classic_control."):
        names |= {name for name, value in vars(layer).items() if type(value) is float}
    found = {name: value for name, value in vars(layer).items() if name.lstrip("_") in names}
    if type(getattr(layer, "model", None)).__name__ == "MjModel":
        from steepest.tasks.mujoco_model import physical_constants

        found["model"] = physical_constants(layer.model)
    return found | {"recorded": getattr(layer, "_saved_kwargs", None)}


class Environments(Simulations):
    """One environment for each slot. A slot is saved as its episode's seed and actions, and replayed.

    Each slot has its own stream of the global random generators, so that an environment which draws
    from them repeats whatever shares its process.
    """

    def __init__(self, envs: list[Env], observations: Observations, actions: Actions, owned: bool) -> None:
        self._envs, self._observations, self._actions, self._owned = envs, observations, actions, owned
        self._streams = [np.random.MT19937(0) for _ in envs]
        self._seeds = [0] * len(envs)
        self._taken: list[list[Array]] = [[] for _ in envs]
        self._latest = np.zeros((len(envs), observations.size))
        # Python's generator cannot be swapped, and reseeding it costs as much as a cheap step.
        self._uses_random = any(_may_use_random(layer) for layer in layers(envs[0]))

    def reset(self, slots: Array, seeds: Array) -> Array:
        with self._own_generators():
            for slot, seed in zip(slots.tolist(), seeds.tolist(), strict=True):
                self._seeds[slot], self._taken[slot] = seed, []
                self._enter(slot)
                np.random.seed(seed)
                result = self._envs[slot].reset(seed=seed)
                if not (isinstance(result, tuple) and len(result) == 2):
                    raise SteepestError("The environment's reset() must return (observation, info).")
                self._latest[slot] = self._observations.flatten(np, result[0])
        return self._latest[slots]

    def step(self, actions: Array, running: Array | None) -> Step:
        count = len(self._envs)
        rewards, terminated, truncated = np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)
        with self._own_generators():
            for slot in range(count) if running is None else np.flatnonzero(running).tolist():
                rewards[slot], terminated[slot], truncated[slot] = self._step_one(slot, actions[slot])
        return Step(self._latest.copy(), rewards, terminated, truncated)

    def snapshot(self, slot: int) -> dict[str, Array]:
        taken = np.array(self._taken[slot], self._actions.dtype).reshape(-1, self._actions.size)
        return {"seed": np.uint64(self._seeds[slot]), "actions": taken, "latest": self._latest[slot].copy()}

    def restore(self, slot: int, saved: Mapping[str, Array]) -> bool:
        self.reset(np.array([slot]), np.reshape(saved["seed"], 1))
        with self._own_generators():
            ended = any(any(self._step_one(slot, action)[1:]) for action in saved["actions"])
        return not ended and np.array_equal(self._latest[slot], saved["latest"])

    def close(self) -> None:
        for env in self._envs if self._owned else ():
            env.close()

    def _step_one(self, slot: int, action: Array) -> tuple[float, bool, bool]:
        self._taken[slot].append(action)
        self._enter(slot)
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

    def _enter(self, slot: int) -> None:
        np.random.set_bit_generator(self._streams[slot])
        if self._uses_random:
            random.seed(self._seeds[slot] << 32 | len(self._taken[slot]))

    @contextlib.contextmanager
    def _own_generators(self) -> Iterator[None]:
        stream, state = np.random.get_bit_generator(), self._uses_random and random.getstate()
        try:
            yield
        finally:
            np.random.set_bit_generator(stream)
            if state:
                random.setstate(state)


def _may_use_random(layer: Any) -> bool:
    """Whether the module that defines a layer imports `random`, or anything from it."""
    methods = [value for value in vars(type(layer)).values() if inspect.isfunction(value)]
    return any(
        value is random or (inspect.isroutine(value) and isinstance(getattr(value, "__self__", 0), random.Random))
        for method in (*methods, type(layer).step)
        for value in getattr(method, "__globals__", {}).values()
    )
