"""Settings of nominal control."""

from dataclasses import dataclass

from steepest.core.errors import SteepestError
from steepest.methods.declare import Method, count, number, positive, switch
from steepest.policy.actors.base import Actor
from steepest.policy.actors.ready import LQG
from steepest.tasks.base import Task
from steepest.tasks.linear.system import LinearSystem

LQG_EPISODES = 18  # Nine designs, each played for its return and for its measures.


@dataclass(frozen=True, kw_only=True)
class Nominal(Method):
    """The Riccati gain of a least-squares fit, on a linear system; on a Loop, LQG with integral action."""

    name, family = "nominal", "model"
    episodes: int = count(None, "rollouts between fits, at least")
    growth: float = number(None, "and this share of the rollouts so far, if that is more")
    excitation: float = positive(None, "first noise on the inputs, in typical inputs")
    match_noise: bool = switch(None, "raise it until it moves the state as much as the system's own noise")

    def check(self, task: Task, actor: Actor) -> None:
        if hasattr(task, "design"):  # A Loop, which is not imported here since that loads SciPy.
            if not isinstance(getattr(actor.controller, "function", None), LQG):
                raise SteepestError(f'On a Loop, nominal designs the policy "lqg", and not this one ({actor}).')
            if self.episodes < LQG_EPISODES:
                raise SteepestError(f"On a Loop, nominal needs at least {LQG_EPISODES} episodes for each round.")
            return
        if not isinstance(task, LinearSystem):
            raise SteepestError(
                f"nominal needs a linear system or a Loop, and {task.label} is neither. "
                "For a Plant, steepest.linearize(plant, state, action).lqr() gives the model-based design."
            )
        if not actor.is_gain or actor.history > 1 or actor.bias:
            raise SteepestError(f"nominal gives a gain for u = -Kx, so it cannot train this policy ({actor}).")

    def least_steps(self, size: int, episode_steps: int) -> int:
        return self.episodes * episode_steps
