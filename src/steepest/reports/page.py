"""One HTML file that opens offline: the answer first, then the evidence."""

import base64
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from steepest.core import storage
from steepest.reports import charts
from steepest.reports.charts import Chart
from steepest.reports.tables import Link, Table, show

FILE_NAME = "report.html"
LIBRARY = "bokeh.js"  # The one copy that the pages of a comparison's runs share.


class Clip(NamedTuple):
    """A moving image, of a `kind` such as "gif"."""

    kind: str
    content: bytes
    caption: str

    @property
    def address(self) -> str:
        return f"data:image/{self.kind};base64,{base64.b64encode(self.content).decode()}"


@dataclasses.dataclass(frozen=True)
class Section:
    """Shows paragraphs, commands, a clip, charts side by side, and then tables. A `folded` one opens on a click."""

    heading: str
    text: Sequence[str] = ()
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    commands: Sequence[str] = ()
    clip: Clip | None = None
    folded: bool = False


@dataclasses.dataclass(frozen=True)
class Page:
    """Every string is shown as text, never as markup. It holds the chart library, unless given that file's address."""

    title: str
    answer: Sequence[str]
    sections: Sequence[Section]
    links: Sequence[Link] = ()
    library: str | None = None

    def to_html(self) -> str:
        return _template().render(page=self, has_charts=any(section.charts for section in self.sections))

    def write(self, path: Path) -> None:
        storage.write_atomically(path, self.to_html().encode(errors="replace"))


@functools.cache
def _template() -> jinja2.Template:
    source, script = (Path(__file__).with_name(name).read_text("utf-8") for name in ("page.html", "charts.js"))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(source, {"show": show, "library": charts.library, "script": script})
