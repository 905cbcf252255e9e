"""A Gymnasium environment that runs as its twin, where it provably has one."""

import copy
import functools

from steepest.tasks.base import Task
from steepest.tasks.gym.task import EnvironmentTask, Findings, HeldEnvironment
from steepest.tasks.repeat import held


class GymnasiumTask(EnvironmentTask):
    _reports = False

    def reporting(self) -> Task:
        if not self._twin:
            return self
        task = copy.copy(self)
        task._reports = True  # A twin has no `info`.
        return task

    def fastest(self, allow_jax: bool = True) -> Task:
        return self._twin.fastest(allow_jax) if self._twin else self

    def _examine(self) -> Findings:
        return Findings(self._declared_observations().space) if self._twin else super()._examine()

    @functools.cached_property
    def _twin(self) -> Task | None:
        core = self.env.unwrapped
        if self._reports or not (self.is_stock and self.declared_limit) or core.render_mode == "human":
            return None
        if isinstance(self.env, HeldEnvironment):
            unheld = GymnasiumTask(self.env.env, None)._twin
            return unheld and held(unheld, self.env.num_repeats)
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
