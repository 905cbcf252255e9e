"""Searches that estimate a gradient: evolution strategies, random search and finite differences."""

from typing import NamedTuple

import numpy as np

from steepest.core.trees import Array
from steepest.estimators.score import centred_ranks, estimate, is_flat, mean_of_others
from steepest.methods.search.base import Search
from steepest.methods.search.settings import ARS, ES, FD


class Gaussian(NamedTuple):
    mean: Array
    spread: Array


def mirrored(rng: np.random.Generator, pairs: int, size: int) -> Array:
    """Directions, and then their negatives."""
    directions = rng.standard_normal((pairs, size))
    return np.concatenate([directions, -directions])


def gaussian_gradient(epsilon: Array, values: Array, baseline: Array) -> tuple[Array, Array]:
    """For x = μ + σε: the gradients of E f(x) in μ (times σ) and in log σ."""
    return estimate(values, baseline, lambda c: (c @ epsilon, c @ (epsilon**2 - 1)))


class EvolutionStrategy(Search[ES]):
    @property
    def _sampled(self) -> int:
        return self.population - (self.settings.baseline == "centre")

    def initial(self) -> Gaussian:
        return Gaussian(np.zeros(self.size), np.ones(self.size))

    def propose(self, rng: np.random.Generator) -> Array:
        epsilon = np.zeros((self.population, self.size))
        count = self._sampled
        antithetic = self.settings.antithetic
        epsilon[:count] = (
            mirrored(rng, count // 2, self.size) if antithetic else rng.standard_normal((count, self.size))
        )
        return self.state.mean + self.state.spread * epsilon

    def gradient(self, z: Array, values: Array) -> tuple[Array, Array]:
        settings, count = self.settings, self._sampled
        if settings.ranks:
            values = centred_ranks(values)
        # Pairs cancel a constant in the mean's gradient, but the spread's needs a baseline to do the same.
        kind = "others" if settings.antithetic and settings.baseline == "none" else settings.baseline
        if kind != "none":
            values = values - values.mean()  # It cancels, and would only cost precision.
        if settings.standardise:
            values = values / (values.std() or 1.0)
        baseline = values[-1] if kind == "centre" else 0.0
        values = values[:count]
        if kind == "others":
            # A mirrored twin is no independent sample, so a pair is left out together.
            groups = values.reshape(2 if settings.antithetic else 1, -1)
            baseline = np.tile(mean_of_others(np, groups.mean(0)), len(groups))
        return gaussian_gradient((z[:count] - self.state.mean) / self.state.spread, values, baseline)

    def learn(self, z: Array, values: Array) -> Gaussian:
        """A natural-gradient step: the Gaussian's Fisher matrix is diagonal, 1 / σ² and 2."""
        by_mean, by_log_spread = self.gradient(z, values)
        growth = np.exp(np.clip(self.settings.spread_step_size * by_log_spread / 2, -1, 1))
        mean = self.state.mean + self.settings.step_size * self.state.spread * by_mean
        return Gaussian(mean, np.clip(self.state.spread * growth, 1e-12, 1e12))


class Point(NamedTuple):
    mean: Array


class RandomSearch(Search[ARS]):
    def initial(self) -> Point:
        return Point(np.zeros(self.size))

    def propose(self, rng: np.random.Generator) -> Array:
        return self.state.mean + mirrored(rng, self.population // 2, self.size)

    def learn(self, z: Array, values: Array) -> Point:
        pairs = self.population // 2
        top = np.argsort(-values.reshape(2, pairs).max(0), kind="stable")[: self.settings.top]
        kept = np.concatenate([top, top + pairs])
        values = values[kept]
        if is_flat(np, values):
            return Point(self.state.mean)
        slope, _ = gaussian_gradient(z[kept] - self.state.mean, values, values.mean())
        return Point(self.state.mean + 2 * self.settings.step_size * slope / (values.std() or 1.0))


class Climb(NamedTuple):
    mean: Array
    heading: Array
    stride: Array


class FiniteDifferences(Search[FD]):
    def initial(self) -> Climb:
        return Climb(np.zeros(self.size), np.zeros(self.size), np.array(self.settings.step_size))

    def propose(self, rng: np.random.Generator) -> Array:
        offsets = self.settings.delta * self.state.stride * np.eye(self.size)
        return self.state.mean + np.concatenate([offsets, -offsets])

    def learn(self, z: Array, values: Array) -> Climb:
        differences = values[: self.size] - values[self.size :]
        heading = differences / (np.linalg.norm(differences) or 1.0)
        agreement = heading @ self.state.heading
        # Shrinking faster than it grows, the stride cannot cycle about a peak.
        stride = np.clip(self.state.stride * np.exp(min(0.25 * agreement, 0.4 * agreement)), 1e-12, 1e12)
        return Climb(self.state.mean + stride * heading, heading, stride)
