"""Exact costs, gradients and optima of u = -Kx on a linear system with a quadratic cost.

The system is x' = Ax + Bu + w, and a step costs x'ᵀQx' + uᵀRu: the input, and the state that it leads to.
*Episode cost* is the expected sum over the horizon. *Long-run cost* is the average over an endless run.
"""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import threadpoolctl

from steepest.core.errors import SteepestError
from steepest.core.trees import Array, Namespace

_MARGIN = 1e-9  # A mode this close to the unit circle does not count as decaying.
_OVERFLOWED = 1e3  # Above the logarithm of any finite cost.


class Problem(NamedTuple):
    A: Array
    B: Array
    Q: Array
    R: Array
    noise: Array  # E[w wᵀ]
    start: Array  # E[x₀ x₀ᵀ]
    horizon: int


class _Span(NamedTuple):
    """Some steps of a closed loop. From x they cost xᵀ value x + constant, and end at transition @ x."""

    transition: Array
    noise: Array  # The covariance that they add to the state.
    value: Array
    constant: Array
    discount: float


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """NumPy and SciPy each bring a BLAS, whose idle threads spin against the other's and slow it many times over."""
    with _blas_libraries().limit(limits=1, user_api="blas"):
        yield


@functools.cache
def _blas_libraries() -> Any:
    import scipy.linalg  # noqa: F401 (a limit reaches only the libraries that are loaded)

    return threadpoolctl.ThreadpoolController()


def episode_cost(
    xp: Namespace, problem: Problem, gain: Array, action_std: Array | None = None, discount: float = 1.0
) -> Array:
    """E Σ_t γ^t cost_t for u = -Kx + action_std * N(0, I). With `jax.numpy` it can be differentiated."""
    whole, _ = _repeat(_step(xp, problem, gain, action_std, discount), problem.horizon)
    return (whole.value * problem.start).sum() + whole.constant


def episode_gradient(
    problem: Problem, gain: Array, action_std: Array | None = None, discount: float = 1.0
) -> tuple[Array, Array]:
    """The derivatives of `episode_cost` by the gain and by `action_std`."""
    step = _step(np, problem, gain, action_std, discount)
    zero = np.zeros_like(step.value)
    slope, by_step = _Span(zero, zero, problem.start, 1.0, 0.0), _Span(zero, zero, zero, 0.0, 0.0)
    for first, doubled in reversed(_repeat(step, problem.horizon)[1]):
        slope, by_second = _join_backward(first, first if doubled else step, slope)
        slope, by_step = (_add(slope, by_second), by_step) if doubled else (slope, _add(by_step, by_second))
    slope = _add(slope, by_step)
    _, b, q, r = problem[:4]
    by_gain = 2 * (r @ gain - b.T @ q @ step.transition) @ slope.value - b.T @ slope.transition
    by_variance = np.diag(b.T @ (slope.noise + slope.constant * q) @ b + slope.constant * r)
    return by_gain, 2 * by_variance * (0.0 if action_std is None else action_std)


@one_blas_thread()
def best_static_gain(problem: Problem, guess: Array | None = None) -> Array:
    """The constant gain with the least episode cost.

    That cost is not convex in the gain. This descends from `guess`, or else from the Riccati gain and from zero.
    """
    value, gain = riccati(*problem[:4])
    # In these coordinates the cost's curvature at the Riccati gain is near the identity.
    left = _whitener(problem.R + problem.B.T @ value @ problem.B)
    right = _whitener(summed_moment(problem, gain)) * math.sqrt(episode_cost(np, problem, gain))
    with np.errstate(over="ignore", invalid="ignore"):
        # Zero can only lead somewhere better where the horizon is too short for instability to tell.
        idle_is_close = episode_cost(np, problem, 0 * gain) < 3 * episode_cost(np, problem, gain)
        starts = [gain, 0 * gain][: 1 + int(idle_is_close)] if guess is None else [guess]
        found = [_descend(problem, start, left, right) for start in starts]
    return min(found, key=lambda candidate: episode_cost(np, problem, candidate))


def summed_moment(problem: Problem, gain: Array) -> Array:
    """A close upper bound on Σ_t E[x xᵀ] over an episode: every step's noise is counted from the start."""
    loop = (problem.A - problem.B @ gain).T
    excited = problem.start + problem.horizon * problem.noise
    return _repeat(_Span(loop, 0 * loop, excited, 0.0, 1.0), problem.horizon)[0].value


def least_episode_cost(problem: Problem) -> float:
    """The episode cost of the best policy of any kind, whose gain varies with time."""
    a, b, q, r = problem[:4]
    value, constant = np.zeros_like(q), 0.0
    for _ in range(problem.horizon):
        ahead = q + value
        gain = np.linalg.solve(r + b.T @ ahead @ b, b.T @ ahead @ a)
        value = (a - b @ gain).T @ ahead @ (a - b @ gain) + gain.T @ r @ gain
        constant += (ahead * problem.noise).sum()
    return float((value * problem.start).sum() + constant)


def long_run_cost(problem: Problem, gain: Array) -> float:
    """The average cost of a step in the steady state; infinite if the loop is unstable."""
    if not is_stable(problem.A - problem.B @ gain):
        return math.inf
    return float((_value(problem, gain) * problem.noise).sum())


def long_run_gradient(problem: Problem, gain: Array) -> Array:
    """2 (RK - BᵀP(A - BK)) Σ for a stabilising gain, whose steady-state covariance is Σ."""
    import scipy.linalg

    loop = problem.A - problem.B @ gain
    covariance = scipy.linalg.solve_discrete_lyapunov(loop, problem.noise)
    return 2 * (problem.R @ gain - problem.B.T @ _value(problem, gain) @ loop) @ covariance


