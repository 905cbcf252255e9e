"""Requirements, corners, objectives and stability by default, on plants whose answers are known."""

import json
import signal

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from probes import Probe, assert_same_run, limited, planned

import steepest
from steepest import cli
from steepest.core import objective, storage
from steepest.core.errors import SteepestError

ANY = gymnasium.spaces.Box(-np.inf, np.inf, (), np.float64)


def proportional(p, x, memory):
    return -p["k"] * x, memory


def gain(k):
    return steepest.Controller(proportional, {"k": k})


def scalar(pole, reward, horizon=10):
    """x' = a x + b u, with b from 1 to 2."""

    def step(s, u, key):
        return s | {"x": pole * s["x"] + s["b"] * u}, reward(s["x"], u), False

    def reset(key):
        return {"x": 1.0, "b": jax.random.uniform(key, minval=1.0, maxval=2.0)}

    return steepest.Plant(reset, step, ANY, horizon, lambda s, key: s["x"])


# Effort is so dear that the best return comes from a gain near 0, whereas stability needs k > 0.05 at b = 1.
CREEPING = scalar(1.05, lambda x, u: -1e-3 * x**2 - u**2)
# The best gain is near 2/3, and the first step overshoots by b k - 1.
EAGER = scalar(1.0, lambda x, u: -(x**2))
LINEAR = steepest.LinearSystem([[1.01]], [[1.0]], [[1.0]], [[1.0]], horizon=20)
OVERSHOOT = {"overshoot": steepest.measures.overshoot("x")}


def test_by_default_the_loop_is_stable_at_the_end_of_the_range_though_instability_pays():
    run = steepest.train(CREEPING, policy=gain(0.02), steps=20_000)
    assert 0.05 < run.policy.params["k"] < 0.056
    assert run.learnt and run.met and run.requirements == []
    assert run.summary()["margins"]["stable"] and "phase margin" in run.summary()["stability"]


def test_an_unstable_loop_is_never_called_better():
    result = steepest.evaluate(gain(0.03), CREEPING, 30, baseline=gain(0.1))
    assert result.difference.low > 0 and result.verdict == "worse" and "not stable" in str(result)
    result = steepest.evaluate(np.array([[0.001]]), LINEAR, 30, baseline=np.array([[-0.2]]))
    assert result.difference.low > 0 and result.verdict == "unclear"


def test_a_motion_that_pays_more_than_rest_is_not_held_to_stability():
    def step(x, u, key):
        return jnp.tanh(u), x**2, False

    swing = steepest.Plant(lambda key: 0.1, step, ANY, 20)
    result = steepest.evaluate(gain(3.0), swing, 5, baseline=gain(0.5))
    assert not result.breaches.any() and result.verdict == "better"


def test_requirements_hold_at_the_end_of_the_range_and_a_resumed_run_is_the_same(tmp_path):
    def interrupt(row):
        if row["iteration"] == 9:
            signal.raise_signal(signal.SIGINT)

    asked = {"policy": gain(0.2), "steps": 30_000, "measures": OVERSHOOT, "require": ["overshoot <= 10%"]}
    run = steepest.train(EAGER, **asked)
    assert 0.54 < run.policy.params["k"] <= 0.55 and run.steps <= 30_000
    (row,) = run.requirements
    assert run.met and 0.07 < row["worst"] <= 0.1 and row["start"] == 0
    assert row["failure_rate_bound"] == pytest.approx(1 - 0.05 ** (1 / row["scenarios"]))

    assert steepest.train(EAGER, out=tmp_path, callback=interrupt, **asked).stopped == "interrupted"
    for measures, message in (
        (None, "Give them again"),
        ({"overshoot": steepest.measures.overshoot("x", 0.5)}, "have changed"),
    ):
        with pytest.raises(SteepestError, match=message):
            steepest.resume(tmp_path, EAGER, controller=gain(0.2), measures=measures)
    again = steepest.resume(tmp_path, EAGER, controller=gain(0.2), measures=OVERSHOOT)
    assert_same_run(run, again)
    assert again.requirements == run.requirements and "overshoot &lt;= 10%" in (tmp_path / "report.html").read_text()


