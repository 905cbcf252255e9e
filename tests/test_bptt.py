"""Back-propagation through time, and what a plant's single steps show."""

import functools
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
from gymnasium.spaces import Box, Discrete
from probes import assert_same_run, planned

import steepest
from steepest.analysis.comparison.entries import default_entries
from steepest.core.runtime import jax_scope
from steepest.methods.first_order import bptt
from steepest.planning import start
from steepest.rollouts import adjoint, open_rollouts
from steepest.tasks import lqr
from steepest.tasks.plant.probing import best_reward, steady_output
from steepest.tasks.plant.smoothness import as_plant
from steepest.tasks.policies import as_policy
from steepest.tasks.resolve import resolve

A, B, X0 = np.array([[1.0, 0.01], [0.0, 1.0]]), np.array([[0.0], [0.01]]), np.array([1.0, -0.5])
UNIT, FREE = Box(-1, 1, (1,)), Box(-np.inf, np.inf, (1,), np.float64)


def anywhere(key):
    """Uniform on ±1. It compiles far sooner than `jax.random`."""
    return key[:1] / 2.0**31 - 1


def scalar(move, reward=lambda x, u: -(x @ x), ends=lambda x: False, space=UNIT, horizon=10, reset=anywhere):
    def step(x, u, key):
        x = move(x, u)
        return x, reward(x, u), ends(x)

    return steepest.Plant(reset, step, space, horizon)


@functools.cache
def point():
    return scalar(lambda x, u: x + u)


def double_integrator(horizon):
    return scalar(
        lambda x, u: A @ x + B @ u, lambda x, u: -(x @ x + u @ u), space=FREE, horizon=horizon, reset=lambda key: X0
    )


def differentiated(plant, policy, **options):
    policy = as_policy(policy, plant)
    with open_rollouts(plant, policy.actor, 1, 0) as rollouts:
        seeds = np.arange(2, dtype=np.uint64)
        return policy, adjoint.differentiate(rollouts, policy.actor, policy.weights, seeds, plant.horizon, **options)


def test_the_gradient_is_the_exact_one_of_an_lqr():
    horizon = 1031  # It has nested checkpoints, which do not divide it.
    gain, problem = np.array([[0.3, 0.2]]), lqr.Problem(A, B, np.eye(2), np.eye(1), 0 * A, np.outer(X0, X0), horizon)
    policy, found = differentiated(double_integrator(horizon), gain)
    np.testing.assert_allclose(found.episodes.returns, -lqr.episode_cost(np, problem, gain), rtol=1e-6)
    exact = lqr.episode_gradient(problem, gain)[0]
    np.testing.assert_allclose(found.gradients[:1, :2] / policy.weights.gain, exact, rtol=1e-4)


def test_on_a_linear_system_it_is_the_exact_gradient_and_reaches_the_best_gain():
    system, gain = steepest.LinearSystem(A, 10 * B, 1, 1, x0=X0, horizon=40), np.array([[0.3, 0.2]])
    policy, found = differentiated(as_plant(system), gain)
    exact = lqr.episode_gradient(system.problem, gain)[0]
    np.testing.assert_allclose(found.gradients[:1, :2] / policy.weights.gain, exact, rtol=1e-4)
    noisy = steepest.LinearSystem(1.05 * A, 10 * B, 1, 1, noise_std=0.1, horizon=40)
    learnt = steepest.train(noisy, "bptt", steps=60_000).policy.gain()[0]
    best = lqr.episode_cost(np, noisy.problem, noisy.best_static_gain)
    assert lqr.episode_cost(np, noisy.problem, learnt) < 1.01 * best


def test_memory_hardly_grows_with_the_horizon():
    def held(horizon):
        plant = double_integrator(horizon)
        begun = start.fresh(steepest.Linear(), plant, 0)
        run = functools.partial(adjoint._differentiate.__wrapped__, plant, begun.actor, 0.0)
        with jax_scope():
            program = jax.jit(run).lower(begun.weights, np.arange(8, dtype=np.uint64), horizon).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert held(1_000_000) < 3 * held(500)


def test_the_steps_before_a_nan_still_count():
    law = steepest.Controller(lambda p, x, memory: (p["u"], memory), {"u": -0.3})
    plant = scalar(lambda x, u: x + u, lambda x, u: jnp.sqrt(x[0]), space=FREE, reset=lambda key: np.ones(1))
    found, steps = differentiated(plant, law)[1], np.arange(1, 4)
    assert found.episodes.failed.all() and len(found.episodes.faults) == 2
    np.testing.assert_allclose(found.gradients, (steps / 2 / np.sqrt(1 - 0.3 * steps)).sum())


