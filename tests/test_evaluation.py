import json
import sys
import threading
import types

import hypothesis
import hypothesis.strategies as st
import imageio.v3 as iio
import jax
import numpy as np
import pytest
import scipy.stats
from gymnasium import spaces
from probes import Point, Probe, limited, python
from test_mujoco_task import puck

import steepest
from steepest import Plant, SteepestError
from steepest.evaluation import paired, playing, video
from steepest.tasks.policies import as_policy
from steepest.tasks.resolve import resolve

POINT = limited(Point)


def drifting(push=1.0):
    """Every step costs at least 1, and the plant trips beyond 3."""

    def step(x, u, key):
        x = x + push * u
        return x, -1 - x[0] ** 2, abs(x[0]) > 3

    return Plant(lambda key: jax.random.uniform(key, (1,)), step, spaces.Box(-2, 2, (1,)), 50, dt=0.1)


DRIFT = drifting()


def test_the_difference_is_students_paired_interval():
    result = steepest.evaluate([[0.9]], POINT, 30, baseline=lambda x: -0.3 * x)
    alone = steepest.evaluate([[0.3]], POINT, 30)
    np.testing.assert_allclose(result.baseline.returns, alone.returns, rtol=1e-5)
    expected = scipy.stats.ttest_rel(result.returns, result.baseline.returns).confidence_interval()
    assert result.difference == pytest.approx((result.mean - result.baseline.mean, *expected))
    assert result.verdict == "better"
    assert result.returns[result.worst] == result.returns.min()
    assert steepest.evaluate([[0.9]], POINT, 5, baseline=[[0.9]]).verdict == "unclear"
    assert not set(result.seeds) & set(steepest.evaluate([[0.9]], POINT, 30, seed=1).seeds)


def test_a_controller_that_trips_is_worse_despite_its_higher_return():
    result = steepest.evaluate(lambda x: [2.0], DRIFT, 20, baseline=lambda x: -x)
    assert result.difference.low > 0
    assert (result.verdict, result.failure_rate, result.baseline.failure_rate) == ("worse", 1, 0)
    assert "The policy is worse than the baseline.\nIt fails in 20 scenarios, and the baseline in 0." in str(result)
    assert "Difference" not in str(result)


def test_failures_are_only_shown_where_there_can_be_any():
    endless = Plant(lambda key: jax.random.uniform(key, (1,)), lambda x, u, key: (x, 1.0, False), DRIFT.action_space, 3)
    shown = ["failures" in str(steepest.evaluate(lambda x: -x, task, 2)) for task in (POINT, endless, DRIFT)]
    assert shown == [False, False, True]


def test_a_task_without_randomness_is_played_once_by_a_policy_but_not_by_any_function():
    actions = []

    def step(x, u, key):
        actions.append(float(u[0]))
        return x + 1, -abs(actions[-1]), False

    def reset(key):
        return np.zeros(1)

    plant = Plant(reset, step, DRIFT.action_space, 3)
    result = steepest.evaluate([[0.125]], plant, 20, baseline=lambda x: [0.625], workers=1)
    assert result.returns.tolist() == [-0.375] * 20 and result.trajectories[19].actions[-1] == -0.25
    assert (actions.count(-0.25), actions.count(0.625)) == (1, 60) and result.verdict == "better"


class Reaching(Point):
    """Succeeds if it ends to the right, though it says so on the way too."""

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"is_success": self.kind(self.x > 0 or self.time < self.length)}


@pytest.mark.parametrize(("kind", "cap"), [(np.bool_, None), (np.float32, 200)])
def test_success_is_counted_from_each_episodes_last_info(kind, cap, tmp_path):
    task = limited(type("Flagged", (Reaching,), {"kind": kind}), 3)
    result = steepest.evaluate([[0.0]], task, 20, workers=1, record=True)
    ends_right = [each.observations[-1, 0] > 0 for each in result.trajectories]
    assert result.successes.tolist() == ends_right and result.summary()["success_rate"] == np.mean(ends_right)
    run = steepest.train(task, "cma", steps=600, episodes=cap, workers=1, out=tmp_path)
    assert run.success_rate == run.summary()["success_rate"]
    assert run.success_rate is not None and max(row["success_rate"] for row in run.history) > 0
    assert all(0 <= row["success_rate"] <= 1 for row in run.history) and "success rate" in str(result)
    assert "success_rate" in (tmp_path / "history.csv").read_text()
    assert steepest.evaluate([[0.0]], POINT, 2).success_rate is None


