"""Every method by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from steepest.core.errors import SteepestError, unknown
from steepest.methods.declare import Method, count, positive
from steepest.methods.off_policy.settings import DPG
from steepest.methods.on_policy.settings import NPG, PPO, REINFORCE, TRPO
from steepest.methods.search.settings import ARS, CMA, ES, FD, GA, Uniform


@dataclass(frozen=True, kw_only=True)
class Auto(Method):
    """Chooses from the task's sizes and kind, and switches when progress stalls."""

    name = "auto"


@dataclass(frozen=True, kw_only=True)
class Nominal(Method):
    """Fit A and B by least squares, and use the fit's Riccati gain. For linear systems."""

    name = "nominal"
    episodes: int | None = count(None, "rollouts between fits; by default a tenth of those so far")
    excitation: float | None = positive(
        None, "noise on the inputs, in typical inputs; by default 1, or enough to match the system's own noise"
    )


METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Auto, REINFORCE, NPG, TRPO, PPO, DPG, ES, ARS, FD, CMA, GA, Uniform, Nominal)
}

# Settings that format 1 lacks, with the values that its runs had in effect.
_ADDED: dict[str, dict[str, Any]] = {"dpg": {"whiten": False, "daring": 0.0, "caution": 0.0}}
# Defaults that were once stored as numbers, and that are now left open.
_ONCE_FIXED = {"ars": {"step_size": 1.5}, "dpg": {"effort": 0.015, "smoothing": 0.08, "average": 7000} | _ADDED["dpg"]}


def migrated(record: Mapping[str, Any]) -> dict[str, Any]:
    """A stored record of a `method` and its `settings`, with any settings that have been added since."""
    return {**record, "settings": _ADDED.get(record["method"], {}) | record["settings"]}


def as_stored(method: Method, stored: Mapping[str, Any]) -> Method:
    """`method`, with the former defaults under which a stored run began."""
    former = _ONCE_FIXED.get(method.name, {}).items()
    return method.replace({k: v for k, v in former if getattr(method, k) is None and stored.get(k) == v})


def settings_for(method: str | Method | type[Method], changes: Mapping[str, Any] | None = None) -> Method:
    if isinstance(method, str):
        if method.lower() not in METHODS:
            raise unknown("method", method, METHODS)
        method = METHODS[method.lower()]
    if isinstance(method, type) and issubclass(method, Method):
        method = method()
    if not isinstance(method, Method):
        raise SteepestError(f"A method is a name or settings such as steepest.TRPO(), not {method!r}.")
    if changes and isinstance(method, Auto):
        raise SteepestError(f"auto has no settings. To set {', '.join(changes)}, name a method with --method.")
    return method.replace(changes or {})
