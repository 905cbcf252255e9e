import dataclasses
import functools
import logging
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
from gymnasium.spaces import Box, Discrete

import steepest
from steepest import Plant, SteepestError

UNIT = Box(-1, 1, (1,))


def idle(observation):
    return np.zeros(1)


def gain_law(params, observation, memory):
    return -params["k"] * observation, memory


@pytest.mark.parametrize("convert", [lambda x: x, float], ids=["compiled", "stepwise"])
def test_a_hot_plant_warms_by_a_tiny_step(convert):
    plant = Plant(lambda key: jnp.float32(350), lambda t, u, key: (convert(t) + 1e-5, t - 350, False), UNIT, 100)
    run = steepest.train(plant, steepest.CMA(episodes=1), steps=1000, workers=1)
    assert (run.path == "compiled") == (convert is not float)
    assert run.score == pytest.approx(1e-5 * 99 * 100 / 2, rel=1e-6)
    assert steepest.evaluate(idle, plant, 1).trajectories[0].observations[-1] == pytest.approx(350.001, abs=1e-9)


@functools.cache
def tripping(termination):
    """Every step costs, and a large action trips the plant, which ends the costs."""

    def step(x, u, key):
        return x, -1.0 - (u[0] - 0.3) ** 2, u[0] > 0.5

    return Plant(lambda key: jnp.ones(1), step, UNIT, 20, termination=termination)


@pytest.mark.parametrize("method", ["cma", "trpo"])
def test_tripping_early_never_beats_surviving(method):
    run = steepest.train(tripping("failure"), method, "linear", steps=20_000)
    assert run.failure_rate == 0
    assert -25 < run.score <= -20


def test_tripping_wins_when_it_is_the_goal():
    run = steepest.train(tripping("goal"), "cma", steps=20_000)
    assert run.score > -2
    assert run.failure_rate == 0


@pytest.mark.parametrize("xp", [jnp, np], ids=["compiled", "stepwise"])
def test_a_continuous_plant_matches_an_adaptive_solver(xp):
    def swing(x, u):
        return [x[1], -9.81 * xp.sin(x[0]) + u]  # A list, with a one-element action in it, as people write it.

    plant = Plant.continuous(lambda key: np.array([1.0, 0.0]), swing, lambda x, u: 0.0, UNIT, 20, 0.05, substeps=8)
    episode = steepest.evaluate(lambda x: [0.5], plant, 1).trajectories[0]
    exact = scipy.integrate.solve_ivp(
        lambda t, x: [x[1], -9.81 * np.sin(x[0]) + 0.5], (0, 1), [1, 0], t_eval=episode.time, rtol=1e-11, atol=1e-11
    )
    assert plant.traceable == (xp is jnp)
    np.testing.assert_allclose(episode.states, exact.y.T, atol=1e-7)


def test_a_scenario_rides_in_the_state_and_noise_stays_in_the_observation():
    plant = Plant.continuous(
        lambda key: {"x": 0.0, "kicks": 0, "slope": jax.random.uniform(key)},
        lambda s, u: {"x": s["slope"]},
        lambda s, u: s["x"],
        UNIT,
        horizon=400,
        dt=0.5,
        disturb=lambda s, key: s | {"kicks": s["kicks"] + 1},
        observe=lambda s, key: {"x": s["x"] + 0.1 * jax.random.normal(key)},
    )
    first, second = steepest.evaluate(idle, plant, 2).trajectories
    assert first.states["slope"][0] != second.states["slope"][0]
    np.testing.assert_allclose(first.states["x"], first.states["slope"] * first.time)
    np.testing.assert_array_equal(first.states["kicks"], np.arange(401))
    assert np.std(first.observations.x - first.states["x"]) == pytest.approx(0.1, rel=0.15)


