"""What `dpg` makes of a task's rewards: their unit, the discount, the price of an ending, and curiosity."""

import gymnasium
import numpy as np
import pytest
from probes import planned

import steepest
from steepest.core.batch import Batch
from steepest.core.runtime import jax_scope
from steepest.estimators.novelty import novelty
from steepest.methods.off_policy import rewards
from steepest.tasks.resolve import resolve

RNG = np.random.default_rng(0)
STEADY, RARE = np.ones((64, 32)), 1.0 * (RNG.random((64, 32)) < 0.01)
SWINGING = np.tile([[4.0], [-2.0]], (32, 32))


def settings_for(name, **settings):
    return planned(resolve(name, {"max_episode_steps": 1000}), steepest.DPG(**settings)).stages[0].method


def measured(reward, endings=0.0):
    batch = Batch(None, None, reward, np.full(reward.shape, endings), *[None] * 5)
    with jax_scope():
        return rewards.Scale._make(map(float, rewards.rescaled(rewards.Scale(*np.zeros(7)), batch, reward, 1.0)))


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_dpg_learns_the_same_whatever_the_size_of_the_rewards(factor):
    def make(by):
        return gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1", max_episode_steps=50), lambda r: by * r)

    small = steepest.DPG(replays=4, critic_width=16)
    plain, scaled = (steepest.train(make(by), small, steps=1024, workers=1).history[-1] for by in (1, factor))
    assert scaled["critic_loss"] == pytest.approx(plain["critic_loss"], rel=1e-2)


@pytest.mark.parametrize(
    ("task", "reward", "endings", "view"),
    [
        ("Pendulum-v1", -STEADY, 0, 100),
        ("Pendulum-v1", RARE, 0, 100),
        ("Pendulum-v1", 0 * STEADY, 0, 100),
        ("Pendulum-v1", SWINGING, 0, 450),
        ("Pendulum-v1", SWINGING - 1, 0, 500),
        ("Pendulum-v1", SWINGING, 0.01, 200),
        ("Walker2d-v5", STEADY, 0.01, 100),
        ("CartPole-v1", STEADY, 0.01, 100),
    ],
)
def test_dpg_looks_further_where_rewards_cancel_or_a_small_body_falls(task, reward, endings, view):
    gamma, _ = rewards.discount(settings_for(task), 1000, measured(reward, endings))
    assert 1 / (1 - float(gamma)) == pytest.approx(view, rel=1e-3)


def test_the_unit_follows_what_rewards_add_up_to_and_not_their_swings():
    steady, swinging = (float(rewards.unit(measured(reward), 100)) for reward in (STEADY, SWINGING))
    assert steady == swinging == 100 / rewards.TYPICAL_VALUE
    assert 0 < 1000 / rewards.unit(measured(1000 * RARE), 100) <= 20


@pytest.mark.parametrize(
    ("settings", "reward", "steps", "charge"),
    [
        ({}, 2 * STEADY, 0, -1.4),
        ({}, 2 * STEADY, 40_000, 0),
        ({"explore": 5000}, 2 * STEADY, 10_000, 0),
        ({}, 2 * STEADY, 10**6, 1),
        ({}, 200 * RARE, 10**6, 300 * RARE.mean() ** 2),  # A prize at the end.
        ({}, -2 * STEADY, 0, 0),
        ({"gamma": 0.99}, 2 * STEADY, 10**6, 0),
    ],
)
def test_an_ending_is_first_refunded_and_later_charged_where_pay_is_steady(settings, reward, steps, charge):
    found = rewards.ending_charge(settings_for("Walker2d-v5", **settings), measured(reward, 0.01), steps)
    assert found == pytest.approx(charge, abs=1e-6)


def test_curiosity_lasts_until_better_rewards_than_usual_turn_up():
    settings = settings_for("Pendulum-v1")
    cases = -STEADY, RARE, np.tile(RARE, (400, 1)), RNG.random((16, 32))
    none, rare, found, dense = (rewards.curiosity(settings, measured(case), case.size) for case in cases)
    assert none == 1 and rare > 0.9 and found < 0.01 and dense == 0


def test_novelty_is_one_over_the_root_of_a_states_count():
    counts = np.array([1, 4, 25, 100])
    x = np.repeat(3 * np.eye(4, 50, dtype=np.float32), counts, axis=0)
    np.testing.assert_allclose(novelty(x), np.repeat(counts**-0.5, counts), rtol=1e-6)
