"""Searches that only select: a genetic algorithm, and uniform sampling."""

import math
from typing import NamedTuple

import numpy as np

from steepest.core.trees import Array
from steepest.methods.search.base import Search
from steepest.methods.search.settings import GA, Uniform


class Parents(NamedTuple):
    members: Array  # Best first.

    @property
    def mean(self) -> Array:
        return self.members[0]


class Genetic(Search[GA]):
    def initial(self) -> Parents:
        return Parents(np.zeros((math.ceil(self.settings.parents * self.population), self.size)))

    def propose(self, rng: np.random.Generator) -> Array:
        members = self.state.members
        elites = members[: min(self.settings.elites, self.population - 1)]
        count = self.population - len(elites)
        # Mutations of many sizes serve both the first generations and the last.
        mutations = 10 ** rng.uniform(-1.5, 0.3, (count, 1)) * rng.standard_normal((count, self.size))
        return np.concatenate([elites, members[rng.integers(len(members), size=count)] + mutations])

    def learn(self, z: Array, values: Array) -> Parents:
        return Parents(z[np.argsort(-values, kind="stable")[: len(self.state.members)]])


class UniformSampling(Search[Uniform]):
    def initial(self) -> Parents:
        return Parents(np.zeros((1, self.size)))

    def propose(self, rng: np.random.Generator) -> Array:
        """The best so far runs again, so that it keeps its place by merit and not by one lucky score."""
        low, high = self.z_bounds()
        boxed, radius = np.isfinite(low) & np.isfinite(high), self.settings.radius
        low, high = (
            np.where(boxed, low, np.maximum(low, -radius)),
            np.where(boxed, high, np.minimum(high, radius)),
        )
        return np.concatenate([self.state.members, rng.uniform(low, high, (self.population - 1, self.size))])

    def learn(self, z: Array, values: Array) -> Parents:
        return Parents(z[[values.argmax()]])
