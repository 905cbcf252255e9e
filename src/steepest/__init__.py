"""Steepest turns a simulator into a controller by policy search.

Names load on first use, so that importing the package, or loading a policy, does not import JAX or MuJoCo.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steepest.analysis.comparison.api import compare as compare
    from steepest.analysis.gradients.api import gradients as gradients
    from steepest.core.errors import SteepestError as SteepestError
    from steepest.estimators.metrics import fisher_product as fisher_product
    from steepest.estimators.metrics import hessian_product as hessian_product
    from steepest.estimators.metrics import sampled_fisher_product as sampled_fisher_product
    from steepest.estimators.score import score_gradient as score_gradient
    from steepest.estimators.step import trust_region_step as trust_region_step
    from steepest.evaluation import evaluate as evaluate
    from steepest.evaluation import sweep as sweep
    from steepest.methods.off_policy.settings import DPG as DPG
    from steepest.methods.on_policy.settings import NPG as NPG
    from steepest.methods.on_policy.settings import PPO as PPO
    from steepest.methods.on_policy.settings import REINFORCE as REINFORCE
    from steepest.methods.on_policy.settings import TRPO as TRPO
    from steepest.methods.registry import Auto as Auto
    from steepest.methods.registry import Nominal as Nominal
    from steepest.methods.search.settings import ARS as ARS
    from steepest.methods.search.settings import CMA as CMA
    from steepest.methods.search.settings import ES as ES
    from steepest.methods.search.settings import FD as FD
    from steepest.methods.search.settings import GA as GA
    from steepest.methods.search.settings import Uniform as Uniform
    from steepest.optimization import maximize as maximize
    from steepest.optimization import search as search
    from steepest.policy.actors.controller import Controller as Controller
    from steepest.policy.export import export as export
    from steepest.policy.loading import load as load
    from steepest.policy.policy import Policy as Policy
    from steepest.policy.shapes import MLP as MLP
    from steepest.policy.shapes import Bilinear as Bilinear
    from steepest.policy.shapes import Linear as Linear
    from steepest.tasks.linear.linearization import linearize as linearize
    from steepest.tasks.linear.system import LinearSystem as LinearSystem
    from steepest.tasks.mujoco.simulations import Push as Push
    from steepest.tasks.mujoco.task import MujocoTask as MujocoTask
    from steepest.tasks.plant.task import Plant as Plant
    from steepest.training.api import resume as resume
    from steepest.training.api import train as train
    from steepest.training.run import Run as Run

__version__ = "0.3.0"

_EXPORTS = {
    "analysis.comparison.api": ["compare"],
    "core.errors": ["SteepestError"],
    "estimators.metrics": ["fisher_product", "hessian_product", "sampled_fisher_product"],
    "estimators.score": ["score_gradient"],
    "estimators.step": ["trust_region_step"],
    "evaluation": ["evaluate", "sweep"],
    "methods.registry": ["Auto", "Nominal"],
    "methods.on_policy.settings": ["NPG", "PPO", "REINFORCE", "TRPO"],
    "methods.off_policy.settings": ["DPG"],
    "methods.search.settings": ["ARS", "CMA", "ES", "FD", "GA", "Uniform"],
    "optimization": ["maximize", "search"],
    "policy.actors.controller": ["Controller"],
    "policy.export": ["export"],
    "policy.loading": ["load"],
    "policy.policy": ["Policy"],
    "policy.shapes": ["MLP", "Bilinear", "Linear"],
    "analysis.gradients.api": ["gradients"],
    "tasks.linear.system": ["LinearSystem"],
    "tasks.linear.linearization": ["linearize"],
    "tasks.mujoco.simulations": ["Push"],
    "tasks.mujoco.task": ["MujocoTask"],
    "tasks.plant.task": ["Plant"],
    "training.api": ["resume", "train"],
    "training.run": ["Run"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'steepest' has no attribute {name!r}")
    return getattr(importlib.import_module(f"steepest.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
