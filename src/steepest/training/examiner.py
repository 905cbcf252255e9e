"""Holding candidates to a specification on the scenarios where it is hardest to meet.

Random scenarios seldom hit a range's ends. So a search's centre is audited now and then, the hardest scenarios found
are kept, and every candidate replays those. Each bound also keeps a reserve, for what is harder than any of them.
"""

import functools
from collections.abc import Mapping

import numpy as np

from steepest.core import objective, seeds, trees
from steepest.core.batch import Episodes
from steepest.core.seeds import Purpose
from steepest.core.trees import Array
from steepest.evaluation.findings import FAILURE, SLACK, STABILITY, Findings, Loops, measured
from steepest.evaluation.trajectory import Recording
from steepest.planning.plan import Checks
from steepest.planning.recipe import Recipe
from steepest.policy.actors.base import Actor, Weights
from steepest.policy.policy import Policy
from steepest.rollouts import Rollouts
from steepest.rollouts.pieces import join_episodes
from steepest.tasks.plant.task import Plant

TASKS_OWN = 3  # The place of the task's own requirements among the kinds of violation.
_BLOCK = 32  # Episodes at once: one shape compiles once, and a recording stays small.
_POOL = 2**15  # Scenarios whose first states are looked through for extremes.
_RUNNERS_UP = 4  # The spread of this many hardest scenarios shows how much harder another may be.
_MOST_RESERVE, _NEAR = 0.1, -0.25  # Shares of a bound.
_LEAST_DECAY = 0.01  # Of the slowest mode over an episode: the least reserve of stability.
_HOPELESS = 60  # Generations without a stable candidate, after which the return decides among the unstable.