def test_one_wild_episode_cannot_steer_an_update():
    rows = np.array([[1.0, 0.0]] * 5 + [[0.0, 1e100], [np.nan, 1.0], [1e300, 1e300]])
    np.testing.assert_allclose(bptt.direction(rows, clip=2), [5 / 8, 2 / 8])
    assert not bptt.direction(np.zeros((3, 2)), clip=2).any()


def test_a_start_that_is_always_saturated_is_brought_back():
    stuck = as_policy([[0.5]], point())
    stuck = steepest.Policy(stuck.actor, stuck.weights._replace(params=np.float32([0.0, 1.5])))
    assert not differentiated(point(), stuck)[1].gradients.any()
    assert steepest.train(point(), "bptt", stuck, steps=6000).score > -0.1


def test_a_start_where_the_plant_has_no_derivative_is_left():
    def step(v, u, key):
        return v + u - 0.1 * v * jnp.sqrt(v @ v), -((v[0] - 1) ** 2), False

    assert steepest.train(steepest.Plant(lambda key: np.zeros(1), step, UNIT, 10), "bptt", "linear", 4000).score > -1.2


def test_a_plant_whose_cost_overflows_is_stabilised():
    plant = scalar(lambda x, u: 1.5 * x + u, space=FREE, horizon=100)
    assert steepest.train(plant, "bptt", steepest.MLP((8,)), steps=50_000).score > -0.5


def test_a_controller_with_memory_is_tuned_within_its_bounds():
    def law(p, x, total):
        return -p["p"] * x - p["i"] * total, total + x[0]

    given = steepest.Controller(law, {"p": 0.2, "i": 0.05}, memory=0.0, bounds={"p": (0, 0.5)})
    run = steepest.train(scalar(lambda x, u: x + u + 0.1), "bptt", given, steps=5000)
    assert run.policy.params["p"] == pytest.approx(0.5, abs=0.01) and run.policy.params["p"] <= 0.5
    assert run.learnt


def test_the_gradient_through_a_loops_dead_time_matches_a_difference():
    loop = steepest.Loop(scipy.signal.lti([1], [4, 1]), limits=(-3, 3), delay=0.5)
    plan = planned(loop, "bptt", start.interpret("pi", loop))
    policy, found = differentiated(loop, start.interpret("pi", loop))
    nudged = policy.weights.params * (1 + 1e-6 * np.eye(policy.actor.size)[0])
    with open_rollouts(loop, policy.actor, 1, 0) as rollouts:
        weights, seeds = policy.weights._replace(params=nudged), np.arange(2, dtype=np.uint64)
        rise = adjoint.differentiate(rollouts, policy.actor, weights, seeds, loop.horizon).episodes.returns
    expected = found.gradients @ (nudged - policy.weights.params)
    np.testing.assert_allclose(rise - found.episodes.returns, expected, rtol=1e-3)
    assert plan.stages[0].method.name == "bptt"


def looping(x, u):
    return jax.lax.while_loop(lambda y: y @ y > 1, lambda y: y / 2, x + u)


def calling(x, u):
    return jax.pure_callback(np.add, jax.ShapeDtypeStruct((1,), x.dtype), x, u, vmap_method="sequential")


@pytest.mark.parametrize(
    ("task", "words"),
    [
        (scalar(looping), "while_loop"),
        (scalar(calling), "callback"),
        (scalar(lambda x, u: x + u - 1, space=Discrete(3)), "discrete"),
        (scalar(lambda x, u: x + u, lambda x, u: jnp.where(abs(x[0]) < 0.1, 1.0, 0.0)), "only in steps"),
        (scalar(lambda x, u: x + jnp.round(u)), "only in steps"),
        (scalar(lambda x, u: x + u, lambda x, u: 1.0, lambda x: abs(x[0]) > 1), "only in steps"),
        ("Hopper-v5", "needs a Plant"),
    ],
)
def test_what_has_no_gradient_is_refused_by_name_and_left_to_others(task, words):
    with pytest.raises(steepest.SteepestError, match=f"bptt cannot .*{words}"):
        planned(task, "bptt")
    assert "bptt" not in [stage.method.name for stage in planned(task).stages]


