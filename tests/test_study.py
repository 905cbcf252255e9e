"""`gradients`, against exact answers."""

import csv
import json

import gymnasium
import numpy as np
import pytest
from browser import measured
from probes import Point, Probe, limited, python

import steepest
from steepest import SteepestError
from steepest.analysis.gradients import files
from steepest.analysis.gradients.subject import NOISY, PLAIN, SMOOTHED
from steepest.tasks.policies import as_policy

NAME = "<b>=plant</b>"
GAIN = np.array([[0.2, 0.1], [-0.1, 0.3]])


def system():
    made = steepest.LinearSystem([[0.9, 0.3], [0, 0.8]], [[1, 0], [0.5, 2]], [[1, 0], [0, 3]], [[2, 0], [0, 1]], 0.3, 5)
    made.label = NAME
    return made


def expected_return(task, policy, params, noisy):
    """By stepping the state's covariance forward, which the study's own recursions do not do."""
    gain, _ = steepest.Policy(policy.actor, policy.weights._replace(params=params)).gain()
    spread = np.diag((noisy * 0.5 * task.natural_scales()[1]) ** 2)
    covariance, loop, cost = np.eye(2), task.A - task.B @ gain, 0.0
    for _ in range(task.horizon):
        cost += np.trace(task.R @ (gain @ covariance @ gain.T + spread))
        covariance = loop @ covariance @ loop.T + task.B @ spread @ task.B.T + 0.09 * np.eye(2)
        cost += np.trace(task.Q @ covariance)
    return -cost


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    out = tmp_path_factory.mktemp("study") / "new"
    return steepest.gradients(system(), GAIN, steps=40_000, out=out, action_std=0.5, sigma=0.1)


def reference(study, objective):
    return next(each for each in study.references if each.objective == objective)


def standard_errors_from(sample, truth):
    batches = sample.sums / sample.groups[:, None]
    return np.abs(sample.mean - truth) / (batches.std(0, ddof=1) / np.sqrt(len(batches)))


@pytest.mark.parametrize("objective", [NOISY, PLAIN])
def test_references_on_a_linear_system_are_exact(study, objective):
    task = system()
    policy = as_policy(GAIN, task)
    params = policy.weights.params.astype(float)
    sides = [
        [expected_return(task, policy, params + sign * 1e-5 * unit, objective == NOISY) for unit in np.eye(4)]
        for sign in (1, -1)
    ]
    assert reference(study, objective).kind == "exact"
    np.testing.assert_allclose(reference(study, objective).gradient, np.subtract(*sides) / 2e-5, rtol=1e-5)


def test_every_unbiased_estimator_averages_to_its_reference(study):
    unbiased = [each for each in study.estimators if each.estimator.unbiased]
    assert len(unbiased) == 12
    for each in unbiased:
        truth = reference(study, each.estimator.reference).gradient
        assert standard_errors_from(each.sample, truth).max() < 4, each.estimator.name
        if "no baseline" not in each.estimator.name:  # Those are too noisy for more than the test above.
            assert np.linalg.norm(each.mean - truth) < 0.35 * np.linalg.norm(truth), each.estimator.name


def test_estimators_get_equal_steps_and_baselines_cut_the_variance(study):
    assert {row["steps"] for row in study.rows} == {40_000}
    variance = {row["name"]: row["variance"] for row in study.rows}
    assert variance["return to go, value baseline"] < variance["return to go, per-step baseline"]
    assert variance["return to go, per-step baseline"] < variance["return to go, no baseline"]
    assert variance["return to go, no baseline"] < variance["whole return, no baseline"]
    assert variance["ES, antithetic"] < variance["ES, no baseline"] / 5
    assert variance["ES, ranks"] is None


def test_the_stated_variance_is_that_of_one_batch(study):
    row, sample = study.rows[0], study.estimators[0].sample
    assert row["variance"] == pytest.approx((sample.sums / sample.groups[:, None]).var(0, ddof=1).sum(), rel=0.5)


