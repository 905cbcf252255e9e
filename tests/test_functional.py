"""An environment with Brax's interface, written here. `packages/` has the real ones."""

import types
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

import steepest
from steepest.core import runtime
from steepest.evaluation import playing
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


def test_any_number_of_episodes_or_policies_play_in_blocks_as_they_would_at_once():
    task, cheap, seeds = resolve(Slider()), resolve(Slider()), np.arange(21, dtype=np.uint64)
    cheap.cheap = True
    actor = network_for(steepest.Linear(), task)
    weights = actor.initial(np.random.default_rng(0))
    weights = weights._replace(params=np.random.default_rng(0).normal(size=(21, actor.size)).astype(np.float32))
    ours, whole = (
        open_rollouts(each, actor, 1, 0).play(actor, weights, seeds, 0, record=True, measure=True, info=True)
        for each in (task, cheap)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(1.0 * a, 1.0 * b, atol=1e-4), ours, whole)
    one = open_rollouts(task, actor, 1, 0).play(actor, weights._replace(params=weights.params[20]), seeds[-3:], 0)
    assert one.returns[-1] == pytest.approx(ours.returns[20]) and one.trajectories is one.inputs is None


def test_a_replay_has_as_many_slots_as_its_episode_had(monkeypatch):
    monkeypatch.setattr(playing, "_GROUP_EPISODES", 4)
    monkeypatch.setattr(runtime, "_programs", {})
    result = steepest.evaluate([[1.0]], Slider(), 5)
    assert [episode.rewards.sum() for episode in result.trajectories] == pytest.approx(result.returns, rel=1e-12)
    assert [len(program.traces) for program in runtime._programs.values()] == [1, 1]


def test_one_program_serves_a_search_its_validation_its_score_and_its_page(tmp_path, monkeypatch):
    monkeypatch.setattr(runtime, "_programs", {})
    steepest.train(Slider(), "ars", steps=3000, out=tmp_path / "run")
    traces = [(key[0].__name__, len(program.traces)) for key, program in runtime._programs.items()]
    assert sorted(traces) == [("_first_sight", 1), ("play", 1)]
    assert "A typical episode" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize(("steps", "least_slots"), [(100_000, 16), (100_000_000, 1000)])
def test_auto_uses_a_gpu_where_there_is_one(steps, least_slots):
    recipe = Recipe(resolve(Slider()), settings_for("auto"), None, steps=steps)
    with_gpu = plan(recipe, has_gpu=lambda: True)
    assert with_gpu.gpu is not None and with_gpu.stages[0].method.slots >= least_slots
    assert plan(recipe, has_gpu=lambda: False).gpu is None
