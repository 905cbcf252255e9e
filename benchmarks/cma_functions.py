"""`maximize(method="cma")` beside pycma: evaluations and seconds to bring three functions below 1e-8.

Both start at the origin with sigma 0.5. A run that ends in Rosenbrock's local minimum is a miss, and medians
are over the runs that succeeded.
"""

import json
import statistics
import time
import warnings

import numpy as np
import threadpoolctl

import steepest

TOLERANCE = 1e-8
SIGMA = 0.5
SIZES = (10, 40)


def sphere(size):
    return lambda x: float((x - 1) @ (x - 1))


def ellipsoid(size):
    scales = np.logspace(0, 6, size)
    return lambda x: float(scales @ (x - 1) ** 2)


def rosenbrock(size):
    return lambda x: float((100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum())


def with_steepest(cost, size, budget, seed):
    best = steepest.maximize(lambda x: -cost(x), np.zeros(size), SIGMA, "cma", budget, seed, target=-TOLERANCE)
    return best.evaluations, best.stopped == "target"


def with_pycma(cost, size, budget, seed):
    import cma

    # pycma reads seed 0 as "seed from the clock".
    options = {"seed": seed + 1, "ftarget": TOLERANCE, "maxfevals": budget, "verbose": -9}
    strategy = cma.CMAEvolutionStrategy(np.zeros(size), SIGMA, options)
    while not strategy.stop():
        points = strategy.ask()
        strategy.tell(points, [cost(point) for point in points])
    return strategy.countevals, strategy.best.f <= TOLERANCE


def summarise(name, solve, cost, size, seeds):
    solve(cost, size, 100, 0)  # Imports are not timed.
    solved = []
    for seed in seeds:
        began = time.perf_counter()
        evaluations, succeeded = solve(cost, size, 100 * size**2 + 5000, seed)
        if succeeded:
            solved.append((evaluations, time.perf_counter() - began))
    evaluations, seconds = map(statistics.median, zip(*solved, strict=True)) if solved else (None, None)
    return {f"{name}_solved": len(solved), f"{name}_evaluations": evaluations, f"{name}_seconds": seconds}


def measure(seeds) -> list[dict]:
    """A row for each function and size. `seeds` is the seeds, or how many."""
    seeds = range(seeds) if isinstance(seeds, int) else list(seeds)
    rows = []
    with threadpoolctl.threadpool_limits(1, "blas"), warnings.catch_warnings(action="ignore"):
        for function in (sphere, ellipsoid, rosenbrock):
            for size in SIZES:
                row = {"function": function.__name__, "size": size, "seeds": len(seeds)}
                for name, solve in (("steepest", with_steepest), ("pycma", with_pycma)):
                    row |= summarise(name, solve, function(size), size, seeds)
                rows.append(row)
    return rows


if __name__ == "__main__":
    print(json.dumps(measure(range(10, 15)), indent=1))
