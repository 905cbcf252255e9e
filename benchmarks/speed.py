"""Steps per second beside peers, and how near the simulator's own limit Steepest runs."""

import contextlib
import functools
import statistics
import time
import timeit
from pathlib import Path

import numpy as np

import steepest
from benchmarks import cma_functions, environments, launch
from benchmarks.tables import table, verdict
from steepest.core import seeds
from steepest.rollouts import open_rollouts
from steepest.tasks.resolve import resolve

SEEDS = launch.SEEDS[:3]
OWN = Path(environments.__file__)
# Stable-Baselines3's defaults, on 8 environments.
EQUAL_PPO = "slots=8 batch=2048 epochs=10 minibatch=64 critic_width=64 critic_epochs=10 critic_minibatch=64"
# (label, our task, method, settings, our steps, the peers' task, peers, their steps, goal)
RATES = [
    ("Hopper-v5", "Hopper-v5", "trpo", "", 60_000, "Hopper-v5", ["sb3-trpo"], 12_000, 6),
    ("HalfCheetah-v5", "HalfCheetah-v5", "trpo", "", 80_000, "HalfCheetah-v5", ["sb3-trpo"], 12_000, 6),
    ("LunarLander-v3", "LunarLander-v3", "trpo", "", 60_000, "LunarLander-v3", ["sb3-trpo"], 12_000, 3),
    ("Hopper-v5, wrapped", f"{OWN}:wrapped_hopper", "trpo", "", 40_000, "wrapped_hopper", ["sb3-trpo"], 12_000, 3),
    ("Hopper-v5", "Hopper-v5", "ars", "", 400_000, "Hopper-v5", ["sb3-ars"], 15_000, 8),
    ("HalfCheetah-v5", "HalfCheetah-v5", "ars", "", 400_000, "HalfCheetah-v5", ["sb3-ars"], 192_001, 8),
    ("Hopper-v5", "Hopper-v5", "ppo", EQUAL_PPO, 40_000, "Hopper-v5", ["sb3-ppo", "sbx-ppo"], 12_000, 3),
    ("HalfCheetah-v5", "HalfCheetah-v5", "ppo", EQUAL_PPO, 60_000, "HalfCheetah-v5", ["sb3-ppo", "sbx-ppo"], 12_000, 3),
    ("Two tanks, as a Plant", f"{OWN}:tank_plant", "trpo", "", 200_000, "tank", ["sb3-ppo", "sb3-trpo"], 12_000, 10),
]
EFFICIENCY = {"Swimmer-v5": 0.75, "Hopper-v5": 0.85, "HalfCheetah-v5": 0.75, "Walker2d-v5": 0.85, "Ant-v5": 0.85}


def measure_rates():
    rows, predict = [], []
    for label, task, method, settings, steps, peer_task, peers, peer_steps, goal in RATES:
        flags = ["--method", method, "--steps", steps, *(part for pair in settings.split() for part in ("--set", pair))]
        own = [launch.train(task, seed, *flags) for seed in SEEDS]
        theirs = {}
        for name in peers:
            jobs = [functools.partial(launch.peer, name, peer_task, s, steps=peer_steps, rate=True) for s in SEEDS[:2]]
            runs = launch.one_for_each_core(jobs)
            theirs[name] = statistics.median(run["rate"] for run in runs)
            predict += [run["predict"] for run in runs if (name, peer_task) == ("sb3-ppo", "Hopper-v5")]
        rate = statistics.median(run["rate"] for run in own)
        rows.append({"task": label, "method": method, "ours": rate, "theirs": theirs, "goal": goal})
    policy, observation = steepest.train("Hopper-v5", "trpo", steps=2048).policy, np.ones(11)
    ours = statistics.median(timeit.repeat(lambda: policy(observation), number=2000, repeat=5)) / 2000 * 1e6
    return {"rows": rows, "predict": [ours, statistics.median(predict)]}


def render_rates(results):
    rows = []
    for row in results["rows"]:
        peer, rate = max(row["theirs"].items(), key=lambda item: item[1])
        ratio = row["ours"] / rate
        goal = f"{row['goal']}x: {verdict(ratio >= row['goal'])}"
        rows.append(
            [row["task"], f"`{row['method']}`", f"{row['ours']:,.0f}", peer, f"{rate:,.0f}", f"{ratio:.1f}x", goal]
        )
    ours, theirs = results["predict"]
    return (
        table(["Task", "Method", "Steps/s", "Faster peer", "Its steps/s", "Ratio", "Goal"], rows)
        + f"\n\nA loaded 64x64 policy answers one observation in {ours:.1f} µs, and Stable-Baselines3's `predict` in "
        f"{theirs:.0f} µs: {theirs / ours:.1f}x (goal 5x: {verdict(theirs >= 5 * ours)})."
    )


@contextlib.contextmanager
def _physics_clock():
    """Collects the seconds of every call that steps MuJoCo: what it alone needs for those very states."""
    from mujoco.batch import Batch

    original, spent = Batch.step, []

    def timed(*arguments, **options):
        began = time.perf_counter()
        original(*arguments, **options)
        spent.append(time.perf_counter() - began)

    Batch.step = timed
    try:
        yield spent
    finally:
        Batch.step = original


