"""Settings of nominal control."""

from dataclasses import dataclass

from steepest.core.errors import SteepestError
from steepest.methods.declare import Method, count, number, positive, switch
from steepest.policy.actors.base import Actor
from steepest.tasks.base import Task
from steepest.tasks.linear.system import LinearSystem


@dataclass(frozen=True, kw_only=True)
class Nominal(Method):
    """Fit A and B by least squares, and use the fit's Riccati gain. For linear systems."""

    name, family = "nominal", "model"
    episodes: int = count(None, "rollouts between fits, at least")
    growth: float = number(None, "and this share of the rollouts so far, if that is more")
    excitation: float = positive(None, "first noise on the inputs, in typical inputs")
    match_noise: bool = switch(None, "raise it until it moves the state as much as the system's own noise")

    def check(self, task: Task, actor: Actor) -> None:
        if not isinstance(task, LinearSystem):
            raise SteepestError(
                f"nominal needs a linear system with a quadratic cost, and {task.label} is not one. "
                "For a Plant, steepest.linearize(plant, state, action).lqr() gives the model-based design."
            )
        if not actor.is_gain or actor.history > 1 or actor.bias:
            raise SteepestError(f"nominal gives a gain for u = -Kx, so it cannot train this policy ({actor}).")

    def least_steps(self, size: int, episode_steps: int) -> int:
        return self.episodes * episode_steps
