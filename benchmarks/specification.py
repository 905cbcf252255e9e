"""Tuning to a specification, against SciPy's differential evolution under the same constraints.

    python -m benchmarks.specification [wood-berry | two-mass-spring] [--seeds 10] [--first-seed 0] [--timed-only]

Each run has a fresh process, so its seconds include compiling. Differential evolution has SciPy's defaults, without
the polish, and is told the corners of the uncertain parameters. Steepest has to find them.
"""

import argparse
import concurrent.futures
import itertools
import multiprocessing
import time
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, optimize, signal

import steepest
from steepest import measures
from steepest.evaluation.requirements import specify
from steepest.planning.plan import plan
from steepest.planning.recipe import Recipe
from steepest.rollouts import open_rollouts
from steepest.tasks.base import CORNER_DRAWS
from steepest.tasks.policies import as_policy
from steepest.training.examiner import Examiner

FRESH, FRESH_SEED = 1000, 12345


class Problem(NamedTuple):
    task: steepest.Plant
    start: steepest.Controller
    wanted: dict[str, Any]
    corners: list[dict[str, Any]]
    bounds: list[tuple[float, float]]


def wood_berry() -> Problem:
    """Two PI loops on the Wood-Berry column, in minutes. Either set point steps, and each valve's gain is ±10%."""
    dt, limit, gains = 0.25, 0.3, np.array([[12.8, -18.9], [6.6, -19.4]])
    decay, delays = np.exp(-dt / np.array([[16.7, 21.0], [10.9, 14.4]])), np.array([[4, 12], [28, 12]])

    def reset(key):
        which, valves = jax.random.split(key)
        drawn = {
            "r": jnp.eye(2)[jax.random.randint(which, (), 0, 2)],
            "valves": 1 + 0.1 * jax.random.uniform(valves, (2,), minval=-1),
        }
        return {"paths": jnp.zeros((2, 2)), "line": jnp.zeros((29, 2)), **drawn}

    def step(x, u, key):
        line = jnp.vstack([u, x["line"][:-1]])
        paths = decay * x["paths"] + (1 - decay) * gains * x["valves"] * line[delays, np.arange(2)]
        return x | {"paths": paths, "line": line}, -dt * abs(x["r"] - paths.sum(axis=1)).sum(), False

    def pi(p, error, integral):
        wanted = p["kp"] * error + integral
        u = jnp.clip(wanted, -limit, limit)
        return u, integral + p["ki"] * error * dt + 0.5 * (u - wanted)

    def outputs(episode):
        return episode.states["paths"].sum(axis=2)

    space = gymnasium.spaces.Box(-limit, limit, (2,), np.float64)
    task = steepest.Plant(reset, step, space, 400, lambda x, key: x["r"] - x["paths"].sum(axis=1), dt=dt)
    luyben = {"kp": np.array([0.375, -0.075]), "ki": np.array([0.375 / 8.29, -0.075 / 23.6])}
    wanted = {
        "measures": {
            "overshoot": measures.overshoot(outputs, "r"),
            "interaction": lambda episode: abs(outputs(episode) @ (1 - episode.states["r"][0])).max(),
            "settling": measures.settling_time(outputs, "r", tolerance=0.05),
        },
        "require": ["overshoot <= 0.1", "interaction <= 0.6", "settling <= 60", "peak_sensitivity_at_outputs <= 2"],
    }
    corners = [{"r": r, "valves": valves} for r in np.eye(2) for valves in itertools.product((0.9, 1.1), repeat=2)]
    start = steepest.Controller(pi, luyben, np.zeros(2))
    return Problem(task, start, wanted, corners, [(0, 1.5), (-0.3, 0), (0, 0.2), (-0.05, 0)])


def two_mass_spring() -> Problem:
    """Wie and Bernstein's benchmark, from the LQG design for k = 1. The loop must be stable for k from 0.5 to 2."""
    dt, flow = 0.1, np.array([[0, 0, 1, 0], [0, 0, 0, 1], [-1, 1, 0, 0], [1, -1, 0, 0]], float)
    a, b, c, *_ = signal.cont2discrete((flow, np.eye(4)[:, [2]], np.eye(4)[[1]], np.zeros((1, 1))), dt)

    def riccati_gain(a, b, q):
        p = linalg.solve_discrete_are(a, b, q, np.eye(1))
        return np.linalg.solve(1 + b.T @ p @ b, b.T @ p @ a)[0]

    def derivative(s, u):
        pull = s["k"] * (s["x"][1] - s["x"][0])
        return {"x": jnp.array([s["x"][2], s["x"][3], u + pull, -pull])}

    def compensator(p, y, estimate):
        u = jnp.clip(-p["K"] @ estimate, -1, 1)
        return u, a @ estimate + b[:, 0] * u + p["L"] * (y - c[0] @ estimate)

    task = steepest.Plant.continuous(
        lambda key: {"x": jnp.array([0.0, 0, 0, 1]), "k": jax.random.uniform(key, minval=0.5, maxval=2.0)},
        derivative,
        lambda s, u: -dt * (s["x"][1] ** 2 + u**2),
        gymnasium.spaces.Box(-1, 1, ()),
        300,
        dt,
        observe=lambda s, key: s["x"][1],
    )
    lqg = {"K": riccati_gain(a, b, c.T @ c), "L": riccati_gain(a.T, c.T, np.diag([0, 0, 0.01, 0.01]))}
    corners = [{"k": k} for k in np.geomspace(0.5, 2, 4)]
    return Problem(
        task, steepest.Controller(compensator, lqg, np.zeros(4)), {}, corners, [(-2, 2)] * 4 + [(-0.5, 0.5)] * 4
    )


