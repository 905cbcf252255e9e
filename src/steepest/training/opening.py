"""A quick try that comes before the main method, where the budget can spare it."""

from collections.abc import Mapping

from steepest.core import trees
from steepest.core.trees import Array
from steepest.training.driver import Candidate, Driver, Report

_UNDECIDED = -1


class Opening(Driver):
    """The opener gets `steps`, once, if the budget is twice that. It is there to meet a target, which ends the run."""

    def __init__(self, opener: Driver, main: Driver, steps: int, description: str) -> None:
        self._opener, self._main, self._steps, self.description = opener, main, steps, description
        self._left, self._is_open, self._has_opened = _UNDECIDED, False, False

    @property
    def effort(self) -> float:
        return self._latest.effort

    @property
    def cost(self) -> int:
        return self._latest.cost

    def fits(self, remaining: int) -> bool:
        return self._opener.fits(self._allowance(remaining)) or self._main.fits(remaining)

    def advance(self, remaining: int, progress: float) -> Report:
        allowance = self._allowance(remaining)
        self._is_open = self._opener.fits(allowance)
        if not self._is_open:
            self._left = 0
            return self._main.advance(remaining, progress)
        report = self._opener.advance(allowance, progress)
        self._left, self._has_opened = allowance - report.steps, True
        return report

    def candidate(self) -> Candidate:
        return self._latest.candidate()

    def candidates(self) -> list[Candidate]:
        opened = self._opener.candidates() if self._has_opened else []
        return opened if self._is_open else opened + self._main.candidates()

    def snapshot(self) -> dict[str, Array]:
        own = {"left": self._left, "is_open": self._is_open, "driver": self._opener.snapshot()}
        return self._main.snapshot() | trees.flatten({"opening": own if self._has_opened else None})

    def restore(self, saved: Mapping[str, Array]) -> bool:
        self._left = 0
        if own := trees.branch(saved, "opening"):
            self._left, self._is_open, self._has_opened = int(own["left"]), bool(own["is_open"]), True
            self._opener.restore(trees.branch(own, "driver"))
        return self._main.restore(saved)

    @property
    def _latest(self) -> Driver:
        return self._opener if self._is_open else self._main

    def _allowance(self, remaining: int) -> int:
        if self._left == _UNDECIDED:
            return self._steps if remaining >= 2 * self._steps else 0
        return min(self._left, remaining)
