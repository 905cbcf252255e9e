"""Training on a GPU beside the same machine's CPU: python -m benchmarks.gpu [large] [least] [small]

Every run is a whole `steepest train` process. The first seed of each row starts with an empty compilation cache.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.tables import each, table, verdict

SEEDS = (100, 101, 102)
# A budget that gets the largest sizes, a return to stop at, and the steps a second to reach.
GOALS = {"trpo": (5.3e8, None, 10e6), "es": (2.1e11, -200, 500e6)}
LEAST = {"es": 2.1e8, "trpo": 4.2e6}  # About the least budgets that go to a GPU.
SMALL = (("Pendulum-v1", "auto", 2e4), ("CartPole-v1", "trpo", 5e4), ("FrozenLake-v1", "trpo", 5e4))


def train(task, method, steps, seed, cache, gpu, target):
    env = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    env |= {"XDG_CACHE_HOME": cache} | ({} if gpu else {"JAX_PLATFORMS": "cpu"})
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--method", method, "--policy", "mlp", "--steps", int(steps), "--seed", seed, "--out", folder]
        flags += [] if target is None else [f"--target={target}"]
        line = [sys.executable, "-m", "steepest", "train", task, "--json", *map(str, flags)]
        began = time.perf_counter()
        done = subprocess.run(line, env=env, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        if done.returncode:
            raise RuntimeError(f"{line} failed:\n{done.stderr}")
        first, *_, last = csv.DictReader(Path(folder, "history.csv").read_text().splitlines())
        sizes = json.loads(Path(folder, "run.json").read_text())["recipe"].get("gpu")
    rate = (int(last["steps"]) - int(first["steps"])) / (float(last["seconds"]) - float(first["seconds"]))
    return json.loads(done.stdout) | {"seconds": seconds, "rate": rate, "sizes": sizes}


def runs(task, method, steps, gpu=True, target=None):
    """Each figure, for each seed."""
    with tempfile.TemporaryDirectory() as cache:
        results = [train(task, method, steps, seed, cache, gpu, target) for seed in SEEDS]
    print(task, method, "gpu" if gpu else "cpu", json.dumps(results), file=sys.stderr)
    return {name: [result[name] for result in results] for name in results[0]}


def large():
    rows = []
    for method, (steps, target, goal) in GOALS.items():
        run = runs("Pendulum-v1", method, steps, target=target)
        sizes = ", ".join(f"{name} {size:,}" for name, size in run["sizes"][0].items())
        whole = [taken / seconds / 1e6 for taken, seconds in zip(run["steps"], run["seconds"], strict=True)]
        against = f"{goal / 1e6:.0f}, {verdict(statistics.median(run['rate']) >= goal)}"
        rates = each(rate / 1e6 for rate in run["rate"])
        rows.append(
            [f"`{method}`", each(run["steps"], ".1e"), sizes, rates, against, each(whole), each(run["return"], ".0f")]
        )
    return table(["Method", "Steps", "Sizes", "M steps/s", "Goal", "M steps/s, whole process", "Return"], rows)


def least():
    return _beside_the_cpu(("Pendulum-v1", method, steps) for method, steps in LEAST.items())


def small():
    return _beside_the_cpu(SMALL)


def _beside_the_cpu(jobs):
    rows = []
    for task, method, steps in jobs:
        both = [runs(task, method, steps, gpu) for gpu in (True, False)]
        figures = [*(each(run["seconds"]) for run in both), *(each(run["return"], ".0f") for run in both)]
        rows.append([task, f"`{method}`", f"{steps:,.0f}", *figures])
    return table(["Task", "Method", "Steps", "Seconds", "Seconds, GPU hidden", "Return", "Return, GPU hidden"], rows)


def main():
    parts = {part.__name__: part for part in (large, least, small)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    chosen = parser.parse_args().parts or list(parts)
    if set(chosen) - parts.keys():
        parser.error(f"the parts are {', '.join(parts)}")
    # In another process, so that this one holds nothing on the GPU.
    describe = "import jax; print(jax.devices('gpu')[0].device_kind, 'with JAX', jax.__version__)"
    found = subprocess.run([sys.executable, "-c", describe], capture_output=True, text=True)
    if found.returncode:
        sys.exit("JAX finds no GPU here.")
    print(f"{found.stdout.strip()}, {os.cpu_count()} cores, seeds {SEEDS}")
    for name in chosen:
        print(f"\n{parts[name]()}", flush=True)


if __name__ == "__main__":
    main()