@one_blas_thread()
def riccati(a: Array, b: Array, q: Array, r: Array) -> tuple[Array, Array]:
    """(P, K): the stabilising solution of the discrete Riccati equation, and its gain for u = -Kx."""
    if solution := _stabilising_solution(a, b, q, r):
        return solution
    # With every state charged for, only A and B can be to blame.
    reach = np.linalg.norm(b, axis=0)
    if _stabilising_solution(a, b / np.where(reach > 0, reach, 1), np.eye(len(q)), np.eye(len(r))):
        raise SteepestError(
            "Q puts no cost, or too little beside R, on a mode of A that does not decay, so the best gain "
            "would leave it to drift. Give every state that drifts some weight in Q."
        )
    raise SteepestError(
        "The system is not stabilisable: A has a mode that does not decay and that B cannot move "
        f"(the largest eigenvalue of A has size {spectral_radius(a):.6g})."
    )


def spectral_radius(matrix: Array) -> float:
    return float(np.abs(np.linalg.eigvals(matrix)).max()) if np.isfinite(matrix).all() else math.inf


def is_stable(loop: Array) -> bool:
    return spectral_radius(loop) < 1 - _MARGIN


def _stabilising_solution(a: Array, b: Array, q: Array, r: Array) -> tuple[Array, Array] | None:
    import scipy.linalg

    try:
        with np.errstate(all="ignore"):
            value = scipy.linalg.solve_discrete_are(a, b, q, r)
            gain = np.linalg.solve(r + b.T @ value @ b, b.T @ value @ a)
            return (value, gain) if is_stable(a - b @ gain) else None
    except ValueError:  # LinAlgError is one.
        return None


def _value(problem: Problem, gain: Array) -> Array:
    """P = Q + KᵀRK + (A - BK)ᵀ P (A - BK)."""
    import scipy.linalg

    loop = problem.A - problem.B @ gain
    return scipy.linalg.solve_discrete_lyapunov(loop.T, problem.Q + gain.T @ problem.R @ gain)


def _step(xp: Namespace, problem: Problem, gain: Array, action_std: Array | None, discount: float) -> _Span:
    a, b, q, r = problem[:4]
    variance = xp.diag(xp.zeros(len(r)) + (0.0 if action_std is None else action_std) ** 2)
    loop, noise = a - b @ gain, problem.noise + b @ variance @ b.T
    value = loop.T @ q @ loop + gain.T @ r @ gain
    return _Span(loop, noise, value, (q * noise).sum() + (r * variance).sum(), discount)


def _join(first: _Span, second: _Span) -> _Span:
    """The Lyapunov recursions for the state's covariance and for the cost to go, many steps at a time."""
    return _Span(
        second.transition @ first.transition,
        second.transition @ first.noise @ second.transition.T + second.noise,
        first.value + first.discount * first.transition.T @ second.value @ first.transition,
        first.constant + first.discount * (second.constant + (second.value * first.noise).sum()),
        first.discount * second.discount,
    )


def _join_backward(first: _Span, second: _Span, slope: _Span) -> tuple[_Span, _Span]:
    """The derivatives by `first` and by `second`, from the derivative by their join."""
    ahead = first.discount * second.value
    by_first = slope._replace(
        transition=second.transition.T @ slope.transition + 2 * ahead @ first.transition @ slope.value,
        noise=second.transition.T @ slope.noise @ second.transition + slope.constant * ahead,
    )
    by_second = slope._replace(
        transition=slope.transition @ first.transition.T + 2 * slope.noise @ second.transition @ first.noise,
        value=first.discount * (first.transition @ slope.value @ first.transition.T + slope.constant * first.noise),
        constant=first.discount * slope.constant,
    )
    return by_first, by_second


def _add(one: _Span, other: _Span) -> _Span:
    return _Span._make(a + b for a, b in zip(one, other, strict=True))


def _repeat(step: _Span, count: int) -> tuple[_Span, list[tuple[_Span, bool]]]:
    """`count` steps by repeated doubling, and a tape of each span that was doubled or made one step longer."""
    span, tape = step, []
    for bit in f"{count:b}"[1:]:
        for doubled in (True, False)[: 1 + int(bit)]:
            tape.append((span, doubled))
            span = _join(span, span if doubled else step)
    return span, tape


def _whitener(matrix: Array) -> Array:
    """W with W M Wᵀ near the identity, whatever the units of M's rows."""
    size = np.sqrt(np.maximum(np.diag(matrix), 0))
    size = np.where(size > 0, size, 1)
    values, vectors = np.linalg.eigh(matrix / np.outer(size, size))
    return (vectors / np.sqrt(np.maximum(values, 1e-8))).T / size


def _descend(problem: Problem, start: Array, left: Array, right: Array) -> Array:
    import scipy.optimize

    def gain_at(point: Array) -> Array:
        return start + left.T @ point.reshape(start.shape) @ right

    def log_cost(point: Array) -> tuple[float, Array]:
        cost = episode_cost(np, problem, gain_at(point))
        slope = (left @ episode_gradient(problem, gain_at(point))[0] @ right.T).ravel() / cost
        return (math.log(cost), slope) if 0 < cost < math.inf and np.isfinite(slope).all() else (_OVERFLOWED, 0 * point)

    options = {"ftol": 1e-12, "gtol": 1e-7, "maxiter": 500}
    return gain_at(
        scipy.optimize.minimize(log_cost, np.zeros(start.size), jac=True, method="L-BFGS-B", options=options).x
    )
