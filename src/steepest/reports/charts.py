"""Charts as plain data, which charts.js draws with BokehJS. Importing Bokeh would take longer than a short run does."""

import dataclasses
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from steepest.core.trees import Array

MAX_POINTS = 600  # Of a series.
_WIDE_RATIO = 8
_LARGEST = 1e30  # Anything beyond it has overflowed, and is left out.


@dataclasses.dataclass(frozen=True)
class Series:
    """Values that are None or not finite, or not positive on a log axis, are left out.

    Attributes:
        label: Series with the same one share an entry in the legend. An empty one is not listed.
        low: With `high`, a band around a line, or error bars on points.
        style: "steps" holds each value until the next. A "level" is a thin line to measure the others by.
        look: Picks a colour, a dash and a marker; by default the series' position in its chart.
    """

    label: str
    x: ArrayLike
    y: ArrayLike
    low: ArrayLike | None = None
    high: ArrayLike | None = None
    style: Literal["line", "steps", "points", "line+points", "level"] = "line"
    look: int | None = None


@dataclasses.dataclass(frozen=True)
class Chart:
    """Series on shared axes.

    Attributes:
        levels: Horizontal lines, as (label, y).
        y_range: Fixed limits, in place of the data's.
    """

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    log_x: bool = False
    log_y: bool = False
    levels: Sequence[tuple[str, float]] = ()
    y_range: tuple[float, float] | None = None
    caption: str = ""

    def to_json(self) -> dict[str, Any]:
        """What charts.js takes."""
        drawn = [self._drawn(series, place) for place, series in enumerate(self.series)]
        span = [end(x for series in drawn for x in series["x"]) for end in (min, max) if any(s["x"] for s in drawn)]
        levels = [Series(label, span, [y] * len(span), style="level") for label, y in self.levels]
        drawn += [self._drawn(level, place) for place, level in enumerate(levels)]
        return {
            "title": self.title,
            "x": {"label": self.x_label, "log": self.log_x},
            "y": {"label": self.y_label, "log": self.log_y, "range": self.y_range},
            "series": [series for series in drawn if series["x"]],
        }

    def _drawn(self, series: Series, place: int) -> dict[str, Any]:
        x, y = _showable(series.x, self.log_x), _showable(series.y, self.log_y)
        columns = {"x": x, "y": y}
        if series.low is not None and series.high is not None:
            low, high = (_showable(edge, self.log_y) for edge in (series.low, series.high))
            columns |= {"low": np.where(np.isnan(low), y, low), "high": np.where(np.isnan(high), y, high)}
        kept = np.flatnonzero(~np.isnan(x + y))
        kept = kept[_thinned(y[kept])]
        rounded = {name: [float(f"{each:.7g}") for each in values[kept].tolist()] for name, values in columns.items()}
        look = place if series.look is None else series.look
        return {"label": series.label, "style": series.style, "look": look, **rounded}


def library() -> bytes:
    """BokehJS, from the installed package."""
    spec: Any = importlib.util.find_spec("bokeh")
    return Path(spec.origin).with_name("server").joinpath("static", "js", "bokeh.min.js").read_bytes()


def costs_on_log_axis(chart: Chart) -> Chart:
    """A chart of returns, turned into one of costs if they are all negative and the worst would flatten the rest."""
    columns = [[level for _, level in chart.levels], *(series.y for series in chart.series)]
    values = np.concatenate([_showable(column, log=False) for column in columns])
    values = values[~np.isnan(values)]
    if not (len(values) and values.min() < _WIDE_RATIO * values.max() < 0):
        return chart

    def negated(values: ArrayLike | None) -> Array:
        return None if values is None else -np.asarray(values, float)

    return dataclasses.replace(
        chart,
        y_label="cost = −return",
        log_y=True,
        series=[dataclasses.replace(s, y=negated(s.y), low=negated(s.high), high=negated(s.low)) for s in chart.series],
        levels=[(label, -level) for label, level in chart.levels],
    )


def _showable(values: ArrayLike, log: bool) -> Array:
    """With NaN for whatever the axis cannot show."""
    array = np.asarray(values, float)
    return np.where((np.abs(array) < _LARGEST) & (array > (1 / _LARGEST if log else -np.inf)), array, np.nan)


def _thinned(y: Array) -> Array:
    """The places of both ends, and of each stretch's lowest and highest value, so that no spike is lost."""
    if len(y) <= MAX_POINTS:
        return np.arange(len(y))
    width = -(-len(y) // (MAX_POINTS // 2 - 1))
    stretches, starts = np.pad(y, (0, -len(y) % width), "edge").reshape(-1, width), np.arange(0, len(y), width)
    return np.unique(np.r_[0, len(y) - 1, starts + stretches.argmin(axis=1), starts + stretches.argmax(axis=1)])