def _collecting(task, policy):
    """(steps per second, MuJoCo's share of the time) while collecting as `auto` does."""
    slots, rng = 32, np.random.default_rng(0)
    noise = rng.standard_normal((600, slots, policy.actor.actions.outputs), np.float32)
    with open_rollouts(resolve(task), policy.actor, None, noise.size) as rollouts, _physics_clock() as spent:
        rollouts.start(policy.actor, seeds.draw(rng, slots), np.zeros(slots, int))
        began = time.perf_counter()
        rollouts.collect(policy.actor, policy.weights, noise, seeds.draw(rng, 600, slots))
        seconds = time.perf_counter() - began
    return 600 * slots / seconds, sum(spent) / seconds


def _search_share(task):
    marks = []
    with _physics_clock() as spent:
        steepest.train(task, "ars", steps=400_000, callback=lambda _: marks.append((time.perf_counter(), sum(spent))))
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def _users_cheetah():
    """HalfCheetah as a user would write it, with named joints and the default options."""
    import gymnasium

    return steepest.MujocoTask(
        gymnasium.make("HalfCheetah-v5").unwrapped.model,
        observe=lambda sim: np.column_stack([sim.qpos[:, 1:], sim.qvel]),
        reward=lambda sim, action: sim.joint("rootx").qvel[:, 0] - 0.1 * (action**2).sum(axis=1),
        dt=0.05,
    )


def measure_efficiency():
    # Memory comes first, because a child's peak starts from its parent's size.
    sizes = {steps: launch.train("Hopper-v5", SEEDS[0], "--steps", steps)["megabytes"] for steps in (60_000, 400_000)}
    results = {"tasks": {}, "megabytes": sizes}
    for task in EFFICIENCY:
        launch.train(task, 0, "--steps", 1024)  # Fills the compilation cache.
        run = launch.train(task, SEEDS[0], "--steps", 150_000)
        rate, share = _collecting(task, run["policy"])
        results["tasks"][task] = {"rate": rate, "share": share, "busy": run["busy"], "training": run["rate"]}
        if task == "HalfCheetah-v5":
            results["user"] = _collecting(_users_cheetah(), run["policy"])[0] / rate
    results["ars"] = {task: _search_share(task) for task in ("Hopper-v5", "HalfCheetah-v5")}
    return results


def render_efficiency(results):
    rows = [
        [
            task,
            f"{row['rate']:,.0f}",
            f"{row['share']:.0%}",
            f"{EFFICIENCY[task]:.0%}: {verdict(row['share'] >= EFFICIENCY[task])}",
            f"{row['training']:,.0f}",
            f"{row['busy']:.0%}",
            f"90%: {verdict(row['busy'] >= 0.9)}",
        ]
        for task, row in results["tasks"].items()
    ]
    header = ["Task", "Collecting, steps/s", "Of MuJoCo's own rate", "Goal", "`auto`, steps/s", "Cores busy", "Goal"]
    shares = " and ".join(f"{s:.0%} on {task} ({verdict(s >= 0.85)})" for task, s in results["ars"].items())
    memory = " and ".join(f"{size:.0f} MB over {int(steps):,} steps" for steps, size in results["megabytes"].items())
    return (
        f"{table(header, rows)}\n\n- Physics should be 85% of `ars`'s time after start-up. It is {shares}.\n"
        f"- HalfCheetah written as a user's `MujocoTask` collects at {results['user']:.2f}x the built-in one's rate.\n"
        f"- Peak memory on Hopper-v5 is {memory}."
    )


def measure_maximize():
    return cma_functions.measure(launch.SEEDS[:5])


def render_maximize(results):
    rows = []
    for row in results:
        counts, times = ([row[f"{who}_{what}"] for who in ("steepest", "pycma")] for what in ("evaluations", "seconds"))
        rows.append([
            f"{row['function']}, {row['size']}",
            f"{row['steepest_solved']} / {row['pycma_solved']} of {row['seeds']}",
            "{:,.0f} / {:,.0f}".format(*counts),
            "{:.2f} / {:.2f}".format(*times),
            verdict(counts[0] <= 1.2 * counts[1] and times[0] <= times[1]),
        ])  # fmt: skip
    return table(["Function, size", "Solved, ours / pycma", "Evaluations", "Seconds", "Within 1.2x, no slower"], rows)


def measure_compare():
    small = launch.command("compare", "lqr/double-integrator", "--seeds", 10, "--out", "all", cold=True)["seconds"]
    budget = ("--steps", 60_000)
    methods = ("--method", "trpo", "--method", "ars")
    together = launch.command("compare", "Hopper-v5", *methods, "--seeds", 3, *budget, "--out", "all")["seconds"]
    apart = [launch.train("Hopper-v5", s, "--method", m, *budget)["seconds"] for m in methods[1::2] for s in range(3)]
    return {"small": small, "together": together, "apart": sum(apart)}


def render_compare(results):
    ratio = results["together"] / results["apart"]
    return (
        f"- `steepest compare lqr/double-integrator --seeds 10` takes {results['small']:.1f} s with a cold cache "
        f"(goal 30 s: {verdict(results['small'] < 30)}).\n"
        f"- `trpo` against `ars` on Hopper-v5, 3 seeds of 60k steps, takes {results['together']:.1f} s: {ratio:.2f}x "
        f"the time of the same runs one after another (goal 1.1x: {verdict(ratio <= 1.1)})."
    )
