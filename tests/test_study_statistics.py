"""The study's statistics, on Gaussian gradients whose true figures are known."""

import math

import numpy as np
import pytest

from steepest.analysis.gradients import budget, quality
from steepest.analysis.gradients.sampling import Estimator, Group, Sample, Sampler, gather
from steepest.core.errors import SteepestError

SIZE = 200
TRUTH = np.eye(SIZE)[0]
EXACT = Sample.of_rows(TRUTH[None])


def noisy(rng, mean, variance, batches=32, groups=4):
    """Groups of 10 steps, with this total variance around `mean`."""
    rows = mean + math.sqrt(variance / SIZE) * rng.standard_normal((batches, groups, SIZE))
    return Sample(rows.sum(1), (rows**2).sum((1, 2)), np.full(batches, groups), np.full(batches, 10 * groups))


def covers(interval, value):
    return interval.low <= value <= interval.high


def test_intervals_cover_the_truth_although_the_reference_is_noisy():
    rng, variance, trials = np.random.default_rng(0), 40.0, 40
    hits, cosines = np.zeros(4), []
    cosine = 1 / math.sqrt(1 + variance / 4)
    for _ in range(trials):
        reference = noisy(rng, TRUTH, 60)
        found = quality.quality(noisy(rng, TRUTH, variance), reference, unbiased=True)
        aligned = reference.mean[0] / np.linalg.norm(reference.mean)
        pairs = [(found.noise, 10 * variance), (found.cosine, cosine), (found.steps, 10 * variance)]
        hits += [covers(*pair) for pair in [*pairs, (quality.accuracy(reference), aligned)]]
        cosines.append(found.cosine.value)
    assert (hits >= 0.85 * trials).all()
    assert np.mean(cosines) == pytest.approx(cosine, rel=0.04)  # Uncorrected, it would be 17% short.


def test_pure_noise_is_rarely_taken_for_a_direction():
    rng = np.random.default_rng(1)
    found = [quality.quality(noisy(rng, 0, 1), noisy(rng, 0, 1), unbiased=True) for _ in range(40)]
    unknown = [each for each in found if each.cosine is None]
    assert len(unknown) >= 38
    assert all(each.steps is None or (math.isnan(each.steps.value) and each.steps.high == math.inf) for each in unknown)


@pytest.mark.parametrize(("degrees", "steps"), [(0, 10.0), (30, 20.0), (60, math.inf), (180, math.inf)])
def test_bias_raises_the_steps_needed_and_beyond_45_degrees_none_suffice(degrees, steps):
    angle = math.radians(degrees)
    mean = math.cos(angle) * TRUTH + math.sin(angle) * np.roll(TRUTH, 1)
    found = quality.quality(noisy(np.random.default_rng(2), mean, 1), EXACT, unbiased=False)
    assert found.limit.value == pytest.approx(math.cos(angle), abs=0.02)
    assert found.steps.value == pytest.approx(steps, rel=0.1)
    assert covers(found.steps, steps)


def test_an_estimator_without_noise_has_no_variance():
    found = quality.quality(noisy(np.random.default_rng(3), TRUTH, 0), EXACT, unbiased=True)
    assert (found.noise, found.cosine, found.steps) == ((0, 0, 0), (1, 1, 1), (0, 0, 0))


@pytest.mark.parametrize("unbiased", [True, False])
def test_an_estimator_that_met_no_reward_is_neither_free_nor_hopeless(unbiased):
    assert quality.quality(noisy(np.random.default_rng(4), 0, 0), EXACT, unbiased).steps is None


def counting(rng, groups):
    return (Group(np.ones((1, 3)), rng.integers(5, 15, 1), np.arange(2)) for _ in range(groups))


def test_any_budget_is_held_in_a_fixed_number_of_equal_batches():
    (sample,), flat = gather(Sampler([Estimator("one", "x")], 2, 1, counting), 32_000, 32, 5, seed=0, stream=0)
    assert sample.sums.shape == (32, 3)
    assert np.abs(sample.steps - 1000).max() < 15
    assert 32_000 <= sample.steps.sum() < 32_015
    assert not flat


def test_the_least_budget_that_a_refusal_names_is_accepted():
    with pytest.raises(SteepestError, match="at least 6,400"):
        budget.divide(6399, 100, 30, 5, cheap=False)
    assert budget.divide(6400, 100, 30, 5, cheap=False).batches == 8
    need = budget.divide(6400, 100, 30, 500, cheap=False).differences_need
    enough = budget.divide(need, 100, 30, 500, cheap=False)
    assert enough.steps / enough.batches >= 2 * 500 * 30