def test_a_corner_beyond_the_range_binds_and_does_not_count_towards_the_rate():
    wanted = {"measures": OVERSHOOT, "require": "overshoot <= 0.1", "corners": [{"b": 4.0}]}
    result = steepest.evaluate(gain(0.3), EAGER, 20, **wanted)
    (row,) = result.requirements
    assert not result.met and row["worst"] == pytest.approx(0.2) and len(result.returns) == 20
    assert row["failure_rate_bound"] == pytest.approx(1 - 0.05 ** (1 / 20))
    assert 0.26 < steepest.train(EAGER, policy=gain(0.3), steps=25_000, **wanted).policy.params["k"] <= 0.275


def test_the_failure_rates_bound_is_exact():
    (row,) = steepest.evaluate(gain(0.6), EAGER, 50, measures=OVERSHOOT, require=["overshoot < 0.1"]).requirements
    assert row["broken"] > 0 and scipy.stats.binom.cdf(row["broken"], 50, row["failure_rate_bound"]) == pytest.approx(
        0.05
    )


def test_no_equilibrium_passes_no_margin():
    drifting = steepest.Plant(lambda key: 0.0, lambda x, u, key: (x + 2 + jnp.tanh(u), -(x**2), False), ANY, 10)
    result = steepest.evaluate(gain(0.5), drifting, 3, require=["gain_margin >= 0", "stable"])
    assert [row["met"] for row in result.requirements] == [False, False] and "No margins" in str(result)


class Pushed(Probe):
    """Charges the action's squared distance from a skewed draw. `force` is twice the action."""

    def begin(self, seed):
        self.wanted = self.np_random.random() ** 4

    def step(self, action):
        observation, _, ended, *_ = super().step(action)
        return observation, -(float(action[0] - self.wanted) ** 2), ended, False, {"force": 2 * float(action[0])}


def constant(p, observation, memory):
    return np.array([p["u"]]), memory


def pushed(**asked):
    start = steepest.Controller(constant, {"u": 0.3})
    return steepest.train(limited(Pushed, 1), policy=start, steps=3000, workers=1, **asked)


@pytest.mark.parametrize(("share", "low", "high"), [("worst", 0.45, 0.55), (0.2, 0.3, 0.45)])
def test_the_objective_moves_the_optimum_away_from_the_means(share, low, high):
    assert low < pushed(objective=share).policy.params["u"] < high  # The mean's is at 0.2.


@pytest.mark.parametrize("method", ["auto", "ars", "es", "ga"])
def test_every_search_bounds_a_number_from_info(method):
    run = pushed(method=method, require=["force >= 1"])
    assert run.met and 0.5 <= run.policy.params["u"] < 0.6


def test_a_twin_gives_way_to_the_environment_that_has_the_info():
    pytest.importorskip("mujoco")
    result = steepest.evaluate(np.zeros((3, 11)), "Hopper-v5", 2, require=["x_velocity <= 5"])
    assert result.met and 0 < result.requirements[0]["worst"] < 5


