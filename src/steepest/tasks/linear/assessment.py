"""How far a policy on a `LinearSystem` is from the best gains."""

import math
from typing import Any

import numpy as np

from steepest.core import seeds
from steepest.core.trees import Array
from steepest.policy.policy import Policy
from steepest.tasks import lqr
from steepest.tasks.linear.matrices import MAX_DIMENSION
from steepest.tasks.policies import as_policy

_EPISODES = 64
_LONG_RUN = 2000  # Steps that stand in for an endless run.
_GROWTH = 1.5  # A cost that rises by this factor over the last half of that run is not settling.


@lqr.one_blas_thread()
def assess(system: Any, policy: Policy) -> dict[str, Any]:
    """Exact for a linear policy, with or without history. Any other is simulated, and `exact` is false.

    An excess is a fraction: 0.02 is 2% above the yardstick.
    """
    actor = policy.actor
    with np.errstate(over="ignore", invalid="ignore"):
        if actor.is_gain and actor.input_size <= MAX_DIMENSION:
            gain, offset = policy.gain()
            if not offset.any():
                return _exact(system, gain, actor.history)
        return _simulated(system, policy)


def _exact(system: Any, gain: Array, history: int) -> dict[str, Any]:
    problem, has_noise = _windowed(system.problem, history), system.problem.noise.any()
    cost = float(np.nan_to_num(lqr.episode_cost(np, problem, gain), nan=math.inf, posinf=math.inf))
    best = float(lqr.episode_cost(np, system.problem, system.best_static_gain))
    if history == 1 and cost < best:  # The policy has found a deeper minimum, which is then the yardstick.
        best = min(cost, float(lqr.episode_cost(np, problem, lqr.best_static_gain(problem, gain))))
    # With no noise every stable loop averages zero. The excess is then its limit under faint noise.
    noisy = system.problem if has_noise else system.problem._replace(noise=np.eye(len(system.P)))
    long_run = lqr.long_run_cost(_windowed(noisy, history), gain)
    stable = long_run < math.inf
    return {
        "episode_cost": cost,
        "excess_episode_cost": _excess(cost, best),
        "long_run_cost": long_run if has_noise or not stable else 0.0,
        "excess_long_run_cost": max(_excess(long_run, float((system.P * noisy.noise).sum())), 0.0),
        "stable": stable,
        "spectral_radius": lqr.spectral_radius(problem.A - problem.B @ gain),
        "exact": True,
    }


def _windowed(problem: lqr.Problem, history: int) -> lqr.Problem:
    """The same problem, with a policy's whole window of inputs as its state."""
    states, inputs = problem.B.shape
    pair = states + inputs
    size = history * pair - inputs
    now, last_action = np.eye(size, states), np.eye(size, inputs, -2 * states)
    ageing = np.eye(size, k=-pair)
    ageing[:, :states] = np.eye(size, states, -states)
    first = np.concatenate([np.eye(states), *[np.eye(pair, states)] * (history - 1)])
    return problem._replace(
        A=now @ problem.A @ now.T + ageing,
        B=now @ problem.B + last_action,
        Q=now @ problem.Q @ now.T,
        noise=now @ problem.noise @ now.T,
        start=first @ problem.start @ first.T,
    )


def _simulated(system: Any, policy: Policy) -> dict[str, Any]:
    """Each yardstick meets the same noise as the policy, which takes most of the luck out of an excess."""
    steps = max(system.horizon, _LONG_RUN)
    costs, sizes = _simulate(system, policy, steps)
    best = _simulate(system, as_policy(system.best_static_gain, system), system.horizon)[0].sum()
    riccati = _simulate(system, as_policy(system.K, system), steps)[0][steps // 2 :].mean()
    earlier, later = sizes[steps // 4 : steps // 2].mean(), sizes[steps // 2 :].mean()
    at_rest = 1e-12 * np.sum(system.natural_scales()[0] ** 2)
    stable = bool(later <= _GROWTH * earlier + at_rest)
    long_run = float(costs[steps // 2 :].mean()) if stable else math.inf
    cost = float(costs[: system.horizon].sum())
    return {
        "episode_cost": cost,
        "excess_episode_cost": _excess(cost, float(best)),
        "long_run_cost": long_run,
        "excess_long_run_cost": _excess(long_run, float(riccati)) if system.noise_std.any() or not stable else None,
        "stable": stable,
        "spectral_radius": None,
        "exact": False,
    }


def _simulate(system: Any, policy: Policy, steps: int) -> tuple[Array, Array]:
    """The mean cost and the mean squared size of the state at each step. The size of a diverged state is NaN."""
    actor, simulations = policy.actor, system.simulations(_EPISODES, threads=1)
    x = simulations.reset(np.arange(_EPISODES), seeds.draw(seeds.generator(0, seeds.Purpose.SCORE, 1, 1), _EPISODES))
    bound, memory = actor.bind(np, policy.weights), actor.blank(np, _EPISODES)
    costs, sizes = np.full(steps, math.inf), np.full(steps, math.nan)
    for t in range(steps):
        _, action, memory = actor.act(np, bound, actor.inputs(np, x, memory), memory, None)
        x, reward, *_ = simulations.step(action, None)
        diverged = system.has_diverged(x).any()
        if not np.isfinite(reward).all() or (diverged and t >= system.horizon):
            break
        costs[t], sizes[t] = -reward.mean(), math.nan if diverged else np.vdot(x, x) / _EPISODES
    return costs, sizes


def _excess(cost: float, best: float) -> float:
    return cost / best - 1 if best > 0 else (math.inf if cost > 0 else 0.0)
