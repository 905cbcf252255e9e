"""Intervals and tests, against SciPy."""

import math

import numpy as np
import pytest
from probes import python
from scipy import stats

from steepest.core import statistics


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 7, 31, 99, 1000, 99_999])
def test_students_t_is_scipys(freedom):
    assert statistics.student_t(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-13 * max(freedom, 10))


@pytest.mark.parametrize("count", [2, 5, 100])
def test_a_means_interval_is_students_and_so_is_its_jackknifes(count):
    values = np.random.default_rng(count).normal(size=count)
    expected = (values.mean(), *stats.ttest_1samp(values, 0).confidence_interval())
    left_out = [np.delete(values, index).mean() for index in range(count)]
    assert statistics.mean_interval(values) == pytest.approx(expected)
    assert statistics.jackknife_interval(values.mean(), left_out, []) == pytest.approx(expected)


def test_one_value_bounds_nothing_and_equal_values_leave_no_doubt():
    assert statistics.mean_interval([3.0]) == (3, -math.inf, math.inf)
    assert math.isnan(statistics.mean_interval([]).mean)
    assert f"{statistics.mean_interval([3.0, 3.0]):.1f}" == "3.0 (95% interval 3.0 to 3.0)"


def test_a_means_interval_needs_no_scipy():
    code = "import sys, steepest.core.statistics as s; s.mean_interval([1, 2]); assert 'scipy' not in sys.modules"
    assert python("-c", code).returncode == 0


@pytest.mark.parametrize("count", [1, 3, 4, 5, 10, 31])
def test_iqm_is_the_quarter_trimmed_mean(count):
    values = np.random.default_rng(count).normal(size=count)
    assert statistics.iqm(values) == pytest.approx(stats.trim_mean(values, 0.25))


def test_the_iqms_interval_is_scipys_percentile_bootstrap():
    values = np.random.default_rng(0).normal(size=30)
    theirs = stats.bootstrap([values], statistics.iqm, method="percentile", vectorized=False, rng=0, n_resamples=4000)
    assert statistics.iqm_interval(values[None])[1:] == pytest.approx(theirs.confidence_interval, abs=0.04)


def test_the_bootstrap_resamples_within_strata():
    assert statistics.iqm_interval(np.array([[0.0] * 4, [1.0] * 4])) == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(("wins", "losses"), [(6, 0), (2, 9), (5, 5), (560, 500)])
def test_the_sign_test_is_the_exact_binomial_one(wins, losses):
    assert statistics.sign_test(wins, losses) == pytest.approx(stats.binomtest(wins, wins + losses).pvalue)


def test_holms_correction():
    assert statistics.holm(np.array([0.04, 0.01, 0.03, 0.6])) == pytest.approx([0.09, 0.04, 0.09, 0.6])
