"""Driving a search: each generation is scored as one batch of episodes."""

import math
from collections.abc import Mapping

import numpy as np

from steepest.core import seeds, trees
from steepest.core.batch import Episodes
from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.methods import search as searches
from steepest.methods.search.base import MAX_GENERATION_NUMBERS
from steepest.methods.search.noise import next_rounds
from steepest.methods.search.settings import ARS, SearchMethod
from steepest.policy import normaliser
from steepest.policy.actors.controller import ControllerActor
from steepest.policy.actors.network import Network, Weights
from steepest.rollouts import Rollouts
from steepest.tasks.base import Task
from steepest.training.driver import Candidate, Driver, EpisodeBudget, Report
from steepest.training.start import Start

_BONUS_SHARE = 0.9
_OFFSET_SHARE = 0.1
_AVERAGED = 0.2  # About this share of the generations, the latest, make up the average.
_OUTCOMES = ("returns", "lengths", "failed", "cut", "final_rewards")


class SearchDriver(Driver):
    def __init__(self, settings: SearchMethod, start: Start, rollouts: Rollouts, seed: int) -> None:
        self._settings, self._start, self._rollouts, self._seed = settings, start, rollouts, seed
        self.description = f"{settings.name} ({start.actor})"
        actor = start.actor
        sigma: Array = settings.sigma or default_sigma(settings, start)
        low: Array = -np.inf
        high: Array = np.inf
        if isinstance(actor, ControllerActor):
            if not actor.controller.start.size:
                raise SteepestError("This Controller has no parameters to tune.")
            sigma, low, high = sigma * actor.controller.scale, actor.controller.low, actor.controller.high
        elif isinstance(settings, ARS) and not actor.hidden and actor.bias and actor.actions.continuous:
            # Offsets that wander as far as the gains would pin the actions at their bounds.
            sigma = sigma * np.where(np.arange(actor.size) < actor.size - actor.actions.outputs, 1.0, _OFFSET_SHARE)
        self._search = searches.create(settings, start.weights.params.astype(float), sigma, low, high, seed)
        self._scenarios = settings.episodes or default_scenarios(rollouts.task, start)
        self._budget = EpisodeBudget(rollouts.task, self._search.population * self._scenarios)
        # Sharing a row makes a candidate's scenarios one matrix product.
        self._copies = 1 if rollouts.groups_episodes and isinstance(actor, Network) else self._scenarios
        held = self._search.population * self._copies * self._search.size
        if max(held, self._budget.episodes * min(width(actor), self._search.size)) > MAX_GENERATION_NUMBERS:
            raise SteepestError(
                f"{settings.name} would play {self._budget.episodes:,} episodes at once, each with "
                f"{self._search.size:,} parameters; the limit is {MAX_GENERATION_NUMBERS:,} numbers. "
                "Use fewer episodes, or a smaller population or policy."
            )
        self._adapts = start.adapts and settings.normalise
        self._moments = normaliser.empty(len(start.weights.gain))
        self._rounds, self._first_pay, self._average = 1.0, math.nan, self._search.x

    @property
    def cost(self) -> int:
        return self._budget.cost * round(self._rounds)

    @property
    def effort(self) -> float:
        """Wide `ars` moves its policy seldom for the steps that it takes, so it needs validating less often."""
        is_wide = isinstance(self._settings, ARS) and self._search.population >= 32
        return 0.5 if is_wide and not self._rollouts.task.cheap else 1.0

    def fits(self, remaining: int) -> bool:
        """The last generation makes do with fewer rounds."""
        return self._budget.cost <= remaining

    def advance(self, remaining: int, progress: float) -> Report:
        episodes = self._play(self._search.ask(), remaining)
        shifted = episodes._replace(returns=episodes.returns - self._survival_bonus(episodes) * episodes.lengths)
        fitness = self._by_candidate(shifted.fitness())
        self._search.tell(fitness.mean(axis=1))
        self._average = self._average + (self._search.x - self._average) / (1 + _AVERAGED * self._search.generation)
        if self._settings.episodes is None and self._scenarios > 1:
            self._rounds = next_rounds(self._rounds, fitness)
        # With costs for rewards, an episode that fails soon must not look good to a race.
        charged = 2 * episodes.returns * self._rollouts.task.horizon / episodes.lengths
        returns = np.where(episodes.failed, np.minimum(episodes.returns, charged), episodes.returns)
        level = float(np.quantile(self._by_candidate(returns).mean(axis=1), 0.75))
        return Report.of(episodes, level, {"method": self._settings.name})

    def candidate(self) -> Candidate:
        return Candidate(self._settings.name, self._start.actor, self._weights(self._search.x))

    def candidates(self) -> list[Candidate]:
        """Under noisy returns a search wanders about its optimum, and its recent average lies closer."""
        latest = self.candidate()
        return [latest, latest._replace(weights=self._weights(self._average))]

    def snapshot(self) -> dict[str, Array]:
        numbers = (self._search.generation, self._budget.longest, self._rounds, self._first_pay)
        return trees.flatten((self._search.state, self._moments, self._average, np.array(numbers)))

    def restore(self, saved: Mapping[str, Array]) -> bool:
        template = (self._search.state, self._moments, self._average, np.zeros(0))
        self._search.state, self._moments, self._average, numbers = trees.refill(template, saved)
        generation, longest, self._rounds, self._first_pay = numbers.tolist()
        self._search.generation, self._budget.longest = int(generation), int(longest)
        return True

    def _play(self, points: Array, remaining: int) -> Episodes:
        """Every candidate meets the same scenarios. More come as further rounds, so no shape ever changes."""
        rng = seeds.generator(self._seed, seeds.Purpose.SEARCH, self._search.generation, 1)
        weights = self._weights(points)
        weights = weights._replace(params=np.repeat(weights.params, self._copies, axis=0))
        rounds: list[Episodes] = []
        while len(rounds) < round(self._rounds) and self.fits(remaining):
            played = self._rollouts.play(
                self._start.actor,
                weights,
                np.tile(seeds.draw(rng, self._scenarios), len(points)),
                seeds.Purpose.SEARCH,
                limit=self._budget.limit(remaining),
                measure=self._adapts,
            )
            self._budget.note(played)
            self._note_inputs(played)
            rounds.append(played)
            remaining -= played.steps
        joined: dict[str, Array] = {name: np.hstack([getattr(part, name) for part in rounds]) for name in _OUTCOMES}
        return Episodes(**joined, faults=sum((part.faults for part in rounds), ()))

    def _note_inputs(self, episodes: Episodes) -> None:
        """Candidates that run away must not set the inputs' scale, so only the better half count.

        ARS is the exception: its candidates stay close together, and it is defined on all that they see.
        Moving an input's centre changes what its products mean, so with those the first moments are kept.
        """
        actor = self._start.actor
        is_settled = isinstance(actor, Network) and actor.products and self._moments.variance.all()
        if (inputs := episodes.inputs) and not is_settled:
            if not isinstance(self._settings, ARS):
                fitness = self._by_candidate(episodes.fitness()).mean(axis=1)
                inputs = inputs._replace(count=inputs.count * np.repeat(fitness >= np.median(fitness), self._copies))
            self._moments = normaliser.merge(np, self._moments, normaliser.pool(np, inputs))

    def _by_candidate(self, outcomes: Array) -> Array:
        """`[candidates, scenarios]`, from one value for each episode of each round."""
        population = self._search.population
        return outcomes.reshape(-1, population, self._scenarios).swapaxes(0, 1).reshape(population, -1)

    def _survival_bonus(self, episodes: Episodes) -> float:
        """What a step pays for nothing. Left in, it teaches a search to stand still.

        The estimate is most of what a step paid the first, aimless generation. It stays below what a step
        pays now, so surviving is never made to look like a loss.
        """
        if self._settings.survival_bonus is not None:
            return self._settings.survival_bonus
        if self._start.warm or self._rollouts.task.termination != "neutral" or self._first_pay <= 0:
            return 0.0
        pay = float(np.median(episodes.returns / episodes.lengths))
        if math.isnan(self._first_pay):
            self._first_pay = pay
        return _BONUS_SHARE * max(min(self._first_pay, pay), 0.0)

    def _weights(self, params: Array) -> Weights:
        weights = self._start.weights._replace(params=params.astype(self._start.weights.params.dtype))
        if self._adapts:
            return weights._replace(centre=self._moments.mean, gain=normaliser.gain(np, self._moments))
        return weights


def width(actor: Network | ControllerActor) -> int:
    """About the most numbers that a step holds at once for each episode."""
    if isinstance(actor, ControllerActor):
        return max(actor.observations.size, actor.controller.start.size)
    return max(map(max, actor.shapes))


def default_sigma(settings: SearchMethod, start: Start) -> float:
    """A perturbation that moves each output by a like amount, however many inputs there are."""
    actor = start.actor
    sigma = 0.3 if isinstance(actor, ControllerActor) else 0.3 / math.sqrt(max(rows for rows, _ in actor.shapes))
    if not isinstance(settings, ARS):
        return sigma
    # Its sigma never adapts, and blurs the optimum. Only a small policy whose actions saturate gains from a wide one.
    if isinstance(actor, ControllerActor) or start.warm or not actor.actions.bounded.all():
        return sigma / 5
    return float(np.clip(3 / actor.size, sigma / 2, 2 * sigma))


def default_scenarios(task: Task, start: Start) -> int:
    """A short episode says little about a candidate, and a task that can fail needs its hard cases met."""
    least = 4 if task.termination == "failure" else 2 if start.warm else 1
    return int(np.clip(400 // task.horizon, least, 8))
