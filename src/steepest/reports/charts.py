"""Charts as shapes in an SVG viewport. Importing a plotting library would take longer than a short run does."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from steepest.core.trees import Array

LEFT, RIGHT, TOP, BOTTOM = 62, 404, 10, 236  # Edges of the plotting area, as page.html draws it.
MAX_POINTS = 1000  # Per series; longer ones are thinned evenly.
_WIDE_RATIO = 8
_LARGEST = 1e300  # Beyond it, differences overflow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8e6bd0", "#8c8c3a", "#a0674b", "#777")


@dataclasses.dataclass(frozen=True)
class Series:
    """Values that are None or not finite, or not positive on a log axis, are left out.

    Attributes:
        label: For the legend; an empty one is not listed.
        low: With `high`, a band around a line, or error bars on points.
        colour: An index into the palette; by default the series' position in its chart.
    """

    label: str
    x: ArrayLike
    y: ArrayLike
    low: ArrayLike | None = None
    high: ArrayLike | None = None
    style: Literal["line", "dashed", "points", "line+points"] = "line"
    colour: int | None = None


@dataclasses.dataclass(frozen=True)
class Chart:
    """Series on shared axes.

    Attributes:
        levels: Horizontal reference lines, as (label, y).
        y_range: Fixed limits, in place of the data's; whatever lies outside is clipped.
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


class Axis(NamedTuple):
    """Maps `low`..`high`, which are logarithms on a log axis, to the pixels `start`..`end`."""

    low: float
    high: float
    start: float
    end: float
    log: bool

    def pixels(self, values: Array) -> Array:
        margin = 100 * (self.high - self.low)  # Browsers misdraw coordinates that are far out of view.
        share = (np.clip(values, self.low - margin, self.high + margin) - self.low) / (self.high - self.low)
        return np.round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        if self.log and self.high - self.low >= 2:
            stride = math.ceil((self.high - self.low) / 6)
            values = 10.0 ** np.arange(math.ceil(self.low), math.floor(self.high) + 1, stride)
        elif self.log and self.high - self.low >= 0.8:
            values = np.outer(10.0 ** np.arange(math.floor(self.low), math.ceil(self.high)), [1, 2, 5]).ravel()
        else:
            values = round_values(*(10.0**end if self.log else end for end in (self.low, self.high)))
        places = _scaled(values, self.log)
        values = values[(places >= self.low) & (places <= self.high)]
        return list(zip(self.pixels(_scaled(values, self.log)).tolist(), _labels(values), strict=True))


def round_values(low: float, high: float) -> Array:
    """Up to six multiples of 1, 2 or 5 times a power of ten, between `low` and `high`."""
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) < 6)
    return np.arange(math.ceil(low / step), math.floor(high / step) + 1) * step


def costs_on_log_axis(chart: Chart) -> Chart:
    """A chart of returns, turned into one of costs if they are all negative and the worst would flatten the rest."""
    columns = [[level for _, level in chart.levels], *(series.y for series in chart.series)]
    values = np.concatenate([_scaled(column, log=False) for column in columns])
    values = values[~np.isnan(values)]
    if not (len(values) and values.min() < _WIDE_RATIO * values.max() < 0):
        return chart

    def negated(values: ArrayLike | None) -> Array:
        return None if values is None else -np.asarray(values, float)

    return dataclasses.replace(
        chart,
        y_label="cost = −return (lower is better)",
        log_y=True,
        series=[dataclasses.replace(s, y=negated(s.y), low=negated(s.high), high=negated(s.low)) for s in chart.series],
        levels=[(label, -level) for label, level in chart.levels],
    )


