"""A comparison for people: on the terminal, as a page, and as CSV."""

import itertools
import math

import numpy as np

from steepest.analysis.comparison import folder as names
from steepest.analysis.comparison.folder import ComparisonFolder
from steepest.analysis.comparison.result import Results, Row
from steepest.analysis.comparison.scoring import DEFAULT_TARGET_SCORE
from steepest.analysis.comparison.statistics import MIN_SEEDS
from steepest.core import storage
from steepest.core.statistics import LEVEL, iqm, middle_half
from steepest.core.trees import Array
from steepest.reports.charts import Chart, Series, costs_on_log_axis
from steepest.reports.page import FILE_NAME, Page, Section
from steepest.reports.tables import Table, percent, printable, show

_GRID = 80
_RETURN = "return: IQM [95%]"
_NORMALISATION = (
    "A score of 1 is the best entry's IQM on that task. A score of 0 lies below that by the gain over an untrained "
    "policy, or by the best return's own size if that is less or nothing was gained. Worse runs, and failed ones, "
    "score 0."
)
_METHOD = (
    "Every entry has the same budget of simulator steps on a task. Every policy is scored on episodes with the same "
    "seeds, which no run trained or validated on. The delivered policy is the best that a run validated; the last is "
    "the one that it ended on.",
    "IQM is the mean over seeds without the best and the worst quarter, each rounded down. Brackets hold a 95% "
    f"bootstrap interval, given {MIN_SEEDS} seeds or more. With few seeds such intervals are too narrow, so the "
    "verdict does not use them. It tests mean scores, and names a difference only if Welch's test with Holm's "
    "correction and a permutation test both find it at the 5% level. Six runs in all have too few permutations, "
    "and get Welch's test alone.",
    _NORMALISATION + " The margin is on this scale.",
    "Curves follow the policy that a run would have delivered by then. They come from its validations, stretched "
    "to end at its return on the evaluation episodes. Steps and seconds to the target are medians over all seeds, "
    "misses included. A lead shorter than the gap between validations wins nothing. Seconds include validation, "
    "and leave out start-up, which is mostly compilation and is paid once for many seeds.",
)


class Comparison(Results):
    """What `compare` hands back. Printing it gives the tables and the verdict."""

    def __repr__(self) -> str:
        tables = [_standings(self, task, brief=True) for task in self.boards]
        tables += [_pooled(self)] if len(tables) > 1 else []
        tables += [table for table in [_failures(self)] if table.rows]
        return "\n\n".join([*(table.to_text() for table in tables), "\n".join(map(printable, self.findings))])


def write(comparison: Results, folder: ComparisonFolder) -> None:
    folder.write(names.RESULTS, comparison.summary())
    entries = list(comparison.terms.entries)
    curves = [
        [task, entry, run.policy, seed, int(steps), seconds, value]
        for (task, entry, seed), run in comparison.outcomes.items()
        for steps, seconds, value in comparison.boards[task].curves[entries.index(entry)][seed].tolist()
    ]
    # Misses and failures are empty cells, since a spreadsheet would read -inf as a formula.
    for name, table in {
        names.SUMMARY: Table.of_rows(storage.finite_or_null(comparison.standings)),
        names.RUNS: Table.of_rows(storage.finite_or_null(comparison.runs)),
        names.CURVES: Table(["task", "entry", "policy", "seed", "steps", "seconds", "return"], curves),
    }.items():
        storage.write_atomically(folder.path / name, table.to_csv().encode(errors="replace"))
    page(comparison).write(folder.path / FILE_NAME)


def page(comparison: Results) -> Page:
    terms, failures = comparison.terms, _failures(comparison)
    sections = [Section("All tasks", tables=[_pooled(comparison)])] if len(terms.tasks) > 1 else []
    for task in terms.tasks:
        charts = [_curves(comparison, task, "steps"), _curves(comparison, task, "seconds")]
        sections.append(Section(task, charts=charts, tables=[_standings(comparison, task, brief=False)]))
    if failures.rows:
        sections.append(Section("Failed runs", tables=[failures]))
    if comparison.pairs:
        sections.append(Section("Entry against entry", tables=[_pairs(comparison)]))
    notes = [f"{key.entry}, seed {key.seed}: {note}" for key, run in comparison.outcomes.items() for note in run.notes]
    sections += [
        Section("How to read this", _METHOD),
        Section("Every seed", notes, tables=[_seeds(comparison, task) for task in terms.tasks], folded=True),
        Section("Settings and versions", tables=_settings(comparison), folded=True),
    ]
    return Page(f"Comparison on {', '.join(terms.tasks)}", comparison.findings, sections)


def _standings(comparison: Results, task: str, brief: bool) -> Table:
    terms, board = comparison.terms, comparison.boards[task]
    rows = []
    for row in (row for row in comparison.standings if row["task"] == task):
        cells = {
            "entry": row["entry"],
            "policy": row["policy"],
            _RETURN: _interval(row, "return", terms.seeds),
            "last policy": _or(row["last_return"], "failed") if brief else _interval(row, "last_return", terms.seeds),
            "reached": f"{row['reached_target']}/{terms.seeds}",
            "in steps": _or(row["steps_to_target"], "missed"),
            "in seconds": _or(row["seconds_to_target"], "missed", digits=3),
        }
        if (board.failure_rates > 0).any():
            cells["episodes failed"] = "–" if row["failure_rate"] is None else percent(row["failure_rate"])
        if not brief:
            cells |= {"whole run, s": _or(row["seconds"], "–", 3), "start-up, s": _or(row["startup_seconds"], "–", 2)}
        rows.append(cells)
    for label, value in comparison.references[task].items():
        rows.append({"entry": label, "policy": "reference", _RETURN: value})
    own, chosen = terms.tasks[task], "" if terms.target is not None else f" (a score of {DEFAULT_TARGET_SCORE})"
    caption = (
        f"{task}: {terms.seeds} seed{'s' * (terms.seeds > 1)} of {own.steps:,} steps, "
        f"scored on {own.episodes:,} episodes. "
        f"Target {show(board.target)}{chosen}, margin {show(comparison.margin * board.unit)}."
    )
    return Table.of_rows(rows, caption)


