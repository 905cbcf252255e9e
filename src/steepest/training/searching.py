"""Driving a search: each generation is scored as one batch of episodes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from steepest.core import objective, seeds, trees
from steepest.core.batch import Episodes, Moments
from steepest.core.trees import Array
from steepest.estimators.score import recent_average
from steepest.evaluation.findings import STABILITY
from steepest.methods.registry import implementation
from steepest.methods.search.base import Search
from steepest.methods.search.noise import next_rounds
from steepest.methods.search.settings import SearchMethod, Surrogate
from steepest.planning.start import Start
from steepest.policy import normaliser
from steepest.policy.actors.base import Weights
from steepest.rollouts import Rollouts
from steepest.training.driver import Candidate, Driver, EpisodeBudget, Report, check_endings
from steepest.training.examiner import Examiner

_AVERAGED = 0.2
_OUTCOMES = ("returns", "lengths", "failed", "cut", "final_rewards")


def drive(settings: SearchMethod, start: Start, rollouts: Rollouts, seed: int) -> Driver:
    return (SurrogateDriver if isinstance(settings, Surrogate) else SearchDriver)(settings, start, rollouts, seed)


class SearchDriver(Driver):
    def __init__(self, settings: SearchMethod, start: Start, rollouts: Rollouts, seed: int) -> None:
        self._settings, self._start, self._rollouts, self._seed = settings, start, rollouts, seed
        actor, self._scenarios = start.actor, settings.episodes
        box = (start.weights.params.astype(float), settings.spreads(actor), *actor.search_box[1:])
        self._search: Search[Any] = implementation(settings)(settings, *box, seed)
        self._budget = EpisodeBudget(rollouts.task, self._search.population * self._scenarios)
        # Sharing a row makes a candidate's scenarios one matrix product.
        self._copies = 1 if rollouts.groups_episodes and not actor.is_users else self._scenarios
        self._moments = normaliser.empty(len(start.weights.gain))
        self._rounds, self._first_pay, self._average = 1.0, math.nan, self._search.x
        self._cleared = -math.inf

    @property
    def cost(self) -> int:
        return self._budget.cost * round(self._rounds) + self._examined

    def fits(self, remaining: int) -> bool:
        """The last generation makes do with fewer rounds."""
        return self._budget.cost + self._examined <= remaining

    def advance(self, remaining: int, progress: float) -> Report:
        search, points = self._search, self._search.ask()
        violations, hard, examined = np.zeros(()), None, 0
        if examiner := self._steering:
            limit = remaining // (self._budget.episodes + examiner.episodes(len(points)))
            centre, population = self._weights(search.x), self._weights(points)
            violations, hard, examined = examiner.judge(self._start.actor, centre, population, limit)
        episodes = self._play(points, remaining - examined)
        bonus = self._survival_bonus(episodes)
        fitness = self._by_candidate(_fitness(episodes, bonus))
        values = self._objective.value(fitness)
        if hard and self._objective.share == 0:
            values = np.minimum(values, _fitness(hard, bonus).reshape(len(points), -1).min(axis=1))
        search.tell(objective.demoted(values, self._by_candidate(episodes.failed).sum(axis=1), violations))
        self._average = recent_average(self._average, search.x, search.generation, _AVERAGED)
        if self._settings.max_rounds > 1 and fitness.shape[1] > 1:
            self._rounds = next_rounds(self._rounds, fitness, self._settings.max_rounds)
        charged = objective.with_failures_charged(episodes.returns / episodes.lengths, self._rollouts.task.horizon, 1)
        returns = np.where(episodes.failed, np.minimum(episodes.returns, charged), episodes.returns)
        level = float(np.quantile(self._objective.value(self._by_candidate(returns)), 0.75))
        return Report.of(episodes, level)._replace(steps=episodes.steps + examined)

    def candidates(self) -> list[Candidate]:
        """Under noisy returns a search wanders about its optimum, and its recent average lies closer."""
        points = (self._search.x, self._average)
        return [Candidate(self._settings.name, self._start.actor, self._weights(point)) for point in points]

    def snapshot(self) -> dict[str, Array]:
        search = self._search
        state = {"search": search.state._asdict() | {"x0": search.x0, "unit": search.sigma}, "moments": self._moments}
        state |= {"examiner": self._steering.snapshot()} if self._steering else {}
        counters = np.array([search.generation, self._budget.longest, self._rounds, self._first_pay])
        rest = {"average": self._average, "counters": counters, "delivered": self._weights(search.x)}
        return trees.flatten({"state": state, **rest})

    def restore(self, saved: Mapping[str, Array]) -> bool:
        search, own = self._search, trees.branch(saved, "state.search")
        search.state, search.x0, search.sigma = trees.refill(search.state, own), own["x0"], own["unit"]
        self._moments, self._average = Moments(**trees.branch(saved, "state.moments")), saved["average"]
        generation, longest, self._rounds, self._first_pay = saved["counters"].tolist()
        search.generation, self._budget.longest = int(generation), int(longest)
        if self._steering:
            self._steering.restore(trees.branch(saved, "state.examiner"))
        return True

    @property
    def _steering(self) -> Examiner | None:
        return self.examiner if self.examiner and self.examiner.checks.steers else None

    @property
    def _objective(self) -> objective.Objective:
        return self.examiner.specification.objective if self.examiner else objective.Objective()

    @property
    def _examined(self) -> int:
        """The most steps that the next generation takes on the hard scenarios."""
        return self._steering.episodes(self._search.population) * self._budget.longest if self._steering else 0

    def _play(self, points: Array, remaining: int) -> Episodes:
        """Every candidate meets the same scenarios. More come as further rounds, so no shape ever changes."""
        rng = seeds.generator(self._seed, seeds.Purpose.SEARCH, self._search.generation, 1)
        weights = self._weights(points)
        weights = weights._replace(params=np.repeat(weights.params, self._copies, axis=0))
        rounds: list[Episodes] = []
        while len(rounds) < round(self._rounds) and self._budget.cost <= remaining:
            scenarios, limit = np.tile(seeds.draw(rng, self._scenarios), len(points)), self._budget.limit(remaining)
            played = self._rollouts.play(
                self._start.actor,
                weights,
                scenarios,
                seeds.Purpose.SEARCH,
                limit=limit,
                measure=self._settings.normalise,
            )
            self._cleared = check_endings(self._rollouts, self._start.actor, weights, scenarios, played, self._cleared)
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
        is_settled = self._start.actor.products and self._moments.variance.all()
        if (inputs := episodes.inputs) and not is_settled:
            if not self._settings.stays_close:
                fitness = self._by_candidate(objective.fitness(episodes)).mean(axis=1)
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
        settings = self._settings
        if not settings.bonus_share or self._first_pay <= 0:
            return settings.survival_bonus
        pay = float(np.median(episodes.returns / episodes.lengths))
        if math.isnan(self._first_pay):
            self._first_pay = pay
        return settings.survival_bonus + settings.bonus_share * max(min(self._first_pay, pay), 0.0)

    def _weights(self, params: Array) -> Weights:
        weights = self._start.weights._replace(params=params.astype(self._start.weights.params.dtype))
        return normaliser.applied(np, weights, self._moments) if self._settings.normalise else weights


class SurrogateDriver(SearchDriver):
    """One point at a time. Its failures and each bound's excess come from the same episodes as its return."""

    _search: Any

    @property
    def _examined(self) -> int:
        return len(self._corners) * self._budget.longest

    @property
    def _corners(self) -> Array:
        return self.examiner.specification.task.corner_scenarios if self.examiner else np.zeros(0, np.uint64)

    def advance(self, remaining: int, progress: float) -> Report:
        search, actor, rollouts, examiner = self._search, self._start.actor, self._rollouts, self._steering
        search.is_exact = bool(self.examiner and self.examiner.specification.task.is_deterministic)
        # Enough points share their scenarios to show a slope and a curvature, whatever those scenarios add.
        block = 0 if search.is_exact else search.generation // (2 * search.size + 2)
        weights = self._weights(search.ask()[0])
        drawn = seeds.draw(seeds.generator(self._seed, seeds.Purpose.SEARCH, block, 1), self._scenarios)
        scenarios, episodes, excess = np.append(drawn, self._corners), None, np.zeros(0)
        limit = min(remaining // len(scenarios), rollouts.task.max_steps)
        if examiner:
            found = examiner.read(actor, weights, scenarios, limit=limit)
            episodes, excess = found.episodes, found.excess.max(axis=0)[STABILITY:]
            search.weights = np.where(np.arange(len(excess)) > len(examiner.specification.asked), 1e-3, 1.0)
        episodes = episodes or rollouts.play(actor, weights, scenarios, seeds.Purpose.SEARCH, limit=limit)
        self._budget.note(episodes)
        self._cleared = check_endings(rollouts, actor, weights, scenarios, episodes, self._cleared)
        failure = (episodes.failed * (2 - episodes.lengths / rollouts.task.max_steps)).mean()
        returns = episodes.returns - self._survival_bonus(episodes) * episodes.lengths
        search.report(block, failure, self._objective.value(returns[: len(drawn)]), excess)
        return Report.of(episodes, float(episodes.returns.mean()))

    def candidates(self) -> list[Candidate]:
        return super().candidates()[:1]


def _fitness(episodes: Episodes, survival_bonus: float) -> Array:
    return objective.fitness(episodes._replace(returns=episodes.returns - survival_bonus * episodes.lengths))
