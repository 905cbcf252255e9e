"""One method and policy within a run."""

from typing import NamedTuple

from steepest.methods.declare import Method
from steepest.policy.shapes import MLP, Shape

ROLES = ("main", "rival", "opening", "finish")


class Stage(NamedTuple):
    """An "opening" runs before the others. A "rival" takes turns with the "main" stage. A "finish" follows it."""

    role: str
    method: Method
    policy: Shape | None  # None for the policy that the user gave to start from.
    head_start: int = 0  # Steps for which it goes first or, as a finish, last.
    patience: int = 0  # Steps without progress that end its turn.
    patience_once_ending: int = 0  # The same, once its episodes have been seen to end early.
    watch: int = 0  # Steps whose transitions show whether its policy needs a history.
    step_cost: float = 1.0  # What one of its steps is worth in validation steps, which paces validation.

    def remembering(self, history: int) -> "Stage":
        """With that history for its MLP, and no more need to be watched."""
        assert self.policy
        return self._replace(policy=MLP(self.policy.hidden, history), watch=0)
