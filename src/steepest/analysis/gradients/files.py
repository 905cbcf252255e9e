"""A study's folder: a page, and its data as CSV and JSON."""

import json
import os
from pathlib import Path

import numpy as np

from steepest.analysis.gradients import wording
from steepest.analysis.gradients.measuring import Reference
from steepest.analysis.gradients.result import Study
from steepest.analysis.gradients.subject import MEANINGS
from steepest.core import storage
from steepest.core.errors import SteepestError
from steepest.reports.charts import Chart, Series
from steepest.reports.page import FILE_NAME, Page, Section
from steepest.reports.tables import Table
from steepest.training.folder import versions

RECORD, TABLE = "gradients.json", "gradients.csv"

_HOW_TO_READ = (
    "Steps to 45° is the number of simulator steps at which an estimate's cosine to the reference reaches 0.71. "
    "For an unbiased estimator, that is where its noise is as long as the gradient.",
    "Variance is summed over the parameters. Ranks and ARS give a direction with no scale, so they have none.",
    "Cosines are corrected for the noise of a sampled reference, but not for the bias of finite differences.",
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
    charts = [chart for reference in study.references if (chart := _chart(reference, study.batch)).series]
    sections = [Section("Direction against steps", charts=charts)] if charts else []
    for each in study.references:
        meaning = f"The {each.objective} is {MEANINGS[each.objective]}. {wording.describe(each)}"
        text, table = [meaning, wording.legend(study.batch)], wording.table(each, study.batch)
        sections.append(Section(wording.FAMILIES[each.objective], text, tables=[table]))
    pairs = [[a, b, wording.show_cosine(cosine)] for a, b, cosine in study.agreements()]
    if pairs:
        sections.append(Section("Do the objectives agree?", tables=[Table(["gradient of", "and of", "cosine"], pairs)]))
    settings = {name.replace("_", " "): value for name, value in study.settings.items()}
    tables = [Table.of_pairs(settings | {"all steps simulated": study.total_steps}), Table.of_pairs(versions())]
    sections += [
        Section("How to read this", _HOW_TO_READ),
        Section("Settings and versions", tables=tables, folded=True),
    ]
    return Page(wording.title(study.settings), study.answer, sections)


def _chart(reference: Reference, batch: int) -> Chart:
    steps, series = np.geomspace(batch / 100, batch * 1000, 60), []
    for colour, each in enumerate(reference.judged):
        curve, cosine = each.quality.cosine_after(steps), each.quality.cosine
        if curve is not None and cosine:
            name, unbiased = each.estimator.name, each.estimator.unbiased
            series.append(Series(name, steps, curve, style="line" if unbiased else "dashed", colour=colour))
            series.append(Series("", [batch], [cosine.value], [cosine.low], [cosine.high], "points", colour))
    caption = "Points are measured; lines follow from each estimator's mean and variance. Dashed ones are biased."
    levels = [("45°", 0.5**0.5)]
    labels = (wording.FAMILIES[reference.objective], "simulator steps", "cosine to the reference")
    return Chart(*labels, series, log_x=True, levels=levels, y_range=(-0.2, 1.0), caption=caption)
