"""What episodes and margins show of a specification, as numbers to rank by and as a table to read."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from steepest.core.batch import Episodes
from steepest.core.errors import SteepestError
from steepest.core.statistics import rate_bound
from steepest.core.trees import Array
from steepest.evaluation.margins import STABLE, Analyser, Margins, obstacle
from steepest.evaluation.requirements import Measures, Requirement, Specification
from steepest.evaluation.trajectory import Trajectory
from steepest.policy.actors.base import Actor, Weights

FAILURE, STABILITY = 0, 1  # The columns of an excess that come before the requirements'.
SLACK = -1e6
_SHOWN = ("peak_sensitivity", "gain_margin", "phase_margin", "delay_margin")
_MOST_CHANNELS = 64  # Beyond them a frequency response takes seconds, so it is only found when it is required.


def measured(measures: Measures, episodes: Iterable[Trajectory | None]) -> dict[str, Array]:
    """NaN for an episode that is None."""
    rows = [[np.nan if one is None else _number(name, f(one)) for name, f in measures.items()] for one in episodes]
    return dict(zip(measures, np.array(rows).T, strict=True))


def _number(name: str, value: Any) -> float:
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError) as error:
        raise SteepestError(f"The measure {name!r} must give one number for each episode: {error}.") from error


class Loops:
    """One actor's margins, or None where there can be none. Unless some are required, they never stop a run."""

    def __init__(self, specification: Specification, actor: Actor, probe: Weights | None = None) -> None:
        task, self._required = specification.task, specification.names("margin")
        self._shown = _SHOWN * (task.observations.size + task.actions.size <= _MOST_CHANNELS)
        self._is_asked = any(each.source == "margin" and not each.is_default for each in specification.requirements)
        self._analyser = None if obstacle(task, actor) else Analyser(task, actor, probe)

    def __call__(self, weights: Weights, scenarios: Array, to_show: bool = False) -> Margins | None:
        if self._analyser is None or not len(scenarios):
            return None
        try:
            return self._analyser(weights, scenarios, [*self._required, *self._shown * to_show])
        except (TypeError, ValueError, NotImplementedError) as error:  # JAX's, for code that has no derivative.
            if self._is_asked:
                raise SteepestError(f"The margins that are required could not be found: {error}") from error
            return None


@dataclasses.dataclass(frozen=True, eq=False)
class Findings:
    """Arrays are `[scenarios]` or `[candidates, scenarios]`. The margins may be of the first scenarios only."""

    specification: Specification
    shape: tuple[int, ...]
    episodes: Episodes | None
    measures: Mapping[str, Array]
    margins: Margins | None

    @functools.cached_property
    def excess(self) -> Array:
        """`[..., scenarios, columns]`, above 0 where broken: failure, stability, and then each requirement."""
        specification, played = self.specification, self.episodes
        excess = np.full((*self.shape, 2 + len(specification.requirements)), SLACK)
        if played:
            early = 2 - played.lengths / specification.task.max_steps
            excess[..., FAILURE] = np.where(played.failed, np.maximum(early, 1), SLACK).reshape(self.shape)
        if self.margins and specification.needs_stability:
            growth = np.nan_to_num((self.margins.spectral_radius - STABLE) * specification.task.horizon, nan=SLACK)
            growth = np.where(self.margins.outdone, SLACK, growth).clip(SLACK, -SLACK)
            if growth.ndim == 2:  # Losing the equilibrium must not be a way out of instability.
                growth = np.where(self.margins.exists, growth, growth.max(axis=0))
            excess[..., : growth.shape[-1], STABILITY] = growth
        for column, each in enumerate(specification.requirements, 2):
            values = self._values(each)
            excess[..., : values.shape[-1], column] = each.excess(values)
        return excess

    @property
    def breaches(self) -> Array:
        """For each scenario: 2 if it is unstable, and 1 more if it breaks one of the user's requirements."""
        broken, asked = self.excess > 0, len(self.specification.asked)
        return 2 * broken[..., STABILITY] + broken[..., 2 : 2 + asked].any(axis=-1)

    @property
    def diverges(self) -> bool:
        """Whether a pole is outside the unit circle by more than rounding."""
        return bool((self.excess[..., STABILITY] > 1e-6 * self.specification.task.horizon).any())

    @property
    def shown_margins(self) -> Margins | None:
        """None if no scenario has any, unless some were required and the reason matters."""
        is_of_use = self.margins and (self.margins.exists.any() or self.specification.names("margin"))
        return self.margins if is_of_use else None

    def rows(self, start: "Findings | None" = None) -> list[dict[str, Any]]:
        """One for each requirement. The user's imply stability and no failure, which get a row if they are broken."""
        rows = []
        implied = (Requirement("no failure", "failed", 1, 0, "failure"), Requirement("stable", "spectral_radius", 1, 1))
        for column, each in enumerate((*implied, *self.specification.requirements)):
            broken, count = self.excess[:, column] > 0, self.shape[0] - len(self.specification.task.corner_scenarios)
            if column >= 2 or (broken.any() and self.specification.asked and each.text not in self.specification.asked):
                rows.append(
                    {
                        "requirement": each.text,
                        "name": each.name,
                        "worst": self._worst(each, column),
                        "met": not broken.any(),
                        "excess": float(self.excess[:, column].max()),
                        "broken": int(broken.sum()),
                        "scenarios": len(broken),
                        "failure_rate_bound": rate_bound(int(broken[:count].sum()), count),
                        "default": each.is_default,
                        **({"start": start._worst(each, column)} if start else {}),
                    }
                )
        return rows

    def _worst(self, each: Requirement, column: int) -> float:
        """NaN if a scenario does not give it."""
        return float(
            each.sign * (np.fmax if column == STABILITY else np.maximum).reduce(each.sign * self._values(each))
        )

    def _values(self, each: Requirement) -> Array:
        if each.source == "margin":
            return self.margins.values[each.name] if self.margins else np.full(self.shape, np.nan)
        played = self.episodes
        assert played is not None
        if each.source == "failure":
            return played.failed.astype(float)
        values = self.measures[each.name] if each.source == "measure" else played.returns
        if each.source == "info":
            extremes = (played.info or {}).get(each.name)
            values = np.nan if extremes is None else extremes.max if each.sign > 0 else extremes.min
        return np.where(played.failed, np.nan, values).reshape(self.shape)  # What was cut short shows nothing.


def are_met(rows: Iterable[Mapping[str, Any]]) -> bool:
    return all(row["met"] or row["default"] for row in rows)


def answer(rows: list[dict[str, Any]], margins: Margins | None) -> dict[str, Any]:
    """The part of a summary that says what holds, as JSON values."""
    result = {"met": are_met(rows), "requirements": rows} if rows else {}
    return result | ({"margins": margins.worst, "stability": str(margins)} if margins else {})
