"""Recht's two comparisons on linear systems, beside the values read off his plots."""

import numpy as np
from scipy.stats import mannwhitneyu

from benchmarks.claims import tools
from benchmarks.claims.page import Finding, Section, band, panels, percent
from steepest import ARS, REINFORCE, LinearSystem, Nominal
from steepest.core.trees import Array
from steepest.tasks import lqr

NOMINAL, SEARCH, GRADIENT = "nominal control", "random search", "policy gradient"
DEFAULTS = {f"{SEARCH}, defaults": ARS(), f"{GRADIENT}, defaults": REINFORCE()}
_STYLES = [
    {"color": f"C{i}", "linestyle": line, "marker": ""} for i, line in zip((0, 1, 2, 1, 2), "---::", strict=True)
]
_CAVEAT = (
    "Recht's values are read off his plots, and our methods' settings are our own, so a factor of two counts as "
    "agreement. The small-batch settings were picked from a few tried on other seeds; Steepest's defaults use larger "
    "batches, to suit noisier tasks. Bands hold the middle half of the seeds."
)


def double_integrator(quick: bool) -> Section:
    task, seeds, goal = tools.system("double-integrator"), tools.seeds(10, quick), 1.7
    rollouts = np.unique(np.geomspace(1, 100 if quick else 3000, 120).astype(int))
    methods = {
        NOMINAL: Nominal(episodes=1),
        SEARCH: ARS(directions=2, top=2, episodes=1, sigma=0.1, step_size=0.5),
        GRADIENT: REINFORCE(episodes=10, step_size=0.1, initial_std=0.5, **tools.WHOLE_EPISODES),
    } | ({} if quick else DEFAULTS)
    figure, (axes,) = panels(width=8.5, height=3.8)
    table, needed = [["Method", "Settings", "Median cost", f"Rollouts until it is {goal}", "Recht"]], {}
    his = {NOMINAL: 1, SEARCH: 200, GRADIENT: 1000}
    for (name, method), style in zip(methods.items(), _STYLES, strict=False):
        most = 10 if name == NOMINAL else rollouts[-1]
        courses = [tools.train(task, method, most * task.horizon, seed) for seed in seeds]
        shown = rollouts[rollouts <= most]
        costs = [[tools.episode_cost(task, course.gain_at(n * task.horizon)) for n in shown] for course in courses]
        band(axes, shown, costs, name, 0.5, **style)
        median = np.median(costs, axis=0)
        needed[name] = min(shown[median <= goal], default=np.inf)
        last, theirs = f"{median[-1]:.3f} after {most:,}", _count(his[name]) if name in his else ""
        table.append([name, tools.settings_of(method), last, _count(needed[name]), theirs])
    axes.plot([his[SEARCH]], [goal], "C1*", [his[GRADIENT]], [goal], "C2*", markersize=12, markeredgecolor="k")
    axes.axhline(goal, color="0.6", linewidth=0.8)
    axes.set(xscale="log", xlabel="rollouts; stars are Recht's", ylabel="episode cost", ylim=(1.5, 4))
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    many = tools.seeds(200, quick)
    once = np.median([tools.excess(task, tools.train(task, methods[NOMINAL], 10, seed).gain_at(10)) for seed in many])
    findings = [
        Finding(
            "Nominal control is within about 1e-4 of the optimum after one rollout.",
            once < 2e-4,
            f"Its median excess cost over {len(many)} seeds is {once:.1e}.",
        ),
        *(
            Finding(
                f"{name.capitalize()} needs about {his[name]:,} rollouts.",
                0.5 <= needed[name] / his[name] <= 2,
                f"With small batches ours needs {needed[name]:,.0f}.",
            )
            for name in (SEARCH, GRADIENT)
        ),
        Finding(
            "Random search needs several times fewer rollouts than policy gradient.",
            needed[GRADIENT] > 2 * needed[SEARCH],
            f"With a per-step baseline and a tuned step size, policy gradient needs {needed[GRADIENT]:,.0f} to random "
            f"search's {needed[SEARCH]:,.0f}.",
        ),
    ]
    best = tools.episode_cost(task, task.best_static_gain)
    text = (
        f"Episodes last {task.horizon} steps, and the best static gain costs {best:.3f}. We follow the exact episode "
        f"cost of the gain that each method would deliver, over {len(seeds)} seeds. Policy gradient uses Adam. "
        f"{_CAVEAT}"
    )
    return Section("Recht's double integrator", text, figure, findings, table)


