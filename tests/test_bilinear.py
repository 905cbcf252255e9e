"""Policies with products of inputs."""

import numpy as np
import pytest

import steepest
from steepest.tasks.policies import network_for
from steepest.tasks.resolve import resolve

JOB = {"task": "Pendulum-v1", "env_args": {"max_episode_steps": 100}}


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
