"""Several methods on one budget, taking turns."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from steepest.core import trees
from steepest.core.trees import Array
from steepest.training.driver import Candidate, Driver, Report

_ADVANCE = 0.1  # A level must rise by this share, of its size or of the range seen so far, to count as progress.


class Entrant(NamedTuple):
    make: Callable[[], Driver]  # Called at its first turn: a race may be over before JAX is needed.
    patience: int  # Steps without progress that end its turn.
    patience_once_failing: int  # The same, once its episodes have been seen to end early.


@dataclasses.dataclass
class Standings:
    turn: Array
    last: Array  # Who ran last.
    idle: Array  # Steps of this turn since the last progress.
    steps: Array
    lowest: Array
    best: Array  # For each entrant, as are the rest.
    mark: Array  # Its level at its last progress.
    wins: Array
    ends_early: Array


class Race(Driver):
    """The leader runs until it stalls. Then the next entrant gets a turn, which lasts only if it takes the lead.

    Each time that the leader keeps its lead its patience doubles, so the others' share dwindles. Only training
    returns decide: validation changes nothing, and every step spent on the choice counts against the budget.
    With a `head_start`, the last entrant goes first for that many steps.
    """

    def __init__(self, entrants: Sequence[Entrant], head_start: int, description: str) -> None:
        self._entrants, self._head_start, self.description = entrants, head_start, description
        self._drivers: dict[int, Driver] = {}
        count, first = len(entrants), len(entrants) - 1 if head_start else 0
        numbers = (first, first, 0, 0, np.inf, [-np.inf] * count, [-np.inf] * count, [0] * count, [False] * count)
        self._now = Standings(*map(np.array, numbers))

    @property
    def effort(self) -> float:
        return self._driver(self._now.last).effort

    @property
    def cost(self) -> int:
        return self._driver(self._now.turn).cost

    def fits(self, remaining: int) -> bool:
        return self._next(remaining) is not None

    def advance(self, remaining: int, progress: float) -> Report:
        now, turn = self._now, self._next(remaining)
        assert turn is not None
        report = self._driver(turn).advance(remaining, progress)
        now.last, now.steps, now.idle = turn, now.steps + report.steps, now.idle + report.steps
        now.lowest = min(now.lowest, report.level)
        now.ends_early[turn] |= report.ends_early
        now.best[turn] = max(now.best[turn], report.level)
        if report.level > now.mark[turn] + _ADVANCE * min(report.level - now.lowest, abs(report.level)):
            now.mark[turn] = report.level
            now.idle = 0 if self._leads(turn) else now.idle
        if self._turn_is_over(turn, report.steps):
            now.wins[turn] += self._leads(turn) and np.isfinite(now.best).all()
            now.turn, now.idle = (turn + 1) % len(self._entrants), 0
        return report

    def candidate(self) -> Candidate:
        return self._driver(self._now.last).candidate()

    def candidates(self) -> list[Candidate]:
        return [candidate for _, driver in sorted(self._drivers.items()) for candidate in driver.candidates()]

    def snapshot(self) -> dict[str, Array]:
        drivers = {index: driver.snapshot() for index, driver in self._drivers.items()}
        return trees.flatten({"standings": dataclasses.asdict(self._now), "drivers": drivers})

    def restore(self, saved: Mapping[str, Array]) -> bool:
        self._now = Standings(**{name: np.array(value) for name, value in trees.branch(saved, "standings").items()})
        parts = {index: trees.branch(saved, f"drivers.{index}") for index in range(len(self._entrants))}
        exact = [self._driver(index).restore(part) for index, part in parts.items() if part]
        return all(exact)

    def _driver(self, index: Array) -> Driver:
        if int(index) not in self._drivers:
            self._drivers[int(index)] = self._entrants[index].make()
        return self._drivers[int(index)]

    def _next(self, remaining: int) -> int | None:
        """Whose turn it is or, if that one does not fit the budget, the next that does."""
        order = np.roll(np.arange(len(self._entrants)), -self._now.turn).tolist()
        return next((index for index in order if self._driver(index).fits(remaining)), None)

    def _leads(self, index: int) -> bool:
        return bool(self._now.best[index] > np.delete(self._now.best, index).max())

    def _turn_is_over(self, turn: int, latest_steps: int) -> bool:
        now, entrant = self._now, self._entrants[turn]
        if now.steps - latest_steps < self._head_start:
            return bool(now.steps >= self._head_start)
        patience = entrant.patience_once_failing if now.ends_early[turn] else entrant.patience
        return bool(now.idle >= patience * 2.0 ** now.wins[turn])