def draw(chart: Chart) -> dict[str, Any]:
    """What the page's template needs to draw the chart."""
    columns = [_columns(series, chart) for series in chart.series]
    levels = _scaled([level for _, level in chart.levels], chart.log_y)
    x_limits = _limits([x for x, *_ in columns])
    fixed = chart.y_range and [_scaled(chart.y_range, chart.log_y)]
    y_limits = _limits(fixed or [levels, *(y for _, *ys in columns for y in ys)])
    x_axis = Axis(x_limits[0], x_limits[1], LEFT, RIGHT, chart.log_x)
    y_axis = Axis(y_limits[0], y_limits[1], BOTTOM, TOP, chart.log_y)
    shapes = [
        _shapes(series, index if series.colour is None else series.colour, x_axis.pixels(x), *map(y_axis.pixels, ys))
        for index, (series, (x, *ys)) in enumerate(zip(chart.series, columns, strict=True))
    ]
    heights = zip(chart.levels, y_axis.pixels(levels).tolist(), strict=True)
    return {
        "x_ticks": x_axis.ticks(),
        "y_ticks": y_axis.ticks(),
        "shapes": shapes,
        "legend": [(shape["label"], shape["colour"]) for shape in shapes if shape["label"]],
        "levels": _stacked([(label, y) for (label, _), y in heights if TOP <= y <= BOTTOM]),
    }


def _stacked(levels: list[tuple[str, float]]) -> list[tuple[str, float, float]]:
    """Each level with a height for its label, at which it covers no other."""
    placed, free = [], TOP + 11.0
    for index, (label, y) in enumerate(sorted(levels, key=lambda level: level[1])):
        lowest = BOTTOM - 3 - 13 * (len(levels) - 1 - index)  # Leaves room for those below.
        height = min(y - 4 if y - 4 >= free else max(free, y + 12), lowest)
        placed.append((label, y, height))
        free = height + 13
    return placed


def _scaled(values: ArrayLike, log: bool) -> Array:
    """Positions along an axis, with NaN for whatever it cannot show."""
    array = np.asarray(values, float)
    array = np.where((np.abs(array) < _LARGEST) & (array > (1 / _LARGEST if log else -np.inf)), array, np.nan)
    return np.log10(array) if log else array


def _columns(series: Series, chart: Chart) -> list[Array]:
    """x, y, low and high of the points that are drawn."""
    x, y = _scaled(series.x, chart.log_x), _scaled(series.y, chart.log_y)
    kept = np.flatnonzero(~np.isnan(x) & ~np.isnan(y))
    if len(kept) > MAX_POINTS:
        kept = kept[np.linspace(0, len(kept) - 1, MAX_POINTS).astype(int)]
    edges = (y if edge is None else _scaled(edge, chart.log_y) for edge in (series.low, series.high))
    return [x[kept], y[kept], *(np.where(np.isnan(edge), y, edge)[kept] for edge in edges)]


def _limits(arrays: Sequence[Array]) -> Array:
    values = np.concatenate([[], *arrays])
    values = values[~np.isnan(values)]
    low, high = (values.min(), values.max()) if len(values) else (0.0, 1.0)
    is_flat = high - low <= max(1e-9 * abs(high), 1 / _LARGEST)
    margin = max(0.05 * abs(high), 1e-3) if is_flat else 0.03 * (high - low)
    return np.array([low - margin, high + margin])


def _labels(values: Array) -> list[str]:
    """With the fewest digits that state every value."""
    numbers = values.tolist()
    exact = (n for n in range(3, 13) if all(math.isclose(float(f"{x:.{n}g}"), x, rel_tol=1e-12) for x in numbers))
    digits = next(exact, 12)
    return [_label(number, digits) for number in numbers]


def _label(value: float, digits: int) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.{digits}g}{suffix}"
    return f"{value:.{digits}g}"


def _shapes(series: Series, colour: int, x: Array, y: Array, low: Array, high: Array) -> dict[str, Any]:
    def points(xs: Array, ys: Array) -> list[str]:
        return [f"{a:g},{b:g}" for a, b in zip(xs.tolist(), ys.tolist(), strict=True)]

    has_dots = "points" in series.style or len(x) == 1
    has_spread = series.low is not None or series.high is not None
    has_bars = has_spread and (series.style == "points" or len(x) == 1)
    return {
        "label": series.label,
        "colour": _COLOURS[colour % len(_COLOURS)],
        "dashes": "6 4" if series.style == "dashed" else "none",
        "line": "" if series.style == "points" else " ".join(points(x, y)),
        "band": " ".join(points(x, low) + points(x, high)[::-1]) if has_spread and not has_bars else "",
        "bars": "".join(map("M{}L{}".format, points(x, low), points(x, high))) if has_bars else "",
        "dots": "".join(f"M{point}h0" for point in points(x, y)) if has_dots else "",
    }
