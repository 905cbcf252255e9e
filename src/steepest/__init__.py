"""Steepest turns a simulator into a controller by policy search.

Names load on first use, so that importing the package, or loading a policy, does not import JAX or MuJoCo.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steepest.comparison.api import compare as compare
    from steepest.errors import SteepestError as SteepestError
    from steepest.estimators.metrics import fisher_product as fisher_product
    from steepest.estimators.metrics import hessian_product as hessian_product
    from steepest.estimators.metrics import sampled_fisher_product as sampled_fisher_product
    from steepest.estimators.score import score_gradient as score_gradient
    from steepest.estimators.step import trust_region_step as trust_region_step
    from steepest.evaluation import evaluate as evaluate
    from steepest.evaluation import sweep as sweep
    from steepest.methods.catalogue import Auto as Auto
    from steepest.methods.catalogue import Nominal as Nominal
    from steepest.methods.learner_settings import NPG as NPG
    from steepest.methods.learner_settings import PPO as PPO
    from steepest.methods.learner_settings import REINFORCE as REINFORCE
    from steepest.methods.learner_settings import TRPO as TRPO
    from steepest.methods.pathwise_settings import DPG as DPG
    from steepest.methods.search_settings import ARS as ARS
    from steepest.methods.search_settings import CMA as CMA
    from steepest.methods.search_settings import ES as ES
    from steepest.methods.search_settings import FD as FD
    from steepest.methods.search_settings import GA as GA
    from steepest.methods.search_settings import Uniform as Uniform
    from steepest.optimization import maximize as maximize
    from steepest.optimization import search as search
    from steepest.policy.controller import Controller as Controller
    from steepest.policy.export import export as export
    from steepest.policy.loading import load as load
    from steepest.policy.policy import Policy as Policy
    from steepest.policy.shapes import MLP as MLP
    from steepest.policy.shapes import Bilinear as Bilinear
    from steepest.policy.shapes import Linear as Linear
    from steepest.study.api import gradients as gradients
    from steepest.tasks.linear import LinearSystem as LinearSystem
    from steepest.tasks.linearization import linearize as linearize
    from steepest.tasks.mujoco_simulations import Push as Push
    from steepest.tasks.mujoco_task import MujocoTask as MujocoTask
    from steepest.tasks.plant import Plant as Plant
    from steepest.training.api import resume as resume
    from steepest.training.api import train as train
    from steepest.training.run import Run as Run

__version__ = "0.3.0"

_EXPORTS = {
    "comparison.api": ["compare"],
    "errors": ["SteepestError"],
    "estimators.metrics": ["fisher_product", "hessian_product", "sampled_fisher_product"],
    "estimators.score": ["score_gradient"],
    "estimators.step": ["trust_region_step"],
    "evaluation": ["evaluate", "sweep"],
    "methods.catalogue": ["Auto", "Nominal"],
    "methods.learner_settings": ["NPG", "PPO", "REINFORCE", "TRPO"],
    "methods.pathwise_settings": ["DPG"],
    "methods.search_settings": ["ARS", "CMA", "ES", "FD", "GA", "Uniform"],
    "optimization": ["maximize", "search"],
    "policy.controller": ["Controller"],
    "policy.export": ["export"],
    "policy.loading": ["load"],
    "policy.policy": ["Policy"],
    "policy.shapes": ["MLP", "Bilinear", "Linear"],
    "study.api": ["gradients"],
    "tasks.linear": ["LinearSystem"],
    "tasks.linearization": ["linearize"],
    "tasks.mujoco_simulations": ["Push"],
    "tasks.mujoco_task": ["MujocoTask"],
    "tasks.plant": ["Plant"],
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