def _pooled(comparison: Results) -> Table:
    rows = [[row["entry"], row["policy"], _interval(row, "score", comparison.terms.seeds)] for row in comparison.pooled]
    return Table(["entry", "policy", "score: IQM [95%]"], rows, f"All tasks. {_NORMALISATION}")


def _pairs(comparison: Results) -> Table:
    pairs = {(row["entry"], row["other"]): row for row in comparison.pairs}
    tested = comparison.terms.seeds >= MIN_SEEDS
    rows = [
        [
            *(_with_policy(comparison, label) for label in pair),
            percent(pairs[pair]["probability_of_improvement"]),
            *(f"{pairs[pair][f'p_{measure}']:.3g}" if tested else None for measure in comparison.contests),
        ]
        for pair in itertools.combinations([row["entry"] for row in comparison.pooled], 2)
    ]
    caption = (
        "How often a run of the first ranked above a run of the second, with ties counted half, and the corrected "
        f"p-values of the tests between them. One of {LEVEL} or less separates them."
    )
    return Table(["first", "second", "first was better", "p: return", "p: samples", "p: time"], rows, caption)


def _failures(comparison: Results) -> Table:
    seeds: dict[tuple[str, str, str], list[str]] = {}
    for key, outcome in comparison.outcomes.items():
        if outcome.error:
            seeds.setdefault((key.task, key.entry, outcome.error), []).append(str(key.seed))
    rows = [[task, entry, ", ".join(failed), error] for (task, entry, error), failed in seeds.items()]
    return Table(["task", "entry", "seeds", "error"], rows, "Failed runs are tried again if the folder is used again.")


def _seeds(comparison: Results, task: str) -> Table:
    rows = [
        [
            *(row[name] for name in ("entry", "policy", "seed")),
            *(_or(row[name], "failed") for name in ("return", "last_return")),
            *(_or(row[name], "missed") for name in ("steps_to_target", "seconds_to_target")),
            row["steps"],
        ]
        for row in comparison.runs
        if row["task"] == task
    ]
    columns = ["entry", "policy", "seed", "return", "last policy", "steps to target", "seconds to target", "steps"]
    return Table(columns, rows, task)


def _settings(comparison: Results) -> list[Table]:
    terms = comparison.terms
    entries = {
        (key.task, key.entry, stage["method"], ", ".join(f"{k}={v}" for k, v in stage["settings"].items())): None
        for key, run in comparison.outcomes.items()
        for stage in run.stages or [terms.entries[key.entry]]
    }
    tasks = [[label, a.identity["args"] or None, a.validate_every, a.untrained] for label, a in terms.tasks.items()]
    versions = sorted({pair for run in comparison.outcomes.values() for pair in run.versions.items()})
    return [
        Table(["task", "entry", "method", "settings"], list(entries)),
        Table(["task", "arguments", "steps between validations", "untrained return"], tasks),
        Table(["library", "version"], versions),
    ]


def _curves(comparison: Results, task: str, axis: str) -> Chart:
    board, column, series = comparison.boards[task], ("steps", "seconds").index(axis), []
    for index, entry in enumerate(comparison.terms.entries):
        if runs := comparison.finished(task, entry):
            first, last = min(run.curve[0][column] for run in runs), max(getattr(run, axis) for run in runs)
            grid = np.linspace(first, last, _GRID) if axis == "steps" else np.geomspace(first, last, _GRID)
            values = np.stack([_held(curve, column, grid) for curve in board.curves[index]], axis=1)
            low, high = middle_half(values)[:, [0, -1]].T
            label = _with_policy(comparison, entry, task)
            series.append(Series(label, grid, iqm(values), low, high, colour=index))
    levels = [("target", board.target), *comparison.references[task].items()]
    caption = "Lines are IQMs over seeds. Bands span the seeds that the IQM keeps: the middle half, or a few more."
    chart = Chart(f"Progress against {axis}", axis, "return", series, axis == "seconds", levels=levels, caption=caption)
    return costs_on_log_axis(chart)


def _held(curve: Array, column: int, grid: Array) -> Array:
    """The latest return at each point of the grid, and -inf before the first."""
    return np.asarray(np.append(-np.inf, curve[:, 2])[np.searchsorted(curve[:, column], grid, side="right")])


def _with_policy(comparison: Results, entry: str, task: str | None = None) -> str:
    return f"{entry} ({comparison.policy_of(entry, task)})"


def _interval(row: Row, name: str, seeds: int) -> str:
    """Resampling one or two seeds says nothing of the others."""
    value, low, high = (_or(row[name + suffix], "failed") for suffix in ("", "_low", "_high"))
    return f"{value} [{low}, {high}]" if math.isfinite(row[name]) and seeds >= MIN_SEEDS else value


def _or(value: float | None, otherwise: str, digits: int = 17) -> str:
    return show(float(f"{value:.{digits}g}")) if value is not None and math.isfinite(value) else otherwise
