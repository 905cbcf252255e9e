"""What a run hands back."""

import dataclasses
from pathlib import Path
from typing import Any, TypeAlias

from steepest.core.statistics import Interval, mean_interval
from steepest.core.trees import Array
from steepest.evaluation.findings import answer, are_met
from steepest.evaluation.margins import Margins
from steepest.policy.policy import Policy

Row: TypeAlias = dict[str, Any]


@dataclasses.dataclass(frozen=True, repr=False)
class Run:
    """A finished or interrupted run.

    Attributes:
        policy: The best policy validated. `last_policy` is the one that training ended on.
        score: The policy's mean over `returns`, from episodes never used to train or select.
        failure_rate: The share of those episodes that failed.
        success_rate: The share whose last `info` had a true `is_success`; None if the task gives none.
        validated: Its mean on the validation episodes, which selected it.
        steps: Simulator steps that influenced training; `evaluation_steps` counts all the others.
        episodes_played: Under a cap, how many were counted against it.
        history: A row for each iteration.
        method: The method asked for. `chosen` is the one whose policy this is.
        description: What ran, in words: each method that took steps, with its policy.
        stopped: Why it ended: "budget", "time", "target", "converged", "stalled" or "interrupted".
        target: The one that was asked for, if any.
        learnt: False if the policy turned out no better than the one that the run began with.
        path: The rollout path that ran.
        facts: Exact results, where the task allows them.
        notes: What the user should know, such as episodes that were not finite.
        requirements: A row for each, from fresh scenarios and any corners. `met` says whether the user's all hold.
        margins: Stability and margins on those scenarios, where there are any.
        plan: Every value that the run used, as `run.json` has it.
    """

    policy: Policy
    last_policy: Policy
    score: float
    returns: Array
    failure_rate: float
    success_rate: float | None
    validated: float
    steps: int
    evaluation_steps: int
    seconds: float
    history: list[Row]
    method: str
    chosen: str
    description: str
    stopped: str
    target: float | None
    learnt: bool
    path: str
    facts: dict[str, Any]
    notes: list[str]
    out: Path | None
    plan: dict[str, Any]
    requirements: list[dict[str, Any]]
    margins: Margins | None
    episodes_played: int | None = None

    def __repr__(self) -> str:
        return f"Run(score={self.score:.6g}, steps={self.steps}, method={self.chosen!r}, stopped={self.stopped!r})"

    @property
    def interval(self) -> Interval:
        """The score, and the ends of its 95% interval."""
        return mean_interval(self._samples)

    @property
    def met(self) -> bool:
        return are_met(self.requirements)

    @property
    def _samples(self) -> Array:
        """Only a task without randomness is scored on one episode, and a second would be the same."""
        return self.returns.repeat(2 if len(self.returns) == 1 else 1)

    def summary(self) -> dict[str, Any]:
        """The result as JSON values."""
        plain = ("steps", "evaluation_steps", "seconds", "method", "chosen", "stopped", "learnt", "path")
        optional = ("failure_rate", "success_rate", "episodes_played")
        return {
            **self.interval.columns("return"),
            "return_std": float(self._samples.std(ddof=1)),
            "episodes": len(self.returns),
            **{name: getattr(self, name) for name in plain},
            **{name: value for name in optional if (value := getattr(self, name)) is not None},
            "description": self.description,
            "policy": str(self.policy.actor),
            "out": self.out and str(self.out),
            "notes": self.notes,
            **answer(self.requirements, self.margins),
            **self.facts,
        }