def test_a_typed_key_rides_in_a_compiled_state():
    def step(rng, u, key):
        return jax.random.fold_in(rng, 1), jax.random.bits(rng, dtype=np.uint8), False

    plant = Plant(lambda key: jax.random.key(7), step, UNIT, 2, observe=lambda rng, key: 0.0)
    rng, first, _ = step(jax.random.key(7), None, None)
    assert plant.traceable
    assert steepest.evaluate(idle, plant, 1).mean == int(first) + int(step(rng, None, None)[1])


def test_a_dataclass_is_a_state_and_an_observation():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Tank:
        level: float
        inflow: float

    plant = Plant(
        lambda key: Tank(0.0, 2.0),
        lambda s, valve, key: (Tank(s.level + s.inflow * valve, s.inflow), s.level, False),
        Discrete(2),
        4,
    )
    result = steepest.evaluate(lambda tank: int(tank.level < 3), plant, 1)
    assert plant.observation_names == ("level", "inflow")
    assert result.trajectories[0].states.level.tolist() == [0, 2, 4, 4, 4]
    assert result.trajectories[0].actions.tolist() == [1, 1, 0, 0]
    assert [axes.get_title("left") for axes in result.plot().axes] == ["level", "action"]


def test_a_scipy_plant_trains_alike_with_any_number_of_workers(caplog):
    def step(x, u, key):
        x = x + scipy.integrate.quad(lambda t: u[0], 0, 1)[0]
        return x, -float(x[0] ** 2), False

    plant = Plant(lambda key: np.random.default_rng(key).uniform(-1, 1, 1), step, UNIT, 5, name="tank")
    start = steepest.Controller(gain_law, {"k": 0.4})
    with caplog.at_level(logging.WARNING, "steepest"):
        alone, shared = (steepest.train(plant, policy=start, steps=2500, workers=count) for count in (1, 2))
    assert "tank runs step by step" in caplog.text
    assert (alone.path, shared.path) == ("in-process", "processes")
    assert alone.policy.params == shared.policy.params
    assert alone.policy.params["k"] == pytest.approx(1, abs=0.1)


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize("draw", [np.random.normal, GENERATOR.normal, random.random, lambda: np.random.rand() < 0.2])
def test_noise_from_outside_jax_is_not_frozen_by_compilation(draw):
    plant = Plant(lambda key: jnp.zeros(1), lambda x, u, key: (x, 1.0 * draw(), False), UNIT, 30)
    assert not plant.traceable
    rewards = steepest.evaluate(idle, plant, 1, record=True).trajectories[0].rewards
    assert np.ptp(rewards) > 0


class Rig:
    """Plain arithmetic, which JAX traces without complaint, on state that a compiled loop would not carry."""

    def __init__(self):
        self.clock, self.level, self.rng, self.log = 0, 0.0, np.random.default_rng(1), []

    def reset(self, key):
        self.clock, self.level = 0, 0.0
        return 0.0

    def late_bonus(self, x, u, key):
        self.clock += 1
        return x, 1.0 * (self.clock > 40), False

    def filling(self, x, u, key):
        self.level = self.level + u[0] + 1
        return x, self.level, False

    def rare_bonus(self, x, u, key):
        return x, 1.0 * (self.rng.random() < 0.05), False

    def logged(self, x, u, key):
        self.log.append(x)
        self.last = u
        return x, 1.0, False


@pytest.mark.parametrize(
    ("name", "mean"), [("late_bonus", 10), ("filling", 50 * 51 / 2), ("rare_bonus", pytest.approx(2.5, abs=1.2))]
)
def test_state_kept_outside_the_state_is_not_frozen_by_compilation(name, mean):
    rig = Rig()
    assert steepest.evaluate(idle, Plant(rig.reset, getattr(rig, name), UNIT, 50), 20).mean == mean


def test_keeping_a_log_does_not_prevent_compilation():
    rig = Rig()
    assert Plant(rig.reset, rig.logged, UNIT, 50).traceable


def test_probing_a_plant_takes_none_of_the_hosts_draws():
    before = np.random.get_state()[1:3]
    plant = Plant(lambda key: np.random.rand(), lambda x, u, key: (x, np.random.rand(), False), UNIT, 3)
    assert not plant.traceable and plant.observation_space.shape == ()
    np.testing.assert_equal(np.random.get_state()[1:3], before)


