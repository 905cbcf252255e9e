"""A linear system with a quadratic cost: the task whose best controller is known exactly."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from steepest.core import seeds
from steepest.core.batch import OVERFLOW
from steepest.core.errors import SteepestError, finite_number, whole_number
from steepest.core.trees import Array
from steepest.policy.policy import Policy
from steepest.tasks import lqr
from steepest.tasks.base import MAX_HORIZON, ArraySimulations, Step, Task
from steepest.tasks.linear import assessment, matrices, variables
from steepest.tasks.policies import as_policy

DIVERGED = 1e6
"""A state is held at this many times its typical size, so that an unstable rollout stays finite."""

_MAX_COST = OVERFLOW / 1000
_NOISY_STEPS = 20  # How many steps' noise a typical state holds.


class LinearSystem(Task):
    """x' = Ax + Bu + noise_std * N(0, I), with the reward -(x'ᵀQx' + uᵀRu) and the whole state observed.

    Episodes start at x0 + x0_std * N(0, I), or at N(0, I) if neither is given. With `continuous=True` the
    system is dx/dt = Ax + Bu and each input is held for `dt`; the cost and the noise are still per step.
    With a mass matrix, the left side is E x' or E dx/dt.
    `A` may instead be a python-control or SciPy state-space model, with `B` left out.
    """

    path = "linear"
    label = "LinearSystem"
    cheap = True
    finite_horizon = True
    max_slots = 4096

    def __init__(
        self,
        A: Any,
        B: Any = None,
        Q: Any = None,
        R: Any = None,
        noise_std: Any = 0.0,
        horizon: int | None = None,
        x0: Any = None,
        *,
        E: Any = None,
        x0_std: Any = None,
        dt: float | None = None,
        continuous: bool | None = None,
        state_names: Sequence[str] | None = None,
        input_names: Sequence[str] | None = None,
    ) -> None:
        if continuous not in (None, True, False):
            raise SteepestError(f"continuous must be true or false, not {continuous!r}.")
        if hasattr(A, "A") and hasattr(A, "B"):
            if B is not None:
                raise SteepestError("A state-space model has its own B. Name the costs: LinearSystem(model, Q=, R=).")
            state_names = getattr(A, "state_labels", None) if state_names is None else state_names
            input_names = getattr(A, "input_labels", None) if input_names is None else input_names
            A, B, E, (dt, continuous) = A.A, A.B, _mass_matrix(A, E), _time_base(A, dt, continuous)
        if isinstance(dt, int | float) and dt == 0:  # How MATLAB and python-control mark continuous time.
            raise SteepestError("dt is 0. For a continuous-time system, give continuous=True and a sample time as dt.")
        self.dt = None if dt is None else finite_number("dt", dt, positive=True)
        self.A, self.B = matrices.dynamics(A, B, E)
        if continuous:
            if self.dt is None:
                raise SteepestError("A continuous-time system needs a sample time: give dt, in seconds.")
            self.A, self.B = matrices.hold(self.A, self.B, self.dt)
        self.time_base = "continuous" if continuous else "discrete"
        self.time_base += f", sampled every {self.dt:g} s" if self.dt else ""
        self.time_base += "" if E is None else ", with the mass matrix E"
        states, inputs = self.B.shape
        self.Q = matrices.weight("Q", Q, states, definite=False)
        self.R = matrices.weight("R", R, inputs, definite=True)
        if not self.Q.any():
            raise SteepestError("Q is zero, so that doing nothing is best. Give some state a weight.")
        self.noise_std = matrices.per_state("noise_std", noise_std, states, spread=True)
        self.x0 = matrices.per_state("x0", 0.0 if x0 is None else x0, states)
        x0_std = float(x0 is None) if x0_std is None else x0_std
        self.x0_std = matrices.per_state("x0_std", x0_std, states, spread=True)
        if not (self.noise_std.any() or self.x0.any() or self.x0_std.any()):
            raise SteepestError("x0, x0_std and noise_std are all zero, so that the state never leaves the origin.")
        self.observation_names = matrices.names("state_names", state_names, states)
        self.action_names = matrices.names("input_names", input_names, inputs)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (states,), np.float64)
        self.action_space = gymnasium.spaces.Box(-np.inf, np.inf, (inputs,), np.float64)
        self.P, self.K = lqr.riccati(self.A, self.B, self.Q, self.R)
        self.horizon = whole_number("horizon", self._settling() if horizon is None else horizon, most=MAX_HORIZON)

    @staticmethod
    def from_state_space(model: Any, Q: Any, R: Any, **options: Any) -> "LinearSystem":
        """From a python-control or SciPy model. Its C and D play no part: the policy sees the state."""
        if not (hasattr(model, "A") and hasattr(model, "B")):
            raise SteepestError(f"A {type(model).__name__} has no A and B. Convert it to state-space form first.")
        return LinearSystem(model, Q=Q, R=R, **options)

    def __repr__(self) -> str:
        return f"LinearSystem({len(self.A)} states, {len(self.R)} inputs, horizon {self.horizon})"

    @functools.cached_property
    def problem(self) -> lqr.Problem:
        start = np.outer(self.x0, self.x0) + np.diag(self.x0_std**2)
        return lqr.Problem(self.A, self.B, self.Q, self.R, np.diag(self.noise_std**2), start, self.horizon)

    @functools.cached_property
    def best_static_gain(self) -> Array:
        """The constant gain with the least episode cost. `K` has the least long-run cost."""
        return lqr.best_static_gain(self.problem)

    @functools.cached_property
    def ceiling(self) -> Array:
        """The size at which each state is held. It is far beyond the widest swing that the best gain makes."""
        swing = np.sqrt(np.diag(lqr.summed_moment(self.problem, self.K)).clip(0) / self.horizon)
        return DIVERGED * np.maximum(swing, self.natural_scales()[0])

    def has_diverged(self, x: Array) -> Array:
        """For each state among the rows of `x`, whether it is at the ceiling or is not finite."""
        return ~(np.abs(x) < self.ceiling / 2).all(axis=-1)

    def lqr(self) -> Policy:
        """The policy u = -Kx of the Riccati gain."""
        policy = as_policy(self.K, self)
        return Policy(policy.actor, policy.weights, self.about())

    def simulations(self, count: int, threads: int) -> "LinearSimulations":
        return LinearSimulations(self, count)

    def natural_scales(self) -> tuple[Array, Array]:
        """A state's size is that of its start and noise. Inputs, and states that start at rest, get the size at
        which they cost what a typical state does: Bryson's rule, backwards.

        A and B play no part, so that a model-free method learns nothing of them this way.
        """
        start = self.x0**2 + self.x0_std**2
        sizes = np.sqrt(start + min(self.horizon, _NOISY_STEPS) * self.noise_std**2)
        weights = np.diag(self.Q)
        costs = weights * sizes**2
        charged = costs[costs > 1e-12 * costs.max()]
        level = math.sqrt(charged.mean() if charged.size else weights.max() * sizes.max() ** 2)
        by_own_weight = (start == 0) & (weights > 1e-14 * weights.max())
        by_cost = level / np.sqrt(np.where(by_own_weight, weights, weights.max()))
        return np.maximum(by_cost, sizes), level / np.sqrt(np.diag(self.R))

    def assess(self, policy: Any) -> dict[str, Any]:
        """How a policy, a `Controller` or a gain matrix compares with the best gains, and whether it is stable."""
        return {"time_base": self.time_base} | assessment.assess(self, as_policy(policy, self))

    def _settling(self) -> int:
        """Four time constants of the best loop. In much less, an unstable gain could have the least cost."""
        radius = max(lqr.spectral_radius(self.A - self.B @ self.K), 0.5)
        return int(np.clip(math.ceil(-4 / math.log(radius)), 100, 2000))


class LinearSimulations(ArraySimulations):
    def __init__(self, system: LinearSystem, count: int) -> None:
        self._system, self._noisy = system, bool(system.noise_std.any())
        self._dynamics = np.concatenate([system.A, system.B], axis=1).T.copy()
        self._ceiling = system.ceiling
        self._dearest = min(100 * np.diag(system.Q) @ self._ceiling**2, _MAX_COST)
        self.state = {
            "x": np.zeros((count, len(system.A))),
            "seed": np.zeros(count, np.uint64),
            "age": np.zeros(count, np.uint64),
        }

    def reset(self, slots: Array, seeds: Array) -> Array:
        state = self.state
        state["seed"][slots], state["age"][slots] = seeds, 0
        start = self._system.x0 + self._system.x0_std * self._draw(slots)
        state["x"][slots] = start
        return start

    def step(self, actions: Array, running: Array | None) -> Step:
        system, state = self._system, self.state
        state["age"] += np.uint64(1)
        with np.errstate(over="ignore", invalid="ignore"):  # Rollouts report what is not finite.
            x = _each_row(np.concatenate([state["x"], actions], axis=1), self._dynamics)
            if self._noisy:
                x += system.noise_std * self._draw(slice(None))
            cost = np.vecdot(_each_row(x, system.Q), x) + np.vecdot(_each_row(actions, system.R), actions)
            cost, reach = np.minimum(cost, self._dearest), np.abs(x) / self._ceiling
            if not reach.max() <= 1:
                # At the ceiling a step costs by its growth alone, so that a search can tell the way to stability.
                growth = np.maximum(reach.max(axis=1), 1)
                x, cost = x / growth[:, None], np.where(growth > 1, self._dearest * (1 + np.log(growth)), cost)
        state["x"] = x
        return Step(x.copy(), -cost, np.zeros(len(x), bool))

    def _draw(self, slots: Array) -> Array:
        return seeds.normal(np, seeds.derive(self.state["seed"][slots], self.state["age"][slots]), len(self._system.A))


def _each_row(rows: Array, matrix: Array) -> Array:
    """`rows @ matrix`, with no row's last bits depending on the rows beside it."""
    return (rows[:, None] @ matrix)[:, 0]


