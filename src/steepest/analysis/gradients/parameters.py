"""Estimators that perturb the parameters, lent by the searches. As in training, a group shares one scenario."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from steepest.analysis.gradients.sampling import Estimator, Group, Sampler
from steepest.analysis.gradients.subject import PLAIN, SMOOTHED, Subject
from steepest.core import seeds
from steepest.core.trees import Array
from steepest.estimators.score import is_flat
from steepest.methods.search.settings import ARS, ES, FD, SearchMethod
from steepest.planning.defaults import open_search

_RANKED = "smoothed rank of the return"


def independent(subject: Subject, episodes: int) -> Sampler:
    """Each baseline, and ranks. The baseline f(μ) pays for its episode, the last, with one perturbation fewer."""
    perturbed, with_centre = np.arange(episodes), np.arange(1, episodes + 1)
    variants = {
        Estimator("ES, no baseline", SMOOTHED): (_es(subject, episodes), perturbed),
        Estimator("ES, baseline f(μ)", SMOOTHED): (_es(subject, episodes - 1, "centre"), with_centre),
        Estimator("ES, others' mean", SMOOTHED): (_es(subject, episodes, "others"), perturbed),
        Estimator("ES, ranks", SMOOTHED, _RANKED, scaled=False): (_es(subject, episodes, ranks=True), perturbed),
    }

    def estimate(z: Array, returns: Array, lengths: Array) -> Group:
        gradients = np.stack([es.gradient(z[used], returns[used])[0] for es, used in variants.values()])
        steps = np.array([lengths[used].sum() for _, used in variants.values()])
        return Group(gradients / subject.sigma, steps, returns)

    return _sampler(subject, _es(subject, episodes, "centre"), list(variants), estimate)


def mirrored(subject: Subject, episodes: int, raw_only: bool = False) -> Sampler:
    """Antithetic pairs: raw, ranked, and as augmented random search uses them."""
    raw, ranked = (_es(subject, episodes, antithetic=True, ranks=ranks) for ranks in (False, True))
    ars = _at_origin(subject, ARS(directions=episodes // 2, top=episodes // 4))
    estimators = [
        Estimator("ES, antithetic", SMOOTHED),
        Estimator("ES, antithetic ranks", SMOOTHED, _RANKED, scaled=False),
        Estimator("ARS, best half", SMOOTHED, "no objective: it keeps the best pairs", scaled=False),
    ]

    def estimate(z: Array, returns: Array, lengths: Array) -> Group:
        gradients = [raw.gradient(z, returns)[0]]
        gradients += [] if raw_only else [ranked.gradient(z, returns)[0], ars.learn(z, returns).mean]
        scale = 0.0 if is_flat(np, returns) else 1 / subject.sigma
        return Group(scale * np.stack(gradients), lengths.sum(), returns)

    return _sampler(subject, raw, estimators[:1] if raw_only else estimators, estimate)


def differences(subject: Subject) -> Sampler:
    """Central differences along every coordinate."""

    def estimate(z: Array, returns: Array, lengths: Array) -> Group:
        above, below = returns.reshape(2, 1, -1)
        return Group((above - below) / (2 * subject.sigma * z.max()), lengths.sum(), returns)

    proposer = _at_origin(subject, FD(delta=0.1, step_size=1.0))
    return _sampler(subject, proposer, [Estimator("finite differences", PLAIN, divisible=False)], estimate)


def _sampler(subject: Subject, proposer: Any, estimators: list[Estimator], estimate: Callable[..., Group]) -> Sampler:
    def draw(rng: np.random.Generator, groups: int) -> Iterator[Group]:
        z = np.stack([proposer.propose(rng) for _ in range(groups)])
        played = subject.play_perturbed(np.concatenate(z), np.repeat(seeds.draw(rng, groups), proposer.population))
        return map(estimate, z, played.returns.reshape(groups, -1), played.lengths.reshape(groups, -1))

    return Sampler(estimators, proposer.population, subject.size, draw)


def _es(subject: Subject, count: int, baseline: str = "none", antithetic: bool = False, ranks: bool = False) -> Any:
    settings = ES(population=count, baseline=baseline, antithetic=antithetic, ranks=ranks, standardise=False)
    return _at_origin(subject, settings)


def _at_origin(subject: Subject, settings: SearchMethod) -> Any:
    return open_search(settings, np.zeros(subject.size), 1.0, -np.inf, np.inf, 0)
