"""One HTML file that opens offline: the answer first, then the evidence."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import jinja2

from steepest.core import storage
from steepest.reports import charts
from steepest.reports.charts import Chart
from steepest.reports.tables import Table, show

FILE_NAME = "report.html"


@dataclasses.dataclass(frozen=True)
class Section:
    """Shown in this order: paragraphs, charts side by side, tables. A `folded` one opens on a click."""

    heading: str
    text: Sequence[str] = ()
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    folded: bool = False


@dataclasses.dataclass(frozen=True)
class Page:
    """Every string is shown as text, never as markup."""

    title: str
    answer: Sequence[str]
    sections: Sequence[Section]

    def to_html(self) -> str:
        return _template().render(page=self, draw=charts.draw, show=show)

    def write(self, path: Path) -> None:
        storage.write_atomically(path, self.to_html().encode(errors="replace"))


@functools.cache
def _template() -> jinja2.Template:
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    return jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True).from_string(source)
