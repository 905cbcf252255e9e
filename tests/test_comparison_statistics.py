"""The statistics against SciPy and by simulation, and the verdict on results made up to have a known one."""

import itertools
import json

import numpy as np
import pytest
from scipy import stats

from steepest.analysis.comparison import report, scoring, statistics
from steepest.analysis.comparison.jobs import Key, Outcome, Scores
from steepest.analysis.comparison.report import Comparison
from steepest.analysis.comparison.terms import TaskTerms, Terms

SHAPES = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed": lambda rng, shape: -rng.lognormal(size=shape),
    "solved or stuck": lambda rng, shape: (rng.random(shape) < 0.5) + 0.02 * rng.normal(size=shape),
}


def outcome(value, steps=1000, failed=False):
    """A run that reaches `value` after `steps` of its 10,000, at 1,000 a second."""
    if value is None:
        return Outcome("RuntimeError: it broke")
    scores = Scores([value] * 2, [10] * 2, [failed] * 2)
    curve = [(100, 0.1, value - abs(value)), (steps, steps / 1000, value)]
    return Outcome(None, "", "linear", 2, 10_000, 10.0, 0.0, scores, scores, curve)


def comparison(tasks, target=None, untrained=0.0):
    """From {task: {method: [an outcome, or a return, for each seed]}}."""
    outcomes = {
        Key(task, entry, seed): run if isinstance(run, Outcome) else outcome(run)
        for task, entries in tasks.items()
        for entry, runs in entries.items()
        for seed, run in enumerate(runs)
    }
    task_terms = {task: TaskTerms({"args": {}}, 10_000, 2, 250, untrained) for task in tasks}
    entries = {key.entry: {"method": key.entry, "settings": {}} for key in outcomes}
    terms = Terms(task_terms, entries, max(key.seed for key in outcomes) + 1, target)
    return Comparison(terms, outcomes, {task: {} for task in tasks}, 0.05, None)


def false_separations(seeds, entries, trials):
    """For each shape of distribution, in how many comparisons of equal methods any pair was separated."""
    rng = np.random.default_rng([seeds, entries])
    return [
        sum((statistics.p_values(draw(rng, (entries, 1, seeds))) <= statistics.LEVEL).any() for _ in range(trials))
        for draw in SHAPES.values()
    ]


def around(centre, spread, seeds=10):
    return (centre + spread * np.linspace(-1, 1, seeds)).tolist()


def test_improvement_is_mann_whitneys_statistic():
    first, second = np.random.default_rng(0).integers(4, size=(2, 1, 10))
    assert statistics.improvement(first, second) == pytest.approx(stats.mannwhitneyu(first[0], second[0])[0] / 100)


def test_welchs_test_and_bounds_are_scipys():
    scores = np.array([[[1.0, 2.0, 4.0]], [[5.0, 9.0, 20.0]]])
    theirs = stats.ttest_ind(scores[1, 0], scores[0, 0], equal_var=False)
    assert statistics.p_values(scores)[0, 1] == pytest.approx(theirs.pvalue)
    assert [bound[1] for bound in statistics.shortfall_bounds(scores, 0)] == pytest.approx(
        list(theirs.confidence_interval(0.9))
    )


def test_the_permutation_test_bounds_welchs_from_below():
    scores = np.array([[[0, 0.01, 0.02, 0.03]], [[1, 1.01, 1.02, 1.03]]])
    assert statistics.p_values(scores)[0, 1] == pytest.approx(2 / 70, abs=0.012)  # Two of the 70 ways to split 8.


@pytest.mark.parametrize(("seeds", "entries"), list(itertools.product([3, 5, 10], [2, 3, 5])))
def test_equal_methods_are_separated_no_more_often_than_the_level(seeds, entries):
    false = false_separations(seeds, entries, trials := 200)
    assert max(false) <= stats.binom.ppf(0.995, trials, statistics.LEVEL)
    assert sum(false) <= stats.binom.ppf(0.99, 3 * trials, statistics.LEVEL)


def test_the_whole_verdict_names_few_winners_among_equals():
    rng, named = np.random.default_rng(0), np.zeros(3)
    for _ in range(100):
        runs = {
            task: {
                entry: [outcome(rng.choice([30, 100]) + rng.normal(), int(rng.uniform(1e3, 1e4))) for _ in range(3)]
                for entry in ("ars", "ppo")
            }
            for task in ("a", "b")
        }
        named += [contest.winner is not None for contest in comparison(runs).contests.values()]
    assert named.max() <= stats.binom.ppf(0.99, 100, statistics.LEVEL)