def _count(rollouts: float) -> str:
    return f"{rollouts:,.0f}" if np.isfinite(rollouts) else "not reached"


def laplacian(quick: bool) -> Section:
    task, seeds, mark = tools.system("laplacian"), tools.seeds(20, quick), 5000
    samples = np.array([1000, mark] if quick else [500, 1000, 2000, 3000, mark, 7000, 10_000, 14_000, 20_000])
    wide = {"initial_std": 12.0, "learn_std": False, "schedule": "constant", **tools.WHOLE_EPISODES}
    methods = {
        NOMINAL: Nominal(episodes=5),
        SEARCH: ARS(directions=2, top=2, episodes=1, sigma=0.4, step_size=1.0),
        GRADIENT: REINFORCE(episodes=5, step_size=0.3, **wide),
    } | ({} if quick else DEFAULTS)
    figure, (left, right) = panels(2)
    his = {NOMINAL: "1%, always stable", SEARCH: "7%, always stable", GRADIENT: "stable in about half"}
    table, marked, excess, stable = [["Method", "Settings", "Median excess", "Stable", "Recht"]], {}, {}, {}
    for (name, method), style in zip(methods.items(), _STYLES, strict=False):
        courses = (tools.train(task, method, samples[-1], seed) for seed in seeds)
        costs = np.array([[_long_run_excess(task, course.gain_at(n)) for n in samples] for course in courses])
        band(left, samples, np.minimum(costs, 1e9), name, 0.5, **style)
        right.plot(samples, np.isfinite(costs).mean(0), label=name, **style)
        marked[name] = then = costs[:, samples == mark][:, 0]
        excess[name], stable[name] = np.median(then), np.isfinite(then).mean()
        table.append([name, tools.settings_of(method), _shown(excess[name]), f"{stable[name]:.0%}", his.get(name, "")])
    stars = {"markersize": 12, "markeredgecolor": "k"}
    left.plot([mark], [0.01], "C0*", [mark], [0.07], "C1*", **stars)
    right.plot([mark], [1], "C1*", [mark], [0.5], "C2*", **stars)
    left.set(xscale="log", yscale="log", xlabel="samples; stars are Recht's", ylabel="excess long-run cost")
    left.set_ylim(top=100)
    right.set(xscale="log", xlabel="samples", ylabel="share of seeds that are stable")
    figure.legend(*right.get_legend_handles_labels(), frameon=False, loc="outside lower center", ncols=5, fontsize=9)
    found = {
        name: f"Ours is stable in {stable[name]:.0%} of seeds, with a median excess of {_shown(excess[name])}."
        for name in his
    }
    pairs = ((NOMINAL, SEARCH), (SEARCH, GRADIENT))
    chances = [mannwhitneyu(marked[better], marked[worse], alternative="less").pvalue for better, worse in pairs]
    findings = [
        Finding(
            "Nominal control has 1% excess cost and is always stable.",
            stable[NOMINAL] == 1 and 0.005 <= excess[NOMINAL] <= 0.02,
            found[NOMINAL],
        ),
        Finding(
            "Random search has 7% excess cost and is always stable.",
            stable[SEARCH] == 1 and 0.035 <= excess[SEARCH] <= 0.14,
            found[SEARCH],
        ),
        Finding(
            "Policy gradient is stable in about half of the trials.", 0.25 <= stable[GRADIENT] <= 0.75, found[GRADIENT]
        ),
        Finding(
            "Nominal control beats random search, which beats policy gradient.",
            max(chances) < 0.05,
            f"One-sided rank tests over the seeds give p = {chances[0]:.2g} for the first and p = {chances[1]:.2g} for "
            "the second; we ask for 0.05.",
        ),
    ]
    text = (
        "The system is slightly unstable and its inputs are dear. The measure is long-run cost above the Riccati "
        f"gain's, which is infinite for an unstable gain. The table is after {mark:,} samples, or "
        f"{mark // task.horizon} of our {task.horizon}-step episodes, over {len(seeds)} seeds. A method that has not "
        f"yet finished a batch still holds K = 0, which is unstable. {_CAVEAT}"
    )
    return Section("Recht's Laplacian", text, figure, findings, table)


def _long_run_excess(task: LinearSystem, gain: Array) -> float:
    return lqr.long_run_cost(task.problem, gain) / lqr.long_run_cost(task.problem, task.K) - 1


def _shown(excess: float) -> str:
    return percent(excess) if np.isfinite(excess) else "infinity"
