"""How often, and how well, the defaults learn. Nothing here is timed, so runs share the cores."""

import functools
import shutil
import statistics
import tempfile
from pathlib import Path

import steepest
from benchmarks import environments, launch
from benchmarks.environments import THRESHOLDS
from benchmarks.tables import each, table, verdict

PUBLISHED = {
    "Swimmer-v5": 355,
    "Hopper-v5": 3372,
    "HalfCheetah-v5": 5784,
    "Walker2d-v5": 4502,
    "Ant-v5": 3554,
    "Humanoid-v5": 1726,
}
CHANGES = ("unchanged", "rewards*1000", "rewards*0.001", "observations", "actions")
# Never used in tuning. The targets are the thresholds that Gymnasium registers.
UNSEEN = {"InvertedPendulum-v5": 950, "InvertedDoublePendulum-v5": 9100, "LunarLanderContinuous-v3": 200}


def _run(task, seed, *flags, scored_on=None, core):
    result = launch.train(task, seed, "--workers", 1, *flags, core=core)
    real = launch.real_return(result["policy"], scored_on) if scored_on else result["return"]
    return {"return": real} | {name: result[name] for name in ("steps", "stopped", "chosen")}


def _runs(task, seeds, *flags, **options):
    return launch.one_for_each_core([functools.partial(_run, task, seed, *flags, **options) for seed in seeds])


def _steps_to(threshold, runs):
    return [run["steps"] / 1000 if run["stopped"] == "target" and run["return"] >= threshold else None for run in runs]


def _reached(steps):
    return sum(value is not None for value in steps)


def measure_reliability(tasks=tuple(THRESHOLDS)):
    cases = [("Ant-v5", seed, "2e6") for seed in launch.LEARNING_SEEDS[:5] if "Ant-v5" in tasks]  # The longest first.
    cases += [(task, seed, "1e6") for task in tasks if task != "Ant-v5" for seed in launch.LEARNING_SEEDS]
    jobs = [
        functools.partial(_run, task, seed, "--target", THRESHOLDS[task], "--steps", budget, scored_on=task)
        for task, seed, budget in cases
    ]
    runs = list(zip(cases, launch.one_for_each_core(jobs), strict=True))
    return {task: [run for case, run in runs if case[0] == task] for task in tasks}


def render_reliability(results):
    steps = {task: _steps_to(THRESHOLDS[task], runs) for task, runs in results.items()}
    rows = [
        [
            task,
            THRESHOLDS[task],
            f"{_reached(own)} of {len(own)}",
            each(own, ".0f"),
            ", ".join(sorted({run["chosen"] for run in results[task]})),
        ]
        for task, own in steps.items()
    ]
    counts = [_reached(own) for task, own in steps.items() if task != "Ant-v5"]
    met = sum(counts) >= 90 and min(counts) >= 7 and _reached(steps["Ant-v5"]) >= 4
    return (
        table(["Task", "Threshold", "Reached", "Thousands of steps, each seed", "Delivered by"], rows)
        + f"\n\nLeaving out Ant, {sum(counts)} of {10 * len(counts)} runs reached the threshold. The goal is 90, "
        f"at least 7 on each task, and 4 on Ant: {verdict(met)}."
    )


def _half_and_whole(task, seed, *, core):
    """Returns at 500k steps and at 1M. Nothing in `auto`'s training depends on the budget, so one run gives both."""
    out, returns = Path(tempfile.mkdtemp(dir=launch.SCRATCH.name)) / "run", []
    for start in (("train", task, "--seed", seed, "--out", out, "--steps", "5e5"), ("resume", out, "--steps", "1e6")):
        launch.command(*start, core=core)
        returns.append(launch.real_return(steepest.load(out), task))
    shutil.rmtree(out)
    return returns


def measure_quality(tasks=tuple(PUBLISHED)):
    seeds = {task: launch.LEARNING_SEEDS[: 3 if task in ("Ant-v5", "Humanoid-v5") else 5] for task in tasks}
    cases = [(task, seed) for task in reversed(tasks) for seed in seeds[task]]  # The longest go first.
    returns = launch.one_for_each_core([functools.partial(_half_and_whole, *case) for case in cases])
    return {task: [pair for case, pair in zip(cases, returns, strict=True) if case[0] == task] for task in tasks}


def render_quality(results):
    rows = []
    for task, pairs in results.items():
        rows.append([task, PUBLISHED[task]])
        for returns in reversed(list(zip(*pairs, strict=True))):
            mean = statistics.mean(returns)
            rows[-1] += [each(returns, ".0f"), f"{mean:.0f}: {verdict(mean >= PUBLISHED[task])}"]
    return table(["Task", "Goal", "At 1M steps, each seed", "Mean", "At 500k", "Mean"], rows)


def measure_generality():
    maker, results = f"{Path(environments.__file__)}:rescaled", {}
    for task in ("Pendulum-v1", "Hopper-v5"):
        for change in CHANGES:
            target = THRESHOLDS[task] * environments.reward_factor(change)
            flags = ("--env-arg", f"task={task}", "--env-arg", f"change={change}", "--target", target, "--steps", "1e6")
            results[f"{task}, {change}"] = _steps_to(target, _runs(maker, launch.LEARNING_SEEDS[:3], *flags))
    for task, target in UNSEEN.items():
        results[f"{task} to {target}"] = _steps_to(
            target, _runs(task, launch.LEARNING_SEEDS[:3], "--target", target, "--steps", "1e6")
        )
    return results


def render_generality(results):
    return table(
        ["Task, change", "Thousands of steps to the threshold"], [[k, each(v, ".0f")] for k, v in results.items()]
    )


def measure_rivals():
    flags = ("--method", "ars", "--target", 325, "--steps", "5e5")
    results = {
        "ars": _steps_to(325, _runs("Swimmer-v5", launch.LEARNING_SEEDS, *flags, scored_on="Swimmer-v5")),
        "ppo": {},
    }
    for task in ("Hopper-v5", "HalfCheetah-v5"):
        seeds = launch.LEARNING_SEEDS[:2]
        own = _runs(task, seeds, "--method", "ppo", "--steps", "1e6", scored_on=task)
        jobs = [functools.partial(launch.peer, "sb3-ppo", task, seed, steps=10**6, score=True) for seed in seeds]
        results["ppo"][task] = [[run["return"] for run in runs] for runs in (own, launch.one_for_each_core(jobs))]
    return results


def render_rivals(results):
    rows = []
    for task, sides in results["ppo"].items():
        own, theirs = map(statistics.mean, sides)
        rows.append(
            [task, *(f"{each(v, '.0f')} (mean {statistics.mean(v):.0f})" for v in sides), verdict(own >= theirs)]
        )
    reached = _reached(results["ars"])
    return (
        f"`ars` took Swimmer-v5 to 325 within 500k steps on {reached} of 10 seeds (goal 8: {verdict(reached >= 8)}), "
        f"in these thousands of steps: {each(results['ars'], '.0f')}.\n\n"
        + table(["Return at 1M steps", "`ppo`", "Stable-Baselines3 PPO, normalised", "No worse"], rows)
    )
