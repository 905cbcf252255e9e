"""`auto` in 100 episodes beside `cma` in 100 and 300, on simulators whose every reset is counted.

Costs are means over 60 scenarios that no run has seen. Run as `python -m benchmarks.few_episodes [seeds]`.
"""

import sys

import gymnasium
import numpy as np
from gymnasium import spaces

import steepest

DT, HORIZON = 0.25, 40


class Tanks(gymnasium.Env):
    """Coupled tanks, each filled through a lag. Each scenario has its own pumps, leaks and set points."""

    resets = 0

    def __init__(self, count):
        self.count = count
        self.observation_space = spaces.Box(-np.inf, np.inf, (count,), np.float64)
        self.action_space = spaces.Box(-4, 4, (count,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        Tanks.resets += 1
        self.pump, self.leak, self.goal = self.np_random.uniform([[0.7], [0], [0.5]], 1.3, (3, self.count))
        self.valve, self.flow, self.level = np.zeros((3, self.count))
        self.age = 0
        return self.goal.copy(), {}

    def step(self, action):
        self.age += 1
        self.level += DT * (self.flow - self.level + 0.3 * (self.level.mean() - self.level))
        self.flow += 0.3 * (self.pump * self.valve - self.leak * (self.age > HORIZON / 2) - self.flow)
        self.valve += 0.5 * (action - self.valve)
        error = self.goal - self.level
        seen = error + 0.02 * self.np_random.standard_normal(self.count)
        return seen, -DT * np.abs(error).mean(), False, self.age == HORIZON, {}


def pid(params, error, memory):
    integral, last = memory
    action = params["kp"] * error + integral + params.get("kd", 0) * (error - last) / DT
    return np.clip(action, -4, 4), np.array([integral + DT * params["ki"] * error, error])


def cost(policy, count):
    return -steepest.evaluate(policy, Tanks(count), episodes=60, seed=12345, workers=1).returns.mean()


def main(seeds=5):
    print("parameters  method  episodes  median cost  worst")
    for count, names in ((1, ("kp", "ki", "kd")), (2, ("kp", "ki", "kd")), (5, ("kp", "ki"))):
        params = {name: np.full(count, 0.3) for name in names}
        start = steepest.Controller(pid, params, np.zeros((2, count)), bounds=dict.fromkeys(names, (0, 10)))
        for method, episodes in (("auto", 100), ("cma", 100), ("cma", 300)):
            costs = []
            for seed in range(100, 100 + seeds):
                Tanks.resets = 0
                run = steepest.train(Tanks(count), method, start, episodes=episodes, seed=seed)
                assert Tanks.resets <= episodes
                costs.append(cost(run.policy, count))
            row = f"{count * len(names):10}  {method:6}  {episodes:8}  {np.median(costs):11.4f}  {max(costs):.4f}"
            print(row, flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
