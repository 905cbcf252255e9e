"""Time and memory away from the headline: every method on every path, extreme sizes, and jobs ten times as large."""

import functools
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

import steepest
from benchmarks import launch, sizes
from benchmarks.tables import table, verdict
from steepest.methods.learner_settings import LearnerMethod
from steepest.methods.registry import METHODS

SEED = launch.SEEDS[0]
# Each path's task and workers.
PATHS = {
    "Linear": (sizes.linear, None),
    "Compiled": (sizes.plant, None),
    "MuJoCo": (sizes.puck, None),
    "One process": (sizes.env, 1),
    "Two workers": (sizes.env, 2),
}
# Each input's task, that task's arguments, the policy, and the steps of `ars` before and after resuming.
INPUTS = {
    "2 observations, microsecond steps": ("env", {}, None, 8000),
    "2,000 observations": ("env", {"size": 2000}, None, 8000),
    "10-step episodes": ("env", {"horizon": 10}, None, 8000),
    "10,000-step episodes": ("env", {"horizon": 10_000}, None, 80_000),
    "Episodes of 5 or 1,000 steps": ("env", {"horizon": 1000, "uneven": True}, None, 16_000),
    "10 ms steps": ("env", {"horizon": 5, "delay": 0.01}, None, 80),
    "512x512 policy": ("env", {}, "LARGE_POLICY", 1600),
    "100-state linear system": ("linear", {"size": 100}, None, 8000),
}
EPISODES = 10
OTHER_METHODS = ("auto", "trpo", "cma")


def _named(name):
    return f"{sizes.__file__}:{name}"


def _flags(env_args):
    return [part for name, value in env_args.items() for part in ("--env-arg", f"{name}={str(value).lower()}")]


def _seconds(function, *arguments, **options):
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began


def _command_seconds(*arguments):
    return launch.command(*arguments)["seconds"]


def _folder():
    return Path(tempfile.mkdtemp(dir=launch.SCRATCH.name))


def _rate(method, task, workers):
    """Training steps per second with no validation, once two iterations have compiled all there is."""
    learns = issubclass(METHODS[method], LearnerMethod)
    steps = 40_000 if isinstance(task, steepest.LinearSystem) or not learns else 10_240
    rows = steepest.train(task, method, steps=steps, seed=SEED, workers=workers, validate_every=0).history
    return (rows[-1]["steps"] - rows[1]["steps"]) / (rows[-1]["seconds"] - rows[1]["seconds"])


def _rates():
    tasks = {path: (make(), workers) for path, (make, workers) in PATHS.items()}
    return {
        method: {path: _rate(method, *tasks[path]) for path in PATHS if method != "nominal" or path == "Linear"}
        for method in METHODS
        if method != "auto"
    }


def _life_in_python(task, env_args, policy, steps):
    task, out, policy = getattr(sizes, task)(**env_args), _folder(), policy and getattr(sizes, policy)
    run = steepest.train(task, steepest.ARS(episodes=1), policy, steps, seed=SEED, out=out)
    return {
        "steps": run.steps,
        "scoring": run.evaluation_steps,
        "train": run.seconds,
        "resume": _seconds(steepest.resume, out, task, 2 * steps),
        "eval": _seconds(steepest.evaluate, out, task, EPISODES),
        "export": _seconds(steepest.export, out, out / "policy.c"),
        "load": _seconds(steepest.load, out),
    }


def _life_by_command(task, env_args, policy, steps):
    out, arguments = _folder(), _flags(env_args)
    choices = ["--method", "ars", "--set", "episodes=1", *(["--policy", _named(policy)] if policy else [])]
    run = launch.command("train", _named(task), *arguments, *choices, "--steps", steps, "--seed", SEED, "--out", out)
    again = ["--task", _named(task), *arguments]
    return {
        "megabytes": run["megabytes"],
        "train": run["seconds"],
        "resume": _command_seconds("resume", out, *again, "--steps", 2 * steps),
        "eval": _command_seconds("eval", out, *again, "--episodes", EPISODES),
        "export": _command_seconds("export", out, out / "policy.c"),
    }


def _other_methods(task, env_args, policy, _):
    """The budget, then seconds and megabytes of each method's whole command, with its programs already compiled."""
    steps = 2048 if "delay" in env_args else max(20_480, 32 * env_args.get("horizon", 0))
    line = ["train", _named(task), *_flags(env_args), *(["--policy", _named(policy)] if policy else []), "--json"]
    found = {"steps": steps}
    for method in OTHER_METHODS:
        if method != "cma" and "delay" not in env_args:
            launch.command(*line, "--method", method, "--steps", 10_000 if task == "linear" else 2048)
        run = launch.command(*line, "--method", method, "--steps", steps, "--seed", SEED)
        found[method] = {name: run[name] for name in ("seconds", "megabytes", "evaluation_steps")}
        shutil.rmtree(run["folder"])
    return found


