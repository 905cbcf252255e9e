"""A run's page: what the policy does, how good that is, and what to run next."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from steepest.core.statistics import Interval
from steepest.reports import requirements
from steepest.reports.charts import Chart, Series, costs_on_log_axis
from steepest.reports.page import FILE_NAME, LIBRARY, Page, Section
from steepest.reports.tables import Link, Table, listed, percent, show
from steepest.reports.words import method_words, policy_words
from steepest.tasks.stored import is_registered

Record = Mapping[str, Any]
Rows = Sequence[Record]

_COMPARISON = "../../../../"  # From the folder of one of its runs.
_FILES = {"The policy": "policy.safetensors", "History (CSV)": "history.csv", "Settings and result (JSON)": "run.json"}
_MAX_DIAGNOSTICS = 9
_NOT_DIAGNOSTICS = {"iteration", "steps", "seconds", "return", "episodes", "episodes_played", "validation", "best"}
_NOT_DIAGNOSTICS |= {"estimated_return", "success_rate"}
_NOTABLE = 0.02  # Of a run's whole gain, or of its return if that is smaller.
ENDINGS = {
    "budget": "The budget is spent",
    "time": "The time is up",
    "target": "The target is confirmed",
    "converged": "Training has converged",
    "stalled": "Training has stalled",
    "interrupted": "Interrupted",
}


class Behaviour(NamedTuple):
    """Episodes on show.

    Attributes:
        details: Sections that belong further down the page.
        returns: The policy's and its start's, on each scenario that both have played.
        steps: Played for the page alone.
    """

    sections: Sequence[Section] = ()
    details: Sequence[Section] = ()
    returns: Sequence[tuple[float, float]] = ()
    steps: int = 0


def is_in_comparison(folder: Path | None) -> bool:
    return folder is not None and (folder / _COMPARISON / LIBRARY).is_file()


def run_page(
    record: Record,
    result: Record,
    history: Rows,
    versions: Record,
    facts: Record | None = None,
    shown: Behaviour | None = None,
) -> Page:
    """From the parts of run.json, the history, and the task's exact `facts` about the policy."""
    shown = shown or Behaviour()
    recipe, asked = record["recipe"], result.get("requirements")
    ending, score, *stability = headline(result)
    is_compared = is_in_comparison(Path(result["out"]))
    answer = [
        score,
        *([requirements.verdict(asked)] if asked else []),
        *stability,
        " ".join(_against(recipe, result, history, shown.returns)),
        f"{_what_ran(result, history)} {ending} {_trend(result['stopped'], history)}",
        *result["notes"],
    ]
    links = [Link(*pair) for pair in _FILES.items()]
    if is_compared:
        links.append(Link("The comparison", _COMPARISON + FILE_NAME))
        answer.append(
            "The comparison that this run belongs to gives another return for this policy, "
            "because it scores all of its policies again on one common set of episodes."
        )
    curves = [_curve(history, axis, result, recipe["target"]) for axis in ("steps", "seconds")]
    if any(rate is not None for rate in _column(history, "success_rate")):
        rates = Series("training episodes", _column(history, "steps"), _column(history, "success_rate"))
        curves.append(Chart("Successes against steps", "steps", "share of episodes", [rates]))
    held = [
        *([requirements.table(asked)] if asked else []),
        *([requirements.margins_table(result["margins"])] if result.get("margins") else []),
    ]
    sections = [
        *([Section("Requirements and margins" if asked else "Margins", tables=held)] if held else []),
        *shown.sections,
        Section("Learning", charts=curves),
        Section("The policy in figures", tables=[Table.of_pairs(_spaced(facts))] if facts else []),
        Section("What to run next", commands=list(_next_commands(recipe, result))),
        *shown.details,
        Section("The method's own measurements", charts=_diagnostics(history), folded=True),
        Section("Settings and versions", tables=_settings(record, versions), folded=True),
    ]
    title = f"{recipe['task']['label']}: {policy_words(result['policy'])}"
    sections = [each for each in sections if each.text or each.charts or each.tables or each.commands]
    return Page(title, list(filter(None, answer)), sections, links, _COMPARISON + LIBRARY if is_compared else None)


def headline(result: Record) -> list[str]:
    """From a run's summary."""
    interval = Interval(*(result[name] for name in ("return", "return_low", "return_high")))
    played = f" {result['episodes_played']:,} episodes," if "episodes_played" in result else ""
    scored = "every episode" if result["episodes"] == 1 else f"{result['episodes']:,} fresh episodes"
    shares = [f"{result['failure_rate'] * 100:.3g}% failed"] if result["failure_rate"] else []
    shares += [f"{percent(result['success_rate'])} succeeded"] if "success_rate" in result else []
    return [
        f"{ENDINGS[result['stopped']]} after{played} {result['steps']:,} steps "
        f"({result['evaluation_steps']:,} more for evaluation) and {result['seconds']:.1f} s.",
        f"Return {interval:.6g} on {scored}{f', of which {listed(shares)}' if shares else ''}.",
        *result.get("stability", "").splitlines(),
    ]


