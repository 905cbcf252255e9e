"""An environment with Brax's interface, written here. `packages/` has the real ones."""

import types
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

import steepest
from steepest.methods.registry import settings_for
from steepest.planning.plan import plan
from steepest.planning.recipe import Recipe
from steepest.rollouts import open_rollouts
from steepest.tasks.policies import network_for
from steepest.tasks.resolve import resolve


class State(NamedTuple):
    obs: Any
    reward: Any = 0  # A float from the first step on.
    done: Any = False


class Slider:
    action_size, dt, _config = 1, np.float32(0.02), types.MappingProxyType({"episode_length": 30})

    def reset(self, key):
        return State({"state": jax.random.normal(key, (1,)), "privileged_state": np.zeros(3, np.float32)})

    def step(self, state, action):
        x = state.obs["state"] + 0.1 * action
        assert x.dtype == np.float32
        return State(state.obs | {"state": x}, -(x[0] ** 2), x[0] > 9)


def test_it_is_compiled_in_float32_and_its_policy_sees_no_privileged_inputs():
    run = steepest.train(Slider(), "cma", steps=6000)
    assert run.path == "compiled" and run.learnt and run.policy.about["dt"] == 0.02
    assert run.policy({"state": np.ones(1)}) < -0.5
    with pytest.raises(steepest.SteepestError, match="derivative"):
        steepest.margins(run.policy, Slider())


def test_a_few_episodes_more_or_less_share_a_program():
    task = resolve(Slider())
    actor = network_for(steepest.Linear(), task)
    rollouts, weights = open_rollouts(task, actor, 1, 0), actor.initial(np.random.default_rng(0))
    three, five = (rollouts.play(actor, weights, np.arange(n, dtype=np.uint64), 0, record=True) for n in (3, 5))
    np.testing.assert_array_equal(three.returns, five.returns[:3])
    assert three.trajectories.reward.shape == (30, 3) and len(set(five.returns)) == 5


@pytest.mark.parametrize(("steps", "least_slots"), [(100_000, 16), (100_000_000, 1000)])
def test_auto_uses_a_gpu_where_there_is_one(steps, least_slots):
    recipe = Recipe(resolve(Slider()), settings_for("auto"), None, steps=steps)
    with_gpu = plan(recipe, has_gpu=lambda: True)
    assert with_gpu.gpu is not None and with_gpu.stages[0].method.slots >= least_slots
    assert plan(recipe, has_gpu=lambda: False).gpu is None
