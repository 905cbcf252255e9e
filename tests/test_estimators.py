"""Gradient estimators against exact gradients, and the invariances that they must have."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import steepest
from steepest.core.batch import Batch
from steepest.estimators import returns
from steepest.estimators.score import centred_ranks, mean_of_others
from steepest.methods.search.gradient import gaussian_gradient
from steepest.planning import start
from steepest.planning.defaults import filled
from steepest.rollouts import open_rollouts
from steepest.tasks import lqr
from steepest.training.learning import learner_for

GAMMA = 0.9
STD = 0.6
GROUPS, EPISODES = 500, 40
PARAMS = np.array([-0.2, -0.4], np.float32)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def assert_averages_to(samples, exact):
    samples = np.asarray(samples)
    error = samples.std(0, ddof=1) / np.sqrt(len(samples))
    assert np.all(np.abs(samples.mean(0) - exact) < 4 * error)
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(exact), "too noisy to tell a wrong estimator"


def system(horizon=4):
    return steepest.LinearSystem([[0.9, 0.3], [0, 0.8]], [[0], [1]], np.eye(2), [[0.5]], 0.2, horizon, [1, -0.5])


def gain_of(task, params):
    states, inputs = task.natural_scales()
    return -(params / states * inputs[0])[None]


@functools.cache
def groups(horizon=4):
    """Independent batches of whole episodes, each field `[GROUPS, T, EPISODES, ...]`."""
    task, count = system(horizon), GROUPS * EPISODES
    begun = start.fresh(steepest.Linear(), task, 0)
    weights = begun.weights._replace(params=PARAMS, spread=np.float32([STD]))
    noise = np.random.default_rng(0).standard_normal((horizon, count, 1), np.float32)
    with open_rollouts(task, begun.actor, 1, 1) as rollouts:
        played = rollouts.play(begun.actor, weights, np.arange(count, dtype=np.uint64), 0, noise=noise, record=True)
    return jax.tree.map(lambda field: np.stack(np.split(field, GROUPS, axis=1)), played.trajectories)


def estimator(horizon=4, values=None, **settings):
    """A learner's own gradient for each of some batches. `values(batch)` stands in for its critic."""
    task = system(horizon)
    defaults = {"gamma": GAMMA, "discount_steps": True, "standardise": False, "learn_std": True, "initial_std": STD}
    begun = start.fresh(steepest.Linear(), task, 0)
    learner = learner_for(
        filled(steepest.REINFORCE(episodes=EPISODES, **defaults | settings), task, begun), begun.actor, task
    )
    state = learner.initial(np.random.default_rng(0), begun.weights._replace(params=PARAMS))
    critic = state.critic and state.critic._replace(centre=-2.0, spread=5.0)  # Any function is a valid baseline.

    def gradient(batch):
        batch, _ = learner.prepare(batch, state.moments)
        if values:
            weights = returns.gae(batch, *values(batch), GAMMA, learner.settings.gae_lambda) * GAMMA**batch.age
        else:
            weights, _ = learner.weigh(critic, batch, state.moments, np.zeros((), np.uint64))
        return learner.gradient(state.theta, learner.samples(state.weights, batch, weights))

    return jax.jit(jax.vmap(gradient))


def exact_gradient():
    """Of the noisy policy's discounted return, by the parameters and the log of its noise."""
    task = system()
    states, inputs = task.natural_scales()
    by_gain, by_std = lqr.episode_gradient(task.problem, gain_of(task, PARAMS), STD * inputs, GAMMA)
    return np.append(by_gain[0] * inputs / states, -by_std * STD * inputs)


@pytest.mark.parametrize(
    ("weighting", "baseline"),
    [(w, b) for w in ("whole", "to_go") for b in ("none", "constant", "time", "value")] + [("gae", "value")],
)
def test_action_space_estimator_averages_to_the_exact_gradient(weighting, baseline):
    assert_averages_to(estimator(weighting=weighting, baseline=baseline, gae_lambda=1)(groups()), exact_gradient())


def test_gae_is_unbiased_at_any_lambda_given_the_true_value_function():
    task = system()
    gain, variance = gain_of(task, PARAMS), (STD * task.natural_scales()[1][0]) ** 2
    loop, noise = task.A - task.B @ gain, task.problem.noise + variance * task.B @ task.B.T
    matrices, constants = [np.zeros((2, 2))], [0.0]
    for _ in range(task.horizon):
        ahead = task.Q + GAMMA * matrices[0]
        matrices.insert(0, loop.T @ ahead @ loop + gain.T @ task.R @ gain)
        constants.insert(0, (ahead * noise).sum() + variance * task.R[0, 0] + GAMMA * constants[0])

    def value(x, age):
        return -jnp.einsum("tni,tnij,tnj->tn", x, jnp.array(matrices)[age], x) - jnp.array(constants)[age]

    def values(batch):
        return value(batch.observation, batch.age), value(batch.next_observation, batch.age + 1)

    assert_averages_to(estimator(values=values, gae_lambda=0.3)(groups()), exact_gradient())


