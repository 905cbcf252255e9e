"""From a specification to a C file: a PID for a stirred reactor, held at an unstable temperature by its jacket."""

import ctypes
import subprocess
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp

import steepest

DT = 3.0  # Seconds between samples.
GCC = "gcc -std=c99 -Wall -Wextra -Werror -O2 -shared -fPIC"


def reset(key):
    """A scenario: uncertain kinetics and heat transfer, a set-point step at 60 s and a load step at 300 s."""
    draw = jax.random.uniform(key, (4,), minval=-1.0)
    scenario = {"rate": 1 + 0.1 * draw[0], "cooling": 1 + 0.1 * draw[1], "step": 5 * draw[2], "load": 10 * draw[3]}
    return {"time": 0.0, "concentration": 0.5, "temperature": 350.0, "jacket": 300.0, **scenario}


def set_point(x):
    return 350 + jnp.where(x["time"] > 60, x["step"], 0)


def derivative(x, coolant):
    reaction = 1.2e9 * x["rate"] * jnp.exp(-8750 / x["temperature"]) * x["concentration"]  # mol/(L s)
    feed = 350 + jnp.where(x["time"] > 300, x["load"], 0)
    removed = 0.035 * x["cooling"] * (x["temperature"] - x["jacket"])
    return {
        "time": 1.0,
        "concentration": (1 - x["concentration"]) / 60 - reaction,
        "temperature": (feed - x["temperature"]) / 60 + 209 * reaction - removed,
        "jacket": (coolant - x["jacket"]) / 6,
    }


def observe(x, key):
    return {"set_point": set_point(x), "temperature": x["temperature"] + 0.05 * jax.random.normal(key)}


task = steepest.Plant.continuous(
    reset,
    derivative,
    reward=lambda x, coolant: -abs(set_point(x) - x["temperature"]) - 1e-3 * (coolant - x["jacket"]) ** 2,
    terminated=lambda x: x["temperature"] > 400,  # The safety trip.
    observe=observe,
    action_space=gymnasium.spaces.Box(265.0, 330.0, ()),  # The coolant's temperature saturates.
    horizon=200,
    dt=DT,
    name="reactor",
)


def pid(gains, y, memory):
    error = y["set_point"] - y["temperature"]
    slope = (y["temperature"] - memory["previous"]) / DT
    wanted = 300 + gains["kp"] * error + memory["integral"] - gains["kd"] * slope
    saturated = (wanted < 265) | (wanted > 330)
    integral = memory["integral"] + jnp.where(saturated, 0, gains["ki"] * error * DT)
    return wanted, {"integral": integral, "previous": y["temperature"]}


gains = {"kp": 4.0, "ki": 0.02, "kd": 20.0}
start = steepest.Controller(pid, gains, {"integral": 0, "previous": 350}, bounds=dict.fromkeys(gains, (0, None)))


def overshoot(episode):
    """How far the temperature passes its new set point before the load step, in kelvin."""
    x = episode.states
    beyond = (x["temperature"] - 350 - x["step"]) * (1 if x["step"][0] > 0 else -1)
    return beyond[(x["time"] > 60) & (x["time"] <= 300)].max(initial=0)


def final_error(episode):
    """In kelvin, five minutes after the load step."""
    return abs(episode.states["temperature"][-10:] - 350 - episode.states["step"][0]).mean()


specification = {
    "measures": {"overshoot": overshoot, "final_error": final_error},
    "require": ["overshoot <= 3", "final_error <= 0.2", "phase_margin >= 25"],
    "corners": [{"rate": 1.1, "cooling": 0.9, "step": 5.0, "load": 10.0}],  # The hottest batch.
}


class CompiledLaw:
    """The C file as a function with memory. `evaluate` gives each episode its own copy."""

    def __init__(self, library):
        self.library = library

    def reset(self):
        self.code, self.state = ctypes.CDLL(self.library), (ctypes.c_double * 8)()  # Room for a policy_state.
        self.code.policy_reset(self.state)

    def __call__(self, y):
        coolant = (ctypes.c_float * 1)()
        self.code.policy_act((ctypes.c_float * 2)(y["set_point"], y["temperature"]), coolant, self.state)
        return coolant[0]


def main(steps=None):
    run = steepest.train(task, policy=start, steps=steps, **specification)
    print("Tuned gains:", ", ".join(f"{name} = {value:.3g}" for name, value in run.policy.params.items()))
    result = steepest.evaluate(run.policy, task, baseline=start, **specification)
    print(result)

    library = str(Path("pid.so").resolve())
    subprocess.run([*GCC.split(), steepest.export(run.policy, "pid.c"), "-o", library, "-lm"], check=True)
    in_time = specification | {"require": specification["require"][:2]}  # Margins need the law's equations.
    shipped = steepest.evaluate(CompiledLaw(library), task, **in_time)
    difference = abs(shipped.returns / result.returns - 1).max()
    print(f"Through pid.c, the requirements {'hold' if shipped.met else 'fail'}; returns differ by {difference:.1g}.")
    return result, shipped


if __name__ == "__main__":
    main()[0].plot("reactor.png")
