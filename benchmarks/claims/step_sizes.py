"""How much the step size matters, and the method that adapts its own."""

import numpy as np
from matplotlib.patches import Ellipse

import steepest
from benchmarks.claims import tools
from benchmarks.claims.page import Finding, Section, band, number, panels, percent
from steepest import ARS, CMA, ES, FD, GA, NPG, PPO, REINFORCE, TRPO, Uniform

_LEARNER = {"episodes": 10, **tools.WHOLE_EPISODES}
# Each method, the setting that sizes its steps, and the middle of the values tried.
SWEEPS = {
    "reinforce, SGD": (REINFORCE(optimizer="sgd", **_LEARNER), "step_size", 0.03),
    "reinforce, Adam": (REINFORCE(**_LEARNER), "step_size", 0.03),
    "ppo": (PPO(**_LEARNER), "step_size", 0.03),
    "npg": (NPG(**_LEARNER), "max_kl", 0.03),
    "trpo": (TRPO(**_LEARNER), "max_kl", 0.03),
    "es": (ES(episodes=1), "step_size", 1.0),
    "ars": (ARS(episodes=1), "step_size", 1.0),
    "fd": (FD(episodes=1), "step_size", 1.0),
    "cma": (CMA(episodes=1), "sigma", 0.3),
    "ga": (GA(episodes=1), "sigma", 0.3),
    "uniform": (Uniform(episodes=1), "sigma", 0.3),
}
_GOOD = 0.1  # Excess cost.
_FLOOR, _CEILING = 1e-5, 1e4


def step_size(quick: bool) -> Section:
    task, seeds, budget = tools.system("double-integrator"), tools.seeds(5, quick), 500 if quick else 8000
    factors = np.array([1.0] if quick else [0.01, 0.1, 1, 10, 100])
    sweeps = {name: SWEEPS[name] for name in ("reinforce, SGD", "ars", "cma")} if quick else SWEEPS
    figure, axes = panels(4, -(-len(sweeps) // 4), width=2.6, height=2.1, sharey=True)
    table, widths = [["Method", "Setting", "Best value", "Its excess cost", f"Values within {percent(_GOOD)}"]], {}
    for each, (name, (method, setting, middle)) in zip(axes, sweeps.items(), strict=False):
        values = middle * factors
        courses = [[tools.train(task, method.replace({setting: v}), budget, seed) for v in values] for seed in seeds]
        excess = np.array([[tools.excess(task, course.gain_at(budget)) for course in row] for row in courses])
        band(each, values, excess.clip(_FLOOR, _CEILING))
        each.axhline(_GOOD, color="0.6", linewidth=0.8, linestyle="--")
        each.set(xscale="log", yscale="log", xlabel=setting, title=name, ylim=(_FLOOR / 2, _CEILING * 2))
        median = np.median(excess, axis=0)
        widths[name] = int((median < _GOOD).sum())
        good = ", ".join(f"{value:g}" for value in values[median < _GOOD]) or "none"
        table.append([name, f"`{setting}`", f"{values[median.argmin()]:g}", percent(median.min()), good])
    for each in axes[::4]:
        each.set(ylabel="excess cost")
    for each in axes[len(sweeps) :]:
        each.remove()
    everywhere = [name for name, width in widths.items() if width == len(factors)]
    return Section(
        "How each result depends on the step size",
        f"Each method gets {budget:,} steps of the double integrator from K = 0, with {len(seeds)} seeds. The learners "
        "use 10 episodes an update and a per-step baseline; the searches use one episode for each candidate. We plot "
        "the final policy's exact episode cost above the best static gain's, as a fraction, held between "
        f"{number(_FLOOR)} and {number(_CEILING)}.",
        figure,
        [
            Finding(
                "A method's result depends on its step size.",
                len(everywhere) < len(widths) / 2,
                f"Of {len(widths)} methods, {len(everywhere)} came within {percent(_GOOD)} of the best cost at every "
                "value" + (f": {', '.join(everywhere)}." if everywhere else "."),
            ),
        ],
        table,
    )


def cma(quick: bool) -> Section:
    task, seeds, population, sigma = tools.system("double-integrator"), tools.seeds(20, quick), 20, 0.25
    start = np.array([0.0, 0.5])
    figure, axes = panels(3, 2, width=3.2, height=2.7, sharex=True, sharey=True)
    ends = []
    for seed in seeds:
        search = steepest.search(start, sigma, CMA(population=population), seed)
        for generation, each in enumerate(axes, 1):
            points = search.ask()
            if seed == seeds[0]:
                variances, directions = np.linalg.eigh(search.state.covariance * (sigma * search.state.sigma) ** 2)
                angle = np.degrees(np.arctan2(directions[1, 0], directions[0, 0]))
                tools.draw_costs(each, task, (-0.7, 1.3), (-0.2, 2.0))
                each.add_patch(
                    Ellipse(search.x, *4 * np.sqrt(variances), angle=angle, fill=False, color="C1", zorder=4)
                )
                each.plot(*points.T, "C0.")
                each.set(title=f"generation {generation}")
            search.tell([-tools.episode_cost(task, point[None]) for point in points])
        ends.append(tools.excess(task, search.x[None]))
    figure.supxlabel("gain on position")
    figure.supylabel("gain on velocity")
    return Section(
        "CMA-ES over six generations",
        f"CMA-ES searches the double integrator's exact cost with {population} candidates a generation. Ellipses are "
        "two standard deviations of the first seed's distribution, and the star is the best gain.",
        figure,
        [
            Finding(
                "The distribution moves to the optimum within a few generations.",
                np.median(ends) < _GOOD,
                f"The mean starts at {percent(tools.excess(task, start[None]))} excess cost. After six generations the "
                f"median of {len(seeds)} seeds is at {percent(np.median(ends))}, and the worst at "
                f"{percent(max(ends))}.",
            )
        ],
    )