@pytest.mark.parametrize(("seeds", "gap"), [(3, 15), (5, 5), (10, 2.5)])
def test_a_better_method_is_found(seeds, gap):
    rng, found = np.random.default_rng(0), 0
    for _ in range(40):
        scores = rng.normal(size=(4, 1, seeds)) + np.array([gap, 0, 0, 0])[:, None, None]
        found += statistics.beats(scores, statistics.p_values(scores))[0, 1:].all()
    assert found >= 32


def test_each_measure_has_its_own_winner():
    slow = [outcome(value, 9000 + seed) for seed, value in enumerate(around(100, 1))]
    quick = [outcome(value, 1000 + seed) for seed, value in enumerate(around(70, 1))]
    result = comparison({"task": {"ppo": slow, "ars": quick}}, target=50)
    assert result.summary()["winners"] == {"return": "ppo", "samples": "ars", "time": "ars"}
    assert "By return: ppo wins" in result.verdict
    assert "The simplest entry, ars, is worse than ppo by more than the margin of 5%." in result.verdict


@pytest.mark.parametrize(("centre", "spread", "as_good"), [(98, 1, True), (98, 30, None), (90, 1, False)])
def test_the_simplest_is_as_good_only_if_shown_to_be(centre, spread, as_good):
    simplest = comparison({"task": {"ppo": around(100, 1), "ars": around(centre, spread)}}).simplest
    assert (simplest.entry, simplest.as_good) == ("ars", as_good)


@pytest.mark.parametrize(
    "runs",
    [
        ([500.0] * 5, [500.0] * 5),
        ([500.0, 501.0], [9.0, 9.1]),
        ([500.0], [9.0]),
        (around(500.01, 1e-6), around(500, 1e-6)),
    ],
)
def test_ties_and_too_few_seeds_name_no_winner(runs):
    result = comparison({"task": dict(zip(["ppo", "ars"], runs, strict=True))})
    assert result.contests["return"].winner is None
    assert "cannot separate" in result.findings[0]


def test_a_lead_shorter_than_the_gap_between_validations_wins_nothing():
    result = comparison({"task": {"ars": [outcome(100, 1000)] * 10, "ppo": [outcome(100, 1024)] * 10}})
    assert result.summary()["winners"] == dict.fromkeys(["return", "samples", "time"])
    assert "Within 5% of ars: ppo." in result.verdict


@pytest.mark.parametrize(
    ("returns", "band"),
    [
        ([209, 500, 500, 500], (500, 500)),
        ([7], (7, 7)),
        ([3, 1, 2], (1, 3)),
        ([None, 5, 6, 9], (5, 6)),
        (range(1, 8), (2, 6)),
        (range(8, 0, -1), (3, 6)),
        (range(1, 13), (4, 9)),
    ],
)
def test_a_band_spans_the_runs_that_the_iqm_keeps(returns, band):
    for chart in report.page(comparison({"task": {"ars": returns}})).sections[0].charts:
        series, point = chart.series[:2]
        assert (series.low[-1], series.high[-1]) == band
        assert point.y == [pytest.approx(np.mean(band))]


def test_an_entry_is_never_behind_itself():
    simplest = comparison({"task": {"ppo": around(40, 1), "ars": around(100, 30)}}).simplest
    assert (simplest.entry, simplest.as_good) == ("ars", True)


def test_too_few_seeds_show_no_interval_and_no_test():
    result = comparison({"task": {"ppo": [500.0], "ars": [9.0]}})
    assert "500 [" not in str(result)
    (pairs,) = (each.tables[0] for each in report.page(result).sections if each.heading == "Entry against entry")
    assert pairs.rows[0][1:] == [None, None, None, "100%"]


def test_a_verdict_over_tasks_says_that_it_is_an_average():
    tasks = {"a": {"ppo": around(100, 1), "ars": around(10, 1)}, "b": {"ppo": around(90, 1), "ars": around(100, 1)}}
    assert "ppo wins" in comparison(tasks).verdict and "on average over the tasks" in comparison(tasks).verdict