def _against(recipe: Record, result: Record, history: Rows, pairs: Sequence[tuple[float, float]]) -> Iterator[str]:
    """The start or an untrained policy, and the target."""
    rival = "the start" if recipe["policy"] == "start" else "an untrained policy"
    if pairs:
        ours, theirs = np.mean(pairs, axis=0)
        which = "those" if len(pairs) == result["episodes"] else f"{len(pairs):,} of those"
        beside = "" if len(pairs) == result["episodes"] else f", against this one's {show(ours)}"
        yield f"On {which} scenarios, {rival} returns {show(theirs)}{beside}."
    elif first := next((row for row in history if row["return"] is not None), None):
        yield f"The first episodes of training, which explored around {rival}, returned {show(first['return'])}."
    if (target := recipe["target"]) is not None:
        gap = result["return"] - target
        yield f"The return is {show(abs(gap), 3)} {'above' if gap >= 0 else 'below'} the target of {target:g}."


def _what_ran(result: Record, history: Rows) -> str:
    others = [
        method_words(name)
        for name in {row["method"]: None for row in history if "method" in row}
        if name != result["chosen"]
    ]
    tried = f" The run also tried {listed(others)}." if others else ""
    return f"The policy comes from {method_words(result['chosen'])}.{tried}"


def _trend(stopped: str, history: Rows) -> str:
    """Whether the last third of training raised the best return seen, in validation or else in training itself."""
    if stopped in ("converged", "stalled"):
        return "It had stopped improving."
    for name in ("validation", "return"):
        steps, values = np.array([[row["steps"], row[name]] for row in history], float).reshape(-1, 2).T
        early, late = (
            values[np.isfinite(values) & (side * (3 * steps - 2 * steps.max(initial=0)) > 0)] for side in (-1, 1)
        )
        if len(early) and len(late):
            gain, best = late.max() - early.max(), late.max()
            if gain > _NOTABLE * min(abs(best - early[0]), abs(best)):
                when = " until then" if stopped == "target" else ""
                return f"It was still improving{when}: the last third of training added {show(gain, 3)} to the return."
            return "It had levelled off: the last third of training added little or nothing."
    return "It was too short to show whether it was still improving."


def _next_commands(recipe: Record, result: Record) -> Iterator[str]:
    """A folder holds no code, so whatever was code is named again."""
    task, out = recipe["task"], shlex.quote(result["out"])
    name = shlex.quote(task["name"] or "FILE.py:TASK")
    arguments = "".join(f" --env-arg {shlex.quote(f'{key}={value}')}" for key, value in task["args"].items())
    law = " --controller FILE.py:CONTROLLER" * result["policy"].startswith("controller")
    again = ("" if is_registered(task["name"]) else f" --task {name}{arguments}") + law
    again += " --measures FILE.py:MEASURES" * bool(recipe.get("measures"))
    more = {
        "interrupted": "",
        "time": f" --seconds {2 * (recipe.get('seconds') or 0):g}",
        "budget": f" --episodes {2 * recipe['episodes']}"
        if recipe.get("episodes")
        else f" --steps {2 * result['steps']}",
    }
    if result["stopped"] in more:
        yield from ("# Train further", f"steepest resume {out}{again}{more[result['stopped']]}")
    yield from ("# Score it on other episodes", f"steepest eval {out}{again}")
    yield from ("# Write it as C", f"steepest export {out} policy.c{law}")
    yield from ("# See whether another method does better", f"steepest compare {name}{arguments}")


def _settings(record: Record, versions: Record) -> list[Table]:
    recipe, task = record["recipe"], record["recipe"]["task"]
    asked = {name: recipe.get(name) for name in ("method", "steps", "episodes", "seconds", "target", "seed")}
    asked = {"task": task["label"], **task["args"], **{name: x for name, x in asked.items() if x is not None}}
    return [
        Table.of_pairs(asked, "As asked for"),
        *(Table.of_pairs(each["settings"], f"The settings of {each['method']}") for each in record["plan"]["stages"]),
        Table.of_pairs(versions, "Versions"),
    ]


def _spaced(facts: Record) -> dict[str, Any]:
    return {name.replace("_", " "): value for name, value in facts.items()}


def _column(rows: Rows, name: str) -> list[Any]:
    return [row.get(name) for row in rows]


def _curve(history: Rows, axis: str, result: Record, target: float | None) -> Chart:
    x, (score, low, high) = _column(history, axis), ([result[name]] for name in ("return", "return_low", "return_high"))
    series = [
        Series("training episodes", x, _column(history, "return")),
        Series("validation", x, _column(history, "validation"), style="line+points"),
        Series("estimate between episodes", x, _column(history, "estimated_return"), look=5),
        Series("final score", [result[axis]], score, low, high, "points", look=2),
    ]
    caption = (
        "Training episodes include exploration. Validation plays the policy without it, on a few fixed scenarios, "
        "and picks the one to deliver. The final score is that policy's, on fresh scenarios, so the three differ."
    )
    levels = [] if target is None else [("target", target)]
    chart = Chart(
        f"Progress against {axis}", axis, "return", series, levels=levels, caption=caption * (axis == "steps")
    )
    return costs_on_log_axis(chart)


def _diagnostics(rows: Rows) -> list[Chart]:
    charts, steps = [], _column(rows, "steps")
    for name in {name: None for row in rows for name in row if name not in _NOT_DIAGNOSTICS}:
        values = [value if isinstance(value, int | float) else None for value in _column(rows, name)]
        if len(set(values) - {None}) > 1:
            charts.append(Chart(name.replace("_", " "), "steps", "", [Series("", steps, np.array(values, float))]))
    return charts[:_MAX_DIAGNOSTICS]
