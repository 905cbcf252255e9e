"""A real GPU against the CPU. The suite hides GPUs unless told otherwise: JAX_PLATFORMS= pytest tests/test_gpu.py"""

import json
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probes import Point, assert_same_run, limited, python, same_weights

import steepest
from steepest import MLP, PPO, TRPO
from steepest.core.runtime import has_gpu
from steepest.planning import start
from steepest.rollouts import open_rollouts
from steepest.tasks.resolve import resolve
from steepest.training import api

pytestmark = pytest.mark.skipif(not has_gpu(), reason="needs a GPU")

LARGE = {"es": 210_000_000, "trpo": 4_200_000}  # About the least budgets that go to a GPU.


def stop_after(iterations):
    return lambda row: row["iteration"] == iterations and signal.raise_signal(signal.SIGINT)


def recorded_sizes(folder):
    return json.loads((folder / "run.json").read_text())["recipe"].get("gpu")


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1", "Acrobot-v1"])
def test_a_populations_returns_agree_with_the_cpus(name):
    task = resolve(name)
    actor, weights = start.fresh(MLP(), task, 0)[:2]
    members = weights.params + 0.1 * np.random.default_rng(0).standard_normal((16, actor.size), np.float32)
    gpu, cpu = (
        open_rollouts(task, actor, 1, 1, on_gpu=large).play(
            actor, weights._replace(params=params), np.arange(1024, dtype=np.uint64), 0, limit=20, record=True
        )
        for large, params in ((True, members), (False, members.repeat(64, axis=0)))
    )
    # Products in TF32 would be out by 1e-3.
    np.testing.assert_allclose(gpu.trajectories.action[0], cpu.trajectories.action[0], atol=1e-5)
    assert np.isclose(gpu.returns, cpu.returns, rtol=1e-4).mean() > 0.99


@pytest.mark.parametrize(
    ("task", "method"),
    [
        ("Pendulum-v1", "es"),
        ("Pendulum-v1", TRPO(batch=8192)),
        ("CartPole-v1", PPO(batch=8192, epochs=1)),
        ("CartPole-v1", steepest.REINFORCE(episodes=32)),
        (limited(Point), TRPO(batch=8192)),
    ],
)
def test_an_update_agrees_with_the_cpus(task, method, monkeypatch, tmp_path):
    def first_update(**options):
        run = steepest.train(task, method, "mlp", 3e8, callback=stop_after(1), validate_every=0, **options)
        return run.last_policy.weights.params - start.fresh(MLP(), resolve(task), 0).weights.params

    gpu = first_update(out=tmp_path)
    assert recorded_sizes(tmp_path) is not None
    monkeypatch.setattr(api, "has_gpu", lambda: True)
    with jax.default_device("cpu"):
        cpu = first_update()
    assert np.linalg.norm(gpu - cpu) < 0.01 * np.linalg.norm(cpu)


@pytest.mark.parametrize("method", LARGE)
def test_a_seed_repeats_in_a_process_that_compiles_afresh_and_resumes_anywhere(method, tmp_path):
    whole = steepest.train("Pendulum-v1", method, "mlp", LARGE[method], out=tmp_path / "whole")
    assert recorded_sizes(tmp_path / "whole") and whole.score > -250
    for name in ("gpu", "cpu"):
        steepest.train("Pendulum-v1", method, "mlp", LARGE[method], out=tmp_path / name, callback=stop_after(20))
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    finished = python("-m", "steepest", "resume", tmp_path / "gpu", env=env)
    assert finished.returncode == 0, finished.stderr
    resumed = steepest.resume(tmp_path / "gpu")
    assert same_weights(resumed.last_policy, whole.last_policy)
    assert_same_run(resumed, whole)
    with jax.default_device("cpu"):
        moved = steepest.resume(tmp_path / "cpu", callback=stop_after(21)).history[20]
    assert moved["steps"] == whole.history[20]["steps"]
    assert moved["return"] == pytest.approx(whole.history[20]["return"], rel=0.01)


def test_a_controller_is_tuned_on_a_users_plant(tmp_path):
    gain = jnp.array([0.5])
    plant = steepest.Plant(
        lambda key: jax.random.normal(key, (1,)),
        lambda x, u, key: (x + gain * u, -jnp.sum((x + gain * u) ** 2), False),
        spaces.Box(-100, 100, (1,)),
        horizon=20,
    )
    law = steepest.Controller(lambda params, x, memory: (-params["k"] * x, memory), {"k": 1.0})
    for name, steps in (("small", 1e5), ("large", 1e9)):
        run = steepest.train(plant, "cma", law, steps, target=-1e-4, out=tmp_path / name)
        assert run.stopped == "target" and (recorded_sizes(tmp_path / name) is None) == (name == "small")


def test_small_jobs_give_the_cpus_bits_and_leave_the_gpu_to_the_host():
    code = """if True:
        import jax, steepest
        for method in ("trpo", "dpg", "es"):
            print(steepest.train("Pendulum-v1", method, steps=13_000).last_policy.weights.params.tolist())
        device = jax.devices()[0]
        print(device.platform, (device.memory_stats() or {}).get("peak_bytes_in_use"))
    """
    both, alone = (python("-c", code, env=os.environ | {"JAX_PLATFORMS": name}) for name in ("", "cpu"))
    assert both.stdout.splitlines() == [*alone.stdout.splitlines()[:3], "gpu 0"], both.stderr