class Examiner:
    def __init__(self, recipe: Recipe, checks: Checks, rollouts: Rollouts) -> None:
        self.specification, self.checks, self._rollouts, self._seed = (
            recipe.specification,
            checks,
            rollouts,
            recipe.seed,
        )
        probe = recipe.policy.weights if isinstance(recipe.policy, Policy) else None
        self._loops = functools.cache(functools.partial(Loops, self.specification, probe=probe))
        self._measures = {name: self.specification.measures[name] for name in self.specification.names("measure")}
        sources = [each.source for each in self.specification.requirements]
        self._is_margin = np.array([False, True, *(source == "margin" for source in sources)])
        # The first `checks.analysed` of the hard scenarios are for the margins, which cost more than episodes.
        self.hard = seeds.draw(self._generator(0), checks.hard)
        self._used, self._reserve = np.zeros(checks.hard), np.zeros(len(self._is_margin))
        self._generation, self._audit_at, self._unstable_for = 0, 0, 0
        self.is_alert = bool(sources or self.specification.needs_episodes)  # Or else only once instability shows.

    def read(
        self,
        actor: Actor,
        weights: Weights,
        scenarios: Array,
        analysed: int | None = None,
        *,
        limit: int | None = None,
        to_show: bool = False,
    ) -> Findings:
        """For one policy or a population, with margins on the first `analysed` scenarios."""
        specification, shape = self.specification, (*weights.params.shape[:-1], len(scenarios))
        margins = self._loops(actor)(weights, scenarios[:analysed], to_show)
        if not (specification.needs_episodes or (to_show and specification.asked)):
            return Findings(specification, shape, None, {}, margins)
        population, total = np.atleast_2d(weights.params), int(np.prod(shape))
        pieces = [
            self._play(
                actor, weights._replace(params=population[rows // len(scenarios)]), scenarios[rows % shape[-1]], limit
            )
            for rows in np.split(np.arange(total), range(_BLOCK, total, _BLOCK))
        ]
        measures = {name: np.hstack([values[name] for _, values in pieces]) for name in self._measures}
        return Findings(specification, shape, join_episodes([played for played, _ in pieces]), measures, margins)

    def violations(self, excess: Array) -> Array:
        """From each column's worst excess to `[..., 5]`, in order of weight: failure, instability, the user's
        requirements, the task's, and the reserves."""
        asked = 2 + len(self.specification.asked)
        parts = [*np.split(excess, [1, 2, asked], axis=-1), (excess + self._reserve * self.is_alert)[..., 1:]]
        result = np.stack(list(map(objective.violation, parts)), axis=-1)
        if not self.has_hope:
            result[..., -1] *= result[..., STABILITY] == 0
            result[..., STABILITY] = result[..., STABILITY] > 0
        return result

    def episodes(self, population: int) -> int:
        """The most that the next generation plays here."""
        audit = self.checks.audit + self.checks.hard + len(self.specification.task.corner_scenarios)
        is_due = self._generation >= self._audit_at
        return (population * self.checks.hard + audit * is_due) * self.specification.needs_episodes

    def merits(self, actor: Actor, weights: Weights, scenarios: Array) -> tuple[Array, int]:
        """A population's order on these scenarios, the higher the better, and the steps that it took."""
        rows = weights._replace(params=np.repeat(weights.params, len(scenarios), axis=0))
        played = self._rollouts.play(actor, rows, np.tile(scenarios, len(weights.params)), Purpose.SEARCH)
        found = self.read(actor, weights, scenarios)
        values = self.specification.objective.value(objective.fitness(played).reshape(found.shape))
        failures, violations = played.failed.reshape(found.shape).sum(axis=1), self.violations(found.excess.max(axis=1))
        return objective.demoted(values, failures, violations), played.steps + steps_of(found)

    def judge(self, actor: Actor, centre: Weights, population: Weights, limit: int) -> tuple[Array, Array | None, int]:
        """A generation's violations, its episodes on the hard scenarios, and the steps that both took."""
        steps = self._audit(actor, centre, limit) if self._generation >= self._audit_at else 0
        self._generation += 1
        if not (self.is_alert and self.checks.hard):
            return np.zeros(()), None, steps
        found = self.read(actor, population, self.hard, self.checks.analysed, limit=limit)
        excess = found.excess
        self._used[excess.argmax(axis=1)[excess.max(axis=1) > -self._reserve]] = self._generation
        if self._unstable_for < _HOPELESS:
            self._unstable_for = (self._unstable_for + 1) * bool((excess[..., STABILITY].max(axis=1) > 0).all())
        return self.violations(excess.max(axis=1)), found.episodes, steps + steps_of(found)

    @property
    def has_hope(self) -> bool:
        return self.checks.steers and self._unstable_for < _HOPELESS

    @functools.cached_property
    def survey(self) -> Array:
        """The scenarios on which validation looks for violations, besides the hard ones."""
        return self._scenarios(self._generator(1), np.zeros(0, np.uint64))

    def closing(self, actor: Actor, weights: Weights, fresh: Array = None) -> Findings:
        """On scenarios that nothing was tuned or chosen on, and the corners."""
        fresh = seeds.draw(self._generator(4), self.checks.closing) if fresh is None else fresh
        return self.read(actor, weights, np.append(fresh, self.specification.task.corner_scenarios), to_show=True)

    def standing(self, found: Findings) -> list[float]:
        """One policy's violations without the reserves: the smaller the better."""
        return list(self.violations(found.excess.max(axis=0))[:-1])

    def snapshot(self) -> dict[str, Array]:
        counters = np.array([self._generation, self._audit_at, self._unstable_for, self.is_alert])
        return {"hard": self.hard.copy(), "used": self._used.copy(), "reserve": self._reserve, "counters": counters}

    def restore(self, saved: Mapping[str, Array]) -> None:
        self.hard, self._used, self._reserve = (saved[name].copy() for name in ("hard", "used", "reserve"))
        self._generation, self._audit_at, self._unstable_for, self.is_alert = saved["counters"].tolist()

    def _audit(self, actor: Actor, centre: Weights, limit: int) -> int:
        """Keep each column's hardest scenario in place of the one that has least lately held a candidate back."""
        others = self._scenarios(self._generator(2, self._generation), self.hard)
        scenarios = np.append(self.hard, others[~np.isin(others, self.hard)])
        found = self.read(actor, centre, scenarios, limit=limit)
        excess, slots = found.excess, np.arange(len(self.hard))
        hardest = [
            (scenarios[each.argmax()], each.max(), is_margin)
            for each, is_margin in zip(excess.T, self._is_margin, strict=True)
        ]
        if found.episodes and self.specification.objective.share == 0:
            hardest.append((scenarios[objective.worst(found.episodes)], 0.0, False))
        for scenario, worst, is_margin in sorted(hardest, key=lambda each: each[1]):
            own = slots[: self.checks.analysed] if is_margin else slots[self.checks.analysed :]
            if worst > _NEAR and len(own):
                slot = own[np.where(self.hard[own] == scenario, -1, self._used[own]).argmin()]
                self.hard[slot], self._used[slot] = scenario, self._generation + 0.5
        top = np.sort(excess, axis=0)[-_RUNNERS_UP:]
        spread = np.where((top[0] > SLACK) & (top[-1] < -SLACK), (top[-1] - top[0]) / 2, 0)
        self._reserve = 0.7 * self._reserve + 0.3 * np.minimum(spread, _MOST_RESERVE)
        self._reserve[[FAILURE, STABILITY]] = 0, max(self._reserve[STABILITY], _LEAST_DECAY)
        self.is_alert |= bool((excess[:, STABILITY] > 0).any())
        is_blank = not self.is_alert and (excess == SLACK).all()
        self._audit_at = self._generation + self.checks.every + is_blank * 2 * self._generation
        return steps_of(found)

    def _scenarios(self, rng: np.random.Generator, beyond: Array) -> Array:
        """The corners, random scenarios, and some whose first states are extreme, as those of `beyond` are."""
        task, drawn = self.specification.task, seeds.draw(rng, self.checks.audit)
        if self.checks.steers and (pool := self._pool) is not None:
            known, states, count = *pool, len(drawn) // 2 // _RUNNERS_UP
            directions = rng.normal(size=(count, states.shape[1]))
            if len(hard := np.flatnonzero(np.isin(known, beyond))):
                directions[::2] = 0.5 * directions[::2] + states[rng.choice(hard, len(directions[::2]))]
            extreme = np.argpartition(directions @ -states.T, _RUNNERS_UP, axis=1)[:, :_RUNNERS_UP]
            drawn = np.append(np.unique(known[extreme]), rng.choice(known, len(drawn) // 2, replace=False))
        return np.append(task.corner_scenarios, drawn)

    @functools.cached_property
    def _pool(self) -> tuple[Array, Array] | None:
        """Many scenarios, and what varies among their first states, in standard units. A reset costs little."""
        if not (isinstance(task := self.specification.task, Plant) and task.traceable):
            return None
        known = seeds.draw(self._generator(3), _POOL)
        states = task.first_states(known)
        return (known, (states - states.mean(axis=0)) / states.std(axis=0)) if states.size else None

    def _play(
        self, actor: Actor, weights: Weights, scenarios: Array, limit: int | None
    ) -> tuple[Episodes, dict[str, Array]]:
        count, task = len(scenarios), self.specification.task
        rows = (
            np.arange(_BLOCK if self._rollouts.path == "compiled" and not self._rollouts.is_counted else count) % count
        )
        weights, record = weights._replace(params=weights.params[rows]), bool(self._measures)
        played = self._rollouts.play(
            actor,
            weights,
            scenarios[rows],
            "examine",
            limit=limit and min(limit, self._rollouts.task.max_steps),
            record=record,
            info=True,
        )
        measures = {}
        if record:
            recording = Recording(
                self._rollouts.task if not isinstance(task, Plant) else task, actor, scenarios[rows], played
            )
            episodes = (None if played.failed[index] else recording.trajectory(index) for index in range(count))
            measures = measured(self._measures, episodes)
        kept = trees.map_leaves(lambda _, field: field[:count], Episodes(*played[:5], info=played.info))
        return kept, measures

    def _generator(self, *counters: int) -> np.random.Generator:
        return seeds.generator(self._seed, Purpose.AUDIT, *counters)


def steps_of(found: Findings) -> int:
    return found.episodes.steps if found.episodes else 0
