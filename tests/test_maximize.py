"""The searches on plain functions, through `search` and `maximize`."""

import tracemalloc

import cmaes
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import steepest
from steepest import SteepestError
from steepest.core import trees

SEARCHES = ["cma", "es", "ars", "fd", "ga", "uniform"]
PEAK = np.array([1.0, -2.0])
TOLERANCE = {"cma": 1e-6, "es": 1e-3, "ars": 0.1, "fd": 1e-6, "ga": 0.02, "uniform": 0.2}


def hill(x):
    return -((x - PEAK) ** 2).sum(-1)


def after(method, f, generations=5, seed=0):
    search = steepest.search(np.zeros(2), 1.0, method, seed)
    for _ in range(generations):
        search.tell(f(search.ask()))
    return search


@pytest.mark.parametrize("method", SEARCHES)
class TestEverySearch:
    def test_finds_the_peak_within_its_evaluations(self, method):
        calls = []
        best = steepest.maximize(lambda x: calls.append(1) or hill(x), [0, 0], method=method, evaluations=3000)
        np.testing.assert_allclose(best.x, PEAK, atol=TOLERANCE[method])
        assert (best.value, best.error, best.stopped) == (hill(best.x), 0, "budget")
        assert 2800 < len(calls) == best.evaluations <= 3000

    def test_repeats_for_a_seed_whether_or_not_vectorised(self, method):
        one, same, other = (
            steepest.maximize(hill, [0, 0], 0.3, method, 100, seed, vectorized=vectorized).x
            for seed, vectorized in ((0, False), (0, True), (1, False))
        )
        np.testing.assert_array_equal(one, same)
        assert method == "fd" or (one != other).any()

    def test_keeps_within_bounds_and_reaches_one(self, method):
        def guarded(x):
            assert x[0] <= 0.5
            assert -3 <= x[1] <= 3
            return hill(x)

        best = steepest.maximize(guarded, [0, 0], 0.3, method, 3000, bounds=([-np.inf, -3], [0.5, 3]))
        np.testing.assert_allclose(best.x, [0.5, -2], atol=0.15)

    @pytest.mark.parametrize("bad", [np.nan, np.inf, -1e308])
    def test_steers_clear_of_values_that_are_no_use(self, method, bad):
        best = steepest.maximize(lambda x: bad if x[0] < 0.1 else hill(x), [0, 0], 0.6, method, 2000)
        assert -0.2 < best.value == hill(best.x)

    @pytest.mark.parametrize("jitter", [0, 1e-15, np.nan])
    def test_stays_put_while_all_values_are_equal(self, method, jitter):
        search = after(method, lambda x: 1e6 * (1 + jitter * np.sign(x[:, 0])))
        fresh = steepest.search(np.zeros(2), 1.0, method)
        np.testing.assert_equal(trees.flatten(search.state), trees.flatten(fresh.state))
        assert (search.ask() != fresh.ask()).any() or method == "fd"

    def test_reports_pure_noise_as_zero(self, method):
        rng = np.random.default_rng(0)
        best = steepest.maximize(lambda x: rng.normal(size=len(x)), [0, 0], method=method, vectorized=True)
        assert abs(best.value) < 4 * best.error < 0.45
        assert best.evaluations <= 10_000

    @given(st.floats(-1e6, 1e6), st.floats(1, 1e3))
    def test_ignores_the_offset_and_the_unit_of_values(self, method, offset, unit):
        np.testing.assert_allclose(after(method, lambda x: unit * hill(x) + offset).x, after(method, hill).x, atol=1e-6)

    @given(st.integers(1, 400))
    def test_never_exceeds_a_budget_and_names_a_minimum_that_works(self, method, budget):
        rng, calls = np.random.default_rng(0), []

        def noisy(x):
            calls.append(len(x))
            return rng.normal(size=len(x))

        try:
            steepest.maximize(noisy, [0, 0], 1, method, budget, vectorized=True, target=1)
        except SteepestError as error:
            budget = int(str(error).split()[-1].rstrip("."))
            steepest.maximize(noisy, [0, 0], 1, method, budget, vectorized=True, target=1)
        assert 0 < sum(calls) <= budget


