"""Every method by name."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from steepest.core.errors import SteepestError, unknown
from steepest.methods.declare import Method
from steepest.methods.first_order.settings import BPTT
from steepest.methods.model_based.settings import Nominal
from steepest.methods.off_policy.settings import DPG
from steepest.methods.on_policy.settings import NPG, PPO, REINFORCE, TRPO
from steepest.methods.search.settings import ARS, CMA, ES, FD, GA, Surrogate, Uniform


@dataclass(frozen=True, kw_only=True)
class Auto(Method):
    """Chooses from the task's sizes and kind, and switches when progress stalls."""

    name = "auto"


# The simplest first. Implementations are named, not imported: JAX takes longer to load than many searches to finish.
_IMPLEMENTATIONS: dict[type[Method], str] = {
    Uniform: "search.selection:UniformSampling",
    ARS: "search.gradient:RandomSearch",
    FD: "search.gradient:FiniteDifferences",
    ES: "search.gradient:EvolutionStrategy",
    GA: "search.selection:Genetic",
    CMA: "search.cma:CovarianceAdaptation",
    Surrogate: "search.surrogate:SurrogateSearch",
    Nominal: "model_based.nominal",
    REINFORCE: "on_policy.first_order:Reinforce",
    NPG: "on_policy.natural:Natural",
    TRPO: "on_policy.natural:Natural",
    PPO: "on_policy.first_order:Proximal",
    DPG: "off_policy.dpg:DeterministicGradient",
    BPTT: "first_order.bptt",
}
METHODS = {method.name: method for method in _IMPLEMENTATIONS} | {Auto.name: Auto}


def implementation(settings: Method) -> Any:
    return pkgutil.resolve_name(f"steepest.methods.{_IMPLEMENTATIONS[METHODS[settings.name]]}")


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