def test_dropping_the_discount_on_steps_changes_the_gradient():
    samples = np.asarray(estimator(weighting="to_go", baseline="time", discount_steps=False)(groups()))
    assert np.any(np.abs(samples.mean(0) - exact_gradient()) > 6 * samples.std(0) / np.sqrt(GROUPS))


def shifted(batch, constant):
    return batch._replace(reward=batch.reward + constant)


@pytest.mark.parametrize("standardise", [False, True])
@pytest.mark.parametrize(("weighting", "baseline"), [("whole", "constant"), ("to_go", "time")])
def test_a_constant_on_every_reward_leaves_the_update_unchanged(weighting, baseline, standardise):
    gradient = estimator(weighting=weighting, baseline=baseline, standardise=standardise)
    np.testing.assert_allclose(gradient(shifted(groups(), -1e6)), gradient(groups()), atol=1e-4)


@pytest.mark.parametrize(("weighting", "baseline"), [("whole", "none"), ("to_go", "constant")])
def test_otherwise_the_spread_grows_in_proportion_to_the_constant(weighting, baseline):
    gradient = estimator(weighting=weighting, baseline=baseline)
    small, large = (np.std(gradient(shifted(groups(), c)), axis=0) for c in (-1e3, -1e6))
    np.testing.assert_allclose(large / small, 1000, rtol=0.02)


def test_variance_grows_with_the_horizon():
    variances = [
        np.var(estimator(horizon, weighting="whole", baseline="constant", gamma=1)(groups(horizon)), axis=0).sum()
        for horizon in (4, 16)
    ]
    assert variances[1] > 4 * variances[0]


def column(rewards, terminated=(), truncated=()):
    steps = np.arange(len(rewards))[:, None]
    ends = np.isin(steps, terminated), np.isin(steps, truncated)
    return Batch(None, None, np.array(rewards, float)[:, None], *ends, None, None, steps, steps >= 0)


@pytest.mark.parametrize(
    ("terminated", "truncated", "expected"), [((), (1,), [4.85, 7]), ((1,), (), [0.8, -2]), ((1,), (1,), [0.8, -2])]
)
@pytest.mark.parametrize("next_episode", [0, 1000])
def test_advantages_bootstrap_a_truncation_and_not_a_termination(terminated, truncated, expected, next_episode):
    batch = column([1, 1, next_episode], terminated, truncated)
    values, next_values = np.array([[2], [3], [next_episode]]), np.array([[3], [10], [next_episode]])
    np.testing.assert_allclose(returns.gae(batch, values, next_values, 0.9, 0.5)[:2, 0], expected)


@given(st.integers(0, 2**32), st.floats(0.1, 1))
def test_gae_at_lambda_one_is_the_return_less_the_value(seed, gamma):
    rewards, values = np.random.default_rng(seed).normal(size=(2, 6))
    batch, padded = column(rewards, terminated=(2, 5)), np.append(values, 9.0)[:, None]
    expected = [sum(gamma ** (k - t) * rewards[k] for k in range(t, 3 if t < 3 else 6)) for t in range(6)]
    advantages = jax.jit(returns.gae)(batch, padded[:-1], padded[1:], gamma, 1.0)
    np.testing.assert_allclose(advantages[:, 0], expected - values, atol=1e-12)


@given(st.lists(st.floats(-1e6, 1e6), min_size=2, max_size=20), st.floats(-1e6, 1e6))
def test_a_sample_has_no_say_in_its_own_baseline(values, replacement):
    baselines = [mean_of_others(np, np.array([first, *values[1:]]))[0] for first in (values[0], replacement)]
    np.testing.assert_allclose(baselines, np.mean(values[1:]), atol=1e-8)


def test_tied_values_share_a_rank():
    np.testing.assert_array_equal(centred_ranks(np.array([5, 5, 1, 9])), [0, 0, -0.5, 0.5])


@given(st.lists(st.integers(-30, 30), min_size=1, max_size=20))
def test_ranks_sum_to_zero_and_ignore_any_rising_transformation(values):
    ranks = centred_ranks(np.array(values))
    assert ranks.sum() == pytest.approx(0, abs=1e-12)
    np.testing.assert_array_equal(centred_ranks(np.exp(values)), ranks)


