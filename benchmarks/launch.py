"""Running Steepest and its peers as whole processes."""

import concurrent.futures
import csv
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import steepest
from benchmarks import environments

ROOT = Path(__file__).parent.parent
SEEDS = range(100, 110)  # Defaults were tuned on seeds 0 to 9.
LEARNING_SEEDS = range(300, 310)
SCRATCH = tempfile.TemporaryDirectory(prefix="steepest-benchmark-")
CORES = sorted(os.sched_getaffinity(0))


def command(*arguments, cold=False, core=None):
    """Time one `steepest` command. A cold one starts with an empty compilation cache."""
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    env = os.environ | {"XDG_CACHE_HOME": str(folder if cold else SCRATCH.name), "PYTHONPATH": str(ROOT)}
    line = [*_pinned(core), sys.executable, "-m", "steepest", *map(str, arguments)]
    with open(folder / "stdout", "w+") as stdout, open(folder / "stderr", "w+") as stderr:
        began = time.perf_counter()
        process = subprocess.Popen(line, cwd=folder, env=env, stdout=stdout, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - began, status
    if os.waitstatus_to_exitcode(status) not in (0, 3):  # 3 is a target that was missed.
        raise RuntimeError(f"{line} failed:\n{(folder / 'stderr').read_text()}")
    result = json.loads((folder / "stdout").read_text()) if "--json" in arguments else {}
    busy = (usage.ru_utime + usage.ru_stime) / seconds / len(CORES)
    return result | {"seconds": seconds, "busy": busy, "megabytes": usage.ru_maxrss / 1024, "folder": folder}


def train(task, seed, *flags, **options):
    """One `steepest train`, with its policy, its curve of validations and its steps per second."""
    run = command("train", task, "--seed", seed, "--out", "run", "--json", *flags, **options)
    with open(run["folder"] / "run" / "history.csv") as file:
        rows = list(csv.DictReader(file))
    first, last = rows[min(1, len(rows) - 1)], rows[-1]
    elapsed = float(last["seconds"]) - float(first["seconds"])
    curve = [[float(row[name]) for name in ("seconds", "steps", "validation")] for row in rows if row["validation"]]
    (run["folder"] / "run" / "checkpoint.safetensors").unlink()
    rate = (int(last["steps"]) - int(first["steps"])) / elapsed if elapsed else None
    return run | {"policy": steepest.load(run["folder"] / "run"), "curve": curve, "rate": rate}


def real_return(policy, task):
    """On Gymnasium's own environment, from seeds that no run has seen."""
    episodes = 10 if task.endswith("-v5") else 50
    return environments.mean_return(task, lambda observations: list(map(policy, observations)), episodes, 7_000_000)


def peer(name, task, seed, core=None, **job):
    module = "compiled" if name.startswith("rejax") else "baselines"
    line = [*_pinned(core), _peer_python(), "-m", f"benchmarks.peers.{module}"]
    job |= {"peer": name, "task": task, "seed": seed, "launched": time.time()}
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([*line, json.dumps(job)], cwd=SCRATCH.name, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{name} failed on {task}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def one_for_each_core(jobs):
    """The results of `job(core=...)` for each job, with every core running one at a time."""
    free = list(CORES)

    def run(job):
        core = free.pop()
        try:
            return job(core=core)
        finally:
            free.append(core)

    with concurrent.futures.ThreadPoolExecutor(len(CORES)) as pool:
        return list(pool.map(run, jobs))


def _pinned(core):
    return [] if core is None else ["taskset", "-c", str(core)]


@functools.cache
def _peer_python():
    home = Path(os.environ.get("STEEPEST_PEERS", ROOT / "benchmarks" / ".peers"))
    if not (home / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        requirements = ROOT / "benchmarks" / "peers" / "requirements.txt"
        subprocess.run([home / "bin" / "pip", "install", "-q", "-r", requirements], check=True)
        (home / "installed").touch()
    return str(home / "bin" / "python")