def outcomes(rows):
    returns, lengths = np.array(rows).T
    return types.SimpleNamespace(returns=returns, lengths=lengths.astype(int), failed=lengths < 10)


EPISODE = st.tuples(st.floats(-100, 100), st.sampled_from([1, 5, 10, 10, 10]))


@hypothesis.given(st.lists(st.tuples(EPISODE, EPISODE), min_size=1, max_size=30), st.sampled_from([0, 1e3]))
def test_whichever_fails_more_is_never_the_better(pairs, bonus):
    ours, theirs = map(outcomes, zip(*pairs, strict=True))
    ours.returns += bonus
    opposite = {"better": "worse", "worse": "better", "unclear": "unclear"}
    assert paired.verdict(theirs, ours) == opposite[paired.verdict(ours, theirs)]
    if ours.failed.sum() > theirs.failed.sum():
        assert paired.verdict(ours, theirs) != "better"


def test_a_trajectory_holds_raw_observations_and_applied_actions():
    result = steepest.evaluate([[5.0]], DRIFT, 4, measures={"effort": lambda e: abs(e.actions).sum()})
    for index, episode in enumerate(result.trajectories):
        np.testing.assert_allclose(episode.time, 0.1 * np.arange(51))
        np.testing.assert_allclose(episode.actions, np.clip(-5 * episode.observations[:-1], -2, 2), atol=1e-6)
        np.testing.assert_allclose(np.diff(episode.observations, axis=0), episode.actions, atol=1e-12)
        np.testing.assert_array_equal(episode.states, episode.observations)
        assert episode.rewards.sum() == pytest.approx(result.returns[index])
        assert result.measures["effort"][index] == abs(episode.actions).sum()


def test_composite_spaces_keep_their_nesting():
    class Nested(Probe):
        observation_space = spaces.Dict(mode=spaces.Discrete(5, start=1), x=spaces.Box(-9, 9, (2,)))
        action_space = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 1, ())])

        def observe(self):
            return {"mode": 1 + self.time, "x": np.full(2, self.time)}

    episode = steepest.evaluate(lambda seen: (seen["mode"] - 2, 7.0), limited(Nested, 3), 2).trajectories[-1]
    assert episode.observations["mode"].tolist() == [1, 2, 3, 4]
    assert episode.observations["x"].shape == (4, 2)
    assert [part.tolist() for part in episode.actions] == [[-1, 0, 1], [1, 1, 1]]


@pytest.mark.parametrize("task", [DRIFT, POINT])
def test_recording_in_small_groups_changes_nothing(task, monkeypatch):
    whole = steepest.evaluate([[0.5]], task, 7)
    monkeypatch.setattr(playing, "_GROUP_EPISODES", 3)
    grouped = steepest.evaluate([[0.5]], task, 7, measures={"return": lambda e: e.rewards.sum()})
    np.testing.assert_allclose(grouped.measures["return"], whole.returns)
    assert [episode.seed for episode in grouped.trajectories[2:]] == whole.seeds[2:].tolist()


def test_a_random_policy_is_never_shown_another_episode_than_was_scored():
    rng = np.random.default_rng(0)
    with pytest.raises(SteepestError, match="record=True"):
        steepest.evaluate(lambda x: rng.uniform(-1, 1, 1), POINT, 2).trajectories[0]
    result = steepest.evaluate(lambda x: rng.uniform(-1, 1, 1), POINT, 2, record=True)
    assert result.trajectories[1].rewards.sum() == pytest.approx(result.returns[1])


class Ramp:
    def __init__(self, handle=None):
        self.handle, self.level = handle, 9.0

    def reset(self):
        self.level = 0.0

    def __call__(self, observation):
        self.level += 0.1
        return [self.level]


def function_with_reset():
    ramp = Ramp()

    def act(observation):
        return ramp(observation)

    act.reset = ramp.reset
    return act


@pytest.mark.parametrize("policy", [Ramp(), Ramp().__call__, Ramp(threading.Lock()), function_with_reset()])
def test_each_episode_gets_a_fresh_memory(policy):
    for episode in steepest.evaluate(policy, limited(Point, 3), 4, record=True).trajectories:
        np.testing.assert_allclose(episode.actions[:, 0], [0.1, 0.2, 0.3], rtol=1e-6)


@pytest.mark.parametrize("task", [DRIFT, POINT, "CartPole-v1"])
def test_an_action_that_is_not_finite_is_named(task):
    result = steepest.evaluate(lambda x: np.nan, task, 2)
    assert result.failed.all()
    assert "step 1: the policy's action is not finite" in str(result)