def test_a_verdict_says_by_how_much_and_where_and_each_test_has_a_direction():
    def runs(value, steps):
        return [outcome(each, steps) for each in around(value, 0.01)]

    one = comparison({"a": {"ars": runs(75, 6000), "ppo": runs(100, 2000)}}, target=50)
    assert "ppo returns 100, against 75 for ars (25% lower)" in one.findings[0]
    assert one.findings[1].startswith("Was policy gradient worth it? Yes")
    assert "ppo takes 2,000 steps; ars takes 3 times as many" in one.findings[2]
    assert {row["better_return"] for row in one.pairs} == {row["better_samples"] for row in one.pairs} == {"ppo"}
    tasks = {"a": (10, 100), "b": (100, 90), "c": (100, 100)}
    many = comparison({name: {"ars": runs(a, 500), "ppo": runs(b, 500)} for name, (a, b) in tasks.items()})
    assert "ppo wins on a (by 90); ars wins on b (by 10); no entry wins on c." in many.verdict


@pytest.mark.parametrize("seeds", [1, 4, 5, 10])
def test_a_curve_meets_the_target_where_the_table_says_and_its_point_is_the_tables_return(seeds):
    rng = np.random.default_rng(seeds)
    entries = {
        name: [outcome(rng.normal(mean, 8), int(rng.integers(200, 9000)), rng.random() < 0.15) for _ in range(seeds)]
        for name, mean in [("ppo", 100), ("ars", 92), ("cma", 80)]
    }
    result = comparison({"task": entries}, target=88)
    for axis, chart in zip(["steps", "seconds"], report.page(result).sections[0].charts, strict=True):
        for row, line, point in zip(result.standings, chart.series[::2], chart.series[1::2], strict=True):
            assert line.x[line.y >= 88].min(initial=np.inf) == pytest.approx(row[f"{axis}_to_target"])
            assert point.y == [row["return"]]


def test_misses_count_as_misses():
    lucky = [outcome(100, 200), *[outcome(10, 200)] * 4]
    result = comparison({"task": {"ars": lucky, "ppo": [outcome(100, 3000)] * 5}}, target=90)
    rows = {row["entry"]: (row["reached_target"], row["steps_to_target"]) for row in result.standings}
    assert rows == {"ars": (1, np.inf), "ppo": (5, 3000)}


def test_a_validation_that_evaluation_contradicts_is_a_miss():
    scores = Scores([80.0], [10], [False])
    lucky = Outcome(delivered=scores, curve=[(1, 0.1, 0.0), (2, 0.2, 50.0), (3, 0.3, 100.0)])
    assert scoring.calibrated(lucky)[:, 2].tolist() == [0, 40, 80]
    assert scoring.arrival(scoring.calibrated(lucky), 90).tolist() == [np.inf, np.inf]


def test_failed_runs_are_shown_and_count_as_the_worst():
    result = comparison({"task": {"ppo": [None, None, None, 100.0, 100.0], "ars": around(90, 1, 5)}})
    assert [(row["entry"], row["failed_runs"]) for row in result.standings] == [("ars", 0), ("ppo", 3)]
    assert "3 of 10 runs failed (ppo)" in result.verdict
    assert b"it broke" in str(result).encode("cp1252") and "it broke" in report.page(result).to_html()
    assert json.loads(json.dumps(result.summary(), allow_nan=False))["runs"][0]["return"] is None


def test_a_comparison_in_which_everything_fails_still_has_a_page():
    result = comparison({"task": {"ppo": [None] * 3, "ars": [None] * 3}})
    assert "Every run failed" in report.page(result).to_html()
    assert result.summary()["winners"]["return"] is None


def test_tripping_early_never_beats_surviving():
    trips = [outcome(value, failed=True) for value in around(-5, 1)]
    result = comparison({"task": {"ars": trips, "ppo": around(-100, 1)}}, target=-200, untrained=None)
    assert result.summary()["winners"] == dict.fromkeys(["return", "samples", "time"], "ppo")


def test_tasks_count_alike_whatever_their_scale():
    def pooled(scale):
        big = {"ppo": around(10 * scale, scale), "ars": around(9 * scale, scale)}
        return comparison({"big": big, "small": {"ppo": around(1, 0.1), "ars": around(2, 0.1)}}).pooled

    assert pooled(1e6)[0]["entry"] == "ars"
    assert [row["score"] for row in pooled(1e6)] == pytest.approx([row["score"] for row in pooled(1)])


@pytest.mark.parametrize(("best", "untrained", "unit"), [(3000, 100, 2900), (-50, -1e9, 50), (0, -7, 7), (0, 0, 1)])
def test_the_unit_of_a_score(best, untrained, unit):
    assert scoring.score_unit(best, untrained) == unit


if __name__ == "__main__":  # The table in docs/comparing.md.
    for seeds in (3, 5, 10):
        print(
            seeds, *(f"{max(false_separations(seeds, entries, 2000)) / 2000:.1%}" for entries in (2, 3, 5)), sep=" | "
        )