def _mass_matrix(model: Any, given: Any) -> Any:
    """A model's E, unless one is given. Whatever else it holds that would change its meaning is refused."""
    others = {name.lstrip("_"): value for name, value in getattr(model, "__dict__", {}).items()}
    if found := variables.unused(others | {"E": None}, matrices.dynamics(model.A, model.B)[1].shape, has_dt=True):
        raise variables.refusal(found, "If that is no part of the system, pass the model's A and B themselves.")
    return getattr(model, "E", None) if given is None else given


def _time_base(model: Any, dt: float | None, continuous: bool | None) -> tuple[float | None, bool]:
    """(dt, continuous). A model's `dt` is 0 in continuous time, True for an unstated period, and None if it does
    not say; but SciPy's is None in continuous time.
    """
    own = getattr(model, "dt", None)
    if own is None and any(kind.__module__.startswith("scipy.signal") for kind in type(model).__mro__):
        own = 0
    if own is None and continuous is None:
        raise SteepestError(
            "The model does not say whether it is continuous or discrete (dt=None). Give continuous=True and a "
            "sample time as dt if it is dx/dt = Ax + Bu, or continuous=False if it is x' = Ax + Bu."
        )
    if continuous is not None and own is not None and bool(own) == continuous:
        raise SteepestError(f"The model is {'discrete' if own else 'continuous'}; leave out continuous={continuous}.")
    if not own or own is True:
        return dt, not own if continuous is None else continuous
    if dt is not None and not math.isclose(finite_number("dt", dt), own):
        raise SteepestError(f"The model is already sampled every {own:g} s, which differs from dt={dt:g}.")
    return own, False
