"""A plan's stages on one budget."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

from steepest.core import trees
from steepest.core.trees import Array
from steepest.planning.stage import ROLES, Stage
from steepest.training.driver import Candidate, Driver, Report

_ADVANCE = 0.1  # A level must rise by this share, of its size or of the range seen so far, to count as progress.
_HOPEFUL, _SOLVED = 0.25, 0.98  # Shares of an opening's episodes that have settled.


@dataclasses.dataclass
class Standing:
    steps: int = 0
    best: float = -math.inf
    mark: float = -math.inf  # Its level at its last progress.
    wins: int = 0
    ends_early: bool = False
    marked_at: int = 0  # This and the rest are an opening's.
    lowest: float = math.inf
    settled: float = 0.0


@dataclasses.dataclass
class Turn:
    """Stages are given by their places in `ROLES`."""

    next: int
    last: int
    idle: int = 0  # Steps of this turn since the last progress.
    lowest: float = math.inf


class Schedule:
    """After any opening, the leader runs until it stalls. Then the other gets a turn, which lasts only if it leads.

    Each time that the leader keeps its lead its patience doubles, so the other's share dwindles. Only training
    returns decide: validation changes nothing, and every step spent on the choice counts against the budget.

    An opening lasts for its head start, unless it stalls sooner. It may go on while some of its episodes settle at
    the best reward that there is, and once all do it has the run to itself.
    """

    def __init__(self, stages: Sequence[Stage], make: Callable[[Stage], Driver]) -> None:
        self.stages = by_role = {stage.role: stage for stage in stages}
        # Made at their first turns, since a run may be over before it needs JAX.
        self.driver = functools.cache(lambda role: make(by_role[role]))
        self.standings = {role: Standing() for role in self.stages}
        self._head_start = self.stages["rival"].head_start if "rival" in self.stages else 0
        self.turn = Turn(*[int(self._head_start > 0)] * 2)

    @property
    def role(self) -> str:
        """Of the stage that ran last."""
        return ROLES[self.turn.last]

    @property
    def begun(self) -> list[str]:
        return [role for role, standing in self.standings.items() if standing.steps]

    @property
    def is_trying(self) -> bool:
        """Whether an opening ran last that will hand over when it stalls, so that its plateau ends nothing."""
        opens = self.role == "opening" and self.stages["opening"].patience > 0
        return opens and self.standings["opening"].settled < _SOLVED

    def upcoming(self, remaining: int) -> tuple[str, int] | None:
        """Whose turn it is or, if that one does not fit the budget, the other's; and the steps that it may take."""
        choices = [(role, remaining) for role in (ROLES[self.turn.next], ROLES[1 - self.turn.next])]
        if (opening := self.stages.get("opening")) and self.begun in ([], ["opening"]):
            own = self.standings["opening"]
            is_hopeful = own.settled >= _HOPEFUL
            if own.settled >= _SOLVED:
                choices = [("opening", remaining)]
            elif not opening.patience or own.steps - own.marked_at < opening.patience * (1 + is_hopeful):
                room = remaining if is_hopeful else min(opening.head_start - own.steps, remaining)
                choices.insert(0, ("opening", room))
        return next(((r, steps) for r, steps in choices if r in self.stages and self.driver(r).fits(steps)), None)

    def advance(self, remaining: int, progress: float) -> Report:
        upcoming = self.upcoming(remaining)
        assert upcoming is not None
        role, steps = upcoming
        report = self.driver(role).advance(steps, progress)
        self.turn.last = ROLES.index(role)
        self.standings[role].steps += report.steps
        if role == "opening":
            self._judge_opening(report)
        elif "rival" in self.stages:
            self._race(role, report)
        return report

    def candidate(self) -> Candidate:
        return self.driver(self.role).candidates()[0]

    def candidates(self) -> list[Candidate]:
        return [candidate for role in self.begun or [self.role] for candidate in self.driver(role).candidates()]

    def snapshot(self) -> dict[str, Array]:
        stages = {role: self.driver(role).snapshot() | {"standing": vars(self.standings[role])} for role in self.begun}
        return trees.flatten(stages | {"turn": vars(self.turn)})

    def restore(self, saved: Mapping[str, Array]) -> bool:
        def numbers(name: str) -> dict[str, Array]:
            return {field: value.item() for field, value in trees.branch(saved, name).items()}

        self.turn = Turn(**numbers("turn"))
        self.standings = {role: Standing(**numbers(f"{role}.standing")) for role in self.stages}
        exact = [self.driver(role).restore(trees.branch(saved, role)) for role in self.begun]
        return all(exact)

    def _judge_opening(self, report: Report) -> None:
        own = self.standings["opening"]
        own.lowest = min(own.lowest, report.level)
        own.settled = own.settled if own.settled >= _SOLVED else report.settled
        if _is_progress(report.level, own.mark, own.lowest):
            own.mark, own.marked_at = report.level, own.steps

    def _race(self, role: str, report: Report) -> None:
        turn, stage = self.turn, self.stages[role]
        own, other = self.standings[role], self.standings[ROLES[1 - turn.last]]
        turn.idle, turn.lowest = turn.idle + report.steps, min(turn.lowest, report.level)
        own.best, own.ends_early = max(own.best, report.level), own.ends_early or report.ends_early
        leads, steps = own.best > other.best, own.steps + other.steps
        if _is_progress(report.level, own.mark, turn.lowest):
            own.mark, turn.idle = report.level, 0 if leads else turn.idle
        if steps - report.steps < self._head_start:
            is_over = steps >= self._head_start
        else:
            is_over = turn.idle >= (stage.patience_once_ending if own.ends_early else stage.patience) * 2**own.wins
        if is_over:
            own.wins += leads and math.isfinite(other.best)
            turn.next, turn.idle = 1 - turn.last, 0


def _is_progress(level: float, mark: float, lowest: float) -> bool:
    return level > mark + _ADVANCE * min(level - lowest, abs(level))
