"""Caps on episodes and seconds, and the search that serves few episodes."""

import json
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from probes import python

import steepest
from steepest.methods.search.surrogate import Process
from steepest.tasks.rationing import examine

BEGUN = []  # The actions of each episode.
BEST = np.array([1.5, 0.6])


class Lag(gymnasium.Env):
    """Costs 5, and more as its two inputs stray from `BEST`."""

    observation_space, action_space = spaces.Box(-9, 9, (1,), np.float64), spaces.Box(-4, 4, (2,), np.float64)
    best = BEST

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.actions = 0, []
        BEGUN.append(self.actions)
        return np.zeros(1), {}

    def step(self, action):
        self.actions.append(tuple(action))
        self.t += 1
        cost = 1 + ((action - self.best) ** 2).sum()
        return np.array([self.t / 5]), -cost, False, self.t == 5, {"load": action.sum()}


class Shifting(Lag):
    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.best = BEST + 0.2 * self.np_random.standard_normal(2)
        return result


class Falling(Shifting):
    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, self.np_random.random() < 0.4, truncated, info


class Rare(Lag):
    def reset(self, *, seed=None, options=None):
        self.best = BEST * (1 + (seed % 50 == 0))
        return super().reset(seed=seed)


def gust():
    return np.random.random() < 1e-3


class Gusty(Lag):
    def step(self, action):
        return super().step(action + gust())


def constant(params, observation, memory):
    return params["u"], memory


def start():
    return steepest.Controller(constant, {"u": np.array([0.5, 1.0])})


def capped(kind, episodes, method="auto", **options):
    BEGUN.clear()
    run = steepest.train(kind(), method, **{"policy": start(), "workers": 1} | options, episodes=episodes)
    assert len(BEGUN) <= run.episodes_played <= episodes
    return run


def test_a_task_without_randomness_meets_each_policy_once_and_is_solved(tmp_path):
    run = capped(Lag, 40, out=tmp_path)
    assert (run.chosen, run.learnt, run.stopped) == ("surrogate", True, "budget") and run.score > -5.02
    assert len({tuple(actions) for actions in BEGUN[1:]}) == len(BEGUN) - 1 == run.episodes_played - 1 >= 36
    assert run.steps + run.evaluation_steps == sum(map(len, BEGUN)) and run.interval.low == run.score
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["recipe"]["episodes"] == record["plan"]["episodes"] == 40 and "null" not in json.dumps(record["plan"])


@pytest.mark.parametrize("method", ["auto", "ga", "surrogate"])
def test_without_a_cap_too_each_policy_is_played_once(method):
    BEGUN.clear()
    run = steepest.train(Lag(), method, start(), steps=400 if method == "surrogate" else 3000, workers=1)
    constant = [actions[0] for actions in BEGUN if len(actions) == 5 and len(set(actions)) == 1]
    assert len(set(constant)) == len(constant) > 50 and run.score > -5.05
    assert run.steps + run.evaluation_steps >= 5 * len(constant)


@pytest.mark.parametrize("draws", ["reset", "step", "observe", None])
def test_a_plant_is_random_if_a_key_reaches_a_result(draws):
    def rare(name, key):
        return 1.0 * (key[0] == 7) if name == draws else 0.0

    plant = steepest.Plant(
        lambda key: np.ones(1) + rare("reset", key),
        lambda x, u, key: (x + u[0], rare("step", key) - x @ x, False),
        Lag.action_space,
        5,
        lambda x, key: x + rare("observe", key),
    )
    examine(plant)
    assert plant.is_deterministic == (draws is None)


@pytest.mark.parametrize("kind", [Shifting, Rare, Gusty])
def test_randomness_that_two_trials_miss_is_not_taken_for_none(kind):
    run = capped(kind, 25)
    assert len(run.returns) == 4 and not run.notes


@pytest.mark.parametrize("kind", [Lag, Falling])
@pytest.mark.parametrize("method", ["auto", "cma", "ars", "ga", steepest.TRPO(batch=32, critic_width=4)])
def test_every_method_keeps_to_the_cap_and_uses_it(kind, method):
    run = capped(kind, 90, method, policy="linear")
    assert run.steps and len(BEGUN) > 45


def test_an_ample_cap_counts_the_full_trials():
    assert capped(Shifting, 2000, "cma").episodes_played == len(BEGUN) > 1900