def test_a_linear_system_adds_its_exact_facts():
    task = resolve("lqr/double-integrator")
    result = steepest.evaluate([[0.5, 1.0]], task, 3, baseline=lambda x: [0.0])
    assert result.facts == task.assess(as_policy([[0.5, 1.0]], task)) != {}
    assert result.facts.items() <= result.summary().items()
    assert result.trajectories[2].rewards.sum() == pytest.approx(result.returns[2])


def test_a_sweep_tabulates_each_value_on_the_same_scenarios():
    table = steepest.sweep([[1.0]], drifting, "push", [1.0, 3.0], 10, baseline=[[0.1]])
    assert [(row["failures"], row["verdict"]) for row in table.rows] == [(0, "better"), (10, "worse")]
    assert str(table).splitlines()[1].split()[:4] == ["1", "-50", "-50", "0"]
    lengths = steepest.sweep(lambda x: 0, "MountainCar-v0", "max_episode_steps", [3, 5], 1)
    assert [row["return"] for row in lengths.rows] == [-3, -5]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: steepest.sweep([[1.0]], DRIFT, "push", [1]), "pass a function"),
        (lambda: steepest.sweep([[1.0]], drifting, "posh", [1]), "Did you mean 'push'"),
        (lambda: steepest.evaluate([[1.0]], POINT, 0), "episodes must be"),
        (lambda: steepest.evaluate([[1.0]], POINT, 1, measures=[len]), "must be a dict"),
        (lambda: steepest.evaluate([[1.0]], POINT, 1, measures={"all": lambda e: e.rewards}), "'all' must give one"),
        (lambda: steepest.evaluate([[1.0]], POINT, 1).plot("a.doc"), "must end in"),
    ],
)
def test_mistakes_are_named(call, words):
    with pytest.raises(SteepestError, match=words):
        call()


def test_a_plot_shows_both_controllers_on_the_worst_scenario(tmp_path):
    result = steepest.evaluate([[1.0]], puck(observe=["place"], reset="away"), 2, baseline=[[0.5]])
    axes = result.plot(tmp_path / "plot.png").axes
    assert [each.get_title("left") for each in axes] == ["x.qpos", "x.qvel", "action: thrust"]
    assert [line.get_ydata()[0] for line in axes[-1].lines] == [-3, -1.5]
    assert iio.imread(tmp_path / "plot.png").ndim == 3


def saved(gain, task, path):
    policy = as_policy(gain, task := resolve(task, {"max_episode_steps": 6}))
    policy.about = task.about()
    policy.save(path)
    return path


def test_the_command_compares_plots_and_films(in_empty_folder):
    ours, theirs = (saved([0, k, k], "Pendulum-v1", f"{k}.safetensors") for k in (1, 2))
    extras = ["--baseline", theirs, "--plot", "p.svg", "--video", "v.gif", "--episodes", "3", "--json"]
    printed = json.loads(python("-m", "steepest", "eval", ours, *extras).stdout)
    expected = steepest.evaluate(ours, "Pendulum-v1", 3, baseline=theirs, env_args={"max_episode_steps": 6})
    assert printed == expected.summary() | {"plot": "p.svg", "video": "v.gif"}
    assert len(iio.imread("v.gif")) == 7
    assert "<svg" in (in_empty_folder / "p.svg").read_text()


@pytest.mark.filterwarnings("ignore:os.fork")  # To start FFmpeg, in a process where other tests have loaded JAX.
@pytest.mark.parametrize("kind", ["robot", "gymnasium"])
def test_mujoco_is_filmed_with_no_display(kind, in_empty_folder, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    with video._offscreen():
        try:
            video._require_opengl()
        except SteepestError as error:
            pytest.skip(str(error))
    task = puck(horizon=2) if kind == "robot" else resolve("InvertedPendulum-v5", {"max_episode_steps": 2})
    video.write(lambda x: [0.5], task, 0, in_empty_folder / "v.mp4")
    frames = iio.imread("v.mp4")
    assert len(frames) == 3
    assert frames[0].std() > 1
    assert [path.name for path in in_empty_folder.iterdir()] == ["v.mp4"]


def test_what_cannot_be_filmed_is_refused(tmp_path, monkeypatch):
    with pytest.raises(SteepestError, match="cannot draw itself"):
        video.check(tmp_path / "v.gif", DRIFT)
    with pytest.raises(SteepestError, match="must end in"):
        video.check(tmp_path / "v.avi", puck())
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(SteepestError, match='needs the "video" extra'):
        video.check(tmp_path / "v.mp4", puck())
