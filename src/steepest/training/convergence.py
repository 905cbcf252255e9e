"""When validation has stopped improving."""

import dataclasses

import numpy as np

from steepest.training.scoring import Scored

_ADVANCE = 0.01  # Of the return, or of its rise since the first if that is less.
_IDLE = 0.4  # Of the run.


@dataclasses.dataclass
class Marks:
    """The last real advances, of full validations and of screens."""

    first: float | None = None  # The first return seen.
    mark: float | None = None
    marked_at: int = 0
    begun_at: int = 0  # Where the steps start by which convergence is judged.
    judged_at: int = 0  # The mark could last have moved then: only a full validation moves it.
    screen_mark: list[float] | None = None  # The failures and the mean.
    screen_marked_at: int = 0

    def begin_again(self, steps: int) -> None:
        """A method that starts afresh is not stalled for being behind the best so far."""
        self.begun_at, self.first, self.screen_mark = steps, None, None

    def note_screen(self, screened: Scored) -> None:
        self.first = screened.mean if self.first is None else self.first
        failures, (fewest, mark) = int(screened.failed.sum()), self.screen_mark or (np.inf, None)
        if failures < fewest or (failures == fewest and self._is_advance(screened.mean, mark)):
            self.screen_mark, self.screen_marked_at = [failures, screened.mean], screened.steps

    def note_champion(self, champion: Scored, is_sounder: bool) -> None:
        if is_sounder or self._is_advance(champion.mean, self.mark):
            self.mark, self.marked_at = champion.mean, champion.steps

    def has_stalled(self, patience: int) -> bool:
        """No real advance for `patience` steps, nor for the last 40% of the run.

        Full validations are too rare to show a steady climb, so screens must have stopped advancing as well.
        """
        steps = self.judged_at - self.begun_at
        has_risen = self.mark != self.first and self.marked_at >= self.begun_at
        has_moved = self.mark is not None and (has_risen or steps > 4 * patience)
        return has_moved and self.judged_at - max(self.marked_at, self.screen_marked_at) > max(patience, _IDLE * steps)

    def awaits_judgement(self, patience: int, steps: int) -> bool:
        """Whether one more full validation without an advance would end the run."""
        would_stall = dataclasses.replace(self, judged_at=steps).has_stalled(patience)
        return patience > 0 and would_stall and not self.has_stalled(patience)

    def _is_advance(self, mean: float, mark: float | None) -> bool:
        return mean - (mark or 0.0) > _ADVANCE * min(abs(mean - (self.first or 0.0)), abs(mean))
