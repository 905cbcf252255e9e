"""Any Gymnasium environment, as a task."""

import functools
import importlib
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import gymnasium
from gymnasium import wrappers

from steepest.core.errors import SteepestError, whole_number
from steepest.tasks.base import MAX_HORIZON, Simulations, Task
from steepest.tasks.gym.global_random import make_repeatably
from steepest.tasks.gym.identity import environment_fingerprint
from steepest.tasks.gym.simulations import Environments, layers

Env: TypeAlias = gymnasium.Env[Any, Any]

EPISODE_CAP = 10_000
"""Episodes of an environment with no time limit are truncated after this many steps."""


class EnvironmentTask(Task):
    """`env` is only inspected, unless `make` is None: then it is the one copy that there can be.

    An `owned` one was made by Steepest, and is closed when the task is dropped or Python exits.
    """

    path = "in-process"
    max_slots = 16

    def __init__(self, env: Env, make: Callable[[], Env] | None, owned: bool = False) -> None:
        if owned:
            weakref.finalize(self, env.close)
        self.env, self.make = env, make
        self._uses_mujoco = "mujoco" in sys.modules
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
        dropped = ("env", "_twin") if self.make else ("_twin",)
        return {name: value for name, value in vars(self).items() if name not in dropped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._uses_mujoco:
            importlib.import_module("steepest.tasks.mujoco.model")  # Keeps MuJoCo's log out of the folder.

    @functools.cached_property
    def env(self) -> Env:
        """Made again in another process only if it is inspected there."""
        assert self.make is not None
        env: Env = make_repeatably(self.make)
        weakref.finalize(self, env.close)
        return env

    def simulations(self, count: int, threads: int) -> Simulations:
        envs = [make_repeatably(self.make) for _ in range(count)] if self.make else [self.env]
        if len({id(env.unwrapped) for env in envs}) < count:
            raise SteepestError("The task's function returned the same environment twice. Make a new one each time.")
        return Environments(envs, self.observations, self.actions, owned=self.make is not None)

    def fingerprint(self) -> str:
        return environment_fingerprint(self.env, self.horizon)
