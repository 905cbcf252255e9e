"""Any `dm_env.Environment`, such as dm_control's, as a Gymnasium environment."""

import dataclasses
import math
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from steepest.core.errors import SteepestError

_CONTROL = "dm_control.rl.control"


def is_dm_env(given: Any) -> bool:
    """By its methods, since wrappers often derive from nothing."""
    methods = ("reset", "step", "action_spec", "observation_spec")
    is_other = isinstance(given, type | gymnasium.Env) or hasattr(given, "all_env_ids")  # The last is an EnvPool.
    return not is_other and all(hasattr(given, name) for name in methods)


def adapt(environment: Any) -> "DmEnvironment":
    return DmEnvironment(environment, type(getattr(environment, "task", environment)))


@dataclasses.dataclass(eq=False)
class DmEnvironment(gymnasium.Env[Any, Any]):
    """A dm_env takes no seed. Its generators are found and seeded for each episode, as any environment's are.

    `kind` is the class that says what the task is. Being foreign code, it puts trial episodes in the task's identity.
    """

    environment: Any
    kind: type
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __post_init__(self) -> None:
        environment, control = self.environment, sys.modules.get(_CONTROL)
        self.observation_space = _space(environment.observation_spec())
        self.action_space = _space(environment.action_spec())
        self.dt = float(environment.control_timestep()) if hasattr(environment, "control_timestep") else None
        self.metadata = (
            self.metadata | {"render_fps": self.dt and 1 / self.dt} if hasattr(environment, "physics") else {}
        )
        is_dm_controls = self.kind.__module__.startswith("dm_control.")  # Its classes have names such as Move.
        self.label = f"{self.kind.__module__.rpartition('.')[2]}." * is_dm_controls + self.kind.__name__
        self._divergence = control.PhysicsError if control else ()
        is_plain = control and type(environment) is control.Environment  # A wrapper may count steps in its own way.
        self.time_limit = (
            math.ceil(environment._step_limit) if is_plain and environment._step_limit < math.inf else None
        )
        # The suite's own tasks only read the physics to observe it. Another's might draw noise, or keep a history.
        is_suites = is_plain and self.kind.__module__.startswith("dm_control.suite.")
        self._may_skip = is_suites and not (
            environment._flat_observation or "get_observation" in vars(environment.task)
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        generator = getattr(getattr(self.environment, "task", None), "random", None)
        if seed is not None and isinstance(generator, np.random.RandomState):
            generator.seed(seed)  # The episode is then the first of one that was loaded with this seed.
        self._seen = self.environment.reset().observation
        return self._seen, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        try:
            step = self.environment.step(action)
        except self._divergence:
            return self._seen, math.nan, True, False, {}
        self._seen, is_last = self._seen if step.observation is None else step.observation, step.last()
        terminated = is_last and not np.any(step.discount)
        return self._seen, 0.0 if step.reward is None else step.reward, terminated, is_last and not terminated, {}

    def step_unseen(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """A step whose observation is only needed if it ends the episode."""
        if not self._may_skip:
            return self.step(action)
        task = self.environment.task
        task.get_observation = _nothing
        try:
            result = self.step(action)
        finally:
            del task.get_observation
        return (task.get_observation(self.environment.physics), *result[1:]) if result[2] or result[3] else result

    def render(self) -> Any:
        physics = self.environment.physics
        return physics.render(480, 640, camera_id=0 if physics.model.ncam else -1)

    def close(self) -> None:
        getattr(self.environment, "close", bool)()


def _nothing(physics: Any) -> None:
    return None


def _space(spec: Any) -> gymnasium.Space[Any]:
    """A dict's keys are sorted, as shimmy sorts them, so that a policy fits both."""
    if isinstance(spec, Mapping):
        return spaces.Dict([(key, _space(spec[key])) for key in sorted(spec)])
    if isinstance(spec, tuple | list):
        return spaces.Tuple(map(_space, spec))
    if hasattr(spec, "num_values"):
        return spaces.Discrete(spec.num_values, dtype=spec.dtype)
    kind = np.dtype(spec.dtype).kind
    if kind not in "fiub":
        raise SteepestError(f"A dm_env's arrays must hold numbers, and {spec} does not.")
    if not hasattr(spec, "minimum"):
        return spaces.Box(-np.inf, np.inf, spec.shape, spec.dtype if kind == "f" else np.float64)
    low, high = (np.broadcast_to(bound, spec.shape) for bound in (spec.minimum, spec.maximum))
    return spaces.Box(low, high, spec.shape, spec.dtype)