def test_an_ending_that_looks_like_a_goal_is_asked_about():
    plant = scalar(lambda x, u: x + u / 4, lambda x, u: 50.0 * (abs(x[0]) < 0.1) - x @ x, lambda x: abs(x[0]) < 0.1)
    with pytest.raises(steepest.SteepestError, match="What does an early ending"):
        steepest.train(plant, "bptt", "linear", steps=5000)


def lift(x, u, key):
    """Height, speed and a clock, under a thrust that goes as the square of the input, in gusts."""
    gust = 0.05 * anywhere(key)[0]
    return x + 0.1 * jnp.array([x[1], u[0] ** 2 - 9 + gust, 1.0]), 2 - (x[0] - 5) ** 2, False


@pytest.mark.parametrize(("most", "steady"), [(10.0, 3.0), (6.0, 3.0), (2.0, 1.0)])
def test_a_new_policy_starts_at_the_action_that_holds_the_plant_steady_if_there_is_one(most, steady):
    plant = steepest.Plant(lambda key: anywhere(key) * np.array([1, 1, 0]), lift, Box(0, most, (1,)), 10)
    assert (1 + steady_output(plant)) * most / 2 == pytest.approx(steady, abs=0.01)
    assert best_reward(plant) == pytest.approx(2, abs=1e-3)
    if most == 10:
        run = steepest.train(plant, steepest.ES(population=2, episodes=1, sigma=1e-6), steps=20)
        assert run.policy(np.zeros(3)) == pytest.approx(3, abs=0.01)


def test_auto_leaves_a_run_to_the_gradient_once_it_settles_and_resumes_exactly(tmp_path):
    run = steepest.train(point(), steps=20_000)
    assert (run.description, run.score > -0.01) == ("bptt (mlp 32x32)", True)
    steepest.train(
        point(), steps=20_000, out=tmp_path, callback=lambda row: row["iteration"] == 30 and signal.raise_signal(2)
    )
    assert_same_run(steepest.resume(tmp_path, point()), run)


def test_auto_hands_over_where_the_gradient_leads_away_from_a_prize():
    plant = scalar(lambda x, u: 0.5 * x + u, lambda x, u: 10.0 * (x[0] > 1.5) - x @ x)
    run = steepest.train(plant, callback=lambda row: row["method"] != "bptt" and signal.raise_signal(signal.SIGINT))
    assert run.history[-1]["method"] == "dpg"


def test_auto_takes_the_gradient_for_a_large_start_but_not_for_a_small_one_or_a_twin():
    def methods(task, policy=None):
        return [stage.method.name for stage in planned(task, policy=policy).stages]

    network = steepest.Policy(*start.fresh(steepest.MLP(), point(), 0)[:2])
    assert methods(point(), network) == ["trpo", "bptt"]
    assert methods(point(), as_policy([[0.5]], point())) == ["cma"]
    assert methods("Pendulum-v1") == ["dpg", "cma"]


def test_a_comparison_includes_it_only_if_every_task_is_smooth():
    tasks = [point()], [point(), scalar(looping)], [resolve("Pendulum-v1")]
    assert [default_entries(each)[-1].label for each in tasks] == ["bptt", "cma", "cma"]


def test_a_study_measures_it_beside_the_other_estimators():
    law = steepest.Controller(lambda p, x, memory: (-p["k"] * x, memory), {"k": 0.5})
    study = steepest.gradients(point(), law, steps=5000)
    exact = sum(2 * t * 0.5 ** (2 * t - 1) for t in range(1, 11)) / 3 * 0.5  # E x² is 1/3, and k's scale is 0.5.
    assert study["back-propagation"].mean == pytest.approx(exact, rel=0.1)
    assert study["back-propagation"].quality.noise.high < study["ES, antithetic"].quality.noise.low
    assert "Through the plant" in str(study)


@pytest.mark.parametrize(("spread", "best"), [(0.3, 1.0), (3.0, np.inf)])
def test_reaching_the_top_proves_nothing_where_there_are_two_ways_round(spread, best):
    plant = scalar(
        lambda x, u: x + u / 10, lambda x, u: jnp.cos(x[0]) - (x[0] / 50) ** 2, reset=lambda key: spread * anywhere(key)
    )
    assert best_reward(plant) == pytest.approx(best, abs=1e-3)
