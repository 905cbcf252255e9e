"""Exact costs, gradients and optima, against python-control, plain recursions and sampling."""

import control
import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import threadpoolctl

from steepest import LinearSystem, SteepestError
from steepest.core.runtime import jax_scope
from steepest.tasks import lqr
from steepest.tasks.resolve import resolve


def random_system(seed, states=3, inputs=2, horizon=7):
    rng = np.random.default_rng(seed)
    a, b = rng.normal(size=(states, states)) / np.sqrt(states), rng.normal(size=(states, inputs))
    c, d = rng.normal(size=(states, states)), rng.normal(size=(inputs, inputs))
    start = {"x0": rng.normal(size=states), "x0_std": rng.uniform(size=states)}
    return LinearSystem(a, b, c.T @ c, d.T @ d + np.eye(inputs), rng.uniform(size=states), horizon, **start)


def stepwise_cost(problem, gain, action_std, discount):
    a, b, q, r, noise, moment, horizon = problem
    loop, variance, total = a - b @ gain, np.diag(action_std**2), 0.0
    for t in range(horizon):
        effort = np.trace(r @ (gain @ moment @ gain.T + variance))
        moment = loop @ moment @ loop.T + b @ variance @ b.T + noise
        total += discount**t * (np.trace(q @ moment) + effort)
    return total


def test_the_built_in_systems_have_their_published_solutions():
    integrator, laplacian = resolve("lqr/double-integrator"), resolve("lqr/laplacian")
    np.testing.assert_allclose(integrator.K, [[0.480534, 1.249621]], atol=1e-6)
    assert np.trace(integrator.P) == pytest.approx(5.931125, abs=1e-6)
    assert np.trace(laplacian.P) == pytest.approx(137.287166, abs=1e-6)
    assert lqr.least_episode_cost(integrator.problem) == pytest.approx(1.6, abs=0.01)
    assert lqr.long_run_cost(laplacian.problem, laplacian.K) == pytest.approx(137.287166, abs=1e-6)


def test_the_laplacians_two_best_gains_differ_by_a_few_percent():
    system = resolve("lqr/laplacian")
    riccati, static = system.assess(system.K), system.assess(system.best_static_gain)
    assert 0.01 < riccati["excess_episode_cost"] < 0.05
    assert 0.01 < static["excess_long_run_cost"] < 0.08
    assert [riccati["excess_long_run_cost"], static["excess_episode_cost"]] == pytest.approx([0, 0], abs=1e-7)


def test_the_scalar_system_gives_the_golden_ratio():
    system = LinearSystem(1, 1, 1, 1)
    assert [system.P.item(), system.K.item()] == pytest.approx([1.618034, 0.618034], abs=1e-6)


def test_a_system_that_cannot_be_stabilised_is_refused():
    with pytest.raises(SteepestError, match=r"not stabilisable.* A .* B "):
        LinearSystem(2, 0, 1, 1)


def test_a_cost_that_is_indefinite_only_by_rounding_is_accepted():
    turn = np.array([[0.6, -0.8], [0.8, 0.6]])
    c = np.array([[1 / 3, 1 / 7]])
    for q in (turn @ np.diag([1, -1e-16]) @ turn.T, np.diag([1, -1e-16]), c.T @ c, (c.T @ c).astype(np.float32)):
        system = LinearSystem([[1, 1], [0, 1]], [0, 1], q, 1)
        assert system.assess(system.K)["stable"]


@hypothesis.given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 3), st.integers(1, 40), st.floats(0.5, 1))
def test_cost_and_gradient_match_the_plain_recursion(seed, states, inputs, horizon, discount):
    system, rng = random_system(seed, states, inputs, horizon), np.random.default_rng(seed)
    np.testing.assert_allclose(system.K, control.dlqr(system.A, system.B, system.Q, system.R)[0], atol=1e-7)
    gain, std = system.K + 0.05 * rng.normal(size=system.K.shape), rng.uniform(size=inputs)
    cost = lqr.episode_cost(np, system.problem, gain, std, discount)
    assert cost == pytest.approx(stepwise_cost(system.problem, gain, std, discount), rel=1e-9)
    along_gain, along_std = rng.normal(size=gain.shape), rng.normal(size=inputs)
    # A complex step gives a derivative with no cancellation.
    exact = stepwise_cost(system.problem, gain + 1e-20j * along_gain, std + 1e-20j * along_std, discount).imag * 1e20
    by_gain, by_std = lqr.episode_gradient(system.problem, gain, std, discount)
    assert (by_gain * along_gain).sum() + by_std @ along_std == pytest.approx(exact, rel=1e-7)


def test_jax_differentiates_the_cost():
    system, std = random_system(0, horizon=3), np.array([0.3, 0.1])
    with jax_scope():
        slopes = jax.jit(jax.grad(lambda k, s: lqr.episode_cost(jax.numpy, system.problem, k, s, 0.9), (0, 1)))
        found = jax.device_get(slopes(system.K, std))
    for ours, theirs in zip(lqr.episode_gradient(system.problem, system.K, std, 0.9), found, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)


def test_the_long_run_is_the_limit_of_long_episodes():
    system = random_system(1, horizon=10**7)
    gain = 0.9 * system.K
    cost, (gradient, _) = lqr.episode_cost(np, system.problem, gain), lqr.episode_gradient(system.problem, gain)
    assert lqr.long_run_cost(system.problem, gain) == pytest.approx(cost / 1e7, rel=1e-5)
    np.testing.assert_allclose(lqr.long_run_gradient(system.problem, gain), gradient / 1e7, rtol=1e-4)
    np.testing.assert_allclose(lqr.long_run_gradient(system.problem, system.K), 0, atol=1e-9)
    assert lqr.long_run_cost(system.problem, 100 * system.K) == np.inf


@pytest.mark.parametrize("seed", range(4))
def test_no_static_gain_beats_the_best_and_no_policy_beats_the_least_cost(seed):
    system = random_system(seed, states=2, inputs=1, horizon=2 + 3 * seed)

    def cost(gain):
        return lqr.episode_cost(np, system.problem, np.reshape(gain, (1, 2)))

    searched = scipy.optimize.brute(cost, [(-3, 3)] * 2, Ns=15)
    assert lqr.least_episode_cost(system.problem) <= cost(system.best_static_gain) <= cost(searched) * (1 + 1e-9)


def test_the_best_gain_does_not_depend_on_units():
    system, units = random_system(2), np.array([1e-4, 1, 1e4])
    scaled = LinearSystem(
        units[:, None] * system.A / units,
        units[:, None] * system.B * 1e3,
        system.Q / np.outer(units, units),
        system.R * 1e6,
        system.noise_std * units,
        system.horizon,
        system.x0 * units,
        x0_std=system.x0_std * units,
    )
    np.testing.assert_allclose(scaled.best_static_gain * units * 1e3, system.best_static_gain, atol=1e-5)
    for one in (system, scaled):
        state_scale, action_scale = one.natural_scales()
        assert 0.1 < np.abs(one.best_static_gain * state_scale / action_scale[:, None]).max() < 10


def test_the_solvers_hold_every_blas_to_one_thread_and_then_let_go(monkeypatch):
    def threads():
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}

    seen, solve = [], scipy.linalg.solve_discrete_are
    monkeypatch.setattr(scipy.linalg, "solve_discrete_are", lambda *given: seen.append(threads()) or solve(*given))
    with threadpoolctl.threadpool_limits(2, "blas"):
        lqr.riccati(*np.ones((4, 1, 1)))
        assert (seen, threads()) == ([{1}], {2})
