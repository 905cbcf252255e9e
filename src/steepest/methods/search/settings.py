"""Settings of the methods that search a parameter space. Step sizes are in units of sigma."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.methods.declare import Method, choice, count, number, positive, switch
from steepest.policy.actors.base import Actor
from steepest.tasks.base import Task

MAX_POPULATION = 1_000_000
MAX_GENERATION_NUMBERS = 500_000_000
MAX_MODELLED = 100


@dataclass(frozen=True, kw_only=True)
class SearchMethod(Method):
    family = "search"
    stays_close: ClassVar[bool] = False  # Whether its candidates are so alike that all of them may set the normaliser.
    sigma: float = positive(None, "size of a perturbation of a policy's parameters")
    episodes: int = count(None, "scenarios that each candidate meets in a round")
    max_rounds: int = count(None, "the most rounds in a generation, as noisy returns call for them", high=1000)
    survival_bonus: float = number(None, "taken off each step's reward")
    bonus_share: float = number(None, "and this share of what a step paid the first generation", high=1)
    normalise: bool = switch(True, "normalise observations")

    def candidates(self, size: int) -> int:
        """In a generation, for `size` parameters."""
        return int(vars(self)["population"])

    def spreads(self, actor: Actor) -> Array:
        """The size of a perturbation of each parameter."""
        return self.sigma * actor.search_box[0]

    def check(self, task: Task, actor: Actor) -> None:
        # A compiled network shares a row of parameters among a candidate's episodes.
        candidates, shared = self.candidates(actor.size), task.cheap and not actor.is_users
        held = candidates * max(actor.size, self.episodes * (min(actor.width, actor.size) if shared else actor.size))
        if held > MAX_GENERATION_NUMBERS:
            raise SteepestError(
                f"{self.name} would play {candidates * self.episodes:,} episodes at once, each with {actor.size:,} "
                f"parameters; the limit is {MAX_GENERATION_NUMBERS:,} numbers. "
                "Use fewer episodes, or a smaller population or policy."
            )

    def least_steps(self, size: int, episode_steps: int) -> int:
        return self.candidates(size) * self.episodes * episode_steps


@dataclass(frozen=True, kw_only=True)
class ES(SearchMethod):
    """Evolution strategies: the score-function gradient of a Gaussian over parameters."""

    name = "es"
    population: int = count(None, "candidates in a generation", high=MAX_POPULATION)
    antithetic: bool = switch(True, "sample in mirrored pairs")
    ranks: bool = switch(True, "use ranks in place of returns")
    baseline: str = choice("others", "none, the mean's own return, or the others' mean", "none", "centre", "others")
    standardise: bool = switch(True, "divide by the spread of the returns or ranks")
    step_size: float = positive(None, "for the mean")
    spread_step_size: float = number(0.1, "for each parameter's log spread; 0 keeps it fixed")

    def __post_init__(self) -> None:
        super().__post_init__()
        alone = self.population == 1 and not self.antithetic and self.baseline != "centre"
        if alone and (self.ranks or self.baseline == "others"):
            raise SteepestError("A lone candidate has no rank and no others. Set ranks=false and baseline=none.")

    def candidates(self, size: int) -> int:
        """Pairs make an odd number even, and the centre's own return takes one more."""
        return self.population + self.antithetic * (self.population % 2) + (self.baseline == "centre")


@dataclass(frozen=True, kw_only=True)
class ARS(SearchMethod):
    """Augmented random search: mirrored directions, the best kept, the step scaled by their returns."""

    name = "ars"
    stays_close = True
    directions: int = count(None, "mirrored pairs in a generation", high=MAX_POPULATION)
    top: int = count(None, "how many of them to keep", high=MAX_POPULATION)
    step_size: float = positive(None, "in units of sigma")
    offset_sigma: float = positive(None, "for the last layer's offsets, in units of sigma")

    def candidates(self, size: int) -> int:
        return 2 * self.directions

    def spreads(self, actor: Actor) -> Array:
        offsets = np.arange(actor.size) >= actor.size - actor.bias * actor.actions.outputs
        return super().spreads(actor) * np.where(offsets, self.offset_sigma, 1.0)


@dataclass(frozen=True, kw_only=True)
class FD(SearchMethod):
    """Central differences along each coordinate, and a normalised step."""

    name = "fd"
    delta: float = positive(0.3, "half the distance between the two points, in units of the step")
    step_size: float = positive(1.0, "first step, in units of sigma; it grows while directions agree")

    def candidates(self, size: int) -> int:
        return 2 * size


@dataclass(frozen=True, kw_only=True)
class CMA(SearchMethod):
    """CMA-ES, with a diagonal covariance when a full one would be too large."""

    name = "cma"
    population: int = count(None, "candidates in a generation", low=2, high=MAX_POPULATION)
    max_full: int = count(500, "the most parameters that get a full covariance", low=0, high=10_000)


@dataclass(frozen=True, kw_only=True)
class GA(SearchMethod):
    """A genetic algorithm: truncation selection, mutation, and elites scored afresh."""

    name = "ga"
    population: int = count(None, "candidates in a generation", low=2, high=MAX_POPULATION)
    parents: float = positive(0.25, "share of them that breed", high=1)
    elites: int = count(2, "the best few, carried over unchanged", low=0, high=MAX_POPULATION)


@dataclass(frozen=True, kw_only=True)
class Uniform(SearchMethod):
    """Sample in a box and keep the best."""

    name = "uniform"
    population: int = count(None, "candidates in a generation, the best so far among them", low=2, high=MAX_POPULATION)
    radius: float = positive(8.0, "half the box's width, in units of sigma, where there are no bounds")


@dataclass(frozen=True, kw_only=True)
class Surrogate(SearchMethod):
    """Fits a Gaussian process to all results so far, and tries its best guess. For few parameters and episodes."""

    name = "surrogate"
    optimism: float = number(1.0, "standard deviations of the model that are added to a guess")
    normalise: bool = switch(False, "must stay off: the model needs each point to keep its meaning")

    def candidates(self, size: int) -> int:
        return 1

    def check(self, task: Task, actor: Actor) -> None:
        if self.normalise or actor.size > MAX_MODELLED:
            raise SteepestError(
                f"surrogate models up to {MAX_MODELLED} parameters, without a normaliser; this policy has "
                f"{actor.size:,}. Use a smaller policy, or cma."
            )