def test_what_cannot_be_met_gets_the_nearest_is_named_and_exits_with_3(tmp_path, capsys, monkeypatch):
    def status(words):
        monkeypatch.setattr("sys.argv", ["steepest", *words])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or 0

    (tmp_path / "loop.py").write_text(
        "import gymnasium, steepest\n"
        "step = lambda x, u, key: (x + u, -x * x, False)\n"
        "task = steepest.Plant(lambda key: 1.0, step, gymnasium.spaces.Box(-2, 2, ()), 5)\n"
        "law = steepest.Controller(lambda p, x, memory: (-p['k'] * x, memory), {'k': 0.9})\n"
        "measures = {'effort': steepest.measures.peak_effort()}\n"
    )
    file = tmp_path / "loop.py"
    command = ["train", f"{file}:task", "--policy", f"{file}:law", "--measures", f"{file}:measures", "--steps", "2e3"]
    command += ["--require", "effort <= 0.5", "--require", "spectral_radius <= 0.1", "--out", str(tmp_path / "run")]
    assert status([*command, "--dry-run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["specification"]["require"] == [
        "effort <= 0.5",
        "spectral_radius <= 0.1",
    ]
    assert status(command) == 3
    assert "not met. What binds: effort <= 0.5." in capsys.readouterr().out
    effort, _ = json.loads((tmp_path / "run" / "run.json").read_text())["result"]["requirements"]
    assert effort["worst"] == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize(
    ("task", "asked", "message"),
    [
        (EAGER, {"require": ["peak_sensitivty <= 2"]}, "Did you mean 'peak_sensitivity'"),
        (EAGER, {"require": ["gain_margin = 2"]}, "reads like"),
        (EAGER, {"require": ["gain_margin >= nan"]}, "reads like"),
        (EAGER, {"objective": 10}, "share from 0 to 1"),
        (EAGER, {"corners": [{"bb": 1}]}, "Did you mean 'b'"),
        (EAGER, {"method": "ppo", "require": ["stable"]}, "ppo can only raise the mean return"),
        (limited(Pushed), {"require": ["forse <= 2"]}, "Did you mean 'force'"),
        (limited(Pushed), {"require": ["stable"]}, "there are no margins"),
    ],
)
def test_mistakes_are_refused_before_a_folder_is_made(task, asked, message, tmp_path):
    with pytest.raises(SteepestError, match=message):
        steepest.train(task, out=tmp_path / "run", **asked)
    assert not (tmp_path / "run").exists()


def test_a_tasks_own_requirements_give_way_to_the_users():
    class Cautious(steepest.LinearSystem):
        def requirements(self):
            return ["gain_margin >= 100"]

    task, k = Cautious([[1.01]], [[1.0]], [[1.0]], [[1.0]]), np.array([[0.5]])
    result = steepest.evaluate(k, task, 2)
    assert result.met and [(row["met"], row["default"]) for row in result.requirements] == [(False, True)]
    (row,) = steepest.evaluate(k, task, 2, require=["gain_margin >= 2"]).requirements
    assert row["met"] and row["worst"] == pytest.approx(2.01 / 0.5)


def test_violations_rank_after_failures_and_before_returns():
    violations = np.array([[0, 0], [0, 0], [0, 0.1], [0, 0.2], [0.01, 0], [0, 0]])
    values = objective.demoted(np.array([2.0, 1, 3, 4, 5, 6]), np.array([0, 0, 0, 0, 0, 1]), violations)
    assert list(values[:2]) == [2, 1] and (np.diff(values) < 0).all()


def test_a_comparison_puts_an_unstable_policy_below_a_stable_one():
    dear = steepest.LinearSystem([[1.01]], [[1.0]], [[1e-3]], [[100.0]], horizon=5)
    held = steepest.CMA(sigma=1e-9)
    entries = {"unstable": (held, np.array([[0.0]])), "stable": (held, np.array([[0.1]]))}
    comparison = steepest.compare(dear, entries, seeds=2, steps=500, episodes=5, workers=1)
    (board,) = comparison.boards.values()
    assert board.returns[0].min() > board.returns[1].max() and board.merits[0].max() < board.merits[1].min()
    assert "is unstable" in str(comparison)


def test_a_twin_is_not_analysed():
    assert not planned("Pendulum-v1").checks.validates


def test_a_resumed_run_meets_no_scenario_of_a_counter_again(tmp_path):
    met = []

    class Counting(Probe):
        count = 0

        def begin(self, seed):
            self.count += 1

        def observe(self):
            return np.array([float(self.count)])

        def act(self, action):
            met.append(self.count)
            return -float(action[0] ** 2)

    steepest.train(limited(Counting, 1), "ars", steps=200, workers=1, out=tmp_path)
    saved = storage.read_arrays(tmp_path / "checkpoint.safetensors", "checkpoint")[0]["progress"]["episodes_begun"]
    steepest.resume(tmp_path, limited(Counting, 1), steps=400, workers=1, on_start=lambda *_: met.clear())
    assert min(met) > saved > 200


def test_a_network_that_earns_more_in_an_episode_by_running_away_is_passed_over():
    """The state must be kept near zero only in the long run: within ten steps, pushing it outward pays."""
    plant = steepest.Plant(
        lambda key: 0.1 * jax.random.normal(key, (1,)),
        lambda x, u, key: (0.9 * x + u, -(((u - 0.2 * x)[0] / 0.1) ** 2), False),
        gymnasium.spaces.Box(-9, 9, (1,)),
        horizon=10,
    )
    run = steepest.train(plant, steepest.CMA(sigma=1e-4), "linear", 30_000, validate_every=1000)
    assert run.margins.stable.all() and "passed over" in " ".join(run.notes)
    assert abs(0.9 - run.last_policy.gain()[0].item()) > 1
