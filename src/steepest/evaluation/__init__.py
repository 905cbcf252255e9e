"""Scoring a controller on unseen scenarios, alone or against another on the same ones."""

from steepest.evaluation import measures
from steepest.evaluation.api import evaluate, sweep
from steepest.evaluation.results import Evaluation, Sweep
from steepest.evaluation.trajectory import Trajectory

__all__ = ["Evaluation", "Sweep", "Trajectory", "evaluate", "measures", "sweep"]
