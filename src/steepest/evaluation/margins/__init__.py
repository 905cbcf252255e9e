"""Stability and margins of a closed loop, linearised at each scenario's equilibrium."""

from steepest.evaluation.margins.api import Analyser, margins
from steepest.evaluation.margins.loop import obstacle
from steepest.evaluation.margins.results import NAMES, STABLE, Margins

__all__ = ["NAMES", "STABLE", "Analyser", "Margins", "margins", "obstacle"]
