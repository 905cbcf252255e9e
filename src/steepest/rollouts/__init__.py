"""Several ways to run a task behind one interface."""

from steepest.rollouts.base import Rollouts
from steepest.rollouts.choice import compiles, open_rollouts

__all__ = ["Rollouts", "compiles", "open_rollouts"]
