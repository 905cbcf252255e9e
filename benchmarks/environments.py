"""The environments of the benchmark, and scoring on them. Peers import this too, so it needs only Gymnasium."""

import gymnasium
import numpy as np
from gymnasium import wrappers

THRESHOLDS = {
    "Swimmer-v5": 325,
    "Hopper-v5": 3120,
    "HalfCheetah-v5": 3430,
    "Walker2d-v5": 4390,
    "Ant-v5": 3580,
    "CartPole-v1": 475,
    "Acrobot-v1": -100,
    "MountainCar-v0": -120,
    "Pendulum-v1": -200,
    "MountainCarContinuous-v0": 90,
    "LunarLander-v3": 200,
}


class Passing(gymnasium.Wrapper):
    """Changes nothing, but no library can know that."""


def wrapped_hopper():
    return Passing(gymnasium.make("Hopper-v5"))


def rescaled(task, change):
    """A task in other units. `change` is "unchanged", "rewards*FACTOR", "observations" or "actions"."""
    env = gymnasium.make(task)
    if change == "unchanged":
        return Passing(env)
    if change == "observations":
        units = np.logspace(-4, 4, env.observation_space.shape[0])
        return wrappers.TransformObservation(
            env, lambda x: x * units, gymnasium.spaces.Box(-np.inf, np.inf, units.shape)
        )
    if change == "actions":
        return wrappers.RescaleAction(env, np.float32(-100), np.float32(700))
    return wrappers.TransformReward(env, lambda reward: reward * reward_factor(change))


def reward_factor(change):
    return float(change.partition("*")[2] or 1)


class Tank(gymnasium.Env):
    """Two stacked water tanks, whose lower level should follow a set point. `tank_plant` is the same system."""

    action_space = gymnasium.spaces.Box(0.0, 1.0, (1,))
    observation_space = gymnasium.spaces.Box(0.0, np.inf, (3,), float)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(0.1, 0.9, 3)
        return self.state, {}

    def step(self, action):
        self.state, reward = tank_step(np, self.state, action)
        return self.state, reward, False, False, {}


def tank_step(xp, state, action):
    upper, lower, goal = state
    between, out = 0.05 * xp.sqrt(upper), 0.05 * xp.sqrt(lower)
    levels = [xp.maximum(upper + 0.08 * action[0] - between, 0), xp.maximum(lower + between - out, 0), goal]
    return xp.array(levels), -abs(lower - goal)


def tank():
    return wrappers.TimeLimit(Tank(), 200)


def tank_plant():
    import jax

    import steepest

    return steepest.Plant(
        lambda key: jax.random.uniform(key, (3,), minval=0.1, maxval=0.9),
        lambda state, action, key: (*tank_step(jax.numpy, state, action), False),
        Tank.action_space,
        horizon=200,
    )


def make(task):
    return {"wrapped_hopper": wrapped_hopper, "tank": tank}.get(task, lambda: gymnasium.make(task))()


def mean_return(task, act, episodes, seed):
    """On the real environment. `act` maps a stack of observations to their actions."""
    envs = [make(task) for _ in range(episodes)]
    observations = np.array([env.reset(seed=seed + index)[0] for index, env in enumerate(envs)])
    total, live = 0.0, set(range(episodes))
    while live:
        actions = act(observations)
        for index in sorted(live):
            observations[index], reward, terminated, truncated, _ = envs[index].step(actions[index])
            total += float(reward)
            if terminated or truncated:
                live.remove(index)
    return total / episodes
