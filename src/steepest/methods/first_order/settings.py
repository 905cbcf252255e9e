"""Settings of back-propagation through time."""

from dataclasses import dataclass

from steepest.core.errors import SteepestError
from steepest.methods.declare import Method, count, number, positive, switch
from steepest.policy.actors.base import Actor
from steepest.tasks.base import Task
from steepest.tasks.plant.smoothness import gradient_obstacle

MAX_GRADIENT_NUMBERS = 200_000_000


@dataclass(frozen=True, kw_only=True)
class BPTT(Method):
    """Back-propagation through time: the exact gradient of each episode's return. For a smooth Plant."""

    name, family = "bptt", "first_order"
    episodes: int = count(None, "for each update", high=65_536)
    step_size: float = positive(None, "Adam's first; for a Controller, in units of each parameter's scale")
    decay: int = count(60, "updates after which the step size has halved; 0 keeps it fixed", low=0)
    clip: float = positive(3.0, "the longest that an episode's gradient may be, in median lengths")
    leak: float = number(1.0, "share of a saturated action's gradient that passes, where it points inward", high=1)
    normalise: bool = switch(True, "normalise observations")

    def check(self, task: Task, actor: Actor) -> None:
        if obstacle := gradient_obstacle(task, actor):
            raise SteepestError(f"bptt cannot train on {task.label}: {obstacle}. Choose another method, or auto.")
        if self.episodes * actor.size > MAX_GRADIENT_NUMBERS:
            raise SteepestError(
                f"bptt would hold {self.episodes:,} gradients of {actor.size:,} parameters; the limit is "
                f"{MAX_GRADIENT_NUMBERS:,} numbers. Use fewer episodes, or a smaller policy."
            )

    def least_steps(self, size: int, episode_steps: int) -> int:
        return self.episodes * episode_steps
