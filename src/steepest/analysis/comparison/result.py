"""A comparison's results: its verdict, and rows of plain data."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from steepest.analysis.comparison import scoring, statistics, verdict
from steepest.analysis.comparison.jobs import Key, Outcome
from steepest.analysis.comparison.scoring import Board
from steepest.analysis.comparison.terms import Terms
from steepest.analysis.comparison.verdict import Contest, Simplest
from steepest.core import storage
from steepest.core.statistics import LEVEL, iqm, iqm_interval
from steepest.core.trees import Array
from steepest.methods.registry import METHODS
from steepest.reports.tables import listed, percent, show

Row: TypeAlias = dict[str, Any]

_GRADIENTS = {"learner", "first_order"}


@dataclasses.dataclass(frozen=True, repr=False)
class Results:
    """A failed run's return is -inf; a miss takes inf steps.

    Attributes:
        references: For each task, the return of each fixed controller.
        margin: In units of the normalised score.
    """

    terms: Terms
    outcomes: Mapping[Key, Outcome]
    references: Mapping[str, Mapping[str, float]]
    margin: float
    out: Path | None

    @property
    def labels(self) -> list[str]:
        return list(self.terms.entries)

    @property
    def verdict(self) -> str:
        return "\n".join(self.findings)

    @functools.cached_property
    def findings(self) -> list[str]:
        """The verdict, a sentence or two at a time."""
        failed = [key for key, outcome in self.outcomes.items() if outcome.error]
        if len(failed) == len(self.outcomes):
            return [f"Every run failed, so there is no verdict. The first: {self.outcomes[failed[0]].error}"]
        close = verdict.close_behind(self.labels, self._stacked("scores"), self.margin)
        lines = [self.contests["return"].text + close]
        kinds = list(map(self._follows_gradient, self.labels))
        lines += filter(None, [verdict.worth_it(self.labels, self.contests["return"], kinds)])
        if any(np.isfinite(board.steps).any() for board in self.boards.values()):
            lines += [self.contests["samples"].text, self.contests["time"].text]
        else:
            lines.append("No run reached the target, so none wins by samples or by time.")
        lines += [self.simplest.text] if self.simplest else []
        if len(self.boards) > 1 and len(self.terms.entries) > 1:
            lines.append(f"All this is on average over the tasks. {self._where()}")
        if failed:
            entries = verdict.few(list(dict.fromkeys(key.entry for key in failed)))
            lines.append(f"{len(failed)} of {len(self.outcomes)} runs failed ({entries}), and count as the worst.")
        if any((board.failure_rates > 0).any() for board in self.boards.values()):
            lines.append("Some policies fail in some episodes, which rank below all others whatever their return.")
        return lines + list({note: None for outcome in self.outcomes.values() for note in outcome.cautions})

    @functools.cached_property
    def boards(self) -> dict[str, Board]:
        return {
            task: scoring.score_task(
                [self._seeds(task, entry) for entry in self.terms.entries],
                own.untrained,
                self.terms.target,
                self.terms.wanted.get("objective", 1),
            )
            for task, own in self.terms.tasks.items()
        }

    @functools.cached_property
    def contests(self) -> dict[str, Contest]:
        """By "return", by "samples" and by "time"."""
        return {
            "return": verdict.contest(self.labels, self._stacked("scores"), "return", self._returns, self._places),
            "samples": self._race("steps", "samples to the target"),
            "time": self._race("seconds", "time to the target"),
        }

    @functools.cached_property
    def simplest(self) -> Simplest | None:
        """On the entry whose method comes first in the registry, and among equals has the smallest policy."""
        entries = self.terms.entries
        if len(entries) == 1:
            return None
        sizes = [max(run.parameters for key, run in self.outcomes.items() if key.entry == label) for label in entries]
        ranks = [[*METHODS, entry["method"]].index(entry["method"]) for entry in entries.values()]
        index = min(range(len(entries)), key=lambda at: (ranks[at], sizes[at]))
        p = np.array(self.contests["return"].p_values)
        return verdict.simplest(self.labels, self._stacked("scores"), index, self.margin, p)

    @functools.cached_property
    def standings(self) -> list[Row]:
        """A row for each task and entry, the best first."""
        return [
            self._standing(task, entry, index)
            for task, board in self.boards.items()
            for index, entry in sorted(enumerate(self.terms.entries), key=lambda e: -iqm(board.merits[e[0]]))
        ]

    @functools.cached_property
    def leads(self) -> list[Row]:
        """For each task: the best entry by return, and its lead over the next. Tests allow for the number of tasks."""
        rows = []
        for task, board in self.boards.items():
            best, *others = (row for row in self.standings if row["task"] == task)
            p = statistics.p_values(board.scores[:, None], len(self.boards))
            wins = statistics.beats(board.scores[:, None], p)[self.labels.index(best["entry"])].sum() == len(others)
            rows += [
                {"task": task, "entry": best["entry"], "return": best["return"], "wins": bool(wins)}
                | {"next": other["entry"], "next_return": other["return"]}
                for other in others[:1]
            ]
        return rows

    @functools.cached_property
    def pooled(self) -> list[Row]:
        """Each entry's normalised score over all tasks, the best first."""
        rows = [
            {"entry": entry, "policy": self.policy_of(entry), **iqm_interval(scores).columns("score")}
            for entry, scores in zip(self.terms.entries, self._stacked("scores"), strict=True)
        ]
        return sorted(rows, key=lambda row: -row["score"])

    @functools.cached_property
    def pairs(self) -> list[Row]:
        """For each ordered pair: the probability that a run of `entry` beats one of `other`, and the tests."""
        merits, labels = self._stacked("merits"), self.labels
        return [
            {
                "entry": labels[i],
                "other": labels[j],
                "probability_of_improvement": statistics.improvement(merits[i], merits[j]),
                **{f"p_{measure}": contest.p_values[i][j] for measure, contest in self.contests.items()},
                **{f"better_{measure}": contest.better(i, j, labels) for measure, contest in self.contests.items()},
            }
            for i, j in itertools.permutations(range(len(labels)), 2)
        ]

    @functools.cached_property
    def runs(self) -> list[Row]:
        """A row for each task, entry and seed."""
        return [self._run(key, (self.labels.index(key.entry), key.seed)) for key in self.terms.runs()]

    def policy_of(self, entry: str, task: str | None = None) -> str:
        return " or ".join(self._among("policy", entry, task)) or "–"

    def methods_of(self, entry: str, task: str | None = None) -> list[str]:
        """Those whose policies an entry delivered, which for auto may differ from run to run."""
        return self._among("chosen", entry, task) or [self.terms.entries[entry]["method"]]

    def finished(self, task: str, entry: str) -> list[Outcome]:
        return [run for run in self._seeds(task, entry) if not run.error]

    def summary(self) -> dict[str, Any]:
        """Everything, as strict JSON values: a number that is not finite is None."""
        tasks = {
            task: dataclasses.asdict(own) | {"target": self.boards[task].target, "unit": self.boards[task].unit}
            for task, own in self.terms.tasks.items()
        }
        summary = {
            "verdict": self.verdict,
            "winners": {measure: contest.winner for measure, contest in self.contests.items()},
            "leaders": {measure: contest.leaders for measure, contest in self.contests.items()},
            "simplest": self.simplest and dataclasses.asdict(self.simplest),
            "level": LEVEL,
            "margin": self.margin,
            "seeds": self.terms.seeds,
            "tasks": tasks,
            "entries": self.terms.entries,
            "references": self.references,
            **{name: getattr(self, name) for name in ("standings", "leads", "pooled", "pairs", "runs")},
            "out": self.out and str(self.out),
        }
        return storage.finite_or_null(summary)

    @functools.cached_property
    def _places(self) -> Array:
        """The sum of each entry's places in the standings, which tells apart those that all score 0."""
        return np.array([sum(at for at, row in enumerate(self.standings) if row["entry"] == e) for e in self.labels])

    def _among(self, field: str, entry: str, task: str | None) -> list[str]:
        runs = (run for each in ([task] if task else self.boards) for run in self._seeds(each, entry))
        return sorted({getattr(run, field) for run in runs} - {""})

    def _follows_gradient(self, entry: str) -> bool | None:
        """Whether most of its policies came from a policy gradient; None if that is not known."""
        method = self.terms.entries[entry]["method"]
        chosen = [run.chosen or method for task in self.boards for run in self.finished(task, entry)]
        families = [METHODS[name].family for name in chosen if name in METHODS and name != "auto"]
        return 2 * sum(family in _GRADIENTS for family in families) >= len(families) if families else None

    def _figures(self, name: str, entry: str) -> Array:
        """A column of the standings, with a value for each task."""
        return np.array([row[name] for row in self.standings if row["entry"] == entry])

    def _returns(self, first: str, others: Sequence[str]) -> str:
        if len(self.boards) > 1:
            scores = {row["entry"]: f"{row['score']:.2f}" for row in self.pooled}
            return f"{first} scores {scores[first]}, against {listed([f'{scores[e]} for {e}' for e in others])}."
        ours, *theirs = (self._figures("return", entry).item() for entry in (first, *others))
        rest = [
            f"{shown_return(value)} for {entry}{gap(ours, value)}" for entry, value in zip(others, theirs, strict=True)
        ]
        return f"{first} returns {shown_return(ours)}, against {listed(rest)}."

    def _costs(self, cost: str, first: str, others: Sequence[str]) -> str:
        """Over several tasks, a ratio is the geometric mean on those where both reach the target."""
        ours, parts, missing = self._figures(f"{cost}_to_target", first), [], []
        if not np.isfinite(ours).any():
            return f"Even {first} misses in half of its runs or more."
        for entry in others:
            theirs = self._figures(f"{cost}_to_target", entry)
            if (both := np.isfinite(ours + theirs)).any():
                ratio = show(float(np.exp(np.log(theirs[both] / ours[both]).mean())), 2)
                where = f" on the {both.sum()} of {len(both)} tasks that both solve" * (not both.all())
                parts.append(f"{entry} takes {ratio} times as {'many' if cost == 'steps' else 'long'}{where}")
            else:
                missing.append(entry)
        parts += [f"{listed(missing)} mostly miss{'es' * (len(missing) == 1)}"] * bool(missing)
        if len(ours) > 1:
            return f"Against {first}, {'; '.join(parts)}."
        return f"{first} takes {show(ours[0], 3)} {cost}; {'; '.join(parts)}."

    def _where(self) -> str:
        """Who wins on which task."""
        won: dict[str | None, list[str]] = {}
        for row in self.leads:
            lead = f" (by {show(row['return'] - row['next_return'], 3)})" * (
                0 < row["return"] - row["next_return"] < math.inf
            )
            won.setdefault(row["entry"] if row["wins"] else None, []).append(row["task"] + lead * row["wins"])
        parts = (f"{entry or 'no entry'} wins on {verdict.few(tasks)}" for entry, tasks in won.items())
        return f"Task by task, by return: {'; '.join(parts)}."

    def _seeds(self, task: str, entry: str) -> list[Outcome]:
        return [self.outcomes[Key(task, entry, seed)] for seed in range(self.terms.seeds)]

    def _stacked(self, field: str) -> Array:
        return np.stack([getattr(board, field) for board in self.boards.values()], axis=1)

    def _race(self, cost: str, measure: str) -> Contest:
        """A run may have reached the target at any time since the validation before."""
        seen, at_best = [], []
        for task, board in self.boards.items():
            longest = max(getattr(run, cost) for key, run in self.outcomes.items() if key.task == task) or 1.0
            earlier = np.maximum(1 - self.terms.tasks[task].validate_every / board.steps, 1e-3)
            seen.append(scoring.speed(getattr(board, cost), longest))
            at_best.append(scoring.speed(getattr(board, cost) * earlier, longest))
        figure = functools.partial(self._costs, cost)
        return verdict.contest(
            self.labels, np.stack(seen, axis=1), measure, figure, self._places, np.stack(at_best, axis=1)
        )

    def _standing(self, task: str, entry: str, index: int) -> Row:
        board, finished = self.boards[task], self.finished(task, entry)
        successes = [run.success_rate for run in finished if run.success_rate is not None]
        return {
            "task": task,
            "entry": entry,
            "policy": self.policy_of(entry, task),
            **iqm_interval(board.returns[index][None]).columns("return"),
            **iqm_interval(board.last_returns[index][None]).columns("last_return"),
            "reached_target": int(np.isfinite(board.steps[index]).sum()),
            "steps_to_target": float(np.median(board.steps[index])),
            "seconds_to_target": float(np.median(board.seconds[index])),
            "seconds": float(np.median([run.seconds for run in finished])) if finished else None,
            "startup_seconds": max((run.startup_seconds for run in finished), default=None),
            "failure_rate": float(np.nanmean(board.failure_rates[index])) if finished else None,
            **({"success_rate": float(np.mean(successes))} if successes else {}),
            "failed_runs": self.terms.seeds - len(finished),
        }

    def _run(self, key: Key, place: tuple[int, int]) -> Row:
        board, outcome = self.boards[key.task], self.outcomes[key]
        return {
            **key._asdict(),
            "policy": outcome.policy,
            "return": float(board.returns[place]),
            "last_return": float(board.last_returns[place]),
            "score": float(board.scores[place]),
            "failure_rate": None if outcome.error else float(board.failure_rates[place]),
            **({} if outcome.success_rate is None else {"success_rate": outcome.success_rate}),
            "steps_to_target": float(board.steps[place]),
            "seconds_to_target": float(board.seconds[place]),
            **{name: getattr(outcome, name) for name in ("steps", "seconds", "startup_seconds", "error")},
        }


def shown_return(value: float) -> str:
    return show(value) if math.isfinite(value) else "failed runs"


def gap(ours: float, theirs: float) -> str:
    """How far `theirs` lies from `ours`, in brackets. Between negative returns, that is a difference in cost."""
    if not math.isfinite(ours + theirs) or ours == 0 or math.isclose(ours, theirs, rel_tol=1e-3):
        return ""
    ratio = theirs / ours
    if ratio >= 2 and ours < 0:
        return f" ({show(ratio, 2)} times the cost)"
    return f" ({percent(abs(ratio - 1))} {'lower' if theirs < ours else 'higher'})" if ratio > 0 else ""
