"""Scaling a MuJoCo model's masses, friction, gains and damping for each episode."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from steepest.core import seeds
from steepest.core.errors import SteepestError, unknown
from steepest.core.trees import Array
from steepest.tasks.mujoco.model import is_disabled, lookup, mujoco

Draws: TypeAlias = dict[str, Array]
"""For each of the model's arrays, which draw scales each row, or each entry; -1 for none."""


class _Range(NamedTuple):
    low: float
    high: float
    draws: Draws


class Randomiser:
    def __init__(self, model: Any, ranges: Mapping[str, Any]) -> None:
        self._model = model
        self._ranges = [_parse(model, name, span) for name, span in ranges.items()]
        self.fields = sorted({field for each in self._ranges for field in each.draws})

    def draw(self, streams: Array) -> dict[str, Array]:
        """Each scaled array, with a row for each seed in `streams`."""
        scaled = {field: _array(self._model, field)[None] for field in self.fields}
        for index, (low, high, draws) in enumerate(self._ranges):
            count = 1 + max(entries.max() for entries in draws.values())
            factors = low + (high - low) * seeds.uniform(np, seeds.derive(streams, np.array([index], np.uint64)), count)
            for field, entries in draws.items():
                scaled[field] = scaled[field] * np.where(entries >= 0, factors[:, entries], 1.0)
        return scaled


def _parse(model: Any, name: str, span: Any) -> _Range:
    what, _, target = name.partition(":")
    if what not in _FIELDS:
        raise unknown("field to randomize", what, _FIELDS)
    if np.shape(span) != (2,) or not 0 <= span[0] <= span[1] < np.inf or (what == "mass" and span[0] == 0):
        raise SteepestError(f"randomize[{name!r}] must be factors (low, high), such as (0.8, 1.2), not {span!r}.")
    find, lacking = _FIELDS[what]
    draws: Draws = {}
    for field, rows in find(model, target).items():
        values = _array(model, field)
        entries = np.where(values != 0, rows.reshape(rows.shape + (1,) * (values.ndim - rows.ndim)), -1)
        draws |= {field: entries} if (entries >= 0).any() else {}
    if not draws:
        raise SteepestError(f"Scaling {name!r} would change nothing: {target or 'the model'} has no {lacking}.")
    if what == "friction" and target and draws.keys() == {"geom_friction"}:
        for factor in {*span} - {1}:
            _check_decisive(model, model.geom(target), factor)
    return _Range(span[0], span[1], draws)


def _array(model: Any, field: str) -> Array:
    return getattr(model.opt, field[4:]) if field.startswith("opt.") else getattr(model, field)


def _each(model: Any, kind: str, count: int, target: str) -> Array:
    """A draw for each object of a kind, or for the named one alone."""
    return np.where(np.arange(count) == lookup(model, kind, target).id, 0, -1) if target else np.arange(count)


def _mass(model: Any, target: str) -> Draws:
    moves = model.body_dofnum[model.body_weldid] > 0
    return dict.fromkeys(("body_mass", "body_inertia"), np.where(moves, _each(model, "body", model.nbody, target), -1))


def _gain(model: Any, target: str) -> Draws:
    rows, kinds = _each(model, "actuator", model.nactuator, target), model.actuator_gaintype
    # The force of these is not proportional to any of their parameters.
    opaque = np.isin(kinds, [int(mujoco.mjtGain.mjGAIN_DCMOTOR), int(mujoco.mjtGain.mjGAIN_USER)])
    for index in np.flatnonzero((opaque | (model.actuator_plugin >= 0)) & (rows >= 0)):
        raise SteepestError(
            f"The gain of actuator {model.actuator(index).name or index} cannot be scaled, as it is a DC motor or "
            'has a law of its own. Name each of the others, as "gain:NAME".'
        )
    off = (model.opt.disableactuator >> model.actuator_group.clip(0, 30)) & 1 | is_disabled(model, "ACTUATION")
    shape_only = (kinds == int(mujoco.mjtGain.mjGAIN_MUSCLE))[:, None] & ~np.isin(np.arange(mujoco.mjNGAIN), (2, 3))
    entries = np.where(shape_only, -1, np.where(off, -1, rows)[:, None])  # A muscle's strength is its force or scale.
    return {"actuator_gainprm": entries, "actuator_biasprm": entries}


def _joints_and_tendons(model: Any, target: str) -> tuple[Array, Array]:
    if not target:
        return np.arange(model.njnt), model.njnt + np.arange(model.ntendon)
    kinds = mujoco.mjtObj
    if mujoco.mj_name2id(model, kinds.mjOBJ_JOINT, target) < 0 <= mujoco.mj_name2id(model, kinds.mjOBJ_TENDON, target):
        return np.full(model.njnt, -1), _each(model, "tendon", model.ntendon, target)
    return _each(model, "joint", model.njnt, target), np.full(model.ntendon, -1)


