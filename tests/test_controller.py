import gc
import random
import signal

import gymnasium
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box
from probes import Point, assert_same_run, limited

import steepest
from steepest import Controller, Plant, SteepestError
from steepest.core import runtime
from steepest.tasks.policies import as_policy

# A leaky tank under a constant load: only integral action removes the offset.
TANK = Plant(lambda key: jnp.ones(1), lambda x, u, key: (0.9 * x + u + 0.2, -(x[0] ** 2), False), Box(-2, 2, (1,)), 30)


def arithmetic(p, x, integral):
    return -p["kp"] * x - p["ki"] * integral, integral + x[0]


def with_jax(p, x, integral):
    return -jnp.dot(jnp.array([p["kp"], p["ki"]]), jnp.array([x[0], integral])), jnp.add(integral, x[0])


def with_numpy(p, x, integral):
    return -np.dot([p["kp"], p["ki"]], [x[0], integral]), integral + float(x[0])


def with_branches(p, x, integral):
    if abs(x[0]) > 1e3:
        return jnp.zeros(1), integral
    return with_jax(p, x, integral)


def pi(law=arithmetic, **options):
    return Controller(law, {"kp": 0.2, "ki": 0.01}, 0.0, **options)


@pytest.mark.parametrize("law", [with_jax, with_numpy, with_branches])
@pytest.mark.parametrize("task", [TANK, limited(Point)], ids=["plant", "environment"])
def test_a_law_means_the_same_however_it_is_written(law, task):
    expected = steepest.evaluate(pi(), task, 3).returns
    np.testing.assert_allclose(steepest.evaluate(pi(law), task, 3).returns, expected, rtol=1e-6)


@pytest.mark.parametrize(("law", "path"), [(arithmetic, "compiled"), (with_numpy, "arrays")])
def test_tuning_beats_the_start_within_the_bounds(law, path):
    start = pi(law, bounds={"kp": (None, 0.5)})
    run = steepest.train(TANK, policy=start, steps=4000)
    assert run.path == path
    assert 0.45 < run.policy.params["kp"] <= 0.5
    assert run.score > steepest.evaluate(start, TANK, 1).mean + 1


def test_a_jax_law_is_traced_rather_than_called_for_each_step():
    calls = []

    def counted(p, x, integral):
        calls.append(1)
        return with_jax(p, x, integral)

    steepest.evaluate(pi(counted), limited(Point), 40, workers=1)
    assert len(calls) <= 3


# Pays the action, so that an episode's return is the sum of its actions.
ECHO = Plant(lambda key: jnp.ones(1), lambda x, u, key: (x, u[0], False), Box(-1e6, 1e6, (1,)), 400)
STEPS = 0


def with_global_clock(p, x, memory):
    global STEPS
    STEPS += 1
    return jnp.asarray(STEPS > 300, float), memory


class Summing:
    total = 0.0

    def __call__(self, p, x, memory):
        self.total = self.total + x[0]
        return jnp.asarray(self.total), memory


@pytest.mark.parametrize(("law", "expected"), [(with_global_clock, 100), (Summing(), 400 * 401 / 2)])
def test_state_outside_the_memory_is_neither_frozen_nor_disturbed(law, expected):
    assert steepest.evaluate(Controller(law, {}), ECHO, 1).mean == expected


@pytest.mark.parametrize("source", [np.random, random, np.random.default_rng(0)], ids=["numpy", "python", "own"])
def test_a_rare_random_draw_is_not_frozen(source):
    def law(p, x, memory):
        return jnp.asarray(source.random() < 0.05, float), memory

    assert 2 < steepest.evaluate(Controller(law, {}), ECHO, 1).mean < 50
    assert not as_policy(Controller(law, {}), ECHO).actor.traceable


def test_a_law_written_for_float32_is_compiled_in_it():
    def law(p, x, memory):
        return jax.lax.fori_loop(0, 3, lambda _, u: u + p["k"] * x[0], jnp.float32(0)), memory

    assert steepest.evaluate(Controller(law, {"k": 0.5}), ECHO, 1).mean == 600


def test_compiled_laws_are_let_go(monkeypatch):
    monkeypatch.setattr(runtime, "MAX_PROGRAMS", 2)
    counts = []
    for _ in range(8):
        as_policy(pi(with_jax), TANK)(np.ones(1))
        counts.append(len(jax.extend.backend.get_backend("cpu").live_executables()))
    gc.collect()
    assert len(jax.extend.backend.get_backend("cpu").live_executables()) <= counts[2]


def test_a_jax_law_tunes_alike_with_any_number_of_workers():
    start = pi(with_jax)
    assert_same_run(*(steepest.train(limited(Point), policy=start, steps=2000, workers=count) for count in (1, 2)))


