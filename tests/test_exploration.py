"""How `dpg` explores, and how its defaults follow the task and the budget."""

import gymnasium
import jax
import numpy as np
import pytest
from probes import planned

import steepest
from steepest.core.batch import Batch, Moments
from steepest.core.runtime import jax_scope
from steepest.methods.off_policy.dpg import DeterministicGradient
from steepest.methods.off_policy.rewards import Scale
from steepest.tasks.policies import network_for
from steepest.tasks.resolve import resolve
from steepest.training.learning import learner_for

compiled_update = jax.jit(DeterministicGradient.update, static_argnums=0)


def begun(name, shape, **settings):
    task, rng = resolve(name), np.random.default_rng(0)
    network = network_for(shape, task)
    learner = learner_for(planned(task, steepest.DPG(**settings), policy=shape).stages[0].method, network, task)
    weights = network.initial(rng)
    weights = weights._replace(params=weights.params + 0.01 * rng.standard_normal(network.size, np.float32))
    return learner, learner.initial(rng, weights), rng


def sample(actor, weights, inputs, noise):
    return actor.act(np, actor.bind(np, weights), inputs, actor.blank(np, len(inputs)), noise)[0]


@pytest.mark.parametrize(
    ("task", "shape"),
    [
        ("Pendulum-v1", steepest.MLP((8,), history=2)),
        ("Pendulum-v1", steepest.Bilinear()),
        ("lqr/laplacian", steepest.Linear()),
    ],
)
def test_training_starts_as_the_given_policy_with_even_noise(task, shape):
    learner, state, rng = begun(task, shape)
    network = learner.network
    inputs, noise = rng.normal(size=(5, network.input_size)), rng.normal(size=(5, network.actions.size))
    expected = sample(network, learner.delivered(state), inputs, noise)
    np.testing.assert_allclose(sample(learner.actor, learner.acting(state), inputs, noise), expected, atol=1e-6)


def taught(ending):
    """Where the first input is 1, a step costs (a - 0.3)², and elsewhere nothing. The future hardly counts."""
    sizes = {"batch": 256, "slots": 256, "memory": 4096, "critic_width": 32, "explore": 1, "average": 256}
    learner, state, rng = begun("Pendulum-v1", steepest.MLP((8,)), gamma=0.01, effort=0, **sizes)
    inputs, yes = np.tile([[1.0, 0, 0], [-1.0, 0, 0]], (1, 128, 1)), np.ones((1, 256), bool)
    with jax_scope():
        for seed in range(40):
            action = rng.uniform(-1, 1, (1, 256, 1)).astype(np.float32)
            reward = -((action[..., 0] - 0.3) ** 2) * np.maximum(inputs[..., 0], 0)
            batch = Batch(inputs, action, reward, yes & ending, yes, ~yes, inputs, 0 * yes, yes)
            state, _ = compiled_update(learner, state, batch, np.uint64(seed), 0.0)
    state = jax.device_get(state)
    acting, both = learner.acting(state), inputs[0, :2]
    mean = sample(learner.actor, acting, both, None)[:, 0]
    std = sample(learner.actor, acting, both, np.tile(acting.spread, (2, 1)))[:, 0] - mean
    return mean, std, acting.spread[0], sample(learner.network, learner.delivered(state), both, None)[0, 0]


def test_noise_goes_to_the_states_where_it_costs_nothing_and_keeps_to_its_budget():
    mean, std, usual, delivered = taught(ending=False)
    assert std[1] > 3 * std[0]
    assert np.mean((mean**2 + std**2 - 1) / 2 - np.log(std)) == pytest.approx(-np.log(usual), abs=0.2)
    assert delivered == pytest.approx(0.3, abs=0.05)


def test_where_episodes_end_early_the_noise_is_even():
    _, std, usual, delivered = taught(ending=True)
    assert std == pytest.approx(usual, rel=1e-4)
    assert delivered == pytest.approx(0.3, abs=0.05)


@pytest.mark.parametrize(
    ("varying", "endings", "gentleness"), [(11, 0.01, 0), (39, 0.01, 0.5), (99, 0.01, 1), (99, 0, 0)]
)
def test_gentleness_follows_the_inputs_that_vary_and_the_endings(varying, endings, gentleness):
    moments = Moments(np.ones(()), np.ones(300), 1.0 * (np.arange(300) < varying))
    found = begun("Pendulum-v1", steepest.MLP())[0].gentleness(Scale(1, 1, 1, 1, 1, endings, 0), moments)
    assert found == pytest.approx(gentleness, abs=0.01)


def test_inputs_that_say_nothing_change_no_setting():
    def padded(count):
        space = gymnasium.spaces.Box(-np.inf, np.inf, (3 + count,), np.float64)
        return gymnasium.wrappers.TransformObservation(
            gymnasium.make("Pendulum-v1"), lambda seen: np.append(seen, np.ones(count)), space
        )

    few, many = (planned(padded(count), "dpg").stages[0].method for count in (1, 200))
    assert few == many


def test_a_smaller_budget_gets_more_work_for_each_step_unless_time_is_what_counts():
    def replays(task, **given):
        return [planned(task, "dpg", steps=n, **given).stages[0].method.replays for n in (4e6, 1e6, 250_000, 5000)]

    assert replays("Hopper-v5") == [28, 28, 56, 84]
    assert planned("Hopper-v5", "dpg").stages[0].method.replays == 20
    assert replays("Hopper-v5", target=3000) == replays("Pendulum-v1") == [20] * 4