def test_a_cap_too_small_is_refused_with_the_least_that_works():
    with pytest.raises(steepest.SteepestError, match=r"at least (\d+)") as refusal:
        capped(Shifting, 12, "cma")
    least = int(refusal.value.args[0].split("at least ")[1].split(",")[0])
    assert len(capped(Shifting, least, "cma").history) == 1
    for episodes in (1, least - 1):
        with pytest.raises(steepest.SteepestError, match="too few"):
            capped(Shifting, episodes, "cma")
        assert len(BEGUN) <= episodes


@pytest.mark.parametrize(("kind", "method"), [(Lag, "auto"), (Shifting, "auto"), (Shifting, "cma")])
def test_requirements_are_met_within_the_cap(kind, method):
    asked = {"require": ["load <= 1.6", "first <= 1"], "measures": {"first": lambda e: e.actions[0, 0]}}
    run = capped(kind, 60 if method == "auto" else 200, method, **asked)
    assert run.met and run.learnt
    u = run.policy(np.zeros(1))
    assert method == "cma" or np.abs(u - [1.0, 0.6]).max() < (0.05 if kind is Lag else 0.3)


def test_a_target_ends_the_run_early():
    run = capped(Lag, 80, target=-5.5)
    assert run.stopped == "target" and run.score >= -5.5 and len(BEGUN) < 40


@pytest.mark.parametrize("kind", [Lag, Shifting])
def test_a_resume_tries_the_same_points_and_keeps_to_the_total(kind, tmp_path):
    whole = capped(kind, 50)
    capped(kind, 50, out=tmp_path, callback=lambda row: row["iteration"] == 9 and signal.raise_signal(signal.SIGINT))
    run = steepest.resume(tmp_path, kind(), controller=start())
    assert len(BEGUN) <= run.episodes_played <= 50 and len(run.history) > 20
    assert all(ours["return"] == theirs["return"] for ours, theirs in zip(run.history, whole.history, strict=False))
    with pytest.raises(steepest.SteepestError, match="its total"):
        steepest.resume(tmp_path, kind(), controller=start())
    more = steepest.resume(tmp_path, kind(), controller=start(), episodes=80)
    assert 70 < len(BEGUN) <= more.episodes_played <= 80


def test_the_command_takes_a_cap(tmp_path):
    job = ("-m", "steepest", "train", "Pendulum-v1", "--episodes", "40", "--json")
    assert json.loads(python(*job, "--dry-run", cwd=tmp_path).stdout)["episodes"] == 40
    assert 30 < json.loads(python(*job, cwd=tmp_path).stdout)["episodes_played"] <= 40


def test_the_process_tells_scenarios_from_the_function():
    rng = np.random.default_rng(0)
    points, scenarios = rng.uniform(-1, 1, (60, 2)), np.arange(60) // 6
    values = np.sin(2 * points[:, 0]) + rng.normal(size=10)[scenarios]
    mean, _ = Process(points, scenarios, values, np.full(6, np.nan), 100)(probes := rng.uniform(-0.8, 0.8, (20, 2)))
    assert (mean - np.sin(2 * probes[:, 0])).std() < 0.02


@pytest.mark.parametrize("bad", [None, np.nan, -1e308])
def test_maximize_models_few_evaluations_within_its_bounds(bad):
    def hill(x):
        assert x[0] <= 2 and x[2] == 7
        return bad if bad and x[1] > 0.3 else -((x[0] - 3) ** 2) - (x[1] + 2 - x[0] / 2) ** 2

    best = steepest.maximize(hill, [0, 0, 7], [1, 1, 0], evaluations=50, bounds=(None, [2, None, None]))
    np.testing.assert_allclose(best.x, [2, -1, 7], atol=0.05)
    assert best.evaluations <= 50


def test_seconds_end_a_run_in_time_and_a_resume_takes_a_new_total(monkeypatch, tmp_path):
    monkeypatch.setattr("time.perf_counter", lambda: 0.1 * len(BEGUN))  # An episode takes a tenth of a second.
    BEGUN.clear()
    run = steepest.train(Shifting(), "cma", start(), seconds=100, workers=1, out=tmp_path)
    assert (run.stopped, run.learnt) == ("time", True) and 60 < run.seconds <= 100 and run.score > -5.7
    more = steepest.resume(tmp_path, Shifting(), controller=start(), seconds=150, workers=1)
    assert more.stopped == "time" and more.steps > run.steps and more.seconds <= 150
