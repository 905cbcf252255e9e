"""`linearize` against derivatives worked by hand, and its policies on the plants themselves."""

import functools

import control
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

import steepest
from steepest import Plant, SteepestError, linearize

DT = 0.05
TORQUE = spaces.Box(-10, 10, (1,))
A, B = np.array([[1, 0.1], [-0.2, 1.05]]), np.array([[0.005], [0.1]])


def pendulum(reward=lambda x, u: -(x[0] ** 2 + 0.1 * x[1] ** 2 + 0.01 * u[0] ** 2), **options):
    def step(x, u, key):
        return x + DT * jnp.array([x[1], 10 * jnp.sin(x[0]) + u[0]]), reward(x, u), abs(x[0]) > 1.5

    return Plant(lambda key: jnp.array([0.3, 0.0]), step, TORQUE, 100, dt=DT, **options)


@functools.cache
def upright():
    plant = pendulum()
    return plant, linearize(plant, [0, 0], 0)


def test_matrices_are_the_derivatives_and_the_rewards_curvature():
    _, system = upright()
    assert isinstance(system, steepest.LinearSystem)
    np.testing.assert_allclose(system.A, [[1, DT], [10 * DT, 1]], atol=1e-14)
    np.testing.assert_allclose(system.B, [[0], [DT]], atol=1e-14)
    np.testing.assert_allclose(system.Q, np.diag([1, 0.1]), atol=1e-14)
    np.testing.assert_allclose(system.R, [[0.01]])
    np.testing.assert_allclose(system.K, control.dlqr(system.A, system.B, system.Q, system.R)[0])
    np.testing.assert_allclose(system.x0, [0.3, 0])
    assert (system.dt, system.horizon, system.drift.any()) == (DT, 100, False)


def test_lqr_balances_the_plant_at_about_the_cost_that_the_model_predicts():
    plant, system = upright()
    returns = steepest.evaluate(system.lqr(), plant, episodes=2).returns
    assert -returns.mean() == pytest.approx(system.x0 @ system.P @ system.x0, rel=0.03)


def test_a_gain_trained_on_the_model_moves_to_the_plant():
    _, system = upright()
    trained = steepest.train(system, "nominal", steps=100).policy
    np.testing.assert_allclose(system.on_plant(trained).gain()[0], system.K, rtol=1e-3)


def test_a_reward_on_the_state_after_the_step_gives_its_own_weights():
    def step(x, u, key):
        after = A @ x + B @ u
        return after, -(3 * after[0] ** 2 + 0.5 * after[1] ** 2 + 0.2 * u[0] ** 2), False

    system = linearize(Plant(lambda key: jnp.ones(2), step, TORQUE, 50), np.zeros(2), np.zeros(1))
    np.testing.assert_allclose(system.Q, np.diag([3, 0.5]), atol=1e-12)
    np.testing.assert_allclose(system.R, [[0.2]])


def heater(observe=None):
    def reset(key):
        return {"heat": 340.0, "goal": 350.0, "loss": 0.1, "time": 0.0, "count": 0}

    def step(s, u, key):
        heat = s["heat"] + 0.01 * u[0] - s["loss"] * (s["heat"] - 300)
        return s | {"heat": heat, "time": s["time"] + 1, "count": s["count"] + 1}, -((heat - s["goal"]) ** 2), False

    return Plant(reset, step, spaces.Box(0, 1000, (1,)), 60, observe)


POINT = {"heat": 350, "goal": 350, "loss": 0.1, "time": 0, "count": 0}


def test_set_points_parameters_and_clocks_are_left_out_and_still_followed():
    system = linearize(heater(), POINT, [500])
    assert system.observation_names == ("heat",)
    assert system.cost_sources == {"Q": "the reward", "R": "the bounds"}
    np.testing.assert_allclose([system.A[0, 0], system.B[0, 0], system.Q[0, 0]], [0.9, 0.01, 1])
    policy = system.lqr()
    assert policy(POINT | {"time": 40, "count": 40}) == pytest.approx(500)
    # Holding a temperature takes 100 * loss * (heat - 300).
    assert policy(POINT | {"heat": 360, "goal": 360}) == pytest.approx(600, abs=0.01)
    assert policy(POINT | {"loss": 0.12}) == pytest.approx(600, abs=0.01)
    assert policy(POINT | {"heat": 351}) == pytest.approx(500 - system.K[0, 0], abs=0.01)


