"""python -m benchmarks.control_suite [tuning | reporting | TASK ...]: dm_control, with no flags but the budget.

It needs dm_control. Each action is held for two steps, so an episode is 500 actions and pays up to 1,000.
Change defaults on the strength of the tuning tasks only, so that the others still say how Steepest does on a new task.
"""

import argparse
import functools
import os
import time

import numpy as np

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


def make(name):
    os.environ.setdefault("MUJOCO_GL", "disable")
    from dm_control import suite

    return suite.load(*name.split("-"))


def measure(name, steps, seed, workers):
    """The return over fresh episodes, and the seconds that training took."""
    task, held = functools.partial(make, name), {"env_args": {"action_repeat": 2}, "workers": workers}
    began = time.perf_counter()
    policy = steepest.train(task, steps=steps, seed=seed, **held).policy
    seconds = time.perf_counter() - began
    return steepest.evaluate(policy, task, episodes=30, **held).mean, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["tuning"])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[100])
    parser.add_argument("--workers", type=int)
    asked, rows = parser.parse_args(), []
    print("| Task | Return | Seconds | SimbaV2 at 100,000 |\n|---|---|---|---|")
    for name in (name for group in asked.tasks for name in GROUPS.get(group, [group])):
        rows.append(np.mean([measure(name, asked.steps, seed, asked.workers) for seed in asked.seeds], axis=0))
        print(f"| {name} | {rows[-1][0]:.0f} | {rows[-1][1]:.0f} | {PUBLISHED.get(name, '')} |", flush=True)
    print("| Mean | {:.0f} | {:.0f} | |".format(*np.mean(rows, axis=0)))


if __name__ == "__main__":
    main()
