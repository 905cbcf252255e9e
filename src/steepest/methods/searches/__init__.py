"""Searches over any vector of parameters, in NumPy."""

from typing import Any

from steepest.methods.search_settings import SearchMethod
from steepest.methods.searches.base import Search
from steepest.methods.searches.cma import CovarianceAdaptation
from steepest.methods.searches.gradient import EvolutionStrategy, FiniteDifferences, RandomSearch
from steepest.methods.searches.selection import Genetic, UniformSampling
from steepest.trees import Array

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
