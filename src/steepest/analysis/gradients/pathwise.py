"""The estimator that explores nothing, and differentiates the plant."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from steepest.analysis.gradients.sampling import Estimator, Group, Sampler
from steepest.analysis.gradients.subject import PATHWISE, Subject
from steepest.core import seeds
from steepest.rollouts.adjoint import differentiate
from steepest.rollouts.compiled import CompiledRollouts


def through_the_plant(subject: Subject, episodes: int) -> Sampler:
    """The plain mean of episodes' gradients, without training's clipping."""
    rollouts, actor = cast(CompiledRollouts, subject.rollouts), subject.actor

    def draw(rng: np.random.Generator, groups: int) -> Iterator[Group]:
        for _ in range(groups):
            found = differentiate(rollouts, actor, subject.weights, seeds.draw(rng, episodes), subject.limit)
            played = subject.totals.add(found.episodes)
            gradient = found.gradients.mean(0) * actor.search_box[0]
            # What it compares are slopes, not returns: it is only flat if they are all zero.
            yield Group(gradient[None], played.lengths.sum(), np.append(gradient, 0))

    return Sampler([Estimator("back-propagation", PATHWISE)], episodes, subject.size, draw)
