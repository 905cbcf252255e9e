"""Two methods on one budget: each runs while it is getting somewhere."""

from collections.abc import Mapping, Sequence

import numpy as np

from steepest import trees
from steepest.training.driver import Candidate, Driver, Report
from steepest.trees import Array


class Race(Driver):
    """The first driver runs until it stalls; then the other takes over, and so on.

    Only training returns decide, so validation changes nothing and every step of the choice is counted.
    """

    def __init__(self, drivers: Sequence[Driver], patience: Sequence[int]) -> None:
        self._drivers = drivers
        self.description = f"{drivers[0].description}, and {drivers[1].description} where it stalls"
        self._state = {
            "turn": np.zeros((), int),
            "last": np.zeros((), int),
            "patience": np.array(patience, float),
            "idle": np.zeros(2),  # Steps since each one's level last rose.
            "spent": np.zeros(2),
            "best": np.full(2, -np.inf),
            "worst": np.full(2, np.inf),
        }

    @property
    def effort(self) -> float:  # type: ignore[override]
        return self._drivers[int(self._state["last"])].effort

    @property
    def cost(self) -> int:
        return min(driver.cost for driver in self._drivers)

    def advance(self, remaining: int, progress: float) -> Report:
        state, turn = self._state, int(self._state["turn"])
        if not self._drivers[turn].fits(remaining):
            turn = 1 - turn
        report = self._drivers[turn].advance(remaining, progress)
        best = state["best"]
        state["worst"][turn] = min(state["worst"][turn], report.level)
        state["spent"][turn] += report.steps
        state["idle"][turn] += report.steps
        margin = 0.1 * (max(best.max(), report.level) - state["worst"].min())
        if report.level > best[turn] + margin:
            best[turn], state["idle"][turn] = report.level, 0
        state["last"][...] = turn
        if state["idle"][turn] >= state["patience"][turn]:
            state["idle"][turn] = 0
            if best[turn] > best[1 - turn] > -np.inf:
                state["patience"][turn] *= 4
            state["turn"][...] = 1 - turn
        return report

    def candidate(self) -> Candidate:
        return self._drivers[int(self._state["last"])].candidate()

    def candidates(self) -> list[Candidate]:
        return [driver.candidate() for driver in self._drivers]

    def snapshot(self) -> dict[str, Array]:
        return trees.flatten({"race": self._state, "drivers": [driver.snapshot() for driver in self._drivers]})

    def restore(self, saved: Mapping[str, Array]) -> bool:
        self._state = {name: np.array(value) for name, value in trees.branch(saved, "race").items()}
        exact = [driver.restore(trees.branch(saved, f"drivers.{i}")) for i, driver in enumerate(self._drivers)]
        return all(exact)
