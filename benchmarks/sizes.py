"""Tasks whose sizes can be set one at a time, for the scaling benchmark."""

import time

import gymnasium
import numpy as np

import steepest

ACTIONS = gymnasium.spaces.Box(-1.0, 1.0, (2,))
LARGE_POLICY = steepest.MLP(hidden=(512, 512))


class Drift(gymnasium.Env):
    """Steer the first two of `size` coordinates to zero. With `uneven`, nine episodes in ten end after 5 steps."""

    action_space = ACTIONS

    def __init__(self, size, delay, uneven):
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), float)
        self.delay, self.uneven = delay, uneven

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, self.observation_space.shape)
        self.left = 5 if self.uneven and self.np_random.random() < 0.9 else np.inf
        return self.state, {}

    def step(self, action):
        if self.delay:
            time.sleep(self.delay)
        self.state[:2] += 0.1 * action
        self.left -= 1
        return self.state, -float(self.state[:2] @ self.state[:2]), self.left == 0, False, {}


def env(size=2, horizon=100, delay=0.0, uneven=False):
    return gymnasium.wrappers.TimeLimit(Drift(size, delay, uneven), horizon)


def plant(size=2, horizon=100, uneven=False):
    """`Drift`, compiled."""
    import jax

    def reset(key):
        short = uneven & (jax.random.uniform(jax.random.fold_in(key, 1)) < 0.9)
        return jax.random.uniform(key, (size,), minval=-1, maxval=1), jax.numpy.where(short, 5, -1)

    def step(state, action, key):
        x, left = state[0].at[:2].add(0.1 * action), state[1] - 1
        return (x, left), -x[:2] @ x[:2], left == 0

    return steepest.Plant(reset, step, ACTIONS, horizon, lambda state, key: state[0], termination="neutral")


def linear(size=2, horizon=100):
    """A chain of `size` states, with an input at every tenth."""
    dynamics = 0.9 * np.eye(size) + 0.04 * (np.eye(size, k=1) + np.eye(size, k=-1))
    return steepest.LinearSystem(dynamics, np.eye(size)[:, ::10], Q=1, R=1, noise_std=0.1, horizon=horizon)


def _proportional(params, observation, memory):
    return -params["gain"] * observation[:2], memory


def controller():
    return steepest.Controller(_proportional, {"gain": 1.0})


def jax_controller():
    import jax.numpy as jnp

    return steepest.Controller(lambda p, x, memory: (jnp.tanh(-p["gain"] * x[:2]), memory), {"gain": 1.0})


def puck():
    """`Drift` in MuJoCo: heavy damping makes each motor set a speed."""
    return steepest.MujocoTask(
        """<mujoco><option timestep="0.1" gravity="0 0 0"/><default><joint type="slide" damping="1"/></default>
        <worldbody><body><joint name="x" axis="1 0 0"/><joint name="y" axis="0 1 0"/><geom size="1" mass="1e-3"/>
        </body></worldbody>
        <actuator><motor joint="x" ctrlrange="-1 1"/><motor joint="y" ctrlrange="-1 1"/></actuator></mujoco>""",
        observe=lambda sim: sim.qpos,
        reward=lambda sim, action: -np.vecdot(sim.qpos, sim.qpos),
        reset=lambda data, rng: np.copyto(data.qpos, rng.uniform(-1, 1, 2)),
        horizon=100,
        termination="neutral",
    )
