"""Searches over any vector of parameters, in NumPy."""

from typing import Any

from steepest.core.trees import Array
from steepest.methods.search.base import Search
from steepest.methods.search.cma import CovarianceAdaptation
from steepest.methods.search.gradient import EvolutionStrategy, FiniteDifferences, RandomSearch
from steepest.methods.search.selection import Genetic, UniformSampling
from steepest.methods.search.settings import SearchMethod

__all__ = ["Search", "create"]

_SEARCHES: dict[str, type[Search[Any]]] = {
    "es": EvolutionStrategy,
    "ars": RandomSearch,
    "fd": FiniteDifferences,
    "cma": CovarianceAdaptation,
    "ga": Genetic,
    "uniform": UniformSampling,
}


def create(settings: SearchMethod, x0: Array, sigma: Array, low: Array, high: Array, seed: int) -> Search[Any]:
    return _SEARCHES[settings.name](settings, x0, sigma, low, high, seed)
