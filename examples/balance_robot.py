"""Teach a two-wheeled robot to balance, export its policy to C, and balance it through the compiled code."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

import steepest

GCC = "gcc -std=c99 -Wall -Wextra -Wdouble-promotion -Werror -O2 -shared -fPIC"


def reset(data, rng):
    data.joint("pitch").qpos = rng.uniform(-0.15, 0.15)


def reward(sim, action):
    """Stay upright and in place, with little torque. It sees the true state, with a row for each simulation."""
    tilt, position = sim.joint("pitch").qpos, sim.joint("x").qpos
    return np.exp(-10 * tilt**2 - 4 * position**2 - 2 * action**2)


task = steepest.MujocoTask(
    Path(__file__).with_name("balancer.xml"),
    observe=["tilt", "tilt_rate", "wheel_angle", "wheel_speed"],
    reward=reward,
    terminated=lambda sim: abs(sim.joint("pitch").qpos) > 0.8,
    reset=reset,
    dt=0.02,
    horizon=250,
    noise={"tilt": 0.005, "tilt_rate": 0.02, "wheel_speed": 0.1},
    bias={"tilt": 0.01},
    delay=1,
    randomize={"mass": (0.85, 1.15), "friction": (0.7, 1.2), "gain": (0.85, 1.15)},
    push=steepest.Push("chassis", force=1.5),
)


def compiled(source):
    """The C file's `policy_act`, as a Python function."""
    library = source.with_suffix(".so").resolve()
    subprocess.run([*GCC.split(), source, "-o", library, "-lm"], check=True)
    policy_act = ctypes.CDLL(library).policy_act

    def act(observation):
        action = (ctypes.c_float * 1)()
        policy_act((ctypes.c_float * 4)(*observation), action)
        return action[0]

    return act


def main(steps=None):
    run = steepest.train(task, steps=steps)
    print(f"Trained a policy ({run.policy.actor}) in {run.steps:,} steps.")
    run.policy.save("balancer.safetensors")
    steepest.export(run.policy, "balancer.c")
    result = steepest.evaluate(compiled(Path("balancer.c")), task)
    print("Through the compiled C:", result, sep="\n")
    return result


if __name__ == "__main__":
    main()
