"""Settings of the methods that search a parameter space. Step sizes are in units of sigma."""

from dataclasses import dataclass

from steepest.core.errors import SteepestError
from steepest.methods.declare import choice, count, number, positive, switch
from steepest.methods.usual import Resizable, UsualCount, UsualStep

MAX_POPULATION = 1_000_000


@dataclass(frozen=True, kw_only=True)
class SearchMethod(Resizable):
    sigma: float | None = positive(None, "size of a perturbation of a policy's parameters")
    episodes: int | None = count(None, "scenarios that each candidate meets")
    survival_bonus: float | None = number(None, "taken off each step's reward; by default it is estimated")
    normalise: bool = switch(True, "normalise observations")


@dataclass(frozen=True, kw_only=True)
class ES(SearchMethod):
    """Evolution strategies: the score-function gradient of a Gaussian over parameters."""

    name = "es"
    population: int = count(UsualCount(32), "candidates in a generation", high=MAX_POPULATION)
    antithetic: bool = switch(True, "sample in mirrored pairs")
    ranks: bool = switch(True, "use ranks in place of returns")
    baseline: str = choice("others", "none, the mean's own return, or the others' mean", "none", "centre", "others")
    standardise: bool = switch(True, "divide by the spread of the returns or ranks")
    step_size: float = positive(UsualStep(1.0), "for the mean")
    spread_step_size: float = number(0.1, "for each parameter's log spread; 0 keeps it fixed")

    def __post_init__(self) -> None:
        super().__post_init__()
        alone = self.population == 1 and not self.antithetic and self.baseline != "centre"
        if alone and (self.ranks or self.baseline == "others"):
            raise SteepestError("A lone candidate has no rank and no others. Set ranks=false and baseline=none.")


@dataclass(frozen=True, kw_only=True)
class ARS(SearchMethod):
    """Augmented random search: mirrored directions, the best kept, the step scaled by their returns."""

    name = "ars"
    directions: int | None = count(None, "mirrored pairs in a generation; 4 to 16, by size", high=MAX_POPULATION)
    top: int | None = count(None, "how many of them to keep; all, or 8 of a default 16", high=MAX_POPULATION)
    step_size: float | None = positive(None, "in units of sigma: 1.5, or 2.5 with a default 16 directions")


@dataclass(frozen=True, kw_only=True)
class FD(SearchMethod):
    """Central differences along each coordinate, and a normalised step."""

    name = "fd"
    delta: float = positive(0.3, "half the distance between the two points, in units of the step")
    step_size: float = positive(1.0, "first step, in units of sigma; it grows while directions agree")


@dataclass(frozen=True, kw_only=True)
class CMA(SearchMethod):
    """CMA-ES, with a diagonal covariance when a full one would be too large."""

    name = "cma"
    population: int | None = count(None, "candidates in a generation", low=2, high=MAX_POPULATION)
    max_full: int = count(500, "the most parameters that get a full covariance", low=0, high=10_000)


@dataclass(frozen=True, kw_only=True)
class GA(SearchMethod):
    """A genetic algorithm: truncation selection, mutation, and elites scored afresh."""

    name = "ga"
    population: int = count(UsualCount(32), "candidates in a generation", low=2, high=MAX_POPULATION)
    parents: float = positive(0.25, "share of them that breed", high=1)
    elites: int = count(2, "the best few, carried over unchanged", low=0, high=MAX_POPULATION)


@dataclass(frozen=True, kw_only=True)
class Uniform(SearchMethod):
    """Sample in a box and keep the best."""

    name = "uniform"
    population: int = count(
        UsualCount(32), "candidates in a generation, the best so far among them", low=2, high=MAX_POPULATION
    )
    radius: float = positive(8.0, "half the box's width, in units of sigma, where there are no bounds")