def _damping(model: Any, target: str) -> Draws:
    joints, tendons = _joints_and_tendons(model, target)
    # An actuator's damping acts on its joint or tendon, and takes the same factor.
    actuators, kinds, drives = np.full(model.nactuator, -1), model.actuator_trntype, model.actuator_trnid[:, 0]
    for kind, rows in (("JOINT", joints), ("JOINTINPARENT", joints), ("TENDON", tendons)):
        on = kinds == int(getattr(mujoco.mjtTrn, f"mjTRN_{kind}"))
        actuators[on] = rows[drives[on]]
    owners = {"dof": joints[model.dof_jntid], "tendon": tendons, "actuator": actuators}
    draws = {f"{owner}_damping{order}": rows for owner, rows in owners.items() for order in ("", "poly")}
    if not target:
        draws |= dict.fromkeys(
            ("flex_damping", "flex_edgedamping"), model.njnt + model.ntendon + np.arange(model.nflex)
        )
    return {} if is_disabled(model, "DAMPER") else draws


def _frictionloss(model: Any, target: str) -> Draws:
    joints, tendons = _joints_and_tendons(model, target)
    draws = {"dof_frictionloss": joints[model.dof_jntid], "tendon_frictionloss": tendons}
    return {} if is_disabled(model, "FRICTIONLOSS", "CONSTRAINT") else draws


def _friction(model: Any, target: str) -> Draws:
    """One factor for all: a contact takes the larger friction of two, so separate ones would seldom lower it."""
    chosen = _each(model, "geom", model.ngeom, target) >= 0
    pairs = (chosen[model.pair_geom1] | chosen[model.pair_geom2]) & (model.pair_dim > 1)
    rubs = model.nflex > 0 or any(_rubbing(model, geom).any() for geom in np.flatnonzero(chosen).tolist())
    if is_disabled(model, "CONTACT", "CONSTRAINT") or not (rubs or pairs.any()):
        return {}
    if model.opt.enableflags & int(mujoco.mjtEnableBit.mjENBL_OVERRIDE):
        return {} if target else {"opt.o_friction": np.array(0)}
    draws = {"geom_friction": np.where(chosen, 0, -1), "pair_friction": np.where(pairs, 0, -1)}
    return draws if target else draws | {"flex_friction": np.array(0)}


def _rubbing(model: Any, geom: int) -> Array:
    """The geoms that MuJoCo's filters let this one touch, in a contact that has friction."""
    types, affinities, priority = model.geom_contype, model.geom_conaffinity, model.geom_priority
    weld = model.body_weldid[model.geom_bodyid]
    parent, moves = model.body_weldid[model.body_parentid[weld]], model.body_dofnum[weld] > 0
    kin = ((parent == weld[geom]) | (weld == parent[geom])) & (weld > 0) & (weld[geom] > 0)
    apart = (weld == weld[geom]) | ~(moves | moves[geom]) | (kin & (not is_disabled(model, "FILTERPARENT")))
    own, theirs = (
        model.geom_condim[geom] * (priority[geom] >= priority),
        model.geom_condim * (priority >= priority[geom]),
    )
    return (((types & affinities[geom]) | (affinities & types[geom])) > 0) & ~apart & (np.maximum(own, theirs) > 1)


def _check_decisive(model: Any, geom: Any, factor: float) -> None:
    """Refuse a factor under which every contact of the geom takes the other geom's friction."""
    lead, excess = geom.priority - model.geom_priority, factor * geom.friction[0] - model.geom_friction[:, 0]
    mix = mujoco.mjtFricMix
    wins = {int(mix.mjFRICMIX_MAX): excess >= 0, int(mix.mjFRICMIX_MIN): excess <= 0}.get(model.opt.fricmix, True)
    if not (model.nflex or (_rubbing(model, geom.id) & ((lead > 0) | ((lead == 0) & wins))).any()):
        raise SteepestError(
            f"Scaling 'friction:{geom.name}' by {factor:g} would change nothing: its contacts take the friction of "
            f'the other geom. Give {geom.name} priority="{model.geom_priority.max() + 1}", or scale "friction".'
        )


# What can be scaled, and what a model lacks if that changes nothing.
_FIELDS: dict[str, tuple[Callable[[Any, str], Draws], str]] = {
    "mass": (_mass, "mass that moves"),
    "friction": (_friction, 'contact with a friction of its own. Dry friction in joints is "frictionloss"'),
    "frictionloss": (_frictionloss, "dry friction in a joint or tendon"),
    "gain": (_gain, "actuator that exerts a force"),
    "damping": (_damping, 'damping. A servo\'s kv scales with its "gain"'),
}
