"""Metrics and the step rule against dense float64 algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import steepest
from steepest.estimators import metrics
from steepest.estimators.step import backtrack, conjugate_gradient
from steepest.methods.on_policy.base import Samples
from steepest.methods.on_policy.natural import Natural
from steepest.policy import distributions
from steepest.policy.actors.network import Network
from steepest.policy.distributions import Distribution
from steepest.policy.spaces import Actions, Observations, Space
from steepest.tasks import lqr
from steepest.tasks.resolve import resolve

SOLVERS = ["cg", "direct"]


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@jax.jit(static_argnames="solver")
def step_under(matrix, gradient, epsilon, solver, damping=0.0):
    return steepest.trust_region_step(
        gradient, lambda v: matrix @ v, epsilon, solver=solver, damping=damping, iterations=20
    )


def dense(product, size):
    return jax.vmap(product)(jnp.eye(size))


def problem(seed, size=5):
    rng = np.random.default_rng(seed)
    root = rng.normal(size=(size, size))
    return root @ root.T + 0.1 * np.eye(size), rng.normal(size=size)


@pytest.mark.parametrize(("size", "expected"), [(1, 0.443147), (3, 1.329442)])
def test_kl_between_gaussians(size, expected):
    ones = np.ones((1, size))
    p, q = Distribution(0 * ones, 0 * ones, ()), Distribution(ones, np.log(2) * ones, ())
    assert distributions.kl(np, p, q)[0] == pytest.approx(expected, abs=1e-6)


def mixed_policy(**settings):
    """An MLP with two Gaussian actions and a categorical one, some parameters, and a batch with padding."""
    actions = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(3)])
    observations = Observations(Space.describe(spaces.Box(-1, 1, (2,)), "observation"))
    network = Network(observations, Actions(Space.describe(actions, "action")), hidden=(3,))
    rng = np.random.default_rng(0)
    taken = np.column_stack([rng.normal(size=(12, 2)), rng.integers(3, size=12)])
    samples = Samples(rng.normal(size=(12, 2)), taken, rng.normal(size=12), (np.arange(12) < 10) / 10)
    return (
        Natural(steepest.NPG(**{"max_kl": 0.03, "learn_std": True} | settings), network, 10, False),
        rng.normal(size=network.size + 2) / 2,
        samples,
    )


def learners_matrix(learner, theta, samples):
    seed = np.zeros((), np.uint64)
    return jax.jit(lambda at, rows: dense(learner.metric(at, rows, seed), len(at)))(theta, samples)


def test_analytic_fisher_equals_the_dense_matrix_and_double_back_propagation():
    learner, theta, samples = mixed_policy(subsample=1)
    found, here = learners_matrix(learner, theta, samples), jax.jit(learner.distribution)(theta, samples.x)

    def mean_kl(at):
        return samples.share @ distributions.kl(jnp, here, learner.distribution(at, samples.x))

    np.testing.assert_allclose(found, jax.jit(jax.hessian(mean_kl))(theta), atol=1e-12)
    means, log_stds, (logs,) = jax.jit(jax.jacfwd(learner.distribution))(theta, samples.x)
    expected = (
        np.einsum("n,a,nai,naj->ij", samples.share, np.exp(-2 * here.log_std[0]), means, means)
        + 2 * log_stds[0].T @ log_stds[0]
        + np.einsum("n,nc,nci,ncj->ij", samples.share, np.exp(here.log_probs[0]), logs, logs)
    )
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_fisher_product_is_right_for_a_model_that_returns_probabilities():
    logits = np.array([0.3, -1.0, 2.0])
    product = steepest.fisher_product(jax.nn.softmax, lambda p, q: p @ jnp.log(p / q), logits)
    p = np.exp(logits) / np.exp(logits).sum()
    np.testing.assert_allclose(jax.jit(jax.vmap(product))(np.eye(3)), np.diag(p) - np.outer(p, p), atol=1e-12)


def test_sampled_fisher_equals_the_dense_matrix_of_scores():
    learner, theta, samples = mixed_policy(subsample=1, fisher="sampled")
    scores = np.asarray(jax.jit(jax.jacfwd(learner.log_prob))(theta, samples))[:10]
    np.testing.assert_allclose(learners_matrix(learner, theta, samples), scores.T @ scores / 10, atol=1e-12)


def test_a_subsample_is_a_mean_over_distinct_rows():
    learner, theta, samples = mixed_policy(subsample=0.25, fisher="sampled")
    samples = samples._replace(share=np.full(12, 1 / 12))
    scores = np.asarray(jax.jit(jax.jacfwd(learner.log_prob))(theta, samples))
    outer = np.einsum("ni,nj->ijn", scores, scores).reshape(-1, 12)
    shares = np.linalg.lstsq(outer, np.ravel(learners_matrix(learner, theta, samples)))[0]
    np.testing.assert_allclose(np.sort(shares), [0] * 9 + [1 / 3] * 3, atol=1e-9)


@pytest.mark.parametrize("solver", SOLVERS)
@given(st.integers(0, 2**32), st.floats(1e-4, 10), st.sampled_from([0, 0.1]), st.integers(-200, 200))
def test_step_solves_the_constrained_problem_whatever_the_gradients_size(solver, seed, epsilon, damping, exponent):
    matrix, gradient = problem(seed)
    direction = np.linalg.solve(matrix + damping * np.eye(5), gradient)
    step = step_under(matrix, gradient * 10.0**exponent, epsilon, solver, float(damping))
    np.testing.assert_allclose(step, np.sqrt(2 * epsilon / (gradient @ direction)) * direction, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("iterations", [1, 3])
def test_an_unfinished_solve_still_lands_on_the_constraint(iterations):
    matrix, gradient = problem(0)
    x = conjugate_gradient(lambda v: matrix @ v, gradient, iterations)
    assert x @ matrix @ x == pytest.approx(gradient @ x)


@pytest.mark.parametrize("solver", SOLVERS)
def test_one_mean_parameter_steps_by_the_root_of_twice_the_kl(solver):
    product = steepest.fisher_product(lambda mean: mean, lambda p, q: (p - q) ** 2 / 2, 0.3)
    step = jax.jit(lambda g: steepest.trust_region_step(g, product, 0.01, solver=solver))
    assert [step(size) for size in (1e-9, 1.0, 1e9)] == pytest.approx([0.141421] * 3, abs=1e-6)


@pytest.mark.parametrize("solver", SOLVERS)
def test_no_gradient_gives_no_step_and_a_duplicated_feature_a_finite_one(solver):
    features = np.random.default_rng(0).normal(size=(20, 4))[:, [0, 1, 2, 3, 3]]
    matrix, gradient = features.T @ features / 20, features.mean(0)
    assert not step_under(matrix, 0 * gradient, 0.01, solver).any()
    step = np.asarray(step_under(matrix, gradient, 0.01, solver))
    assert step @ matrix @ step / 2 == pytest.approx(0.01)
    assert step[3] == pytest.approx(step[4])


def test_rescaling_parameters_changes_the_plain_step_and_not_the_natural_one():
    x, weights = np.random.default_rng(0).normal(size=(30, 3)), np.random.default_rng(1).normal(size=30)

    @jax.jit
    def changes_of_action(scale):
        def mean(theta):
            return x @ (scale * theta)

        gradient = jax.grad(lambda theta: weights @ mean(theta))(jnp.zeros(3))
        fisher = steepest.fisher_product(mean, lambda p, q: jnp.mean((p - q) ** 2) / 2, jnp.zeros(3))
        return [mean(steepest.trust_region_step(gradient, metric, 0.01)) for metric in (fisher, metrics.identity)]

    (natural, plain), (natural_rescaled, plain_rescaled) = map(changes_of_action, (np.ones(3), np.array([1, 30, 0.1])))
    np.testing.assert_allclose(natural_rescaled, natural, atol=1e-8)
    assert np.abs(plain_rescaled - plain).max() > np.abs(plain).max()


def test_identity_metric_is_normalised_gradient_ascent_on_any_pytree():
    step = steepest.trust_region_step({"a": 3.0, "b": jnp.array([0.0, 4.0])}, metrics.identity, 0.5)
    np.testing.assert_allclose([step["a"], *step["b"]], [0.6, 0, 0.8])


def test_hessian_metric_gives_newtons_direction_on_a_linear_systems_exact_cost():
    task = resolve("lqr/double-integrator", {"horizon": 4})
    gain = task.best_static_gain + np.array([[0.005, -0.005]])

    def slope(at):
        return lqr.episode_gradient(task.problem, at)[0][0]

    @jax.jit
    def step_from(at):
        product = steepest.hessian_product(lambda k: -lqr.episode_cost(jnp, task.problem, k), at)
        return steepest.trust_region_step(-slope(gain)[None], product, -slope(gain) @ newton / 2)

    hessian = np.array([(slope(gain + nudge) - slope(gain - nudge)) / 2e-6 for nudge in 1e-6 * np.eye(2)])
    newton = -np.linalg.solve(hessian, slope(gain))
    np.testing.assert_allclose(step_from(gain)[0], newton, rtol=1e-5)
    np.testing.assert_allclose(gain + newton, task.best_static_gain, atol=0.001)


@pytest.mark.parametrize("curvatures", [[-1.0, 3.0], [0.0, 0.0]])
def test_hessian_metric_climbs_where_the_objective_is_not_concave(curvatures):
    def objective(x):
        return x.sum() + jnp.array(curvatures) @ x**2

    step = jax.jit(lambda x: steepest.trust_region_step(jnp.ones(2), steepest.hessian_product(objective, x), 0.01))
    assert np.all((step(jnp.zeros(2)) > 0) & (step(jnp.zeros(2)) < 1))


@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        (lambda f: (f * f, f), 0.8**4),
        (lambda f: (0 * f, 0.7 - f), 0.8**2),
        (lambda f: (0 * f, -f), 0),
        (lambda f: (f * np.nan, f), 0),
    ],
)
def test_backtracking_takes_the_first_step_within_the_kl_that_rises(measure, expected):
    assert backtrack(measure, 0.2, 10)[0] == pytest.approx(expected)
