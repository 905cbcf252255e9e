"""How a study divides its steps, decided from a few trial episodes."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from steepest.analysis.gradients.subject import Subject
from steepest.core import seeds
from steepest.core.errors import SteepestError
from steepest.policy import normaliser

MAX_BATCHES = 32
_FEWEST_BATCHES, _AMPLE_BATCHES = 8, 16
_SMALL_GROUP, _LARGE_GROUP = 8, 16
_SMALL_POLICY = 1000  # Parameters. A larger policy costs more than a cheap task's step does.
_TRIAL_EPISODES = 16
_TRIAL_LIMIT = 20_000  # Steps of a trial episode, unless the user's budget allows more.


class Budget(NamedTuple):
    steps: int  # For each estimator.
    batches: int
    episodes: int  # In a group.
    noisy_length: float
    perturbed_length: float
    differences_need: int  # The steps at which finite differences can be measured.
    reference_steps: int


def prepare(subject: Subject, steps: int | None, adapts: bool, seed: int) -> tuple[Subject, Budget]:
    """A fresh policy's normaliser is first fitted to the trial episodes, as training's first batch would."""
    rng, task = seeds.generator(seed, seeds.Purpose.STUDY, 0, 0), subject.rollouts.task
    trial = dataclasses.replace(subject, limit=min(task.horizon, max(_TRIAL_LIMIT, (steps or 0) // 64)))
    played = []
    if subject.actor.has_distribution:
        played.append(trial.play_noisy(rng, _TRIAL_EPISODES, measure=adapts))
        if played[0].inputs:
            moments = normaliser.pool(np, played[0].inputs)
            weights = subject.weights._replace(centre=moments.mean, gain=normaliser.gain(np, moments))
            subject, trial = (dataclasses.replace(each, weights=weights) for each in (subject, trial))
    z = rng.standard_normal((_TRIAL_EPISODES, subject.size))
    played.append(trial.play_perturbed(z, seeds.draw(rng, _TRIAL_EPISODES)))
    if any(episodes.cut.any() for episodes in played):
        raise SteepestError(
            f"Episodes last more than {trial.limit:,} steps, and a study needs many whole ones. "
            "Give the task a shorter horizon, or the study more steps."
        )
    lengths = [float(episodes.lengths.mean()) for episodes in played]
    return subject, divide(steps, lengths[0], lengths[-1], subject.size, task.cheap and subject.size <= _SMALL_POLICY)


def divide(steps: int | None, noisy_length: float, perturbed_length: float, size: int, cheap: bool) -> Budget:
    length = max(noisy_length, perturbed_length)
    least = math.ceil(_FEWEST_BATCHES * _SMALL_GROUP * length)
    if steps is None:
        steps = max(int(np.clip(round(1024 * length, -4), 50_000, 200_000)) if cheap else 40_000, least)
    if steps < least:
        raise SteepestError(
            f"{steps:,} steps are too few for episodes of about {length:,.0f} steps: give at least {least:,}."
        )
    episodes = _LARGE_GROUP if steps >= _AMPLE_BATCHES * _LARGE_GROUP * length else _SMALL_GROUP
    group, differences = episodes * length, 2 * size * perturbed_length
    need = math.ceil(_AMPLE_BATCHES * differences) if differences > group else least
    batches = min(MAX_BATCHES, int(steps // max(group, differences if steps >= need else 0)))
    return Budget(steps, batches, episodes, noisy_length, perturbed_length, need, steps * (4 if cheap else 2))