def test_cma_agrees_with_the_cmaes_package_when_told_the_same_population():
    size = 6
    ours, theirs = steepest.search(np.zeros(size)), cmaes.CMA(np.zeros(size), 1.0)
    for _ in range(30):
        points = ours.ask()
        costs = (points - 1) ** 2 @ np.logspace(0, 3, size)
        ours.tell(-costs)
        theirs.tell(list(zip(points, costs, strict=True)))
    np.testing.assert_allclose(ours.x, theirs.mean, rtol=1e-6)
    np.testing.assert_allclose(ours.state.sigma, theirs._sigma, rtol=1e-6)
    np.testing.assert_allclose(ours.state.covariance, theirs._C, atol=1e-6)


@pytest.mark.parametrize(("max_full", "most"), [(500, 4900), (0, 3000)])
def test_cma_learns_an_ellipsoids_shape(max_full, most):
    """pycma takes about 4,100 evaluations here with a full covariance."""
    scales, method = np.logspace(0, 6, 10), steepest.CMA(max_full=max_full)
    runs = [
        steepest.maximize(lambda x: -scales @ (x - 1) ** 2, np.zeros(10), 0.5, method, seed=seed, target=-1e-8)
        for seed in range(3)
    ]
    assert all(run.stopped == "target" and run.value >= -1e-8 for run in runs)
    assert np.median([run.evaluations for run in runs]) < most


@pytest.mark.parametrize("population", [2, 3, None, 200])
@pytest.mark.parametrize("max_full", [0, 500])
@pytest.mark.parametrize("f", [lambda x: -abs(x[:, 0]), lambda x: x[:, 0]], ids=["ridge", "unbounded"])
def test_cma_stays_finite_long_after_it_has_nothing_to_learn(f, max_full, population):
    search = after(steepest.CMA(population=population, max_full=max_full), f, generations=1000)
    assert np.isfinite(search.ask()).all()


