"""The margins' names, and their values over scenarios."""

import collections
import dataclasses
from collections.abc import Mapping

import numpy as np

from steepest.core.errors import unknown
from steepest.core.trees import Array

# Each margin's value for (an unstable loop, a stable plant with no feedback).
LIMITS = {
    "peak_sensitivity": (np.inf, 1.0),
    "gain_margin": (1.0, np.inf),
    "gain_margin_up": (1.0, np.inf),
    "gain_margin_down": (1.0, np.inf),
    "phase_margin": (0.0, np.inf),
    "delay_margin": (0.0, np.inf),
}
STABLE = 1 - 1e-10  # A pole on the unit circle may be rounded to just inside it.
SIDES = ("_at_inputs", "_at_outputs")
NAMES = ("spectral_radius", "stable", *(name + side for name in LIMITS for side in ("", *SIDES)))


def higher_is_worse(name: str) -> bool:
    return name.startswith(("spectral_radius", "peak_sensitivity"))


@dataclasses.dataclass(frozen=True, eq=False)
class Margins:
    """An array over scenarios for each of `NAMES`, as an attribute. Without an equilibrium it is NaN, and not stable.

    Attributes:
        reasons: Why each scenario has no margins, or "" where it has them.
        outdone: Whether the episode ends earning clearly more than rest at the equilibrium would, as a gait does.
    """

    values: Mapping[str, Array]
    reasons: Array
    dt: float | None
    outdone: Array

    def __getattr__(self, name: str) -> Array:
        if name not in (values := vars(self).get("values", {})):
            raise AttributeError(str(unknown("margin", name, values)))
        return values[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.values]

    @property
    def exists(self) -> Array:
        return self.reasons == ""

    @property
    def worst(self) -> dict[str, float]:
        """Over the scenarios that have margins."""
        found = {name: values[self.exists] for name, values in self.values.items() if self.exists.any()}
        return {name: (each.max() if higher_is_worse(name) else each.min()).item() for name, each in found.items()}

    @property
    def notes(self) -> list[str]:
        counts = collections.Counter(self.reasons[~self.exists]).items()
        return [f"No margins in {count:,} of {self.reasons.size:,} scenarios: {reason}." for reason, count in counts]

    def __repr__(self) -> str:
        worst, count, lines = self.worst, self.exists.sum(), []
        if unstable := count - self.stable.sum():
            radius = f"the spectral radius reaches {worst['spectral_radius']:.6g}"
            lines = [f"The loop is not stable in {unstable:,} of {count:,} scenarios: {radius}."]
        elif count:
            forms = {"spectral_radius": "{:.6g}", "peak_sensitivity": "{:.3g}", "gain_margin": "×{:.3g}"}
            forms |= {"phase_margin": "{:.3g}°", "delay_margin": "{:.3g} " + ("s" if self.dt else "steps")}
            figures = (f"{name.replace('_', ' ')} {forms[name].format(worst[name])}" for name in forms if name in worst)
            lines = [f"Stable in {count:,} of {self.reasons.size:,} scenarios. At worst: {', '.join(figures)}."]
        return "\n".join(lines + self.notes)
