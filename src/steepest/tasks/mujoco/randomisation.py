"""Scaling a MuJoCo model's masses, friction, gains and damping for each episode."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from steepest.core import seeds
from steepest.core.errors import SteepestError, unknown
from steepest.core.trees import Array
from steepest.tasks.mujoco.model import mujoco

# For each thing that can be randomised: the kind of object that has it, and the model's arrays that scale.
_RANDOMISABLE = {
    "mass": ("body", ("body_mass", "body_inertia")),
    "friction": ("geom", ("geom_friction",)),
    "gain": ("actuator", ("actuator_gainprm", "actuator_biasprm")),
    "damping": ("joint", ("dof_damping",)),
}


class _Range(NamedTuple):
    low: float
    high: float
    draws: dict[str, Array]  # For each of the model's arrays, which draw scales each row; -1 for none.


class Randomiser:
    def __init__(self, model: Any, ranges: Mapping[str, Any]) -> None:
        self._model = model
        self._ranges = [_parse(model, name, span) for name, span in ranges.items()]
        self.fields = sorted({field for each in self._ranges for field in each.draws})

    def draw(self, streams: Array) -> dict[str, Array]:
        """Each scaled array, with a row for each seed in `streams`."""
        scaled = {field: getattr(self._model, field)[None] for field in self.fields}
        for index, (low, high, draws) in enumerate(self._ranges):
            count = 1 + max(rows.max(initial=0) for rows in draws.values())
            factors = low + (high - low) * seeds.uniform(np, seeds.derive(streams, np.array([index], np.uint64)), count)
            for field, rows in draws.items():
                by_row = np.where(rows >= 0, factors[:, rows], 1.0)
                scaled[field] = scaled[field] * by_row.reshape(by_row.shape + (1,) * (scaled[field].ndim - 2))
        return scaled


def lookup(owner: Any, kind: str, name: str) -> Any:
    try:
        return getattr(owner, kind)(name)
    except KeyError as error:
        raise SteepestError(f"The MuJoCo model has no such {kind}. {error.args[0]}") from error


def _parse(model: Any, name: str, span: Any) -> _Range:
    what, _, target = name.partition(":")
    if what not in _RANDOMISABLE:
        raise unknown("field to randomize", what, _RANDOMISABLE)
    if np.shape(span) != (2,) or not 0 <= span[0] <= span[1] < np.inf or (what == "mass" and span[0] == 0):
        raise SteepestError(f"randomize[{name!r}] must be factors (low, high), such as (0.8, 1.2), not {span!r}.")
    kind, fields = _RANDOMISABLE[what]
    rows = model.dof_jntid if kind == "joint" else np.arange(len(getattr(model, fields[0])))
    if target:
        rows = np.where(rows == lookup(model, kind, target).id, 0, -1)
    if what == "gain" and (model.actuator_gaintype[rows >= 0] > int(mujoco.mjtGain.mjGAIN_AFFINE)).any():
        raise SteepestError('Only the gain of a motor or a servo can be scaled. Name each one, as "gain:NAME".')
    draws = dict.fromkeys(fields, rows)
    if what == "friction" and not target:
        # A contact takes the larger friction of its two geoms, so separate factors would seldom lower it.
        draws = {"geom_friction": np.zeros_like(rows)}
        draws |= {"pair_friction": np.zeros(model.npair, int)} if model.npair else {}
    return _Range(span[0], span[1], draws)