def test_a_plant_that_exits_is_an_error():
    with pytest.raises(SteepestError, match=r"called sys\.exit"):
        steepest.evaluate(idle, Plant(lambda key: 0.0, lambda x, u, key: sys.exit(0), UNIT, 3), 1)


def test_a_constant_edited_between_calls_takes_effect():
    model = {"pay": 1.0, "gain": 1.0}
    plant = Plant(lambda key: 0.0, lambda x, u, key: (x, model["pay"] * u[0], False), UNIT, 2)
    law = steepest.Controller(lambda p, x, memory: (model["gain"], memory), {})
    assert steepest.evaluate(law, plant, 1).mean == 2
    model.update(pay=3.0, gain=0.5)
    assert steepest.evaluate(law, plant, 1).mean == 3
    assert plant.fastest() is plant.fastest() is not plant


def test_episodes_take_turns_on_one_shared_simulator():
    vendor = {"time": 0}

    def reset(key):
        vendor["time"] = 0
        return np.zeros(1)

    def step(x, u, key):
        vendor["time"] += 1
        return np.full(1, vendor["time"] + float(u[0])), float(vendor["time"]), False

    result = steepest.evaluate(idle, Plant(reset, step, UNIT, 4), 5, record=True)
    assert result.returns.tolist() == [10] * 5
    assert result.trajectories[3].states[:, 0].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("start", "step", "words"),
    [
        (0.0, lambda x, u, key: (x, 0.0), "must return .state, reward, terminated"),
        (0.0, lambda x, u, key: (x, jnp.zeros(3), False), "must each be one value"),
        (0, lambda x, u, key: (x + 0.5, 0.0, False), "0.0 rather than 0"),
        (0.0, lambda x, u, key: (jnp.zeros(2), 0.0, False), r"shape \(\) from reset but \(2,\)"),
        ({"x": 0.0}, lambda x, u, key: ({"y": 0.0}, 0.0, False), "its step gives"),
    ],
)
def test_a_misshapen_step_is_named(start, step, words):
    with pytest.raises(SteepestError, match=words):
        steepest.evaluate(idle, Plant(lambda key: start, step, UNIT, 3), 1)


@pytest.mark.parametrize(
    ("start", "rates", "words"),
    [(0.0, {"z": 1.0}, "which the state lacks"), (0, {"x": 1.0}, "0.0 rather"), (0.0, {"x": [1, 2]}, "has 2")],
)
def test_a_misshapen_derivative_is_named(start, rates, words):
    plant = Plant.continuous(lambda key: {"x": start}, lambda s, u: rates, lambda s, u: 0.0, UNIT, 3, 0.1)
    with pytest.raises(SteepestError, match=words):
        steepest.evaluate(idle, plant, 1)


def test_a_bug_in_the_step_keeps_its_own_traceback():
    plant = Plant(lambda key: {"x": 0.0}, lambda s, u, key: (s, s["typo"], False), UNIT, 3)
    with pytest.raises(KeyError, match="typo"):
        steepest.train(plant, "cma", steps=1000)


def test_a_window_recovers_a_hidden_velocity():
    def step(x, u, key):
        speed = x[1] + 0.3 * u[0]
        return jnp.array([x[0] + 0.3 * speed, speed]), -(x[0] ** 2), False

    plant = Plant(lambda key: jnp.array([1.0, 0.0]), step, Box(-5, 5, (1,)), 40, observe=lambda x, key: x[:1])
    method = steepest.CMA(episodes=1, normalise=False)
    blind, windowed = (steepest.train(plant, method, steepest.Linear(history), steps=60_000) for history in (1, 2))
    assert blind.score < -8
    assert windowed.score > -2
    assert steepest.evaluate(windowed.policy, plant, 3).mean == pytest.approx(windowed.score, rel=1e-4)
