"""python -m benchmarks.control_suite [tuning | reporting | TASK ...]: dm_control, with no flags but the budget.

It needs dm_control and shimmy. Each action is held for two steps, so an episode is 500 actions and pays up to 1,000.
Change defaults on the strength of the tuning tasks only, so that the others still say how Steepest does on a new task.
"""

import argparse
import functools
import os
import statistics
import time

import gymnasium

import steepest

# SimbaV2's mean returns after 100,000 actions, from the result files of dojeon-ai/SimbaV2 (14fafb2).
GROUPS = {
    "tuning": {
        "cartpole-swingup": 876,
        "cartpole-swingup_sparse": 438,
        "reacher-hard": 936,
        "finger-spin": 806,
        "finger-turn_hard": 640,
        "cheetah-run": 802,
        "walker-stand": 983,
        "walker-run": 764,
        "hopper-stand": 611,
        "quadruped-walk": 947,
    },
    "reporting": {
        "acrobot-swingup": 239,
        "pendulum-swingup": 766,
        "reacher-easy": 967,
        "finger-turn_easy": 725,
        "ball_in_cup-catch": 980,
        "walker-walk": 959,
        "hopper-hop": 141,
        "fish-swim": 673,
        "quadruped-run": 844,
    },
}
PUBLISHED = GROUPS["tuning"] | GROUPS["reporting"]


class HeldTwice(gymnasium.Wrapper):
    def step(self, action):
        _, first, *_ = self.env.step(action)  # No episode ends on an odd step.
        observation, second, *rest = self.env.step(action)
        return observation, first + second, *rest


def make(name):
    os.environ.setdefault("MUJOCO_GL", "disable")
    from dm_control import suite
    from shimmy.dm_control_compatibility import DmControlCompatibilityV0

    environment = DmControlCompatibilityV0(suite.load(*name.split("-")))
    return gymnasium.wrappers.TimeLimit(HeldTwice(environment), 500)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["tuning"])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--workers", type=int)
    asked, rows = parser.parse_args(), []
    print("| Task | Return | Seconds | SimbaV2 at 100,000 |\n|---|---|---|---|")
    for name in (name for group in asked.tasks for name in GROUPS.get(group, [group])):
        train, began = functools.partial(steepest.train, functools.partial(make, name)), time.perf_counter()
        scores = [train(steps=asked.steps, seed=seed, workers=asked.workers).score for seed in asked.seeds]
        rows.append((statistics.mean(scores), (time.perf_counter() - began) / len(scores)))
        print(f"| {name} | {rows[-1][0]:.0f} | {rows[-1][1]:.0f} | {PUBLISHED.get(name, '')} |", flush=True)
    print("| Mean | {:.0f} | {:.0f} | |".format(*map(statistics.mean, zip(*rows, strict=True))))


if __name__ == "__main__":
    main()
