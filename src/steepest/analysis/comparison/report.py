"""A comparison for people: on the terminal, as a page, and as CSV."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path

from steepest.analysis.comparison import folder as names
from steepest.analysis.comparison.folder import ComparisonFolder
from steepest.analysis.comparison.jobs import Key, Outcome
from steepest.analysis.comparison.result import Results, Row, gap
from steepest.analysis.comparison.scoring import DEFAULT_TARGET_SCORE, median_curve
from steepest.analysis.comparison.statistics import MIN_SEEDS
from steepest.analysis.comparison.terms import Terms
from steepest.analysis.comparison.verdict import few
from steepest.core import storage
from steepest.core.statistics import LEVEL
from steepest.reports.charts import Chart, Series, costs_on_log_axis
from steepest.reports.page import FILE_NAME, Page, Section
from steepest.reports.tables import Link, Table, percent, printable, show
from steepest.reports.words import method_words

_MAX_LINES, _MAX_OPEN_TASKS = 10, 6
_RETURN = "return: IQM [95%]"
_DATA = {
    "Each entry (CSV)": names.SUMMARY,
    "Each run (CSV)": names.RUNS,
    "The curves (CSV)": names.CURVES,
    "Everything (JSON)": names.RESULTS,
}
_SCORES = (
    "A score of 1 is the best entry's IQM on that task. A score of 0 lies below that by the gain over an untrained "
    "policy, or by the best return's own size if that is less or nothing was gained. Worse runs, and failed ones, "
    "score 0."
)
_SEEDS = (
    "Each seed links to its run's own page. The return there differs a little, because a run is first scored on "
    "fresh episodes of its own, and here on episodes that all runs share."
)
_METHOD = (
    "Every entry has the same budget of simulator steps on a task. Every policy is scored on episodes with the same "
    "seeds, which no run trained or validated on. The delivered policy is the best that a run validated; the last is "
    "the one that it ended on. An entry named auto is what train does when it is given no method.",
    "IQM is the mean over seeds without the best and the worst quarter, each rounded down. Brackets hold a 95% "
    f"bootstrap interval, given {MIN_SEEDS} seeds or more. With few seeds such intervals are too narrow, so the "
    "verdict does not use them. It tests mean scores, and names a difference only if Welch's test with Holm's "
    "correction and a permutation test both find it at the 5% level. Six runs in all have too few permutations, "
    "and get Welch's test alone.",
    _SCORES + " The margin is on this scale.",
    "Curves follow the policy that a run would have delivered by then. They come from its validations, stretched "
    "to end at its return on the shared episodes. Steps and seconds to the target are medians over all seeds, "
    "misses included. A policy that fails an episode or breaks a requirement never counts as reaching it. "
    "A lead shorter than the gap between validations wins nothing. Seconds include validation, "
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
    entries = comparison.labels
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


def write_unfinished(terms: Terms, outcomes: Mapping[Key, Outcome], folder: ComparisonFolder) -> None:
    """A page for an interrupted comparison, unless an earlier verdict stands."""
    if not (folder.path / names.RESULTS).exists():
        rows = [
            [_link(key, folder.path), key.task, run.delivered.mean if run.delivered else "failed"]
            for key, run in outcomes.items()
        ]
        answer = [
            f"Interrupted after {len(outcomes):,} of {len(terms.runs()):,} runs, so there is no verdict yet.",
            f"To go on, run the same command with --out {folder.path}",
        ]
        sections = [Section("Finished runs", [_SEEDS], tables=[Table(["run", "task", "return"], rows)])] * bool(rows)
        Page(_title(terms), answer, sections).write(folder.path / FILE_NAME)


def page(comparison: Results) -> Page:
    terms, failures, sections = comparison.terms, _failures(comparison), []
    if len(terms.tasks) > 1:
        sections.append(Section("All tasks", tables=[_pooled(comparison), _leads(comparison)]))
    for task in terms.tasks:
        charts = [chart for axis in ("steps", "seconds") if (chart := _curves(comparison, task, axis)).series]
        tables = [_standings(comparison, task, brief=False)]
        sections.append(Section(task, [], charts, tables, folded=len(terms.tasks) > _MAX_OPEN_TASKS))
    if failures.rows:
        sections.append(Section("Failed runs", tables=[failures]))
    if comparison.pairs:
        sections.append(Section("Entry against entry", tables=[_pairs(comparison)]))
    methods = {name: None for entry in terms.entries for name in comparison.methods_of(entry) if name != "auto"}
    seeds = [_seeds(comparison, task) for task in terms.tasks]
    sections += [
        Section("Every seed", [_SEEDS], tables=seeds, folded=True),
        Section("How to read this", [f"The methods: {', '.join(map(method_words, methods))}.", *_METHOD]),
        Section("Settings and versions", tables=_settings(comparison), folded=True),
    ]
    return Page(_title(terms), comparison.findings, sections, [Link(*pair) for pair in _DATA.items()])


def _title(terms: Terms) -> str:
    return f"Comparison on {few(list(terms.tasks))}"


def _standings(comparison: Results, task: str, brief: bool) -> Table:
    terms, board = comparison.terms, comparison.boards[task]
    rows = []
    for row in (row for row in comparison.standings if row["task"] == task):
        cells = {
            "entry": row["entry"],
            "policy": _policy(comparison, row["entry"], task),
            _RETURN: _interval(row, "return", terms.seeds),
            "last policy": _or(row["last_return"], "failed") if brief else _interval(row, "last_return", terms.seeds),
            "reached": f"{row['reached_target']}/{terms.seeds}",
            "in steps": _or(row["steps_to_target"], "missed"),
            "in seconds": _or(row["seconds_to_target"], "missed", digits=3),
        }
        if (board.failure_rates > 0).any():
            cells["episodes failed"] = "–" if row["failure_rate"] is None else percent(row["failure_rate"])
        if "success_rate" in row:
            cells["successes"] = percent(row["success_rate"])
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
    seeds = comparison.terms.seeds
    rows = [
        [row["entry"], _policy(comparison, row["entry"]), _interval(row, "score", seeds)] for row in comparison.pooled
    ]
    return Table(["entry", "policy", "score: IQM [95%]"], rows, f"All tasks. {_SCORES}")


def _leads(comparison: Results) -> Table:
    rows = [
        [
            *(row["task"], row["entry"], _or(row["return"], "failed"), row["next"]),
            *(_or(row["next_return"], "failed") + gap(row["return"], row["next_return"]), row["wins"]),
        ]
        for row in comparison.leads
    ]
    columns = ["task", "best", "its return", "next", "its return", "the best is shown to beat all others"]
    return Table(columns, rows, "Task by task")


def _pairs(comparison: Results) -> Table:
    pairs = {(row["entry"], row["other"]): row for row in comparison.pairs}
    order = [row["entry"] for row in comparison.pooled]
    rows = []
    for pair in itertools.islice(itertools.combinations(order, 2), max(len(order) - 1, _MAX_LINES**2 // 2)):
        row, is_tested = pairs[pair], comparison.terms.seeds >= MIN_SEEDS
        tests = (f"{row[f'better_{by}'] or 'neither'} (p = {row[f'p_{by}']:.2g})" for by in comparison.contests)
        shown = [text if is_tested else None for text in tests]
        rows.append([" against ".join(pair), *shown, percent(row["probability_of_improvement"])])
    caption = (
        f"Which is shown to be better, by a corrected p-value of {LEVEL} or less; and how often a run of the first "
        "ranked above a run of the second, with ties counted half."
    ) + " The JSON file has the other pairs." * (2 * len(rows) < len(pairs))
    return Table(["pair", "higher return", "fewer steps", "less time", "first was ahead"], rows, caption)


def _failures(comparison: Results) -> Table:
    seeds: dict[tuple[str, str, str], list[str]] = {}
    for key, outcome in comparison.outcomes.items():
        if outcome.error:
            seeds.setdefault((key.task, key.entry, outcome.error), []).append(str(key.seed))
    rows = [[entry, task, ", ".join(failed), error] for (task, entry, error), failed in seeds.items()]
    return Table(["entry", "task", "seeds", "error"], rows, "Failed runs are tried again if the folder is used again.")


def _seeds(comparison: Results, task: str) -> Table:
    rows = [
        [
            _link(key, comparison.out),
            *(_or(row[name], "failed") for name in ("return", "last_return")),
            *(_or(row[name], "missed") for name in ("steps_to_target", "seconds_to_target")),
            " ".join(run.notes),
        ]
        for (key, run), row in zip(comparison.outcomes.items(), comparison.runs, strict=True)
        if key.task == task
    ]
    return Table(["run", "return", "last policy", "steps to target", "seconds to target", "notes"], rows, task)


def _link(key: Key, out: Path | None) -> Link | str:
    """A cluster's runs come back without their pages, and a failed run has none."""
    text, page = f"{key.entry}, seed {key.seed}", names.relative(key) / FILE_NAME
    return Link(text, page.as_posix()) if out and (out / page).exists() else text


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
    board = comparison.boards[task]
    series: list[Series] = []
    rows = [row for row in comparison.standings if row["task"] == task and row["seconds"] is not None]
    for row in rows[:_MAX_LINES]:
        entry, index = row["entry"], comparison.labels.index(row["entry"])
        label, end = f"{entry} ({_policy(comparison, entry, task)})", [row["seconds"]]
        if axis == "steps":
            end = [max(run.steps for run in comparison.finished(task, entry))]
        curve = median_curve(board, index, ("steps", "seconds").index(axis), end[0])
        look = index if len(comparison.labels) <= _MAX_LINES else len(series) // 2
        final = [row["return"]], [row["return_low"]], [row["return_high"]]
        series += [Series(label, *curve, style="steps", look=look), Series(label, end, *final, "points", look)]
    caption = (
        "A line gives the median steps or seconds in which the seeds reach each return, so it meets the target "
        "where the table says. Its band spans the middle half of the seeds. The point is the table's return."
    ) + f" Only the best {_MAX_LINES} entries are drawn." * (len(rows) > _MAX_LINES)
    levels = [("target", board.target), *comparison.references[task].items()]
    is_time = axis == "seconds"
    title, caption = f"Progress against {axis}", "" if is_time else caption
    chart = Chart(title, axis, "return", series, log_x=is_time, levels=levels, caption=caption)
    return costs_on_log_axis(chart)


def _policy(comparison: Results, entry: str, task: str | None = None) -> str:
    """And the method that it came from, unless the entry names one."""
    methods, policy = comparison.methods_of(entry, task), comparison.policy_of(entry, task)
    return (
        policy if methods == [comparison.terms.entries[entry]["method"]] else f"{policy}, from {' or '.join(methods)}"
    )


def _interval(row: Row, name: str, seeds: int) -> str:
    """Resampling one or two seeds says nothing of the others."""
    value, low, high = (_or(row[name + suffix], "failed") for suffix in ("", "_low", "_high"))
    return f"{value} [{low}, {high}]" if math.isfinite(row[name]) and seeds >= MIN_SEEDS else value


def _or(value: float | None, otherwise: str, digits: int = 17) -> str:
    return show(float(f"{value:.{digits}g}")) if value is not None and math.isfinite(value) else otherwise
