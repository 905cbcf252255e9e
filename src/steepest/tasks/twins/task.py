"""A Gymnasium environment that runs as its twin, where it provably has one."""

import functools
import inspect
from typing import Any

from steepest.tasks.base import Task
from steepest.tasks.gym.simulations import layers
from steepest.tasks.gym.task import EnvironmentTask, Findings
from steepest.tasks.identity import TRANSPARENT


class GymnasiumTask(EnvironmentTask):
    def fastest(self, allow_jax: bool = True) -> Task:
        return self._twin.fastest(allow_jax) if self._twin else self

    def _examine(self) -> Findings:
        return Findings(self._declared_observations().space) if self._twin else super()._examine()

    @functools.cached_property
    def _twin(self) -> Task | None:
        core = self.env.unwrapped
        *outer, _ = layers(self.env)
        patched = any(map(_is_patched, layers(self.env)))
        if (
            patched
            or not self.declared_limit
            or core.render_mode == "human"
            or any(type(layer) not in TRANSPARENT for layer in outer)
        ):
            return None
        twin: Task | None = None
        if type(core).__module__.startswith("gymnasium.envs.mujoco."):
            from steepest.tasks.twins import mujoco_v5

            twin = mujoco_v5.twin(core, self.horizon)
        elif type(core).__module__.startswith("gymnasium.envs.classic_control."):
            from steepest.tasks.twins import classic

            twin = classic.twin(core, self.horizon)
        fits = (
            twin and twin.observations.space.fits(self._declared_observations().space) and twin.actions == self.actions
        )
        return twin if fits else None


def _is_patched(layer: Any) -> bool:
    """Whether a method of one of Gymnasium's objects was replaced, on the object or on its class."""
    members = [member for base in type(layer).__mro__ for member in vars(base).values() if inspect.isfunction(member)]
    homes = {str(member.__globals__.get("__name__")).partition(".")[0] for member in members}
    return any(map(callable, vars(layer).values())) or not homes <= {"gymnasium", "typing"}
