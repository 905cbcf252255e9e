"""Tiny environments with known answers, and helpers that several test files share."""

import subprocess
import sys

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from steepest.methods.registry import settings_for
from steepest.planning.plan import plan
from steepest.planning.recipe import Recipe
from steepest.tasks.resolve import resolve


class Probe(gymnasium.Env):
    """Episodes of `length` steps that pay 1 a step and observe the step count. Override what differs."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self, length=3):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.begin(seed)
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        reward = self.act(action)
        return self.observe(), reward, self.time >= self.length, False, {}

    def begin(self, seed):
        pass

    def observe(self):
        return np.array([float(self.time)])

    def act(self, action):
        return 1.0


class Point(Probe):
    """A noisy point on a line, charged for its distance from zero. The best policy is u = -x."""

    def __init__(self, length=10):
        super().__init__(length)

    def begin(self, seed):
        self.x = self.np_random.uniform(-1, 1)

    def observe(self):
        return np.array([self.x])

    def act(self, action):
        self.x += float(action[0]) + 0.01 * self.np_random.standard_normal()
        return -(self.x**2)


def limited(kind, length=10):
    """A function that makes `kind(length)` with its time limit declared."""
    return lambda: TimeLimit(kind(length), length)


def same_weights(one, other):
    return all(np.array_equal(a, b) for a, b in zip(one.weights, other.weights, strict=True))


def timeless(history):
    return [{name: value for name, value in row.items() if name != "seconds"} for row in history]


def assert_same_run(one, other):
    assert same_weights(one.last_policy, other.last_policy)
    assert same_weights(one.policy, other.policy)
    np.testing.assert_equal(timeless(one.history), timeless(other.history))
    assert (one.score, one.steps, one.stopped) == (other.score, other.steps, other.stopped)


def python(*arguments, **options):
    """Run a new interpreter, and return the finished process with its output as text."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def planned(task, method="auto", policy=None, steps=None, target=None, gpu=False):
    return plan(Recipe(resolve(task), settings_for(method), policy, steps, target), lambda: gpu)
