"""`dpg` with discrete and mixed actions."""

import signal

import gymnasium
import jax
import numpy as np
import pytest
from gymnasium import spaces
from probes import assert_same_run

import steepest
from steepest.estimators import action_value, critic
from steepest.policy.spaces import Actions, Space

MIXED = spaces.Dict({"gears": spaces.MultiDiscrete([3, 2], start=[1, -1]), "push": spaces.Box(0, 4, (1,))})
SMALL = {"batch": 128, "slots": 8, "critic_width": 32, "minibatch": 64, "replays": 16, "memory": 8000, "explore": 3000}


class Gearbox(gymnasium.Env):
    """The best first gear is the one shown, the best second is 0, and the best push is the first gear's number."""

    observation_space, action_space = spaces.Discrete(3, start=1), MIXED

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(1, 4))
        return self.shown, {}

    def step(self, action):
        (first, second), (push,) = action["gears"], action["push"]
        return self.shown, float(first == self.shown) + second - (push - self.shown) ** 2 / 4, False, True, {}


class Lock(gymnasium.Env):
    """Pays only after 16 right choices in a row, which chance would make once in 65,000 tries."""

    observation_space, action_space = spaces.Discrete(17), spaces.Discrete(2)
    code = np.random.default_rng(1).integers(2, size=16)

    def reset(self, seed=None, options=None):
        self.at = 0
        return 0, {}

    def step(self, action):
        self.at = self.at + 1 if action == self.code[self.at] else 0
        return self.at, float(self.at == 16), self.at == 16, False, {}


def test_q_recovers_a_value_that_adds_up_over_groups_of_unequal_size():
    rng, actions = np.random.default_rng(0), Actions(Space.describe(MIXED, "action"))
    push, first, second = rng.uniform(-1, 1, 256), rng.integers(3, size=256), rng.integers(2, size=256)
    x, action = np.ones((256, 1), np.float32), np.column_stack([push, first, second]).astype(np.float32)
    target = 3 + 5 * push + np.array([-1, 3, -2])[first] + np.array([0.5, -0.5])[second]

    def step(_, q):
        return critic.descend(q, jax.grad(action_value.loss)(q.params, actions, x, action, target), 3e-3)

    q = jax.lax.fori_loop(0, 1000, step, critic.untrained(action_value.initial(rng, 1, actions, 32)))
    found = action_value.estimate(q.params, actions, x, action)
    assert np.asarray(found.value) == pytest.approx(target, abs=0.25)
    np.testing.assert_allclose(found.advantages.mean(0), [[-1, 3, -2], [0.5, -0.5, -np.inf]], atol=0.05)


def test_mixed_actions_are_learnt_and_resume_exactly(tmp_path):
    def train(**options):
        method = steepest.DPG(**SMALL | {"explore": 1000}, gamma=0.1)
        return steepest.train(Gearbox, method, policy=steepest.MLP((16,)), steps=10_000, workers=1, **options)

    run = train()
    for shown in (1, 2, 3):
        action = run.policy(shown)
        assert action["gears"].tolist() == [shown, 0] and action["push"] == pytest.approx(shown, abs=0.15)
    train(out=tmp_path, callback=lambda row: row["iteration"] == 3 and signal.raise_signal(signal.SIGINT))
    assert_same_run(steepest.resume(tmp_path, task=Gearbox, workers=1), run)


def test_curiosity_finds_a_reward_that_chance_would_not():
    def make():
        return gymnasium.wrappers.TimeLimit(Lock(), 40)

    run = steepest.train(make, steepest.DPG(**SMALL), policy="mlp", steps=40_000, target=1, workers=1)
    assert run.score == 1
