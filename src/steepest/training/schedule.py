"""A plan's stages on one budget."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from steepest.core import trees
from steepest.core.batch import Batch
from steepest.core.trees import Array
from steepest.planning import memory
from steepest.planning.stage import ROLES, Stage
from steepest.training.driver import Candidate, Driver, Report

_ADVANCE = 0.1  # A level must rise by this share, of its size or of the range seen so far, to count as progress.
_HOPEFUL, _SOLVED = 0.25, 0.98  # Shares of recent episodes that have settled.
_CREEP = 3  # Times its patience.


@dataclasses.dataclass
class Standing:
    steps: int = 0
    best: float = -math.inf
    lowest: float = math.inf
    mark: float = -math.inf  # Its level at its last progress,
    marked_at: int = 0  # and its steps then, or when its turn began.
    wins: int = 0
    ends_early: bool = False
    settled: float = 0.0

    @property
    def idle(self) -> int:
        return self.steps - self.marked_at


@dataclasses.dataclass
class Turn:
    """Stages are given by their places in `ROLES`."""

    next: int  # In the race.
    last: int
    handed: float = -math.inf  # The main stage's mark when its policy was last handed on to be finished.
    is_finishing: bool = False


class Schedule:
    """An opening, a race, and a finish. Only training decides: validation changes nothing, and every step counts.

    The opening lasts for its head start, unless it stalls sooner. It may go on while some of its episodes settle at
    the best reward that there is, and once all do it has the run to itself.

    In the race the leader runs until it stalls, and its patience doubles each time that it keeps its lead. A rival's
    turn lasts only if it leads. The main stage can go further, so its turn lasts while it improves.

    When the main stage stalls ahead of all others, or the budget is nearly spent, the finish takes up its policy.
    """

    def __init__(self, stages: Sequence[Stage], make: Callable[[Stage], Driver]) -> None:
        self._make = make
        self._begin(stages)

    def _begin(self, stages: Sequence[Stage]) -> None:
        self.stages = by_role = {stage.role: stage for stage in stages}
        make = self._make  # Drivers are made at their first turns, since a run may be over before it needs JAX.
        self.driver = functools.cache(lambda role: make(by_role[role]))
        self.standings = {role: Standing() for role in ROLES}
        self._head_start = by_role["rival"].head_start if "rival" in by_role else 0
        first = int(self._head_start > 0)
        self.turn = Turn(first, first)
        self._watched: list[Batch] = []

    @property
    def role(self) -> str:
        """Of the stage that ran last."""
        return ROLES[self.turn.last]

    @property
    def begun(self) -> list[str]:
        return [role for role in self.stages if self.standings[role].steps]

    @property
    def is_trying(self) -> bool:
        """Whether a plateau ends nothing: an opening will hand over, or the main stage may be catching up."""
        own, patience = self.standings[self.role], self.stages[self.role].patience
        if self.role == "opening":
            return patience > 0 and own.settled < _SOLVED
        return self.role == "main" and own.best < self.standings["rival"].best and own.idle < patience

    @property
    def is_creeping(self) -> bool:
        """Whether a gradient has long been at the optimum, where it could gain a little more for ever."""
        own = self.standings[self.role]
        return own.settled >= _SOLVED and own.idle > _CREEP * self.stages[self.role].patience > 0

    def upcoming(self, remaining: int) -> tuple[str, int] | None:
        """Whose turn it is or, if that one does not fit the budget, the other's; and the steps that it may take."""
        choices = [(role, remaining) for role in (ROLES[self.turn.next], ROLES[1 - self.turn.next])]
        if self.turn.is_finishing:
            choices.insert(0, ("finish", remaining))
        elif (opening := self.stages.get("opening")) and self.begun in ([], ["opening"]):
            own = self.standings["opening"]
            is_hopeful = own.settled >= _HOPEFUL
            if own.settled >= _SOLVED:
                choices = [("opening", remaining)]
            elif not opening.patience or own.idle < opening.patience * (1 + is_hopeful):
                room = remaining if is_hopeful else min(opening.head_start - own.steps, remaining)
                choices.insert(0, ("opening", room))
        return next(((r, steps) for r, steps in choices if r in self.stages and self.driver(r).fits(steps)), None)

    def advance(self, remaining: int, progress: float) -> Report:
        upcoming = self.upcoming(remaining)
        assert upcoming is not None
        (role, steps), turn = upcoming, self.turn
        own, takes_over = self.standings[role], self.role == "opening" != role and self.is_trying
        if role == "finish" and self.role == "main":
            self.driver(role).adopt(self.candidate().weights)
        report = self.driver(role).advance(steps, progress)
        turn.last = ROLES.index(role)
        self._note(role, report)
        if role == "finish":
            turn.is_finishing = own.settled >= _SOLVED or own.idle < self.stages[role].patience
        elif role != "opening" and self.stages["main"].patience:
            self._race(role, report.steps, remaining - report.steps)
        begins_again = own.steps - report.steps < self.stages[role].watch and self._watch(report.batch)
        return report._replace(is_fresh_start=takes_over or begins_again, batch=None)

    def candidate(self) -> Candidate:
        return self.driver(self.role).candidates()[0]

    def candidates(self) -> list[Candidate]:
        return [candidate for role in self.begun or [self.role] for candidate in self.driver(role).candidates()]

    def snapshot(self) -> dict[str, Array]:
        stages = {role: self.driver(role).snapshot() | {"standing": vars(self.standings[role])} for role in self.begun}
        return trees.flatten(stages | {"turn": vars(self.turn), "watched": self._joined() if self._watched else None})

    def restore(self, saved: Mapping[str, Array]) -> bool:
        def numbers(name: str) -> dict[str, Array]:
            return {field: value.item() for field, value in trees.branch(saved, name).items()}

        self.turn = Turn(**numbers("turn"))
        self.standings = {role: Standing(**numbers(f"{role}.standing")) for role in ROLES}
        self._watched = [Batch(**watched)] if (watched := trees.branch(saved, "watched")) else []
        exact = [self.driver(role).restore(trees.branch(saved, role)) for role in self.begun]
        return all(exact)

    def _watch(self, batch: Any) -> bool:
        """Whether the transitions have now shown a need for memory. The main stage then begins again, alone."""
        main = self.stages["main"]
        self._watched.append(Batch._make(map(np.array, batch)))
        if self.standings["main"].steps < main.watch:
            return False
        history, self._watched = memory.needed_history(self._joined(), self.candidate().actor.actions), []
        if history > 1:
            self._begin([main.remembering(history)])
        return history > 1

    def _joined(self) -> Batch:
        return Batch._make(map(np.concatenate, zip(*self._watched, strict=True)))

    def _note(self, role: str, report: Report) -> None:
        own, level = self.standings[role], report.level
        own.steps += report.steps
        own.best, own.lowest = max(own.best, level), min(own.lowest, level)
        own.ends_early |= report.ends_early
        own.settled = own.settled if own.settled >= _SOLVED else report.settled
        if level > own.mark + _ADVANCE * min(level - own.lowest, abs(level)):
            own.mark = level
            own.marked_at = own.steps if role != "rival" or own.best > self.standings["main"].best else own.marked_at

    def _race(self, role: str, taken: int, remaining: int) -> None:
        turn, stage, rival, finish = self.turn, self.stages[role], self.stages.get("rival"), self.stages.get("finish")
        own, other = self.standings[role], self.standings[ROLES[1 - turn.last]]
        leads = own.best > other.best
        patience = (stage.patience_once_ending if own.ends_early else stage.patience) * 2 ** (own.wins * leads)
        if role == "main" and rival and other.wins and not leads:  # A search that leads must not starve it.
            patience = max(patience, rival.patience * 2 ** (other.wins - 1))
        steps = own.steps + other.steps
        is_over = steps >= self._head_start if steps - taken < self._head_start else own.idle >= patience
        if finish and role == "main" and leads and own.best > self.standings["opening"].best and own.mark > turn.handed:
            turn.is_finishing = is_over or remaining <= finish.head_start
            if turn.is_finishing:
                steps = self.standings["finish"].steps
                turn.handed, self.standings["finish"] = own.mark, Standing(steps, marked_at=steps)
        if is_over:
            own.wins, own.marked_at = own.wins + (leads and (math.isfinite(other.best) or not rival)), own.steps
            turn.next = 1 - turn.last if rival else 0
