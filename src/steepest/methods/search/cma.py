"""CMA-ES with negative weights, in the notation of Hansen's tutorial (arXiv:1604.00772)."""

import functools
import math
from typing import NamedTuple

import numpy as np

from steepest.core.trees import Array
from steepest.methods.search.base import Search
from steepest.methods.search.settings import CMA


class State(NamedTuple):
    mean: Array
    sigma: Array
    covariance: Array  # [n, n], or its diagonal.
    root: Array  # Its square root and inverse square root, refreshed every few generations.
    inverse_root: Array
    sigma_path: Array
    covariance_path: Array
    updates: Array


class Rates(NamedTuple):
    weights: Array
    mu: int
    mu_eff: float
    c_sigma: float
    d_sigma: float
    c_c: float
    c_1: float
    c_mu: float


class CovarianceAdaptation(Search[CMA]):
    @property
    def _full(self) -> bool:
        return self.size <= self.settings.max_full

    @functools.cached_property
    def _rates(self) -> Rates:
        n, mu = self.size, self.population // 2
        raw = math.log((self.population + 1) / 2) - np.log(np.arange(1, self.population + 1))
        best, rest = raw[:mu], raw[mu:]
        mu_eff, mu_eff_rest = best.sum() ** 2 / (best @ best), rest.sum() ** 2 / (rest @ rest)
        faster = 1 if self._full else (n + 2) / 3  # A diagonal has far fewer entries to learn.
        c_1 = faster * 2 / ((n + 1.3) ** 2 + mu_eff)
        c_mu = min(1 - c_1 - 1e-8, faster * 2 * (mu_eff - 2 + 1 / mu_eff) / ((n + 2) ** 2 + mu_eff))
        c_mu = max(c_mu, 1e-12)
        negative = min(1 + c_1 / c_mu, 1 + 2 * mu_eff_rest / (mu_eff + 2), (1 - c_1 - c_mu) / (n * c_mu))
        weights = np.concatenate([best / best.sum(), negative * rest / -rest.sum()])
        c_sigma = (mu_eff + 2) / (n + mu_eff + 5)
        d_sigma = 1 + 2 * max(0, math.sqrt((mu_eff - 1) / (n + 1)) - 1) + c_sigma
        c_c = (4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n)
        return Rates(weights, mu, mu_eff, c_sigma, d_sigma, c_c, c_1, c_mu)

    def initial(self) -> State:
        unit, zero = np.eye(self.size) if self._full else np.ones(self.size), np.zeros(self.size)
        return State(zero, np.ones(()), unit, unit, unit, zero, zero, np.zeros((), int))

    def propose(self, rng: np.random.Generator) -> Array:
        steps = self._times(rng.standard_normal((self.population, self.size)), self.state.root)
        return self.state.mean + self.state.sigma * steps

    def learn(self, z: Array, values: Array) -> State:
        old, n = self.state, self.size
        weights, mu, mu_eff, c_sigma, d_sigma, c_c, c_1, c_mu = self._rates
        order = np.argsort(-values, kind="stable")
        y = (z[order] - old.mean) / old.sigma
        white = self._times(y, old.inverse_root)
        step, updates = weights[:mu] @ y[:mu], old.updates + 1

        p_sigma = (1 - c_sigma) * old.sigma_path + math.sqrt(c_sigma * (2 - c_sigma) * mu_eff) * (
            weights[:mu] @ white[:mu]
        )
        length = math.sqrt(p_sigma @ p_sigma) / (math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2)))
        sigma = np.clip(old.sigma * math.exp(min(c_sigma / d_sigma * (length - 1), 1)), 1e-100, 1e30)
        h_sigma = length / math.sqrt(1 - (1 - c_sigma) ** (2 * (updates + 1))) < 1.4 + 2 / (n + 1)
        p_c = (1 - c_c) * old.covariance_path + h_sigma * math.sqrt(c_c * (2 - c_c) * mu_eff) * step

        active = np.where(weights < 0, weights * n / (np.vecdot(white, white) + 1e-8), weights)
        rank_one, rank_mu = (np.outer(p_c, p_c), y.T * active @ y) if self._full else (p_c**2, active @ y**2)
        kept = 1 + c_1 * (not h_sigma) * c_c * (2 - c_c) - c_1 - c_mu * weights.sum()
        covariance = kept * old.covariance + c_1 * rank_one + c_mu * rank_mu
        # The covariance changes slowly, and its decomposition costs n³.
        is_due = not self._full or updates % max(int(0.2 / (n * (c_1 + c_mu))), 1) == 0
        roots = self._roots(covariance) if is_due else (old.root, old.inverse_root)
        return State(old.mean + old.sigma * step, sigma, covariance, *roots, p_sigma, p_c, updates)

    def _roots(self, covariance: Array) -> tuple[Array, Array]:
        variances, axes = np.linalg.eigh(covariance) if self._full else (covariance, None)
        spreads = np.sqrt(np.maximum(variances, max(1e-16 * variances.max(), 1e-200)))
        return (spreads, 1 / spreads) if axes is None else (axes * spreads @ axes.T, axes / spreads @ axes.T)

    def _times(self, vectors: Array, matrix: Array) -> Array:
        return vectors @ matrix if self._full else vectors * matrix
