"""A study's folder: a page, and its data as CSV and JSON."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from steepest.analysis.gradients import wording
from steepest.analysis.gradients.measuring import Measured
from steepest.analysis.gradients.result import Study
from steepest.analysis.gradients.subject import NOISY, PATHWISE, PLAIN, SMOOTHED
from steepest.core import storage
from steepest.core.errors import SteepestError
from steepest.reports.charts import Chart, Series
from steepest.reports.page import FILE_NAME, Page, Section
from steepest.reports.tables import Link, Table
from steepest.training.folder import versions

RECORD, TABLE = "gradients.json", "gradients.csv"

_FAMILIES = {
    NOISY: "These weight each action's score, ∇ log π, by the whole return or by the return to go, which is what "
    "followed it. A baseline is subtracted to cut the noise: a constant, one for each step, or a value function. "
    "GAE (generalised advantage estimation) trusts that function more. γ discounts later rewards, and γᵗ later steps. "
    "Their objective is the expected return with noise on the actions.",
    SMOOTHED: "ES (an evolution strategy) weights each random change of the parameters by its return, less a baseline: "
    "the unchanged policy's return f(μ), or the others' mean. Antithetic pairs try each change in both directions. "
    "Ranks replace the returns by their order, and ARS (augmented random search) keeps the best pairs, so these have "
    "no scale. Their objective is the expected return over such changes.",
    PLAIN: "Finite differences move each parameter up and down in turn, so one estimate takes two episodes for each. "
    "Their objective is the return of the policy as it is delivered.",
    PATHWISE: "Back-propagation differentiates the plant's own equations. Its objective is the return, except that it "
    "misses jumps and any change in when an episode ends.",
}
_CAPTION = (
    "A line follows from an estimator's mean and variance, and reaches 45° at the steps in its table. "
    "The point is the cosine that was measured. The legend lists the cheapest first."
)


def claim(path: Path) -> None:
    """Make sure, before any work is done, that the study can be written and would replace nothing."""
    with storage.writing(path):
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise SteepestError(f"{path} is not an empty folder, and a study overwrites nothing. Choose another.")
        nearest = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise SteepestError(f"Cannot write {path}: {nearest} is not a folder that can be written to.")


def write(study: Study, path: Path) -> None:
    record = storage.stamp("study") | study.summary() | {"versions": versions()}
    with storage.writing(path):
        path.mkdir(parents=True, exist_ok=True)
        claim(path)
        (path / RECORD).touch(exist_ok=False)  # Of two studies that end together, one gets the folder.
    storage.write_atomically(path / RECORD, json.dumps(record, indent=2, allow_nan=False) + "\n")
    storage.write_atomically(path / TABLE, Table.of_rows(study.rows).to_csv())
    page(study).write(path / FILE_NAME)


def page(study: Study) -> Page:
    terms, best = wording.legend(study.batch), [each.judged[0] for each in study.families]
    chart = _chart("Direction against steps", best, study.batch)
    table = wording.table(best, study.batch)
    sections = [Section("The cheapest of each kind", terms.splitlines(), chart, [table])]
    for each in study.families:
        heading, table = wording.FAMILIES[each.objective], wording.table(each.judged, study.batch)
        text = [_FAMILIES[each.objective], wording.describe(each)]
        charts = _chart(heading, each.judged, study.batch) if len(each.judged) > 1 else []
        sections.append(Section(heading, text, charts, [dataclasses.replace(table, caption=terms)]))
    pairs = [[a, b, wording.show_cosine(cosine)] for a, b, cosine in study.agreements()]
    if pairs:
        sections.append(Section("Do the objectives agree?", tables=[Table(["gradient of", "and of", "cosine"], pairs)]))
    settings = {name.replace("_", " "): value for name, value in study.settings.items()}
    tables = [Table.of_pairs(settings | {"all steps simulated": study.total_steps}), Table.of_pairs(versions())]
    sections.append(Section("Settings and versions", tables=tables, folded=True))
    links = [Link("Every estimator (CSV)", TABLE), Link("Everything (JSON)", RECORD)]
    return Page(wording.title(study.settings), study.answer, sections, links)


def _chart(title: str, estimators: Sequence[Measured], batch: int) -> list[Chart]:
    """None where no cosine is known. The steps span every crossing that a table gives."""
    crossings, series = [each.rank[0] for each in estimators if np.isfinite(each.rank[0])], []
    low, high = min([batch, *crossings]) / 10, max([batch, *crossings]) * 10
    for look, each in enumerate(estimators):
        steps = np.unique(np.append(np.geomspace(low, high, 60), crossings).clip(min=each.fewest_steps))
        name, curve, cosine = each.estimator.name, each.quality.cosine_after(steps), each.quality.cosine
        if curve is not None and cosine:
            if not each.estimator.divisible:  # Fewer steps give no estimate at all.
                steps, curve = np.append(steps[0], steps), np.append(0, curve)
            series.append(Series(name, steps, curve, look=look))
            series.append(Series(name, [batch], [cosine.value], [cosine.low], [cosine.high], "points", look))
    axes, levels = ("simulator steps", "cosine to the true gradient"), [("45°", 0.5**0.5)]
    chart = Chart(title, *axes, series, log_x=True, levels=levels, y_range=(-0.1, 1.05), caption=_CAPTION)
    return [chart] if series else []