def test_the_folder_holds_the_same_data_three_ways(study):
    record = json.loads((study.out / "gradients.json").read_text())
    with (study.out / "gradients.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert record["estimators"] == study.rows
    assert [(row["name"], float(row["cosine"])) for row in rows] == [(row["name"], row["cosine"]) for row in study.rows]
    (page,) = measured(study.out / "report.html", [360])
    assert NAME in page["text"] and len(page["charts"]) == 3
    assert page["text"].index(study.answer[0]) < page["text"].index("The cheapest of each kind")


def test_the_headline_the_tables_and_the_charts_put_the_same_estimator_first(study):
    best, needs = study.rows[0], [row["steps_needed"] for row in study.rows if row["steps_needed"]]
    first = files.page(study).sections[0]
    assert f"“{best['name']}”" in study.answer[0] and needs == sorted(needs)
    assert first.tables[0].rows[0][0] == first.charts[0].series[0].label == best["name"]
    for line in first.charts[0].series[::2]:
        reached = line.x[np.argmax(line.y >= 0.5**0.5 - 1e-9)]
        assert reached == pytest.approx(study[line.label].steps_needed.value)


def test_a_folder_that_holds_anything_is_left_alone(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    for out in (tmp_path, tmp_path / "report.html", tmp_path / "report.html" / "below"):
        with pytest.raises(SteepestError, match=r"overwrites nothing|Cannot write"):
            steepest.gradients("no such task: the folder is checked first", out=out)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


class Coin(Probe):
    """Each step pays 1; action 1 ends the episode. With p = P(action 0), the return is 1 + p + p²."""

    action_space = gymnasium.spaces.Discrete(2)

    def observe(self):
        return np.zeros(1)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        return observation, reward, terminated or action == 1, truncated, info


def test_discrete_actions_and_uneven_episodes_give_the_right_gradients():
    study = steepest.gradients(limited(Coin, 3), steps=3000, workers=1)
    assert b"gamma^t kept" in str(study).encode("cp1252")
    assert study["ES, baseline f(mu)"] is study["ES, baseline f(μ)"]
    gamma = 0.95
    # Parameters: the weights of an input that is always zero, then the two logits. dp / dlogit = ±¼.
    direction = np.array([0.25, -0.25])
    slopes = {NOISY: 2.0, f"discounted {NOISY}": gamma + gamma**2}
    checked = [each for each in study.estimators if each.estimator.objective in slopes]
    assert len(checked) == 8
    for each in checked:
        sample = each.sample._replace(sums=each.sample.sums[:, 2:])
        assert standard_errors_from(sample, slopes[each.estimator.objective] * direction).max() < 4
    sampled = reference(study, NOISY)
    assert (sampled.kind, sampled.accuracy.value) == ("sampled", pytest.approx(1, abs=0.01))
    np.testing.assert_allclose(sampled.gradient[2:], 2 * direction, rtol=0.15)


def proportional(params, observation, memory):
    return -params["k"] * observation, memory


def controller(k=0.2):
    return steepest.Controller(proportional, {"k": k})


def test_a_controller_is_studied_in_parameter_space_and_a_seed_repeats():
    first, again, other = (
        steepest.gradients(limited(Point, 3), controller(), 400, seed, workers=1) for seed in (0, 0, 1)
    )
    assert [each.objective for each in first.references] == [SMOOTHED, PLAIN]
    assert first["finite differences"].mean > 0  # The best gain is 1.
    assert "finite differences, whose bias is not measured" in str(first)
    assert first.rows == again.rows != other.rows


class Lottery(Probe):
    def act(self, action):
        return np.random.default_rng(abs(hash(float(action[0]) + self.np_random.random()))).standard_normal()


def test_it_says_so_when_the_data_cannot_tell():
    study = steepest.gradients(limited(Lottery, 3), controller(), steps=600, workers=1)
    assert study.answer[0].startswith("The data cannot tell")
    assert {(row["cosine"], row["steps_needed"]) for row in study.rows} == {(None, None)}
    assert "cannot tell" in str(study)


def test_a_return_that_never_changes_is_named(tmp_path):
    study = steepest.gradients(limited(Probe, 3), controller(), steps=400, workers=1, out=tmp_path)
    assert study.answer[0].startswith("No exploration changed the return")


class Faulty(Point):
    def act(self, action):
        return np.nan if self.x > 0.8 else super().act(action)


def test_episodes_that_are_not_finite_are_named_and_spoil_nothing():
    study = steepest.gradients(limited(Faulty, 3), controller(), steps=600, workers=1)
    assert "reward is not finite" in study.notes[-1]
    assert all(np.isfinite(each.mean).all() for each in study.estimators)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 100}, "at least 320"),
        ({"steps": 0.5}, "whole number"),
        ({"sigma": 0}, "sigma must be from"),
        ({"action_std": float("nan")}, "finite"),
        ({"policy": "lineer"}, "Did you mean 'linear'"),
        ({"policy": steepest.MLP((400, 400))}, "takes up to 100,000"),
        ({"policy": controller(), "action_std": 1}, "needs a network"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(options, message, tmp_path):
    with pytest.raises(SteepestError, match=message):
        steepest.gradients(system(), out=tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_the_command_prints_one_json_object(tmp_path):
    (tmp_path / "law.py").write_text(
        "import steepest\n"
        "def law(params, x, memory):\n    return -(params['k'] * x).sum(keepdims=True), memory\n"
        "print('noise')\n"
        "start = steepest.Controller(law, {'k': [0.2, 0.8]})\n"
    )
    arguments = "gradients lqr/double-integrator --policy law.py:start --steps 1e3 --env-arg horizon=4 --json"
    done = python("-m", "steepest", *arguments.split(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["settings"]["steps"] == 1000
    assert (tmp_path / result["out"] / "report.html").exists()
