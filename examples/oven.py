"""From a logged step test to a PID in C, in three commands. This script makes the log and runs them."""

import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
from scipy import signal

COMMANDS = [
    "fit oven.csv --input heater --output temperature",
    "train model.json --env-arg 'limits=(0, 100)' --policy pid --require 'overshoot <= 0.05' --out oven",
    "export oven pid.c",
]


def write_log(path):
    """Ten minutes of an oven with lags of 30 s and 6 s, 4 s of dead time and a noisy sensor."""
    time = np.arange(600.0)
    heater = np.select([time < 40, time < 240, time < 420], [30.0, 50.0, 40.0], 25.0)
    late = np.append(np.zeros(4), heater[:-4] - 30)
    temperature = 65 + signal.lsim(([1.5], [180, 36, 1]), late, time, interp=False)[1]
    temperature += np.random.default_rng(0).normal(0, 0.2, len(time))
    table = np.column_stack([time, heater, temperature])
    np.savetxt(path, table, "%.2f", ",", header="time,heater,temperature", comments="")


def main():
    write_log(Path("oven.csv"))
    for command in COMMANDS:
        subprocess.run([sys.executable, "-m", "steepest", *shlex.split(command)], check=True)


if __name__ == "__main__":
    main()