@pytest.mark.parametrize("branching", [False, True])
def test_memory_keeps_double_precision(branching):
    def law(p, x, total):
        step = 1e-5 if not branching or x[0] < 5 else 0.0
        return total - 350, jnp.add(total, step)

    policy = as_policy(Controller(law, {}, 350.0), TANK)
    assert [policy(np.zeros(1))[0] for _ in range(3)] == pytest.approx([0, 1e-5, 2e-5], rel=1e-5)
    policy.reset()
    assert policy(np.zeros(1)) == 0


def test_parameters_of_very_different_sizes_are_all_tuned():
    best = np.array([3e6, 2e-7, 1.5, -0.5])

    def law(p, x, memory):
        return jnp.array([p["big"] / 1e6, p["tiny"] * 1e7, *p["pair"]]), memory

    def step(x, u, key):
        return x, -jnp.sum((u - best * np.array([1e-6, 1e7, 1, 1])) ** 2), False

    plant = Plant(lambda key: 0.0, step, Box(-9, 9, (4,)), 1)
    tuned = steepest.train(plant, policy=Controller(law, {"big": 1e6, "tiny": 1e-7, "pair": [1, 0]}), steps=1200)
    params = tuned.policy.params
    np.testing.assert_allclose([params["big"], params["tiny"], *params["pair"]], best, rtol=0.02)


def test_a_scale_of_zero_holds_a_parameter():
    run = steepest.train(TANK, policy=pi(scale={"ki": 0}), steps=2000)
    assert run.policy.params["ki"] == 0.01
    assert run.policy.params["kp"] > 0.3


@pytest.mark.parametrize("law", [arithmetic, with_numpy])
def test_a_tuned_controller_is_saved_loaded_and_resumed(law, tmp_path):
    start = pi(law)
    whole = steepest.train(TANK, policy=start, steps=2000)

    def interrupt(row):
        if row["iteration"] == 3:
            signal.raise_signal(signal.SIGINT)

    assert steepest.train(TANK, policy=start, steps=2000, out=tmp_path, callback=interrupt).stopped == "interrupted"
    with pytest.raises(SteepestError, match="controller="):
        steepest.load(tmp_path)
    assert_same_run(steepest.resume(tmp_path, TANK, controller=start), whole)
    loaded = steepest.load(tmp_path, controller=arithmetic)
    kp, ki = whole.policy.params.values()
    assert [loaded(np.ones(1))[0] for _ in range(2)] == pytest.approx([-kp, -kp - ki])


def test_a_gain_matrix_is_a_policy_in_plant_units():
    plant = Plant(lambda key: jnp.ones(2), lambda x, u, key: (x, 0.0, False), Box(-10, 30, (1,)), 1)
    assert as_policy([2000.0, 1e-3], plant)(np.array([-0.01, 500.0])) == pytest.approx(19.5, rel=1e-5)
    with pytest.raises(SteepestError, match=r"shape \(1, 2\)"):
        as_policy(np.eye(2), plant)


@pytest.mark.parametrize("method", [steepest.CMA(sigma=50.0), steepest.ARS(sigma=50.0), steepest.TRPO(max_kl=5.0)])
def test_a_reckless_method_never_delivers_worse_than_its_start(method, tmp_path):
    as_policy([[0.9]], TANK).save(tmp_path / "start.safetensors")
    run = steepest.train(TANK, method, tmp_path / "start.safetensors", steps=5000 if method.name == "trpo" else 1500)
    assert run.score >= steepest.evaluate([[0.9]], TANK, 1).mean - 1e-5


def test_a_controller_runs_on_a_gymnasium_task():
    def law(p, x, memory):
        return int(np.dot(p["weights"], x) > 0), memory

    start = Controller(law, {"weights": [0.1, 0.5, 10, 2]})
    assert steepest.evaluate(start, gymnasium.make("CartPole-v1", max_episode_steps=100), 2).mean == 100


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bounds": {"kpp": (0, 1)}}, "Did you mean 'kp'"),
        ({"bounds": {"kp": (1, 2)}}, "outside its bounds"),
        ({"bounds": {"kp": 1}}, "must be a pair"),
        ({"scale": {"kp": -1}}, "not negative"),
        ({"scale": {"kp": [1, 2]}}, "must fit its shape"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(SteepestError, match=words):
        pi(**options)


@pytest.mark.parametrize(
    ("law", "words"),
    [
        (lambda p, x, m: x, "the pair"),
        (lambda p, x, m: (x, {"a": m}), "memory shaped like"),
        (lambda p, x, m: (jnp.zeros(3), m), "action does not fit"),
    ],
)
def test_a_misshapen_law_is_named(law, words):
    with pytest.raises(SteepestError, match=words):
        steepest.train(TANK, policy=pi(law), steps=5000)
