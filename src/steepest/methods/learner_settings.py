"""What the settings of all methods that learn from trajectories share. Nothing here imports JAX."""

from dataclasses import dataclass

from steepest.core.errors import SteepestError
from steepest.methods.declare import Method, count, positive, switch
from steepest.policy.actors.base import Actor
from steepest.policy.actors.network import as_network
from steepest.tasks.base import Task

MAX_BATCH_NUMBERS = 500_000_000


@dataclass(frozen=True, kw_only=True)
class LearnerMethod(Method):
    family = "learner"
    batch: int = count(None, "steps for each update")
    slots: int = count(None, "simulations run side by side", high=65_536)
    gamma: float = positive(None, "discount", high=1)
    normalise: bool = switch(True, "normalise observations")

    @property
    def rows_per_step(self) -> int:
        """How many rows of inputs an update holds at once, for each new step."""
        return 1

    def check(self, task: Task, actor: Actor) -> None:
        inputs, steps = as_network(actor, self.name).input_size, self.least_steps(actor.size, task.horizon)
        if steps * self.rows_per_step * inputs > MAX_BATCH_NUMBERS:
            raise SteepestError(
                f"A batch of {steps:,} steps of {inputs:,} inputs would pass the limit of "
                f"{MAX_BATCH_NUMBERS:,} numbers in an update. Use a smaller batch."
            )

    def least_steps(self, size: int, episode_steps: int) -> int:
        return self.batch // self.slots * self.slots