PROBLEMS = {"wood-berry": wood_berry, "two-mass-spring": two_mass_spring}


def judged(problem: Problem, policy: Any) -> dict[str, Any]:
    wanted = problem.wanted or {"require": ["stable"]}
    result = steepest.evaluate(policy, problem.task, FRESH, FRESH_SEED, corners=problem.corners, **wanted)
    return {"cost": -result.mean, "holds": not result.breaches.any(), "at corners too": result.met}


def tuned(name: str, seed: int, is_judged: bool) -> dict[str, Any]:
    problem, began, used = PROBLEMS[name](), time.perf_counter(), time.process_time()
    run = steepest.train(problem.task, policy=problem.start, seed=seed, **problem.wanted)
    row = {"seed": seed, "seconds": time.perf_counter() - began, "CPU seconds": time.process_time() - used}
    row["candidates"] = len(run.history) * run.plan["stages"][0]["settings"]["population"]
    return row | (judged(problem, run.policy) if is_judged else {})


def evolved(name: str, seed: int = 0) -> dict[str, Any]:
    problem = PROBLEMS[name]()
    wanted = specify(problem.task, corners=problem.corners, **problem.wanted)
    start, corners = as_policy(problem.start, wanted.task), wanted.task.corner_scenarios[::CORNER_DRAWS]
    recipe = Recipe(wanted.task, steepest.CMA(), start, specification=wanted)
    rollouts, scenarios = open_rollouts(wanted.task, start.actor, 1, 0), np.arange(64, dtype=np.uint64)
    examiner = Examiner(recipe, plan(recipe).checks, rollouts)

    def excess(points):
        weights = start.weights._replace(params=np.atleast_2d(points.T))
        return examiner.read(start.actor, weights, corners).excess.max(axis=1).T.clip(-1, 1e3)

    def cost(points):
        points = np.atleast_2d(points.T)
        blocks = np.resize(points, (-(-len(points) // 8), 8, points.shape[1]))  # One shape compiles once.
        each = (start.weights._replace(params=np.repeat(block, len(scenarios), axis=0)) for block in blocks)
        returns = [rollouts.play(start.actor, rows, np.tile(scenarios, 8), "cost").returns for rows in each]
        return -np.reshape(returns, (-1, len(scenarios))).mean(axis=1)[: len(points)]

    held = optimize.NonlinearConstraint(excess, -np.inf, 0)
    options = {"polish": False, "vectorized": True, "updating": "deferred", "x0": start.weights.params}
    found = optimize.differential_evolution(cost, problem.bounds, constraints=held, rng=seed, **options)
    best = steepest.Controller(problem.start.function, start.actor.named(found.x), problem.start.memory)
    return {"candidates": (found.nit + 1) * len(found.population)} | judged(problem, best)


def in_fresh_process(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        row = pool.submit(function, *arguments).result()
    print(
        function.__name__,
        *(f"{name} {value:.5g}" if isinstance(value, float) else f"{name} {value}" for name, value in row.items()),
        sep="  ",
        flush=True,
    )
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("problem", nargs="?", choices=PROBLEMS)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--timed-only", action="store_true", help="only train, with no peer and no fresh scenarios")
    asked = parser.parse_args()
    for name in [asked.problem] if asked.problem else PROBLEMS:
        print(name)
        peer = None if asked.timed_only else in_fresh_process(evolved, name)
        rows = [in_fresh_process(tuned, name, asked.first_seed + n, bool(peer)) for n in range(asked.seeds)]
        counts = {"under 20 s": sum(row["seconds"] < 20 for row in rows)}
        if peer:
            counts["within 3% of its cost"] = sum(row["cost"] <= 1.03 * peer["cost"] for row in rows)
            counts["a third of its candidates"] = sum(3 * row["candidates"] <= peer["candidates"] for row in rows)
            counts[f"holding on {FRESH:,} fresh scenarios"] = sum(row["holds"] for row in rows)
        print(f"Of {len(rows)} seeds:", "; ".join(f"{count} {what}" for what, count in counts.items()))


if __name__ == "__main__":
    main()
