"""Teach a quadruped to follow commanded speeds and turns, under pushes and random masses, and walk it through C."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

import steepest

GCC = "gcc -std=c99 -Wall -Wextra -Wdouble-promotion -Werror -O2 -shared -fPIC"
FEET = ("front_left", "rear_right", "front_right", "rear_left")
STRIDES, LIFT, RADIUS = 2.5, 0.06, 0.022  # A trot's strides in each second; how high a foot rises, and its size.


def clock(sim):
    phase = 2 * np.pi * STRIDES * np.ravel(sim.time)
    return np.column_stack([np.sin(phase), np.cos(phase)])


def observe(sim):
    """What a real robot measures or estimates, and what it is asked to do. The keys name the C file's inputs."""
    sensors = {name: sim.sensor(name).data for name in ("velocity", "gyro", "up")}
    return sensors | {"angles": sim.qpos[:, 7:], "rates": sim.qvel[:, 6:], "clock": clock(sim)} | sim.command


def reward(sim, action):
    """Move as commanded and keep level. Diagonal feet must rise in turn, or standing still would be hard to leave."""
    forward, sideways, _ = sim.sensor("velocity").data.T
    moving = np.exp(-4 * ((forward - sim.command.speed) ** 2 + sideways**2))
    turning = np.exp(-2 * (sim.sensor("gyro").data[:, 2] - sim.command.turn) ** 2)
    heights = np.column_stack([sim.geom(foot).xpos[:, 2] - RADIUS for foot in FEET])
    wanted = LIFT * np.maximum(clock(sim)[:, :1] * [1, 1, -1, -1], 0)
    trotting = np.exp(-np.sum((heights - wanted) ** 2, axis=1) / LIFT**2)
    return (0.4 * moving + 0.25 * turning + 0.35 * trotting) * sim.sensor("up").data[:, 2] ** 8


task = steepest.MujocoTask(
    Path(__file__).with_name("quadruped.xml"),
    command={"speed": (-0.5, 1.0), "turn": (-1.0, 1.0)},  # In m/s and rad/s.
    observe=observe,
    reward=reward,
    terminated=lambda sim: (sim.qpos[:, 2] < 0.17) | (sim.sensor("up").data[:, 2] < 0.5),
    termination="neutral",  # A fall forfeits the rest. Were it a "failure", standing still could beat any gait.
    reset="standing",
    dt=0.02,
    horizon=250,
    randomize={"mass": (0.8, 1.2), "friction": (0.7, 1.2)},
    push=steepest.Push("trunk", force=50.0),
)


def compiled(source):
    """The C file's `policy_act`, as a Python function."""
    library = source.with_suffix(".so").resolve()
    subprocess.run([*GCC.split(), source, "-o", library, "-lm"], check=True)
    policy_act = ctypes.CDLL(library).policy_act

    def act(observation):
        action = (ctypes.c_float * 12)()
        policy_act((ctypes.c_float * len(observation))(*observation), action)
        return action[:]

    return act


MEASURES = {
    "speed": lambda episode: episode.observations[:, 0].mean(),
    "turn": lambda episode: episode.observations[:, 5].mean(),
}


def main(steps=700_000, seed=0, episodes=20):
    run = steepest.train(task, steps=steps, target=205, seed=seed)
    print(f"Trained a policy ({run.policy.actor}) in {run.steps:,} steps.")
    run.policy.save("quadruped.safetensors")
    steepest.export(run.policy, "quadruped.c")
    act = compiled(Path("quadruped.c"))
    result = steepest.evaluate(act, task, episodes)
    print("Through the compiled C:", result, sep="\n")
    for speed, turn in [(0.0, 0.0), (0.9, 0.0), (-0.4, 0.0), (0.0, 0.8), (0.6, -0.6)]:
        got = steepest.evaluate(act, task.commanded(speed=speed, turn=turn), episodes, measures=MEASURES).measures
        print(
            f"Asked for {speed:4.1f} m/s and {turn:4.1f} rad/s, "
            f"it made {got['speed'].mean():5.2f} and {got['turn'].mean():5.2f}."
        )
    return result


if __name__ == "__main__":
    main()