def test_cma_on_many_parameters_holds_no_square_matrix():
    tracemalloc.start()
    best = steepest.maximize(lambda x: x.sum(1), np.zeros(100_000), evaluations=100, vectorized=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert best.value > 0
    assert peak < 500e6


def test_es_with_one_raw_sample_takes_the_textbook_step():
    method = steepest.ES(population=1, antithetic=False, ranks=False, baseline="none", standardise=False, step_size=0.1)
    search = steepest.search(np.zeros(2), 1.0, method)
    points = search.ask()
    search.tell(hill(points))
    np.testing.assert_allclose(search.x, 0.1 * hill(points[0]) * points[0])
    with pytest.raises(SteepestError, match="lone candidate"):
        method.replace({"ranks": True})


@pytest.mark.parametrize(
    "cure", [{}, {"antithetic": True}, {"ranks": True}, {"baseline": "others"}, {"baseline": "centre"}], ids=str
)
def test_es_ignores_a_constant_given_pairs_ranks_or_a_baseline(cure):
    method = steepest.ES(antithetic=False, ranks=False, baseline="none", standardise=False, step_size=0.1).replace(cure)
    moved = after(method, lambda x: hill(x) - 1e6, 2).x - after(method, hill, 2).x
    assert (np.abs(moved).max() < 1e-8) == bool(cure)


def test_ars_takes_the_papers_step():
    search = steepest.search(np.zeros(2), 0.1, steepest.ARS(directions=5, top=2, step_size=0.5))
    points = search.ask()
    search.tell(hill(points))
    plus, minus = hill(points).reshape(2, 5)
    kept = np.argsort(np.maximum(plus, minus))[-2:]
    expected = 0.05 / (2 * np.std([plus[kept], minus[kept]])) * (plus - minus)[kept] @ (points[kept] / 0.1)
    np.testing.assert_allclose(search.x, expected)


def test_a_noisy_peak_is_found_and_valued_honestly():
    rng = np.random.default_rng(0)
    runs = [steepest.maximize(lambda x: hill(x) + rng.normal(), [0, 0], evaluations=3000, seed=s) for s in range(8)]
    assert np.median([hill(run.x) for run in runs]) > -0.15
    assert all(abs(run.value - hill(run.x)) < 4 * run.error for run in runs)


def test_a_lucky_sample_does_not_meet_a_target():
    rng = np.random.default_rng(0)
    best = steepest.maximize(lambda x: float(rng.random() < 0.3), [0], evaluations=2000, target=0.9)
    assert best.stopped == "budget"
    assert best.value < 0.6


@pytest.mark.parametrize(
    ("f", "target", "evaluations"),
    [
        (lambda rng, n: rng.normal(size=n), 0.01, 5000),
        (lambda rng, n: rng.normal(size=n), 0.01, 150),
        (lambda rng, n: 1.0 * (rng.random(n) < 0.9), 0.99, 3000),
        (lambda rng, n: np.where(rng.random(n) < 0.3, np.nan, 5 + rng.normal(size=n)), 0, 1000),
    ],
    ids=["many attempts", "few samples", "rare losses", "failures"],
)
def test_a_target_out_of_reach_is_seldom_confirmed(f, target, evaluations):
    rng, method = np.random.default_rng(0), steepest.ES(population=40)
    runs = [
        steepest.maximize(lambda x: f(rng, len(x)), [0], 1, method, evaluations, vectorized=True, target=target)
        for _ in range(50)
    ]
    assert sum(run.stopped == "target" for run in runs) <= 3
    assert np.mean([run.failure_rate for run in runs]) == pytest.approx(0.3 * (target == 0), abs=0.05)


def test_a_noisy_target_within_reach_is_confirmed():
    rng = np.random.default_rng(0)
    best = steepest.maximize(lambda x: hill(x) + rng.normal(), [0, 0], target=-1)
    assert best.stopped == "target"
    assert hill(best.x) > -1


@pytest.mark.parametrize(
    ("x0", "bounds", "expected"),
    [
        ([0], [(-1, 2)], [2]),
        ([0, 0], [(-1, 2), (-3, 4)], [2, 4]),
        ([0, 0], [(None, 2), (0, None)], [2, 9]),
        ([2, 3], ([0, 1], [5, 6]), [5, 6]),
        ([3, 12], scipy.optimize.Bounds([0, 10.5], [5, 20]), [5, 10.5]),
        ([0, 0, 0], np.array([(-1, 1), (0, 2), (-5, 30)]), [1, 2, 9]),
        ([[0, 0], [0, 0]], ([-1, -1], [1, 2]), [[1, 2], [1, 2]]),
    ],
)
def test_bounds_are_read_in_the_one_way_that_fits(x0, bounds, expected):
    best = steepest.maximize(lambda x: -((x - 9) ** 2).sum(), x0, evaluations=2000, bounds=bounds)
    np.testing.assert_allclose(best.x, expected, atol=0.01)


def test_the_start_stands_when_nothing_beats_it():
    np.testing.assert_array_equal(steepest.maximize(hill, PEAK, evaluations=50).x, PEAK)


def test_matrices_keep_their_shape_and_zero_sigma_holds_an_element():
    def overwriting(x):
        x -= 3
        return np.array([-(x**2).sum()])

    best = steepest.maximize(overwriting, np.zeros((2, 2)), [[1, 1], [1, 0]], evaluations=1500)
    np.testing.assert_allclose(best.x, [[3, 3], [3, 0]], atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "trpo"}, "needs a task"),
        ({"method": "cmaes"}, "Did you mean 'cma'"),
        ({"method": steepest.CMA(sigma=0.1)}, "for training policies"),
        ({"x0": []}, "at least one number"),
        ({"x0": [np.nan]}, "finite"),
        ({"x0": "zero"}, "real numbers"),
        ({"sigma": 0}, "positive"),
        ({"sigma": [1, 1, 1]}, "shape"),
        ({"bounds": (1, 2)}, "within the bounds"),
        ({"bounds": 1}, "pair"),
        ({"bounds": [(0, 1)] * 3}, "pair"),
        ({"x0": [3, 12], "bounds": [(0, 10), (5, 20)]}, r"two ways.*Bounds\(\[0.0, 5.0\], \[10.0, 20.0\]\)"),
        ({"x0": [3, 12], "bounds": np.array([(0, 10), (5, 20)])}, "two ways"),
        ({"bounds": [(-5, -1), (1, 5)]}, "two ways"),
        ({"evaluations": 5}, "at least 7"),
        ({"f": 1}, "function"),
        ({"f": lambda x: x}, "one number for each point"),
        ({"f": lambda x: None}, "real numbers"),
        ({"f": lambda x: np.nan, "evaluations": 50}, "no finite value"),
        ({"x0": np.zeros(100_000), "method": "fd"}, "limit"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(SteepestError, match=message):
        steepest.maximize(**{"f": hill, "x0": [0, 0]} | arguments)


def test_tell_needs_an_ask_and_survives_a_wrong_answer():
    search = steepest.search([0, 0])
    with pytest.raises(SteepestError, match="ask"):
        search.tell([1.0])
    points = search.ask()
    with pytest.raises(SteepestError, match="6 values"):
        search.tell([1.0])
    search.tell(hill(points))
    np.testing.assert_array_equal(search.x, after("cma", hill, 1).x)
