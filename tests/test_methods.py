"""One suite over every method, through `train`."""

import functools
import signal

import numpy as np
import pytest
from gymnasium import spaces
from probes import Point, Probe, assert_same_run, limited, same_weights

import steepest
from steepest.methods.registry import METHODS

SMALL = {"batch": 200, "slots": 10, "critic_width": 16}
LEARNERS = {
    "reinforce": steepest.REINFORCE(step_size=0.1, **SMALL),
    "npg": steepest.NPG(**SMALL),
    "trpo": steepest.TRPO(**SMALL),
    "ppo": steepest.PPO(step_size=0.01, **SMALL),
    "dpg": steepest.DPG(step_size=0.01, memory=2000, average=200, **SMALL),
}
SEARCHES = {
    "es": steepest.ES(population=8, episodes=2),
    "ars": steepest.ARS(directions=2, step_size=0.5),
    "fd": steepest.FD(),
    "cma": steepest.CMA(episodes=2),
    "ga": steepest.GA(population=12, episodes=2),
    "uniform": steepest.Uniform(population=12, episodes=3, radius=3),
}
ALL = LEARNERS | SEARCHES | {"auto": steepest.Auto()}
BUDGET = 5050
IDLE = -10 / 3  # The point's return when nothing is done; the best is nearly 0.


class Counted(Point):
    def act(self, action):
        self.on_step()
        return super().act(action)

    def on_step(self, calls=[]):  # noqa: B006 (shared by every copy)
        calls.append(1)
        return calls


def steps_seen():
    return len(Counted().on_step())


def train(name, task=None, **options):
    defaults = {"policy": None if name == "auto" else "linear", "steps": BUDGET, "workers": 1}
    return steepest.train(task or limited(Counted), ALL[name], **defaults | options)


@functools.cache
def reference(name):
    """A run, and the steps that its environments took."""
    before = steps_seen()
    return train(name), steps_seen() - before - 1


def interrupt_at(iteration):
    return lambda row: row["iteration"] == iteration and signal.raise_signal(signal.SIGINT)


def test_the_suite_covers_every_method():
    assert {*ALL, "nominal", "bptt", "surrogate"} == set(METHODS)


@pytest.mark.parametrize("name", ALL)
class TestEveryMethod:
    def test_learns_to_steer_a_point(self, name):
        assert reference(name)[0].score > 0.1 * IDLE

    def test_spends_its_budget_and_reports_what_the_environment_saw(self, name):
        run, seen = reference(name)
        assert 0.85 * BUDGET < run.steps == run.history[-1]["steps"] <= BUDGET
        assert run.steps + run.evaluation_steps == seen

    def test_repeats_for_a_seed_and_resumes_exactly(self, name, tmp_path):
        assert train(name, out=tmp_path / "run", callback=interrupt_at(3)).stopped == "interrupted"
        assert_same_run(steepest.resume(tmp_path / "run", limited(Counted), workers=1), reference(name)[0])

    def test_differs_for_another_seed(self, name):
        other = train(name, seed=1, callback=interrupt_at(3), validate_every=0)
        assert other.history[2]["return"] != reference(name)[0].history[2]["return"]

    def test_refuses_too_small_a_budget(self, name):
        with pytest.raises(steepest.SteepestError, match="too small"):
            train(name, steps=5)


def test_nominal_learns_within_its_budget_repeats_and_resumes(tmp_path):
    options = {"task": "lqr/laplacian", "method": steepest.Nominal(episodes=5), "steps": 3050}
    run = steepest.train(**options)
    assert run.steps <= 3050
    assert run.facts["excess_episode_cost"] < 0.25
    assert steepest.train(**options, out=tmp_path / "run", callback=interrupt_at(2)).stopped == "interrupted"
    assert_same_run(steepest.resume(tmp_path / "run"), run)


@functools.cache
def point_on(path):
    """The same problem for each rollout path."""
    if path == "compiled":
        import jax

        return steepest.Plant(
            lambda key: jax.random.uniform(key, (1,), minval=-1, maxval=1),
            lambda x, u, key: (x + u, -((x + u)[0] ** 2), False),
            Point.action_space,
            horizon=10,
            termination="neutral",
        )
    if path == "mujoco":
        return steepest.MujocoTask(
            """<mujoco><option timestep="1" gravity="0 0 0"/>
            <worldbody><body><joint name="x" type="slide" damping="1"/><geom size="1" mass="1e-3"/></body></worldbody>
            <actuator><motor joint="x" ctrlrange="-1 1"/></actuator></mujoco>""",
            observe=lambda sim: sim.qpos,
            reward=lambda sim, action: -(sim.qpos[:, 0] ** 2),
            reset=lambda data, rng: np.copyto(data.qpos, rng.uniform(-1, 1)),
            horizon=10,
            termination="neutral",
        )
    return limited(Point)


@pytest.mark.parametrize("path", ["compiled", "mujoco"])
@pytest.mark.parametrize("name", [*LEARNERS, *SEARCHES])
def test_every_method_learns_on_every_path(name, path):
    run = train(name, point_on(path))
    assert (run.path, run.score > 0.1 * IDLE) == (path, True)


def test_bptt_learns_within_its_budget_repeats_and_resumes(tmp_path):
    options = {"task": point_on("compiled"), "method": "bptt", "policy": "linear", "steps": BUDGET}
    run = steepest.train(**options)
    assert run.score > 0.1 * IDLE and 0.85 * BUDGET < run.steps <= BUDGET
    assert steepest.train(**options, out=tmp_path / "run", callback=interrupt_at(3)).stopped == "interrupted"
    assert_same_run(steepest.resume(tmp_path / "run", options["task"]), run)
    assert steepest.train(**options, seed=1).history[2]["return"] != run.history[2]["return"]
    with pytest.raises(steepest.SteepestError, match="too small"):
        steepest.train(**options | {"steps": 5})


@pytest.mark.parametrize("name", ["ppo", "dpg", "ars"])
def test_worker_processes_change_nothing(name):
    assert same_weights(train(name, limited(Point), workers=2).last_policy, reference(name)[0].last_policy)


class Sign(Probe):
    """Pays 1 for naming the sign of what it shows."""

    action_space = spaces.Discrete(2, start=3)

    def observe(self):
        self.shown = self.np_random.choice([-1.0, 1.0])
        return np.array([self.shown])

    def act(self, action):
        return float(action == 3 + (self.shown > 0))


@pytest.mark.parametrize("name", ["trpo", "ppo", *SEARCHES])
def test_learns_a_discrete_choice(name):
    assert train(name, limited(Sign), steps=2000).score == 10


class Noise(Point):
    def act(self, action):
        super().act(action)
        return self.np_random.normal() * np.sin(1e3 * action[0])


@pytest.mark.parametrize("name", ["trpo", "ga", "uniform"])
def test_pure_noise_scores_near_zero(name):
    run = train(name, limited(Noise), steps=3000)
    assert abs(run.score) <= 4 * run.returns.std() / np.sqrt(len(run.returns))


@pytest.mark.parametrize("name", SEARCHES)
def test_equal_returns_move_nothing_and_stop_nothing(name):
    run = train(name, limited(Probe), steps=1000)
    assert not run.last_policy.weights.params.any()
    assert (run.stopped, run.steps > 700) == ("budget", True)