def test_the_state_is_read_from_a_noisy_observation():
    def observe(s, key):
        return jnp.array([1000 * (s["goal"] - s["heat"]) + 10 * jax.random.normal(key), s["goal"]])

    system = linearize(heater(observe), POINT, [500], Q=2, R=1e-3)
    assert system.cost_sources == {"Q": "given", "R": "given"}
    assert system.lqr()([0, 360]) == pytest.approx(600, abs=0.05)
    assert system.lqr()([-1000, 350]) == pytest.approx(500 - system.K[0, 0], abs=0.05)


def test_a_reward_with_no_curvature_gives_plain_weights_and_hidden_states_are_named():
    system = linearize(pendulum(lambda x, u: 1.0, observe=lambda x, key: x[:1]), [0.5, 0], [-10 * np.sin(0.5)])
    assert "Q: the identity, R: the bounds" in repr(system)
    np.testing.assert_allclose([system.A[1, 0], system.R[0, 0]], [10 * DT * np.cos(0.5), 0.01])
    np.testing.assert_allclose(system.drift, 0, atol=1e-14)
    with pytest.raises(SteepestError, match=r"does not reveal x\[1\]"):
        system.lqr()


def test_an_uncharged_integrator_gets_a_slight_weight_or_can_be_held():
    def step(s, u, key):
        return {"place": s["place"] + s["speed"], "speed": s["speed"] + u[0]}, -(s["speed"] ** 2 + u[0] ** 2), False

    plant, rest = Plant(lambda key: {"place": 0.0, "speed": 1.0}, step, TORQUE, 20), {"place": 0, "speed": 0}
    np.testing.assert_allclose(linearize(plant, rest, 0).Q, np.diag([0.01, 1]))
    np.testing.assert_allclose(linearize(plant, rest, 0, hold=["place"]).lqr().gain()[0], [[0, 0.618034]], atol=1e-6)


@pytest.mark.parametrize(
    ("plant", "state", "action", "message"),
    [
        ("Pendulum-v1", [0, 0], 0, "takes a Plant"),
        (pendulum(), [0, 0, 0], 0, r"like the one from reset: float64\[2\]"),
        (pendulum(), [0, np.nan], 0, "finite"),
        (pendulum(), [0, 0], 11, "outside the space"),
        (pendulum(), [0, 0], [1, 2], "does not fit"),
        (heater(), {"heat": 350}, 0, "like the one from reset"),
        (Plant(lambda key: 1.0, lambda x, u, key: (x + u, 0.0, False), spaces.Discrete(2), 5), 0, 0, "continuous"),
        (Plant(lambda key: 1.0, lambda x, u, key: (jnp.sqrt(x) + u[0], 0.0, False), TORQUE, 5), 0, 0, "no finite"),
        (Plant(lambda key: 1.0, lambda x, u, key: (x + u[0].clip(-1, 1), 0.0, False), TORQUE, 5), 0, 2, "saturated"),
        (Plant(lambda key: 1.0, lambda x, u, key: (float(x), 0.0, False), TORQUE, 5), 0, 0, "JAX can trace"),
    ],
)
def test_mistakes_are_named(plant, state, action, message):
    with pytest.raises(SteepestError, match=message):
        linearize(plant, state, action)


def test_a_float32_plant_is_differentiated_and_a_dropped_cross_term_is_named():
    def step(x, u, key):
        after = jax.lax.fori_loop(0, 2, lambda _, y: 0.5 * y + jnp.ones(1) * u, x.astype(jnp.float32))
        return after, -(x @ x + x @ u + u @ u), False

    system = steepest.linearize(steepest.Plant(lambda key: jnp.ones(1), step, TORQUE, horizon=9), [0], [0])
    np.testing.assert_allclose([system.A, system.B, system.Q, system.R], np.reshape([0.25, 1.5, 1, 1], (4, 1, 1)))
    assert system.cost_sources["Q"] == "the reward less its cross term"
