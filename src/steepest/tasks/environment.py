"""Any Gymnasium environment, as a task."""

import functools
import importlib
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import gymnasium
from gymnasium import wrappers

from steepest.errors import SteepestError, whole_number
from steepest.tasks.base import MAX_HORIZON, Simulations, Task
from steepest.tasks.environment_simulations import Environments, layers
from steepest.tasks.fingerprint import fingerprint, settings
from steepest.tasks.global_random import make_repeatably

Env: TypeAlias = gymnasium.Env[Any, Any]

EPISODE_CAP = 10_000
"""Episodes of an environment with no time limit are truncated after this many steps."""

_TRANSPARENT = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)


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
            importlib.import_module("steepest.tasks.mujoco_model")  # Keeps MuJoCo's log out of the folder.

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
        telling = [layer for layer in layers(self.env) if type(layer) not in _TRANSPARENT]
        return fingerprint(self.horizon, [(type(layer), _arguments(layer)) for layer in telling])

    def fastest(self, allow_jax: bool = True) -> Task:
        return self._twin.fastest(allow_jax) if self._twin else self

    @functools.cached_property
    def _twin(self) -> Task | None:
        core = self.env.unwrapped
        *outer, _ = layers(self.env)
        patched = any(map(_is_patched, layers(self.env)))
        if (
            patched
            or not self.time_limited
            or core.render_mode == "human"
            or any(type(layer) not in _TRANSPARENT for layer in outer)
        ):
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


def _is_patched(layer: Any) -> bool:
    """Whether a method of one of Gymnasium's objects was replaced, on the object or on its class."""
    members = [member for base in type(layer).__mro__ for member in vars(base).values() if inspect.isfunction(member)]
    homes = {str(member.__globals__.get("__name__")).partition(".")[0] for member in members}
    return any(map(callable, vars(layer).values())) or not homes <= {"gymnasium", "typing"}


def _arguments(layer: Any) -> dict[str, Any]:
    """The present values of a layer's settings, and a MuJoCo environment's model."""
    found = settings(layer)
    if type(layer).__module__.startswith("gymnasium.envs.classic_control."):
        found |= {name: value for name, value in vars(layer).items() if type(value) is float}
    if type(vars(layer).get("model")).__name__ == "MjModel":
        from steepest.tasks.mujoco_model import physical_constants

        found["model"] = physical_constants(layer.model)
    made_with = layer.spec.kwargs if layer is layer.unwrapped and layer.spec else vars(layer).get("_saved_kwargs", {})
    # A list or a dict that the layer keeps may be a log, and `settings` has already judged it.
    kept = [id(value) for value in vars(layer).values() if isinstance(value, list | dict)]
    recorded = {name: value for name, value in made_with.items() if name != "render_mode" and id(value) not in kept}
    return found | {"recorded": recorded}
