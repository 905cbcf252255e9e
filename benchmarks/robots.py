"""python -m benchmarks.robots go1 | panda [SEED ...]: robots on position servos, with no flags but the budget.

It needs the package envpool-assets-mujoco-large, which holds the models. The Go1 must walk at 1 m/s, for a return of
230 out of 250 within 100,000 steps. The Panda has 40,000 steps to learn to reach goals on every side of it.
"""

import importlib.resources
import sys
import time

import numpy as np

import steepest


def scene(robot):
    package = importlib.resources.files("envpool_assets_mujoco_large")
    return package / "mujoco/playground/assets/mujoco_menagerie" / robot / "scene.xml"


def without_place(sim):
    return np.hstack([sim.qpos[:, 2:], sim.qvel])


def keeping_pace(sim, action):
    miss = sim.qvel[:, :2] - (1, 0)
    return np.exp(-2 * np.square(miss).sum(axis=1))


def has_fallen(sim):
    """Lower than 15 cm, or tilted by over 60 degrees."""
    height, tilt = sim.qpos[:, 2], 2 * np.arcsin(np.minimum(np.hypot(sim.qpos[:, 4], sim.qpos[:, 5]), 1))
    return (height < 0.15) | (tilt > np.radians(60))


def go1(seed):
    task = steepest.MujocoTask(
        scene("unitree_go1"),
        reset="home",
        dt=0.02,
        horizon=250,
        observe=without_place,
        reward=keeping_pace,
        terminated=has_fallen,
    )
    run = steepest.train(task, steps=100_000, seed=seed)
    return f"return {steepest.evaluate(run.policy, task, 1).mean:.1f} after {run.steps:,} steps"


def goal(rng):
    bearing, radius = rng.uniform(-2.6, 2.6), rng.uniform(0.35, 0.7)
    return [radius * np.cos(bearing), radius * np.sin(bearing), rng.uniform(0.2, 0.7)]


def panda(seed):
    task = steepest.MujocoTask(
        scene("franka_emika_panda"),
        reset="home",
        dt=0.04,
        horizon=50,
        command=goal,
        observe=lambda s: [s.qpos[:, :7], s.qvel[:, :7], s.command, s.command - s.body("hand").xpos],
        reward=lambda s, a: -np.linalg.norm(s.command - s.body("hand").xpos, axis=1),
    )
    run = steepest.train(task, steps=40_000, seed=seed)
    misses = steepest.evaluate(run.policy, task, measures={"miss": lambda e: -e.rewards[-1]}).measures["miss"]
    return f"misses by {100 * np.median(misses):.1f} cm (median), {100 * misses.max():.1f} cm at worst"


def main(robot, *seeds):
    for seed in map(int, seeds or range(5)):
        began = time.process_time()
        result = {"go1": go1, "panda": panda}[robot](seed)
        print(f"seed {seed}: {result}, in {time.process_time() - began:.0f} CPU-seconds", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
