"""`margins` for one policy, and the `Analyser` for a search's populations."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from steepest.core import seeds
from steepest.core.errors import SteepestError, checked_seed, unknown, whole_number
from steepest.core.runtime import jax_scope, one_blas_thread
from steepest.core.trees import Array
from steepest.evaluation.margins import frequency
from steepest.evaluation.margins.equilibrium import FORCED, Equilibria, Origin
from steepest.evaluation.margins.loop import Loop, as_plant, obstacle
from steepest.evaluation.margins.results import LIMITS, NAMES, SIDES, STABLE, Margins, higher_is_worse
from steepest.evaluation.margins.structure import NEUTRAL, Structure, block, hidden_count
from steepest.policy.actors.base import Actor, Weights
from steepest.tasks.base import Task
from steepest.tasks.linear.system import LinearSystem
from steepest.tasks.policies import as_policy
from steepest.tasks.resolve import TaskLike, resolve


def margins(
    policy: Any, task: TaskLike, episodes: int = 100, seed: int = 0, *, env_args: Mapping[str, Any] | None = None
) -> Margins:
    """Stability and margins at the equilibrium of each scenario that `evaluate` plays with this seed.

    `policy` is a policy or its path, a `Controller`, or a gain matrix K for u = -Kx. Gain margins are ratios,
    phase margins are in degrees, and delay margins are in the unit of the task's `dt`, or in steps without one.
    It is an error if no scenario has margins.
    """
    rng = seeds.generator(checked_seed(seed), seeds.Purpose.EVALUATE)
    scenarios = seeds.draw(rng, whole_number("episodes", episodes, most=1_000_000))
    resolved = resolve(task, env_args, policy)
    given = as_policy(policy, resolved)
    actor = given.actor.on(resolved.observations, resolved.actions, True)
    found = Analyser(resolved, actor)(given.weights, scenarios)
    if not found.exists.any():
        raise SteepestError(" ".join(found.notes))
    return found


class Analyser:
    """Margins of any weights for one task and actor. Its programs are compiled once, on the first call.

    The loop's structure is read near the weights `probe`, or else near those of each call. So no call affects another.
    """

    def __init__(self, task: Task, actor: Actor, probe: Weights | None = None) -> None:
        if reason := obstacle(task, actor):
            raise SteepestError(f"There are no margins: {reason}.")
        self._loop, self._probe = Loop(as_plant(task), actor), probe
        self._equilibria: Equilibria | None = None
        if isinstance(task, LinearSystem) and actor.is_gain and actor.history == 1:
            self._equilibria = Origin(task, actor)

    def __call__(self, weights: Weights, scenarios: Array, names: Iterable[str] = NAMES) -> Margins:
        """Arrays `[scenarios]`, or `[candidates, scenarios]` for a population. Stability is always given."""
        names = ["spectral_radius", *(name for name in names if name not in ("spectral_radius", "stable"))]
        for name in names:
            if name not in NAMES:
                raise unknown("margin", name, NAMES)
        population, scenarios = np.atleast_2d(weights.params), np.asarray(scenarios, np.uint64)
        shape, is_linear = (*np.shape(weights.params)[:-1], len(scenarios)), isinstance(self._equilibria, Origin)
        if is_linear:  # All scenarios have the same loop.
            scenarios = scenarios[:1]
        count, size = len(population) * len(scenarios), 1 if is_linear else 4 * self._loop.block
        parts = []
        with contextlib.nullcontext() if is_linear else jax_scope(), one_blas_thread(), np.errstate(all="ignore"):
            equilibria = self._equilibria or Equilibria(self._loop, self._probe or weights)
            if self._probe:
                self._equilibria = equilibria
            for rows in np.split(np.arange(count), range(size, count, size)):
                member, scenario = np.divmod(rows, len(scenarios))
                members = weights._replace(params=population[member])
                jacobians, reasons, outdone = equilibria.linearise(members, scenarios[scenario])
                parts.append((_figures(jacobians, reasons == "", equilibria, names), reasons, outdone))
        figures, reasons, outdone = (
            np.concatenate(each)[np.broadcast_to(np.arange(count).reshape(*shape[:-1], -1), shape)]
            for each in zip(*parts, strict=True)
        )
        reasons[(reasons == "") & np.isnan(figures[..., 0])] = FORCED
        figures[reasons != ""] = np.nan
        dt = self._loop.plant.dt
        values = {name: figures[..., at] * (dt or 1 if "delay" in name else 1) for at, name in enumerate(names)}
        return Margins(values | {"stable": values["spectral_radius"] < STABLE}, reasons, dt, outdone)


def _figures(jacobians: Array, exists: Array, equilibria: Equilibria, names: list[str]) -> Array:
    """`[rows, names]`. Scenarios often differ only in their starts and set points, and so share one linear loop."""
    firsts: dict[bytes, int] = {}
    same = np.array([firsts.setdefault(each.tobytes(), at) for at, each in enumerate(jacobians)])
    distinct, figures = np.unique(same[exists]), np.full((len(jacobians), len(names)), np.nan)
    for group, structure in equilibria.structures(jacobians[distinct]):
        found = _analyse(jacobians[distinct[group]], structure, equilibria, names)
        figures[distinct[group]] = np.column_stack([found[name] for name in names])
    return figures[same]


def _analyse(jacobians: Array, structure: Structure, equilibria: Equilibria, names: list[str]) -> dict[str, Array]:
    """For loops of one structure. The spectral radius is NaN where an oscillator drives the loop."""
    _, solved, states, upstream, unwatched, inputs, outputs = structure
    signals = np.arange(equilibria.signals[0], jacobians.shape[1])
    # The observation and the action, with a disturbance added to each, follow from the states within the step.
    through = np.eye(len(signals)) + block(jacobians, signals, signals)
    b, c = block(jacobians, states, signals) @ through, through @ block(jacobians, signals, states)
    a = block(jacobians, states, states) + b @ block(jacobians, signals, states)
    channels = dict(zip(SIDES, (inputs - signals[0], outputs - signals[0]), strict=True))
    # With one input or one output there is one loop, and its margins are those of that channel.
    plain = [side for side in SIDES if len(channels[side]) == 1][:1] or SIDES
    wanted = {name: name.partition("_at_")[0] for name in names[1:]}
    sides = {name: [name.removeprefix(kind)] if name != kind else plain for name, kind in wanted.items()}
    has_modes = bool(wanted and len(inputs))
    poles, into, out = frequency.modes(a, b, c) if has_modes else (np.linalg.eigvals(a), b, c)
    for row in np.flatnonzero((abs(poles - 1) < 1e-4).any(axis=1)):
        injected = np.eye(len(solved))[:, solved >= signals[0]]
        count = hidden_count(block(jacobians[row], solved, solved), injected, equilibria.watch[:, solved])
        hidden = np.argsort(abs(poles[row] - 1))[:count]
        poles[row, hidden], into[row, hidden] = 0, 0
    before, after = (abs(np.linalg.eigvals(np.nan_to_num(block(jacobians, at, at)))) for at in (upstream, unwatched))
    radius = np.hstack([abs(poles), before, after * (abs(after - 1) > NEUTRAL)]).max(axis=1, initial=0)
    radius[(abs(before - 1) < NEUTRAL).any(axis=1)] = np.nan
    stable, found = radius < STABLE, {"spectral_radius": radius}
    measured: dict[tuple[str, str], Array] = {}
    for name, kind in wanted.items():
        found[name] = np.where(stable, *LIMITS[kind][::-1])
        if has_modes and stable.any():
            for side in (side for side in sides[name] if (kind, side) not in measured):
                residues = out[stable][:, channels[side]].mT[..., None] * into[stable][:, :, None, channels[side]]
                s = frequency.Sensitivity(poles[stable], residues)
                results = {kind: frequency.peak(s)} if kind == "peak_sensitivity" else frequency.classical(s)
                measured |= {(each, side): value for each, value in results.items()}
            worst = np.max if higher_is_worse(name) else np.min
            found[name][stable] = worst([measured[kind, side] for side in sides[name]], axis=0)
    return found
