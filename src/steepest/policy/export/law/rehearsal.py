"""Running a traced law on made-up observations, to learn where it acts and which precision it needs."""

import itertools
from typing import Any, NamedTuple

import jax
import numpy as np

from steepest.core import runtime
from steepest.core.trees import Array
from steepest.policy.export import interface, precision
from steepest.policy.export.law.lowering import evaluate
from steepest.policy.export.self_test import TOLERANCE, draw_observations
from steepest.policy.policy import Policy

_STEPS = 2000
_OPENING = 64  # Steps, before an integrator has wound up.
_REACHES = (1, 0.1, 10, 0.01, 1e-3, 100, 1e-4, 1e4)
_LIVELY = 0.25
_RARE = 0.005  # A law with a threshold differs in a few steps however fine the rounding.


class Findings(NamedTuple):
    centre: Array  # Observations like centre ± spread keep the action moving.
    spread: Array
    size: Array  # Of each action.
    too_fine: list[str]  # Inputs and outputs that need a double.
    drifts: bool  # Whether float arithmetic would change the actions.


def rehearse(policy: Policy, program: Any, params: list[Array], memory: list[Array]) -> Findings:
    """`program` takes the parameters, the flat observation and the memory. It gives the flat action and the memory."""
    actor, order = policy.actor, interface.action_order(policy.actor.actions)
    resting, scale = (row[0].astype(float) for row in actor.units[:2])

    @runtime.jit(static_argnums=0, compiler_options={"xla_backend_optimization_level": 0})  # It runs only briefly.
    def scan(single: bool, observations: Array) -> Any:
        def step(memory: list[Array], observation: Array) -> Any:
            action, *memory = evaluate(program, *params, observation, *memory, single=single)
            return memory, (action, memory)

        return jax.lax.scan(step, memory, observations)[1]

    def play(observations: Array, single: bool = False) -> Array:
        return np.asarray(scan(single, observations)[0], float)

    def draw(centre: Array, spread: Array) -> Array:
        return draw_observations(policy, np.random.default_rng(0), centre, spread, _STEPS)

    def liveliness(point: tuple[Array, Array]) -> float:
        actions = play(draw(*point))[:_OPENING]
        moves = np.abs(np.diff(actions, 2, axis=0)) > 1e-3 * np.abs(actions - resting)[2:]
        is_saturated = (actions == actions.min(axis=0)) | (actions == actions.max(axis=0))
        return float(np.mean(moves * np.where(is_saturated[2:], 0.1, 1)))

    centres, usual = _operating_points(policy, program, [*params, *memory])
    points = [(centre, reach * usual) for reach, centre in itertools.product(_REACHES, centres)]
    with np.errstate(invalid="ignore"):
        scores = np.array([*itertools.takewhile(lambda score: score < _LIVELY, map(liveliness, points))])
    centre, spread = points[len(scores) if len(scores) < len(points) else int(np.argmax(scores >= scores.max() / 2))]
    observations = draw(centre, spread)
    exact, rounded = play(observations), observations.astype(np.float32).astype(float)
    finite = np.where(np.isfinite(exact), exact, resting)[:_OPENING]
    bounded = np.append(actor.actions.bounded, [True] * len(actor.actions.logits)).astype(bool)
    largest = np.abs(finite).max(axis=0)
    size = np.maximum(np.ptp(finite, axis=0), bounded * np.minimum(scale, largest))

    def differs(actions: Array, expected: Array, share: float) -> bool:
        # Where an integrator has carried an action far away, its size has grown with it.
        allowed = share * np.maximum(size, np.abs(expected - expected[0])) + 2**-22 * np.abs(expected)
        with np.errstate(invalid="ignore"):
            return bool(np.mean(np.isfinite(expected) & ~(np.abs(actions - expected) <= allowed), axis=0).max() > _RARE)

    coarse = precision.is_wide(policy) & (usual > 0) & (precision.rounding(centre) > precision.RESOLUTION * usual)
    if differs(plain := play(rounded), exact, precision.RESOLUTION):
        for column in np.flatnonzero(precision.is_wide(policy)):
            changed = play(np.where(np.arange(len(centre)) == column, rounded, observations))
            coarse[column] |= differs(changed, exact, precision.RESOLUTION / len(centre))
    names = precision.those(interface.observation_names(policy), coarse)
    if actor.actions.dtype is np.float64:
        coarse = (size > 0) & (precision.rounding(largest) > precision.RESOLUTION * size)
        names += precision.those(interface.action_names(policy), coarse[order])
    drifts = differs(play(rounded, single=True), plain, TOLERANCE / 4) or any(map(_has_clock, scan(False, rounded)[1]))
    return Findings(centre, spread, size[order], list(dict.fromkeys(names + precision.too_fine(policy))), drifts)


def _operating_points(policy: Policy, program: Any, given: list[Array]) -> tuple[list[Array], Array]:
    """Centres to try, and a spread: those of training or, failing that, zero and the law's own large numbers."""
    size = policy.actor.observations.size
    try:
        centre, spread = np.array([policy.about["observed"][key] for key in ("mean", "spread")], float).reshape(2, size)
        return [centre], spread
    except (TypeError, KeyError, ValueError):  # A file may hold anything here.
        literals = [var.val for eqn in program.eqns for var in eqn.invars if hasattr(var, "val")]
        numbers = [each for each in (*given, *program.consts, *literals) if str(jax.typeof(each).dtype)[:1] in "fi"]
        rows = [np.broadcast_to(np.ravel(each), size).tolist() for each in numbers if np.size(each) in (1, size)]
        large = dict.fromkeys(tuple(row) for row in rows if 10 < max(map(abs, row)) < 1e15)
        return [np.zeros(size), *map(np.array, list(large)[:16])], np.ones(size)


def _has_clock(history: Array) -> bool:
    """A float that grows by the same amount in each step drifts, and stops for good after 2²⁴ steps."""
    rows = np.asarray(history).reshape(_STEPS, -1)[_STEPS // 2 :]
    with np.errstate(invalid="ignore"):
        steps = np.diff(rows, axis=0)
        usual = np.median(steps, axis=0)
        is_steady = (abs(usual) > 1e-12 * abs(rows[-1])) & (
            np.isclose(steps, usual, rtol=1e-6, atol=0).mean(axis=0) > 0.6
        )
        wraps_exactly = (rows == np.rint(rows)).all(axis=0) & (steps * usual < 0).any(axis=0)
    return bool((is_steady & ~wraps_exactly).any())
