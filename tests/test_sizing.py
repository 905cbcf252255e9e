"""Which runs go to a GPU, and with what sizes. A GPU's shapes also run on a CPU, so none is needed here."""

import json
import os
import pickle

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from probes import Point, assert_same_run, limited, planned, python

import steepest
from steepest import CMA, ES, MLP, PPO, TRPO
from steepest.core.runtime import jax_scope
from steepest.planning import plan, start
from steepest.rollouts import open_rollouts
from steepest.tasks.resolve import resolve
from steepest.training import api

PENDULUM = resolve("Pendulum-v1")
SHORT = {"max_episode_steps": 10}


def sizes_for(method, steps, policy=MLP(), task=PENDULUM):  # noqa: B008 (a shape is frozen)
    return planned(task, method, policy, steps, gpu=True).gpu


@pytest.mark.parametrize("method", ["es", "ars", "cma", "ga", "trpo", "ppo", "reinforce"])
@pytest.mark.parametrize("steps", [None, 1_000_000])
def test_an_ordinary_budget_stays_on_the_cpu(method, steps):
    assert sizes_for(method, steps) is None


@pytest.mark.parametrize("method", ["auto", "dpg"])
def test_small_updates_stay_on_the_cpu_whatever_the_budget(method):
    assert sizes_for(method, 10**11) is None


@hypothesis.given(st.integers(10**9, 10**13))
def test_sizes_grow_with_the_budget_and_leave_enough_iterations(steps):
    search, learner = sizes_for("es", steps), sizes_for("trpo", steps)
    episodes = search["population"] * search["episodes"]
    assert min(steps / 2, 2**19 * 200 * 2000) <= episodes * 200 * 2000 <= steps
    assert min(steps / 2, 2**20 * 500) <= learner["batch"] * 500 <= steps
    assert learner["batch"] % learner["slots"] == 0


def test_a_larger_population_takes_longer_steps_only_where_parameters_outnumber_it():
    assert sizes_for("es", 10**12) == {"population": 128, "step_size": 4, "episodes": 4096}
    assert sizes_for("es", 10**12, steepest.Linear()) == {"population": 1024, "episodes": 512}


def test_a_wide_policy_gets_fewer_rows():
    assert sizes_for("trpo", 10**11, MLP((512, 512)))["batch"] == sizes_for("trpo", 10**11)["batch"] // 8


@pytest.mark.parametrize(
    ("method", "kept"),
    [
        (ES(population=32), "population"),
        (ES(episodes=4), "episodes"),
        (ES(step_size=1.0), "step_size"),
        (CMA(population=20), "population"),
        (TRPO(batch=100_000), "batch"),
        (TRPO(slots=512), "slots"),
        (TRPO(critic_minibatch=256), "critic_minibatch"),
        (PPO(minibatch=128), "minibatch"),
    ],
)
def test_the_users_own_size_is_kept_even_if_it_equals_the_default(method, kept):
    sizes = sizes_for(method, 10**10)
    assert sizes and kept not in sizes
    assert kept in sizes_for(type(method)(), 10**10)


def test_a_default_stays_open_through_other_changes_and_into_a_worker():
    assert "population" in sizes_for(pickle.loads(pickle.dumps(ES().replace({"sigma": 0.1}))), 10**10)


def test_with_a_simulator_on_the_host_only_large_updates_move_and_nothing_is_resized():
    task = resolve(limited(Point))
    assert sizes_for("es", 10**11, task=task) is None
    assert sizes_for("trpo", 10**9, task=task) is None
    assert sizes_for("trpo", 10**6, MLP((512, 512)), task) == {}
    assert sizes_for(TRPO(batch=50_000), 10**7, task=task) == {}


def test_a_row_of_parameters_for_each_group_plays_as_a_row_for_each_episode():
    actor, weights = start.fresh(MLP((5,)), PENDULUM, 0)[:2]
    members = np.random.default_rng(0).normal(size=(3, actor.size)).astype(np.float32)
    with open_rollouts(PENDULUM, actor, 1, 1, on_gpu=True) as rollouts:
        grouped, each = (
            rollouts.play(actor, weights._replace(params=p), np.arange(12, dtype=np.uint64), 0, limit=10, measure=True)
            for p in (members, members.repeat(4, axis=0))
        )
    np.testing.assert_allclose(grouped.returns, each.returns, rtol=1e-4)
    means = each.inputs.mean.reshape(3, 4, -1)
    np.testing.assert_allclose(grouped.inputs.mean, means.mean(1), atol=1e-4)
    variance = each.inputs.variance.reshape(3, 4, -1).mean(1) + means.var(1)
    np.testing.assert_allclose(grouped.inputs.variance, variance, atol=1e-4)
    assert grouped.inputs.count.tolist() == [40] * 3


@pytest.mark.parametrize(
    ("method", "sizes"),
    [("es", {"population": 6, "episodes": 4}), (TRPO(critic_width=4), {"batch": 240, "slots": 12})],
)
def test_a_run_keeps_a_gpus_sizes_when_resumed_without_one(method, sizes, tmp_path, monkeypatch):
    def train(**options):
        return steepest.train("Pendulum-v1", method, MLP((3,)), 960, env_args=SHORT, **options)

    def stop(row):
        raise InterruptedError

    with monkeypatch.context() as patch:
        patch.setattr(plan, "gpu_sizes", lambda *_: sizes)
        patch.setattr(api, "has_gpu", lambda: True)
        whole = train()
        with pytest.raises(InterruptedError):
            train(out=tmp_path, callback=stop)
    assert json.loads((tmp_path / "run.json").read_text())["recipe"]["gpu"] == sizes
    assert [row["steps"] for row in whole.history] == [240, 480, 720, 960]
    assert_same_run(steepest.resume(tmp_path), whole)
    assert [row["steps"] for row in steepest.resume(tmp_path, steps=1440).history[4:]] == [1200, 1440]


def test_without_a_gpu_a_large_budget_keeps_the_usual_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(api, "has_gpu", lambda: False)
    run = steepest.train("Pendulum-v1", "es", MLP((3,)), 1e12, target=-1e6, env_args=SHORT, out=tmp_path)
    assert run.history[0]["steps"] == 32 * 8 * 10
    assert "gpu" not in json.loads((tmp_path / "run.json").read_text())["recipe"]


def test_the_hosts_choices_of_device_and_precision_stand():
    device = jax.devices()[0]
    with jax.default_device(device), jax.default_matmul_precision("bfloat16"), jax_scope():
        assert (jax.config.jax_default_device, jax.config.jax_default_matmul_precision) == (device, "bfloat16")
    with jax.default_device(device), jax_scope(on_gpu=True):
        assert (jax.config.jax_default_device, jax.config.jax_default_matmul_precision) == (device, "highest")


@pytest.mark.parametrize(
    ("before", "platforms"),
    [("", "None"), ("let_first_job_decide()", "cpu"), ("let_first_job_decide(); import jax", "None")],
)
def test_only_steepests_own_process_gives_up_the_gpu(before, platforms):
    code = (
        f"from steepest.core.runtime import *\n{before}\nforgo_gpu(False)\nimport jax\nprint(jax.config.jax_platforms)"
    )
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    assert python("-c", code, env=env).stdout.strip() == platforms
