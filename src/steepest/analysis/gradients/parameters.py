"""Estimators that perturb the parameters. As in training, a group's episodes share one scenario."""

import abc
from collections.abc import Iterator
from typing import Any

import numpy as np

from steepest.analysis.gradients.sampling import Estimator, Group, Sampler
from steepest.analysis.gradients.subject import PLAIN, SMOOTHED, Subject
from steepest.core import seeds
from steepest.core.trees import Array
from steepest.estimators.score import is_flat
from steepest.methods import search as searches
from steepest.methods.search.settings import ARS, ES, FD, SearchMethod

_RANKED = "smoothed rank of the return"


class Perturbations(Sampler):
    def __init__(self, subject: Subject, proposer: SearchMethod) -> None:
        self._subject = subject
        self._proposer = self._search(proposer)
        self.episodes, self.numbers = self._proposer.population, subject.size

    @abc.abstractmethod
    def _estimate(self, z: Array, returns: Array, lengths: Array) -> Group: ...

    def draw(self, rng: np.random.Generator, groups: int) -> Iterator[Group]:
        z = np.stack([self._proposer.propose(rng) for _ in range(groups)])
        played = self._subject.play_perturbed(np.concatenate(z), np.repeat(seeds.draw(rng, groups), self.episodes))
        return map(self._estimate, z, played.returns.reshape(groups, -1), played.lengths.reshape(groups, -1))

    def _search(self, settings: SearchMethod) -> Any:
        """One that stays at its origin, lending its proposals and its estimator."""
        return searches.create(settings, np.zeros(self._subject.size), 1.0, -np.inf, np.inf, 0)


class Independent(Perturbations):
    """Each baseline, and ranks. The baseline f(μ) pays for its episode with one perturbation fewer."""

    estimators = (
        Estimator("ES, no baseline", SMOOTHED, SMOOTHED),
        Estimator("ES, baseline f(μ)", SMOOTHED, SMOOTHED),
        Estimator("ES, others' mean", SMOOTHED, SMOOTHED),
        Estimator("ES, ranks", SMOOTHED, _RANKED, scaled=False),
    )

    def __init__(self, subject: Subject, episodes: int) -> None:
        super().__init__(subject, plain_es(episodes, baseline="centre"))
        perturbed, with_centre = np.arange(episodes), np.arange(1, episodes + 1)
        self._variants = [
            (self._search(plain_es(episodes)), perturbed),
            (self._search(plain_es(episodes - 1, baseline="centre")), with_centre),
            (self._search(plain_es(episodes, baseline="others")), perturbed),
            (self._search(plain_es(episodes, ranks=True)), perturbed),
        ]

    def _estimate(self, z: Array, returns: Array, lengths: Array) -> Group:
        gradients = np.stack([search.gradient(z[used], returns[used])[0] for search, used in self._variants])
        steps = np.array([lengths[used].sum() for _, used in self._variants])
        return Group(gradients / self._subject.sigma, steps, returns)


class Mirrored(Perturbations):
    """Antithetic pairs: raw, ranked, and as augmented random search uses them."""

    estimators = (
        Estimator("ES, antithetic", SMOOTHED, SMOOTHED),
        Estimator("ES, antithetic ranks", SMOOTHED, _RANKED, scaled=False),
        Estimator("ARS, best half", SMOOTHED, "no objective: it keeps the best pairs", scaled=False),
    )

    def __init__(self, subject: Subject, episodes: int, reference: bool = False) -> None:
        super().__init__(subject, plain_es(episodes, antithetic=True))
        self._ranked = self._search(plain_es(episodes, antithetic=True, ranks=True))
        self._ars = self._search(ARS(directions=episodes // 2, top=episodes // 4))
        self._reference = reference

    def _estimate(self, z: Array, returns: Array, lengths: Array) -> Group:
        gradients = [self._proposer.gradient(z, returns)[0]]
        if not self._reference:
            gradients += [self._ranked.gradient(z, returns)[0], self._ars.learn(z, returns).mean]
        scale = 0.0 if is_flat(np, returns) else 1 / self._subject.sigma
        return Group(scale * np.stack(gradients), np.full(len(gradients), lengths.sum()), returns)


class Differences(Perturbations):
    """Central differences along every coordinate."""

    estimators = (Estimator("finite differences", PLAIN, PLAIN, divisible=False),)

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject, FD(delta=0.1, step_size=1.0))

    def _estimate(self, z: Array, returns: Array, lengths: Array) -> Group:
        above, below = returns.reshape(2, 1, -1)
        return Group((above - below) / (2 * self._subject.sigma * z.max()), lengths.sum(keepdims=True), returns)


def plain_es(population: int, baseline: str = "none", antithetic: bool = False, ranks: bool = False) -> ES:
    return ES(population=population, baseline=baseline, antithetic=antithetic, ranks=ranks, standardise=False)