def _studies(size):
    """Seconds of each job in Python and, where it has one, by its command."""
    task, named = sizes.linear(size), [_named("linear"), *_flags({"size": size}), "--steps", 10_000]
    entries = ["--method", "ars", "--method", "nominal", "--seeds", 2]
    return {
        f"`compare`, 2 methods and 2 seeds, {size} states": [
            _seconds(steepest.compare, task, ["ars", "nominal"], 2, 10_000),
            _command_seconds("compare", *named, *entries),
        ],
        f"`gradients`, {size} states": [
            _seconds(steepest.gradients, task, steps=10_000),
            _command_seconds("gradients", *named),
        ],
    }


def _other_jobs():
    jobs = _studies(2) | _studies(100)
    for size in (2, 2000):
        jobs[f"`maximize`, {size:,} variables"] = [_seconds(steepest.maximize, lambda x: -x @ x, np.ones(size))]
    for label, make in (("NumPy", sizes.controller), ("`jax.numpy`", sizes.jax_controller)):
        jobs[f"`cma` on a {label} controller"] = [_seconds(steepest.train, sizes.env(), "cma", make(), 10_000)]
    return jobs


def _growth():
    """Seconds and megabytes of a command, and of one ten times as large."""
    train = ["train", _named("linear"), "--seed", SEED]
    jobs = {
        "Steps": lambda n: [*train, "--method", "ars", "--steps", 300_000 * n],
        "Population": lambda n: [*train, "--method", "es", "--set", f"population={200 * n}", "--steps", 400_000 * n],
        "Seeds": lambda n: ["compare", _named("linear"), "--method", "ars", "--seeds", 3 * n, "--steps", 30_000],
    }
    runs = {name: [launch.command(*job(n)) for n in (1, 10)] for name, job in jobs.items()}
    return {name: {key: [run[key] for run in pair] for key in ("seconds", "megabytes")} for name, pair in runs.items()}


def measure_scaling():
    # A child's peak memory starts from its parent's, so commands go first, before this process loads JAX.
    growth, by_command = _growth(), {label: _life_by_command(*job) for label, job in INPUTS.items()}
    methods = {label: _other_methods(*job) for label, job in INPUTS.items()}
    inputs = {label: [_life_in_python(*job), by_command[label]] for label, job in INPUTS.items()}
    return {"growth": growth, "inputs": inputs, "methods": methods, "jobs": _other_jobs(), "rates": _rates()}


def _joined(form, separator, values):
    return separator.join(format(value, form) for value in values)


def render_scaling(results):
    times = functools.partial(_joined, ".2f", " / ")
    rates = [
        [f"`{method}`", *(f"{row[path] / 1000:,.0f}" if path in row else "" for path in PATHS)]
        for method, row in results["rates"].items()
    ]
    jobs = ("train", "resume", "eval", "export")
    inputs = [
        [
            label,
            f"{python['steps']:,} + {python['scoring']:,}",
            *(times([python[job], command[job]]) for job in jobs),
            f"{python['load']:.3f}",
            f"{command['megabytes']:.0f}",
        ]
        for label, (python, command) in results["inputs"].items()
    ]
    methods = [
        [label, f"{row['steps']:,}", *("{seconds:.1f} s, {megabytes:.0f} MB".format(**row[m]) for m in OTHER_METHODS)]
        for label, row in results["methods"].items()
    ]
    growth = [
        [
            name,
            _joined(".1f", " → ", row["seconds"]),
            _joined(".0f", " → ", row["megabytes"]),
            verdict(all(large <= 10 * small for small, large in row.values())),
        ]
        for name, row in results["growth"].items()
    ]
    return "\n\n".join([
        "Thousands of training steps per second on a task with two observations, without start-up or validation:",
        table(["Method", *PATHS], rates),
        f"Seconds in Python / by the command, for an `ars` run that is resumed to twice its steps, scored on "
        f"{EPISODES} episodes and exported to C:",
        table(["Input", "Training + scoring steps", *(f"`{job}`" for job in jobs), "`load`", "Peak MB"], inputs),
        "Whole `train` commands of other methods on those inputs, with the largest process's peak memory:",
        table(["Input", "Steps", *(f"`{method}`" for method in OTHER_METHODS)], methods),
        "Other jobs, each with a budget of 10,000 steps or evaluations:",
        table(["Job", "Seconds, Python / command"], [[job, times(pair)] for job, pair in results["jobs"].items()]),
        "A command, and the same with ten times as much to do:",
        table(["Ten times the", "Seconds", "Peak MB", "Within 10x"], growth),
    ])  # fmt: skip
