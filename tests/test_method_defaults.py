"""Default settings work, with no tuning, on tasks whose best policy is known."""

import jax
import numpy as np
import pytest
from gymnasium import spaces
from probes import Probe, limited

import steepest


@pytest.mark.parametrize("task", ["lqr/double-integrator", "lqr/laplacian"])
@pytest.mark.parametrize("method", ["npg", "es", "ars", "cma"])
def test_comes_within_two_percent_of_the_best_static_gain(method, task):
    facts = steepest.train(task, method, "linear", seed=10).facts
    assert -1e-9 < facts["excess_episode_cost"] < 0.02
    assert facts["stable"]


class Tightrope(Probe):
    """Pays a bonus for each step survived, and a little for pace, which risks a fall."""

    def step(self, action):
        observation, _, ended, *rest = super().step(action)
        falls = self.np_random.random() < 0.05 + 0.1 * max(action[0], 0)
        return observation, 5 + float(action[0]), ended or falls, *rest


def test_an_estimated_survival_bonus_steers_a_search_but_not_its_reported_returns(monkeypatch):
    from steepest.methods.search.base import Search

    told, tell = [], Search.tell
    monkeypatch.setattr(Search, "tell", lambda self, values: told.append(values.mean()) or tell(self, values))
    rows = [
        steepest.train(limited(Tightrope), steepest.ARS(sigma=1e-3, survival_bonus=bonus), steps=640).history[0]
        for bonus in (0, None)
    ]
    assert rows[0]["return"] == rows[1]["return"] == pytest.approx(told[0])
    assert told[-1] == pytest.approx(0.1 * told[0], rel=0.02)


@pytest.mark.parametrize("method", ["cma", "es", "ars"])
def test_tuning_a_controller_sees_through_noisy_scenarios_and_compiles_once(method):
    """Each scenario favours a setting of its own, drawn about 2 with spread 1."""
    traces = []

    def step(wanted, action, key):
        traces.append(1)
        return wanted, -((action[0] - wanted[0]) ** 2), False

    plant = steepest.Plant(lambda key: 2 + jax.random.normal(key, (1,)), step, spaces.Box(-9, 9, (1,)), horizon=1)
    controller = steepest.Controller(lambda params, observation, memory: (params["level"], memory), {"level": [1.0]})
    counts = []
    run = steepest.train(plant, method, controller, 40_000, callback=lambda row: counts.append(len(traces)))
    np.testing.assert_allclose(run.policy.params["level"], 2, atol=0.2)
    assert counts[-1] == counts[0]


def test_candidates_that_run_away_do_not_set_the_inputs_scale():
    def step(x, u, key):
        speed = x[1] + 0.3 * u[0]
        return jax.numpy.array([x[0] + 0.3 * speed, speed]), -(x[0] ** 2), False

    plant = steepest.Plant(lambda key: np.array([1.0, 0]), step, spaces.Box(-5, 5, (1,)), 40, lambda x, key: x[:1])
    for seed in range(3):
        run = steepest.train(plant, steepest.CMA(episodes=1), steepest.Linear(history=2), 60_000, seed=seed)
        assert run.score > -1.4  # Doing nothing gives -40.


@pytest.mark.parametrize("task", ["lqr/double-integrator", "lqr/laplacian"])
def test_reinforce_takes_steps_large_enough_to_reach_a_gain(task):
    facts = steepest.train(task, "reinforce", steps=3000 * (10 if "double" in task else 100), seed=10).facts
    assert facts["excess_episode_cost"] < 0.15


def test_a_generation_too_large_for_memory_is_refused():
    with pytest.raises(steepest.SteepestError, match="3,200 episodes at once"):
        steepest.train(limited(Probe), steepest.ES(episodes=100), steepest.MLP(hidden=(512, 512)))
