"""Seconds from launching a process to holding a policy that reaches the threshold."""

import functools
import math
import tempfile

from benchmarks import launch
from benchmarks.environments import THRESHOLDS
from benchmarks.tables import each, median, table, verdict

SEEDS = launch.LEARNING_SEEDS[:5]
MUJOCO = ("Hopper-v5", "HalfCheetah-v5", "Walker2d-v5", "Swimmer-v5")
# Each peer's label, and the ratio to reach against it.
PEERS = {
    "sb3-trpo": ("sb3-contrib TRPO", 10),
    "sbx-ppo": ("SBX PPO", 10),
    "sbx-ppo-envpool": ("SBX PPO on EnvPool, both cores", 4),
    "sb3-trpo-envpool": ("sb3-contrib TRPO on EnvPool, both cores", 4),
}
CLASSIC = {"Pendulum-v1": 10, "CartPole-v1": 4}


def ours(task, seed, **options):
    run = launch.train(task, seed, "--target", THRESHOLDS[task], "--steps", "1e6", **options)
    real = launch.real_return(run["policy"], task)
    seconds = run["seconds"] if run["stopped"] == "target" and real >= THRESHOLDS[task] else None
    return {"seconds": seconds, "real": real} | {name: run[name] for name in ("steps", "curve", "chosen", "busy")}


def peer_runs(names, task, caps, pinned=True, **job):
    """Each peer on each seed, until most seeds have missed: the median is then known to be a miss."""
    runs = {name: [] for name in names}
    for seed in SEEDS:
        open_names = [name for name in names if 2 * sum(run["seconds"] is None for run in runs[name]) <= len(SEEDS)]
        jobs = [
            functools.partial(launch.peer, name, task, seed, threshold=THRESHOLDS[task], cap=caps[name], **job)
            for name in open_names
        ]
        results = launch.one_for_each_core(jobs) if pinned else [run() for run in jobs]
        for name, result in zip(open_names, results, strict=True):
            runs[name].append(result | {"cap": caps[name]})
    return runs


def measure_mujoco(tasks=MUJOCO):
    results = {}
    for task in tasks:
        launch.train(task, 0, "--steps", 2048)  # Fills the compilation cache.
        own = [ours(task, seed) for seed in SEEDS]
        caps = {name: 1.2 * ratio * _our_time(own) for name, (_, ratio) in PEERS.items()}
        results[task] = {"steepest": own, "cold": [ours(task, SEEDS[0], cold=True)]}
        results[task] |= peer_runs(["sb3-trpo", "sbx-ppo"], task, caps, every=25_000)
        results[task] |= peer_runs(["sbx-ppo-envpool", "sb3-trpo-envpool"], task, caps, pinned=False, every=25_000)
    return results


def measure_classic():
    results = {}
    for task in CLASSIC:
        cold = [ours(task, seed, cold=True) for seed in SEEDS]
        ours(task, 0)
        results[task] = {"steepest": [ours(task, seed) for seed in SEEDS], "cold": cold}
        results[task] |= peer_runs(
            ["sb3-trpo", "sb3-ppo"], task, dict.fromkeys(["sb3-trpo", "sb3-ppo"], 30), every=2000
        )
        # Rejax's programs hold no seed, so the first run fills the cache for the rest.
        with tempfile.TemporaryDirectory() as cache:
            job = {"threshold": THRESHOLDS[task], "cap": 30, "every": 2000, "cache": cache}
            results[task]["rejax-cold"] = [launch.peer("rejax-ppo", task, SEEDS[0], **job) | {"cap": 30}]
            results[task] |= peer_runs(["rejax-ppo"], task, {"rejax-ppo": 30}, pinned=False, every=2000, cache=cache)
    return results


def render_mujoco(results):
    rows = []
    for task, runs in results.items():
        rows.append([task, "**Steepest**", *_times(runs["steepest"]), "", ""])
        rows.append(["", "Steepest, first seed with a cold cache", *_times(runs["cold"]), "", ""])
        rows += [["", label, *_against(runs[name], runs["steepest"], ratio)] for name, (label, ratio) in PEERS.items()]
    return table(["Task", "Trainer", "Seconds, each seed", "Median", "Ratio", "Goal"], rows)


def render_classic(results):
    rows = []
    for task, runs in results.items():
        best = min(("sb3-trpo", "sb3-ppo"), key=lambda name: median(run["seconds"] for run in runs[name]))
        label = {"sb3-trpo": "sb3-contrib TRPO", "sb3-ppo": "Stable-Baselines3 PPO"}[best]
        for cache, own, rejax, share in (("warm", "steepest", "rejax-ppo", 1), ("cold", "cold", "rejax-cold", 0.5)):
            rows.append([f"{task}, {cache}", "**Steepest**", *_times(runs[own]), "", ""])
            rows.append(["", label, *_against(runs[best], runs[own], share * CLASSIC[task])])
            rows.append(["", f"Rejax PPO, {cache}", *_against(runs[rejax], runs[own], share * 2)])
    return table(["Task, cache", "Trainer", "Seconds, each seed", "Median", "Ratio", "Goal"], rows)


def _our_time(runs):
    seconds = median(run["seconds"] for run in runs)
    return seconds if math.isfinite(seconds) else 60.0


def _times(runs):
    seconds = [run["seconds"] for run in runs]
    return each(seconds), f"{median(seconds):.1f}" if math.isfinite(median(seconds)) else "miss"


def _against(runs, own, goal):
    theirs, mine = median(run["seconds"] for run in runs), median(run["seconds"] for run in own)
    ratio = min(theirs, max(runs[0]["cap"], theirs if math.isfinite(theirs) else 0)) / mine
    shown = f"{ratio:.1f}x" if math.isfinite(theirs) else f"over {ratio:.3g}x"
    return *_times(runs), shown, f"{goal:g}x: {verdict(ratio >= goal)}"


def plot(results, path):
    import matplotlib.pyplot as plt

    labels = {"steepest": "Steepest"} | {name: label for name, (label, _) in PEERS.items()}
    figure, axes = plt.subplots(1, len(results), figsize=(11, 3), layout="constrained", squeeze=False)
    axes = axes[0]
    for axis, (task, runs) in zip(axes, results.items(), strict=True):
        for colour, (name, label) in enumerate(labels.items()):
            for index, run in enumerate(runs[name]):
                seconds, _, returns = zip(*run["curve"], strict=True) if run["curve"] else ((), (), ())
                axis.plot(seconds, returns, f"C{colour}", linewidth=1.1, alpha=0.85, label=None if index else label)
        axis.axhline(THRESHOLDS[task], color="0.4", linestyle=":", linewidth=1)
        axis.set(title=task, xlabel="seconds", xlim=0)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("return")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)
