"""What `evaluate` and `sweep` hand back, and how it reads."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from steepest.core import objective
from steepest.core.errors import whole_number
from steepest.core.statistics import Interval, mean_interval
from steepest.core.trees import Array
from steepest.evaluation import endings, paired, plots
from steepest.evaluation.findings import Findings, answer, are_met
from steepest.evaluation.margins import Margins
from steepest.evaluation.paired import Verdict
from steepest.evaluation.requirements import Specification
from steepest.evaluation.trajectory import Trajectory
from steepest.reports import requirements
from steepest.reports.tables import Table, percent, show
from steepest.tasks.base import Task

_FAULTS_SHOWN = 3
_VERDICTS = {
    "better": "The policy is better than the baseline.",
    "worse": "The policy is worse than the baseline.",
    "unclear": "Neither is clearly better.",
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """One policy's episodes. Each array has an entry for each scenario.

    Attributes:
        failed: The episode gave a number that is not finite, or ended in what the task declares a failure.
        successes: `is_success` in each episode's last `info`, as 1, 0 or NaN; None if the task gives none.
        faults: Where each such number appeared.
        measures: The user's own measures, by name.
        trajectories: `trajectories[i]` is episode i. Unless they were recorded, it is played again on demand.
        facts: Exact results, where the task allows them.
        notes: What the numbers do not show, such as episodes that were cut short.
        baseline: The baseline's evaluation on the same scenarios.
    """

    task: Task
    seeds: Array
    returns: Array
    lengths: Array
    failed: Array
    successes: Array | None
    faults: tuple[str, ...]
    measures: Mapping[str, Array]
    trajectories: Sequence[Trajectory]
    facts: Mapping[str, Any]
    notes: list[str]
    _specification: Specification
    _findings: Callable[[], Findings]  # Margins take seconds to compile, so they are found on demand.
    baseline: "Evaluation | None" = None

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def std(self) -> float:
        return float(self.returns.std(ddof=1)) if len(self.returns) > 1 else float("nan")

    @property
    def interval(self) -> Interval:
        return mean_interval(self.returns)

    @property
    def failure_rate(self) -> float:
        return float(self.failed.mean())

    @property
    def success_rate(self) -> float | None:
        return objective.success_rate(self.successes)

    @property
    def can_fail(self) -> bool:
        """False if the task has no notion of failure, and no episode gave a number that is not finite."""
        return bool(self.failed.any()) or endings.can_fail(self.task)

    @property
    def value(self) -> float:
        """The objective: the mean return, unless another was asked for."""
        return float(self._specification.objective.value(self.returns))

    @property
    def margins(self) -> Margins | None:
        """Of the first 1,000 scenarios; with requirements, of all and then the corners. None where there are none."""
        return self._findings().shown_margins

    @property
    def requirements(self) -> list[dict[str, Any]]:
        """A row for each. `start` is the baseline's worst value."""
        if not self._specification.requirements:
            return []
        return self._findings().rows(self.baseline._findings() if self.baseline else None)

    @property
    def met(self) -> bool:
        return are_met(self.requirements)

    @property
    def breaches(self) -> Array:
        """For each scenario: 2 if the loop is unstable, and 1 more if a requirement is broken."""
        return self._findings().breaches[: len(self.returns)]

    @property
    def worst(self) -> int:
        """The index of the worst episode: the earliest failure, or else the lowest return."""
        return objective.worst(self)

    @property
    def difference(self) -> Interval | None:
        """The mean of (return - the baseline's return) over all scenarios. `verdict` also weighs failures."""
        return None if self.baseline is None else mean_interval(self.returns - self.baseline.returns)

    @property
    def verdict(self) -> Verdict | None:
        """Against the baseline: "better", "worse" or "unclear".

        The better is never the one that fails or breaks requirements more often, and is never unstable.
        """
        if (rival := self.baseline) is None:
            return None
        found = paired.verdict(self, rival, self._specification.objective, (self.breaches, rival.breaches))
        winner, loser = (each._findings() for each in ((self, rival) if found == "better" else (rival, self)))
        on_corners = [each.breaches[len(self.returns) :].sum() for each in (winner, loser)]
        return "unclear" if winner.diverges or on_corners[0] > on_corners[1] else found

    def plot(self, path: str | Path | None = None, episode: int | None = None) -> Any:
        """A Matplotlib figure of one episode's states and actions, by default the worst; saved if given a path."""
        episode = whole_number("episode", self.worst if episode is None else episode, 0, len(self.returns) - 1)
        episodes = {name: side.trajectories[episode] for name, side in self._sides().items()}
        return plots.draw(self.task, episodes, f"{self.task.label}, episode {episode}", path)

    def summary(self) -> dict[str, Any]:
        """The result as JSON values."""
        result = {
            **self.facts,
            **self.interval.columns("return"),
            "return_std": self.std,
            "episodes": len(self.returns),
            "length": float(self.lengths.mean()),
            "failure_rate": self.failure_rate,
            **_success(self),
            "worst_return": float(self.returns[self.worst]),
            "returns": self.returns.tolist(),
            "faults": list(self.faults),
            "notes": self.notes,
            "measures": {name: float(values.mean()) for name, values in self.measures.items()},
            **answer(self.requirements, self.margins),
        }
        if self.baseline and (difference := self.difference):
            ends = {"mean": difference.mean, "low": difference.low, "high": difference.high}
            result |= {"baseline": self.baseline.summary(), "difference": ends, "verdict": self.verdict}
        return result

    def __repr__(self) -> str:
        return f"Evaluation(mean={self.mean:.6g}, episodes={len(self.returns)}, failures={self.failed.sum()})"

    def __str__(self) -> str:
        sides = self._sides()
        columns = [side._cells(any(each.can_fail for each in sides.values())) for side in sides.values()]
        names = {name: None for column in columns for name in column}
        rows = [[name, *(column.get(name, "") for column in columns)] for name in names]
        lines = [
            Table([f"{len(self.returns)} episodes of {self.task.label}", *sides], rows).to_text(),
            *(f"{name.capitalize()}: {side.margins}" for name, side in sides.items() if side.margins),
            *requirements.lines(self.requirements, "baseline"),
            *self._comparison(),
        ]
        for name, side in sides.items():
            lines += [f"Fault ({name}): {fault}" for fault in side.faults[:_FAULTS_SHOWN]]
            if len(side.faults) > _FAULTS_SHOWN:
                lines.append(f"... and {len(side.faults) - _FAULTS_SHOWN} more.")
        return "\n".join([*lines, *_notes(sides.values())])

    def _sides(self) -> dict[str, "Evaluation"]:
        return {"policy": self, **({"baseline": self.baseline} if self.baseline else {})}

    def _cells(self, can_fail: bool) -> dict[str, str]:
        worst, share = self.worst, self._specification.objective.share
        ending = f", failed at step {self.lengths[worst]}" if self.failed[worst] else ""
        return {
            "mean return": f"{self.mean:.6g}" + (f" (sd {self.std:.3g})" if len(self.returns) > 1 else ""),
            "95% interval": "{:.6g} to {:.6g}".format(*self.interval[1:]),
            **({f"mean of the worst {percent(share)}": f"{self.value:.6g}"} if 0 < share < 1 else {}),
            "worst episode": f"{self.returns[worst]:.6g} (no. {worst}{ending})",
            "mean length": f"{self.lengths.mean():.6g}",
            **({} if self.success_rate is None else {"success rate": f"{self.success_rate:.0%}"}),
            **({"failures": f"{self.failed.sum()} ({self.failure_rate:.0%})"} if can_fail else {}),
            **{name: f"{x.mean():.4g} ({x.min():.4g} to {x.max():.4g})" for name, x in self.measures.items()},
            **{name.replace("_", " "): show(value, digits=6) for name, value in self.facts.items()},
        }

    def _comparison(self) -> list[str]:
        if self.baseline is None:
            return []
        differences = paired.surviving_differences(self, self.baseline)
        lines = [_VERDICTS[str(self.verdict)]]
        if self.verdict == "unclear" and any(side._findings().diverges for side in self._sides().values()):
            lines[0] += " An unstable loop is never called better."
        if len(differences) == len(self.returns):
            return [*lines, f"Difference in return: {self.difference}."]
        lines.append(f"It fails in {self.failed.sum()} scenarios, and the baseline in {self.baseline.failed.sum()}.")
        if len(differences):
            lines.append(
                f"Difference in return on the {len(differences)} that both survive: {mean_interval(differences)}."
            )
        return lines


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """An evaluation for each value of one parameter, all on the same scenarios."""

    parameter: str
    values: Sequence[Any]
    evaluations: Sequence[Evaluation]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The robustness table, with a dict for each value."""
        return [
            {self.parameter: value, **_row(each)} for value, each in zip(self.values, self.evaluations, strict=True)
        ]

    def __repr__(self) -> str:
        sides = [side for each in self.evaluations for side in each._sides().values()]
        hidden = () if any(side.can_fail for side in sides) else ("failures", "its failures")
        rows = [{name: value for name, value in row.items() if name not in hidden} for row in self.rows]
        return "\n".join([Table.of_rows(rows).to_text(digits=6), *_notes(sides)])


def _notes(results: Iterable[Evaluation]) -> list[str]:
    return list({note: None for result in results for note in result.notes})


def _success(result: Evaluation) -> dict[str, float]:
    return {} if (rate := result.success_rate) is None else {"success_rate": rate}


def _row(result: Evaluation) -> dict[str, Any]:
    row = {
        "return": result.mean,
        "worst": float(result.returns[result.worst]),
        **_success(result),
        "failures": int(result.failed.sum()),
        **{name: float(values.mean()) for name, values in result.measures.items()},
    }
    if baseline := result.baseline:
        return row | {"baseline": baseline.mean, "its failures": int(baseline.failed.sum()), "verdict": result.verdict}
    return row
