"""What an experiment reports, and the page that is made of the reports."""

import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from steepest.training.folder import versions

_INTRODUCTION = """\
# Claims about policy gradient, tested

Steepest's methods follow Rajeswaran and Lowrey's notes, "Policy Gradient Methods" (University of Washington
CSE599G, 2018), and Ben Recht's posts, "The Policy of Truth" and its sequels (2018). This page tests what those
sources lead one to expect, and a few related claims of ours, using Steepest's own estimators and methods.

`python -m benchmarks.claims` writes this page and its figures; it needs the `plot` extra. Every measured figure and
every verdict is computed. Unless a section says otherwise, a line is the median over seeds and its band is their
whole range. To measure estimators on a task of your own, see [gradients.md](gradients.md).
"""


class Finding(NamedTuple):
    claim: str
    holds: bool
    evidence: str


class Section(NamedTuple):
    title: str
    method: str
    figure: Figure
    findings: Sequence[Finding]
    table: Sequence[Sequence[str]] = ()  # Its first row is the header.


def write(sections: Mapping[str, Section], folder: Path) -> None:
    (folder / "figures").mkdir(parents=True, exist_ok=True)
    parts = [_INTRODUCTION.strip(), "## Where we find otherwise", _summary(sections.values())]
    for name, section in sections.items():
        picture = f"figures/claims-{name}.png"
        _save(section.figure, folder / picture)
        parts += [f"## {section.title}", section.method, f"![{section.title}]({picture})"]
        parts += [_markdown(section.table)] if section.table else []
        parts.append("\n".join(map(_verdict, section.findings)))
    parts.append("Made with " + ", ".join(f"{name} {version}" for name, version in versions().items()) + ".")
    (folder / "claims.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def panels(
    columns: int = 1, rows: int = 1, width: float = 4.8, height: float = 3.5, **shared: Any
) -> tuple[Figure, Any]:
    figure = Figure((width * columns, height * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **shared).ravel()
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
    return figure, axes


def band(axes: Any, x: Any, by_seed: Any, label: str | None = None, share: float = 1.0, **style: Any) -> Any:
    """The median of `[seeds, len(x)]` values, and a band that holds `share` of the seeds. Returns the colour."""
    low, high = (np.quantile(by_seed, (1 + side * share) / 2, axis=0, method="nearest") for side in (-1, 1))
    (line,) = axes.plot(x, np.median(by_seed, axis=0), label=label, **{"marker": "."} | style)
    axes.fill_between(x, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    return line.get_color()


def slope(x: Any, y: Any) -> float:
    """The power p in y ∝ xᵖ that fits best."""
    return float(np.polyfit(np.log(x), np.log(y), 1)[0])


def number(value: float, digits: int = 2) -> str:
    rounded = float(f"{value:.{digits}g}")
    if 10 ** (digits - 1) <= abs(rounded) < 1e6:
        return f"{rounded:,.0f}"
    return f"{rounded:.{digits}g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def percent(share: float) -> str:
    return f"{number(100 * share)}%"


def _summary(sections: Iterable[Section]) -> str:
    findings = [(section.title, finding) for section in sections for finding in section.findings]
    failed = [f"- {title}: *{finding.claim}* {finding.evidence}" for title, finding in findings if not finding.holds]
    count = f"Of {len(findings)} claims, {len(findings) - len(failed)} hold as stated."
    return "\n".join([f"{count} These do not:\n", *failed]) if failed else count


def _verdict(finding: Finding) -> str:
    return f"- *{finding.claim}* **{'Holds' if finding.holds else 'We find otherwise'}.** {finding.evidence}"


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))


def _save(figure: Figure, path: Path) -> None:
    """With a palette, which makes the file a third of the size."""
    drawn = io.BytesIO()
    figure.savefig(drawn, dpi=100)
    Image.open(drawn).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)
