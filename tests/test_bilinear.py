"""Policies with products of inputs, and the search over them with which `auto` opens."""

import signal

import numpy as np
import pytest
from probes import planned

import steepest
from steepest.tasks.policies import network_for
from steepest.tasks.resolve import resolve

JOB = {"task": "Pendulum-v1", "env_args": {"max_episode_steps": 100}}


def interrupt_at(iteration):
    return lambda row: row["iteration"] == iteration and signal.raise_signal(signal.SIGINT)


def test_the_action_is_affine_in_the_inputs_and_their_products(tmp_path):
    network = network_for(steepest.Bilinear(), resolve("Pendulum-v1"))
    weights = network.initial(np.random.default_rng(0))._replace(params=np.arange(1, 8, dtype=np.float32) / 10)
    steepest.Policy(network, weights).save(tmp_path / "policy.safetensors")
    policy, (a, b, c) = steepest.load(tmp_path), (0.5, -0.25, -1.0)
    assert policy([a, b, c]) == pytest.approx(2 * (np.arange(1, 8) / 10) @ [a, b, c, a * b, a * c, b * c, 1])
    for refused in (policy.gain, lambda: steepest.export(policy, tmp_path / "gains.json")):
        with pytest.raises(steepest.SteepestError, match="linear policy"):
            refused()


@pytest.mark.parametrize("method", ["trpo", "dpg", "ars"])
def test_learners_and_searches_train_and_resume_it(method, tmp_path):
    first = steepest.train(**JOB, method=method, policy="bilinear", steps=4096, out=tmp_path)
    second = steepest.resume(tmp_path, steps=8192)
    assert str(second.policy.actor) == "bilinear"
    assert np.abs(second.last_policy.params - first.last_policy.params)[3:6].min() > 0


def test_a_linear_system_does_not_take_it_for_a_gain():
    assert not steepest.train("lqr/double-integrator", "cma", "bilinear", 4000).facts["exact"]


@pytest.mark.parametrize(
    ("task", "policy", "has_target", "opens"),
    [
        ("Pendulum-v1", None, True, True),
        ("Pendulum-v1", None, False, False),
        ("Pendulum-v1", steepest.Linear(), True, False),
        ("CartPole-v1", None, True, False),
        ("InvertedPendulum-v5", None, True, False),
    ],
)
def test_it_opens_only_for_a_target_on_cheap_continuous_tasks(task, policy, has_target, opens):
    assert (
        planned(task, policy=policy, target=0.0 if has_target else None).stages[-1].policy == steepest.Bilinear()
    ) == opens


def test_the_opening_swings_a_pendulum_up():
    run = steepest.train("Pendulum-v1", target=-200)
    assert (run.stopped, str(run.policy.actor)) == ("target", "bilinear")
    assert run.score > -200


def test_a_small_budget_is_not_spent_on_it():
    run = steepest.train(**JOB, target=0, steps=790_000, callback=interrupt_at(1))
    assert str(run.policy.actor) == "linear"


def test_a_run_resumes_exactly_within_and_after_an_opening_that_fails(tmp_path):
    job = JOB | {"target": 0, "steps": 800_000}
    unbroken = steepest.train(**job, callback=interrupt_at(34))
    steps = np.diff([0] + [row["steps"] for row in unbroken.history])
    assert steps.tolist().count(12_800) == 400_000 // 12_800
    for stop_at in (5, 31, 32):
        steepest.train(**job, out=tmp_path / str(stop_at), callback=interrupt_at(stop_at))
        resumed = steepest.resume(tmp_path / str(stop_at), callback=interrupt_at(34))
        assert (resumed.score, resumed.steps) == (unbroken.score, unbroken.steps)
        assert np.array_equal(resumed.last_policy.params, unbroken.last_policy.params)