@pytest.mark.parametrize("baseline", [0.0, -7.0])
def test_score_gradient_on_a_pytree_averages_to_the_exact_gradient(baseline):
    z, params = np.array([1.0, -2.0]), {"mean": np.array([0.5, 0.0]), "log_std": np.log(0.7)}

    def estimate(noise):
        u = params["mean"][None] + 0.7 * noise

        def log_prob(at):
            return jax.scipy.stats.norm.logpdf(u, at["mean"][None], jnp.exp(at["log_std"])).sum(1)

        gradient = steepest.score_gradient(log_prob, params, -((u - z[None]) ** 2).sum(1), baseline)
        return jnp.append(gradient["mean"], gradient["log_std"])

    samples = jax.jit(jax.vmap(estimate))(np.random.default_rng(0).normal(size=(500, 50, 2)))
    assert_averages_to(samples, np.append(-2 * (params["mean"] - z), -2 * 0.7**2 * 2))


def parameter_gradients(f, x0, sigma, generations=600, **settings):
    """The raw estimates of `es` for the mean and the log spread, a row for each generation."""
    method = steepest.ES(ranks=False, standardise=False, **settings)
    search, rng, found = steepest.search(x0, sigma, method), np.random.default_rng(0), []
    for _ in range(generations):
        z = search.propose(rng)
        by_mean, by_log_spread = search.gradient(z, f(x0 + sigma * z))
        found.append(np.append(by_mean / sigma, by_log_spread))
    return np.array(found)


@pytest.mark.parametrize("antithetic", [False, True])
@pytest.mark.parametrize("baseline", ["none", "centre", "others"])
class TestParameterSpace:
    def test_averages_to_the_gradient_of_the_smoothed_quadratic(self, baseline, antithetic):
        z, sigma = np.array([1.0, -2.0, 0.5]), 1.5
        samples = parameter_gradients(
            lambda x: -((x - z) ** 2).sum(1),
            np.zeros(3),
            sigma,
            4000,
            population=6,
            baseline=baseline,
            antithetic=antithetic,
        )
        assert_averages_to(samples, np.append(2 * z, [-2 * sigma**2] * 3))

    def test_averages_to_the_gradient_of_a_smoothed_linear_system(self, baseline, antithetic):
        task, gain, sigma = system(), np.array([0.1, 0.2]), 0.2
        nodes, shares = np.polynomial.hermite_e.hermegauss(6)  # Exact: the cost is a polynomial of degree 8.
        exact = sum(
            -a * b / (2 * np.pi) * lqr.episode_gradient(task.problem, (gain + sigma * np.array([x, y]))[None])[0][0]
            for x, a in zip(nodes, shares, strict=True)
            for y, b in zip(nodes, shares, strict=True)
        )
        rng = np.random.default_rng(1)

        def one_episode_each(gains):
            x, total = np.tile(task.x0, (len(gains), 1)), 0
            for _ in range(task.horizon):
                u = -(gains * x).sum(1, keepdims=True)
                x = x @ task.A.T + u @ task.B.T + 0.2 * rng.normal(size=x.shape)
                total -= (x**2).sum(1) + 0.5 * u[:, 0] ** 2
            return total

        samples = parameter_gradients(
            one_episode_each, gain, sigma, population=256, baseline=baseline, antithetic=antithetic
        )
        assert_averages_to(samples[:, :2], exact)


@pytest.mark.parametrize(("size", "sigma", "distance", "expected"), [(100, 0.001, 10, 9.97e5), (400, 10, 1, 8.01e4)])
def test_size_of_one_raw_sample(size, sigma, distance, expected):
    z, sizes = distance * np.eye(size)[0], []
    for epsilon in np.random.default_rng(0).normal(size=(2000, 1, size)):
        gradient, _ = gaussian_gradient(epsilon, -((sigma * epsilon - z) ** 2).sum(1), 0.0)
        sizes.append(np.linalg.norm(gradient / sigma))
    assert np.mean(sizes) == pytest.approx(expected, rel=0.02)
    assert np.mean(sizes) == pytest.approx(sigma * size**1.5 + np.sqrt(size) * distance**2 / sigma, rel=0.02)


def test_a_larger_sigma_trades_variance_for_bias():
    rng = np.random.default_rng(1)
    narrow, wide = (
        parameter_gradients(lambda x: np.sin(x[:, 0]) + rng.normal(size=len(x)), np.zeros(1), sigma)[:, 0]
        for sigma in (0.2, 1.0)
    )
    assert_averages_to(narrow, np.exp(-(0.2**2) / 2))
    assert_averages_to(wide, np.exp(-1 / 2))
    assert wide.var() < narrow.var() / 10
    assert abs(wide.mean() - 1) > 3 * abs(narrow.mean() - 1)
