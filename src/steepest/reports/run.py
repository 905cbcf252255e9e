"""A run's page."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from steepest.core.statistics import Interval
from steepest.reports import requirements
from steepest.reports.charts import Chart, Series, costs_on_log_axis
from steepest.reports.page import Page, Section
from steepest.reports.tables import Table

Rows = Sequence[Mapping[str, Any]]

_MAX_ROWS = 400
_MAX_DIAGNOSTICS = 8
_NOT_DIAGNOSTICS = {"iteration", "steps", "seconds", "return", "episodes", "episodes_played", "validation", "best"}
_SAID_ELSEWHERE = {"notes", "out", "requirements", "margins", "stability"}
ENDINGS = {
    "budget": "The budget is spent",
    "time": "The time is up",
    "target": "The target is confirmed",
    "converged": "Training has converged",
    "stalled": "Training has stalled",
    "interrupted": "Interrupted",
}


def run_page(record: Mapping[str, Any], result: Mapping[str, Any], history: Rows, versions: Mapping[str, str]) -> Page:
    """From the parts of a run's record, and its history."""
    recipe = record["recipe"]
    rows = _thinned(history)
    checked = _thinned([row for row in history if row["validation"] is not None])
    levels = [] if recipe["target"] is None else [("target", recipe["target"])]
    curves = [_curve(rows, checked, axis, levels) for axis in ("steps", "seconds")]
    facts = {name.replace("_", " "): value for name, value in result.items() if name not in _SAID_ELSEWHERE}
    asked = result.get("requirements")
    task = recipe["task"]
    general = {
        name.replace("_", " "): value for name, value in recipe.items() if name not in ("task", "settings", "measures")
    }
    settings = [
        Table.of_pairs({"task": task["label"], "arguments": task["args"] or None, **general}, "As asked for"),
        *(
            Table.of_pairs(stage["settings"], f"The settings of {stage['method']}")
            for stage in record["plan"]["stages"]
        ),
        Table.of_pairs(versions, "Versions"),
    ]
    return Page(
        f"{result['chosen']} on {task['label']}",
        [*headline(result), *([requirements.verdict(asked)] if asked else []), *result["notes"]],
        [
            *([Section("Requirements", tables=[requirements.table(asked)])] if asked else []),
            Section("Learning", charts=curves),
            Section("Result", tables=[Table.of_pairs(facts)]),
            Section("Diagnostics", charts=_diagnostics(rows), folded=True),
            Section("Settings and versions", tables=[table for table in settings if table.rows], folded=True),
        ],
    )


def headline(result: Mapping[str, Any]) -> list[str]:
    """From a run's summary."""
    interval = Interval(*(result[name] for name in ("return", "return_low", "return_high")))
    played = f" {result['episodes_played']:,} episodes," if "episodes_played" in result else ""
    scored = "every episode" if result["episodes"] == 1 else f"{result['episodes']:,} fresh episodes"
    failures = f", of which {result['failure_rate'] * 100:.3g}% failed" if result["failure_rate"] else ""
    return [
        f"{ENDINGS[result['stopped']]} after{played} {result['steps']:,} steps "
        f"({result['evaluation_steps']:,} more for evaluation) and {result['seconds']:.1f} s.",
        f"Return {interval:.6g} on {scored}{failures}.",
        *result.get("stability", "").splitlines(),
    ]


def _thinned(rows: Rows) -> Rows:
    return [rows[index] for index in np.linspace(0, len(rows) - 1, min(len(rows), _MAX_ROWS)).astype(int)]


def _column(rows: Rows, name: str) -> list[Any]:
    return [row.get(name) for row in rows]


def _curve(rows: Rows, checked: Rows, axis: str, levels: list[tuple[str, float]]) -> Chart:
    series = [
        Series("training episodes, with exploration", _column(rows, axis), _column(rows, "return"), colour=5),
        Series("validation", _column(checked, axis), _column(checked, "validation"), style="line+points", colour=1),
    ]
    return costs_on_log_axis(Chart(f"Progress against {axis}", axis, "return", series, levels=levels))


def _diagnostics(rows: Rows) -> list[Chart]:
    charts = []
    for name in {name: None for row in rows for name in row if name not in _NOT_DIAGNOSTICS}:
        values = [value if isinstance(value, int | float) else None for value in _column(rows, name)]
        if len(set(values) - {None}) > 1:
            label = name.replace("_", " ")
            charts.append(Chart(label, "steps", label, [Series("", _column(rows, "steps"), np.array(values, float))]))
    return charts[:_MAX_DIAGNOSTICS]
