"""A log as people save it, as evenly spaced samples."""

import csv
import itertools
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from steepest.core.errors import SteepestError, unknown
from steepest.core.trees import Array

MAX_ROWS = 2_000_000
_HEAD = 200  # Lines in which to look for the header.
_CLOCKS = r"(date_?|elapsed_?)?time(_?stamp)?|t|date|datum|zeit|temps|tiempo|elapsed|s(ec(ond)?s?)?|min(ute)?s?|hours?"
_SECONDS = {
    "[uµμ]s": 1e-6,
    "ms(ec)?|milli(second)?s?": 1e-3,
    "min(ute)?s?": 60.0,
    "h(ou)?rs?|h": 3600.0,
    "days?": 86400.0,
}
_UNIT = r"\s*[(\[].*[)\]]$|[\s_/]+(s|secs?|seconds|" + "|".join(_SECONDS) + ")$"


class Log(NamedTuple):
    u: Array  # [samples, inputs], held through gaps.
    y: Array  # [samples, outputs], NaN where nothing was measured.
    dt: float
    restarts: list[int]  # The middle of each gap in which the input may have moved unseen.
    notes: list[str]


def read(
    source: Any, inputs: Sequence[str], outputs: Sequence[str], time: str | None, dt: float | None, decimal: str | None
) -> Log:
    names, notes = [*inputs, *outputs], list[str]()
    is_file = isinstance(source, str | Path)
    table, delimiter = _file(Path(source), names, time, dt) if is_file else (_in_memory(source, names, time, dt), ",")
    if len(table) > MAX_ROWS:
        raise SteepestError(f"The log has more than the limit of {MAX_ROWS:,} rows. Fit a part of it.")
    decimal = decimal or _decimal_mark(table, delimiter)
    values = np.column_stack([_numbers(table.iloc[:, at], decimal) for at in range(len(names))])
    is_data = np.isfinite(values).any(axis=1)  # The other rows are blank, or hold units, a title or a footer.
    for at, column in enumerate(values.T):
        _refuse(table.iloc[:, at][np.isnan(column) & (is_data | ~is_data.any())], "a number")
        if not np.isfinite(column).any():
            raise SteepestError(f"The column {table.columns[at]!r} holds no numbers.")
    for name, column in zip(outputs, values.T[len(inputs) :], strict=True):
        if len(wild := _wild(column)):
            notes.append(f"Wild readings of {name}, such as {column[wild[0]]:g}, were left out: {len(wild):,} in all.")
            column[wild] = np.nan
    clocks = table.iloc[:, len(names) :]
    if clocks.shape[1]:
        units = " ".join(map(str, [clocks.columns[0], *clocks.iloc[: min(is_data.argmax(), 3), 0]]))
        seconds = _seconds(clocks[is_data], units, decimal)
    elif dt is None:
        raise SteepestError(
            "The log has no time column with a usual name. Name it with --time, or give --dt in seconds."
        )
    else:
        seconds = pd.Series(np.arange(is_data.sum()) * dt)
    if untimed := int(seconds.isna().sum()):
        notes.append(f"Rows without a time were left out: {untimed:,} in all.")
    return _resampled(seconds.dropna(), values[is_data][seconds.notna()], len(inputs), dt, notes)


def _key(name: Any) -> str:
    return re.sub(r"[\W_]+", "", str(name).casefold())


def _matches(name: str, header: Sequence[Any]) -> list[int]:
    """Columns with this name exactly, or else but for case and spacing, or else but for a unit after it."""
    for form in (str, _key, lambda cell: _key(re.sub(_UNIT, "", str(cell).strip().lower()))):
        if found := [at for at, cell in enumerate(header) if form(cell) == (name if form is str else _key(name))]:
            return found
    return []


def _chosen(header: Sequence[Any], names: Sequence[str], time: str | None, dt: float | None) -> list[int]:
    """Where the names are, and then the time, which may be a date and a time of day."""
    chosen = []
    for name in [*names, *filter(None, [time])]:
        if not (found := _matches(name, header)):
            raise unknown("column", name, filter(None, map(str, header)))
        if len(found) > 1 or found[0] in chosen:
            raise SteepestError(f"The column {name!r} is named twice, in the log or among inputs, outputs and time.")
        chosen += found
    bare = {re.sub(_UNIT, "", str(cell).strip(" #").lower()): at for at, cell in enumerate(header) if at not in chosen}
    if time is None and dt is None:
        clocks = [name for name in bare if re.fullmatch(_CLOCKS, name.replace(" ", "_"))]
        chosen += [bare[name] for name in sorted(clocks, key=lambda name: (name[:3] == "dat", len(name) == 1))[:1]]
    dates = [bare[name] for name in ("date", "datum") if name in bare and bare[name] not in chosen]
    return chosen + dates[: len(chosen) > len(names)]


def _file(path: Path, names: Sequence[str], time: str | None, dt: float | None) -> tuple[Any, str]:
    """The chosen columns as text, by line. The header and the delimiter are those that show the most names."""
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            head = list(itertools.islice(iter(lambda: file.readline(100_000), ""), _HEAD))
        if "\0" in "".join(head) or not "".join(head).strip():
            raise SteepestError(f"{path} is empty, or is not UTF-8 text. Save the log as CSV in UTF-8.")
        rows = {mark: [next(csv.reader([s], delimiter=mark, skipinitialspace=True)) for s in head] for mark in "\t;,|"}
        rows[" "] = [line.split() for line in head]

        def merit(mark: str, line: int) -> tuple[Any, ...]:
            row = rows[mark][line]
            words = sum(not re.fullmatch(r"[\W\deE]*", cell) for cell in row)
            return sum(bool(_matches(name, row)) for name in names), mark != " " and len(row) > 1, words, -line

        lines = [line for line, text in enumerate(head) if re.search(r"[^\W\deE]", text) or not line]
        mark, line = max(itertools.product(rows, lines), key=lambda place: merit(*place))
        header = [cell.strip() for cell in rows[mark][line]]
        chosen = _chosen(header, names, time, dt)
        if sum(any(row[len(header) :]) for row in rows[mark][line:]) > (len(head) - line) / 4:
            raise SteepestError(
                f"The rows of {path} have more fields than its header on line {line + 1}. If its numbers have "
                "decimal commas, separate the fields with semicolons."
            )
        table = pd.read_csv(
            path, sep=r"\s+" if mark == " " else mark, skiprows=line, usecols=chosen, index_col=False, dtype=str,
            encoding_errors="replace", skip_blank_lines=False, skipinitialspace=True, nrows=MAX_ROWS + 1,
        )  # fmt: skip
    except (OSError, csv.Error, pd.errors.ParserError) as error:
        raise SteepestError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    table = table.iloc[:, np.argsort(np.argsort(chosen))]
    return table.set_axis(pd.RangeIndex(line + 2, line + 2 + len(table), name="line")), mark


def _in_memory(source: Any, names: Sequence[str], time: str | None, dt: float | None) -> Any:
    if not (hasattr(source, "columns") or hasattr(source, "keys")):
        raise SteepestError(f"A log is a path, a DataFrame or a dict of arrays; not a {type(source).__name__}.")
    if isinstance(source, pd.DataFrame) and (source.index.name or source.index.dtype.kind in "mM"):
        source = source.reset_index(names=source.index.name or "timestamp", allow_duplicates=True)
    header = list(getattr(source, "columns", source))
    try:
        chosen = {header[at]: np.squeeze(np.asarray(source[header[at]])) for at in _chosen(header, names, time, dt)}
        return pd.DataFrame(chosen).rename_axis("row")
    except SteepestError:
        raise
    except ValueError as error:
        raise SteepestError(f"Each column of the log must be one value for each sample: {error}") from error


def _decimal_mark(table: Any, delimiter: str) -> str:
    """1,234 could be either, so other numbers decide, and failing them the semicolons that go with decimal commas."""
    cells = table.iloc[:: len(table) // 5000 + 1].select_dtypes(["object", "string"]).stack().dropna().astype(str)
    cells = cells[cells.str.fullmatch(r"\s*[-+−]?[\d.,' \xa0\u202f]*[.,]\d*([eE][-+]?\d+)?\s*")]
    cells = cells[~cells.str.fullmatch(r"\d\d?\.\d\d?\.\d+|[\d.,]+ \d\d?\.\d\d.*")]  # Dates.
    certain = cells[~cells.str.fullmatch(r"\s*[-+−]?[1-9]\d{0,2}(,\d{3}|\.\d{3})\s*")]
    if len(certain):
        last = certain.str.extract(r"([.,])[^.,]*$", expand=False)
        return "," if (last == ",").mean() > 0.5 else "."
    if (commas := cells.str.contains(",")).any() and (delimiter != ";" or not commas.all()):
        raise SteepestError(
            f"Is the comma in {cells[commas].iloc[0]!r} a decimal mark? Give --decimal , or --decimal ."
        )
    return "," if commas.any() else "."


def _numbers(column: Any, decimal: str) -> Array:
    """NaN for whatever is not one."""
    if column.dtype.kind not in "biuf" and (decimal == "," or pd.to_numeric(column, "coerce").hasnans):
        grouping = "[" + ",."[decimal == ","] + "' \xa0\u202f]"
        column = column.astype(str).str.strip().str.replace("−", "-")
        is_grouped = column.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({grouping}\d{{3}})+([{decimal}]\d*)?", na=False)
        column[is_grouped] = column[is_grouped].str.replace(grouping, "", regex=True)
        switch = column.str.lower().map({"on": "1", "true": "1", "off": "0", "false": "0"})
        column = column.where(switch.isna(), switch).str.replace(decimal, ".")
    values = pd.to_numeric(column, "coerce").to_numpy(float, na_value=np.nan)
    return np.where(np.isinf(values), np.nan, values)


def _wild(column: Array) -> Array:
    """Where a failed sensor gave a value such as -9999. A brief response is unusual too, but near its neighbours."""
    rows = np.flatnonzero(np.isfinite(column))
    y, (low, high) = column[rows], np.quantile(column[rows], [0.02, 0.98])
    far = np.flatnonzero((abs(y - (low + high) / 2) > 2 * (high - low)) & (high > low))
    around = np.median(np.pad(y, 10, "reflect")[far[:, None] + np.arange(21)], axis=1)
    return rows[far[abs(y[far] - around) > 2 * (high - low)]]


def _refuse(unread: Any, expected: str) -> None:
    """A word such as "Bad" marks a missing value, but text with digits in it would be a value lost."""
    text = unread.dropna().astype(str)
    for place, value in text[text.str.contains(r"\d") & ~text.str.startswith("#")].items():
        raise SteepestError(f"On {unread.index.name} {place}, {value!r} in {unread.name!r} is not {expected}.")


def _seconds(clocks: Any, units: str, decimal: str) -> Any:
    column = clocks.iloc[:, 0]
    if column.dtype.kind not in "mM" and np.isfinite(_numbers(column.iloc[:50], decimal)).mean() > 0.5:
        words = re.findall(r"[^\W\d_]+", units.lower())
        scales = [scale for unit, scale in _SECONDS.items() for word in words if re.fullmatch(unit, word)]
        seconds = pd.Series(_numbers(column, decimal), column.index)
        first, last = seconds.min(), seconds.max()
        if not scales and 3e4 < first < 6e4 and last - first < 30 and not {"s", "sec", "seconds"} & {*words}:
            raise SteepestError(
                f"Is {first:g} a spreadsheet's date? Head the column '{column.name} (days)' or '{column.name} (s)'."
            )
        # Only a Unix time is this large, and its size gives its unit.
        seconds = (seconds - first) * [*scales, 1e3 ** -(np.log10(max(first, 1e9)) // 3 - 3)][0]
    elif column.dtype.kind in "mM":
        seconds = (column - column.min()).dt.total_seconds()
    else:
        text = column.astype(str).str.strip().str.replace(r"(:\d\d),", r"\1.", regex=True)
        if text.iloc[:50].str.fullmatch(r"\d+:\d\d:\d\d(\.\d+)?", na=False).all() and clocks.shape[1] == 1:
            seconds = pd.to_timedelta(text, errors="coerce").dt.total_seconds()
            seconds += 86400 * (seconds.ffill().diff() < -43200).cumsum()  # Midnight.
        else:
            seconds = _dates(clocks.iloc[:, 1].astype(str).str.strip() + " " + text if clocks.shape[1] > 1 else text)
    _refuse(column[seconds.isna()], "a time like the others")
    return seconds


def _dates(text: Any) -> Any:
    """Day first or month first: within a day they agree, and across midnight the wrong one leaps by a month."""
    with warnings.catch_warnings(action="ignore"):
        guess, some = pd.tseries.api.guess_datetime_format, text.dropna().iloc[:: len(text) // 20 + 1]
        layouts = sorted({guess(each, dayfirst=first) or "mixed" for each in some for first in (False, True)})
        readings = [pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)]
        if readings[0].isna().mean() > 0.01:
            readings += [pd.to_datetime(text, format=layout, errors="coerce", utc=True) for layout in layouts]
    return min(((each - each.min()).dt.total_seconds() for each in readings), key=lambda s: (s.isna().sum(), s.max()))


def _resampled(seconds: Any, values: Array, inputs: int, dt: float | None, notes: list[str]) -> Log:
    if len(seconds) > 1 and seconds.iloc[0] > seconds.iloc[-1]:
        seconds, values = seconds[::-1], values[::-1]
    time = seconds.to_numpy(float) - seconds.min()
    steps = np.diff(time)
    if (steps < 0).any():
        place = f"{seconds.index.name} {seconds.index[np.argmax(steps < 0) + 1]}"
        raise SteepestError(f"Time runs backwards on {place}. Fit one recording.")
    if len(time) < 2:
        raise SteepestError("The log has too few samples.")
    if (steps == 0).mean() > 0.25:
        raise SteepestError("The log repeats its times. If its rows are evenly spaced, give --dt.")
    if dt is None:
        usual = np.median(steps[steps > 0])
        counts = np.round(steps / usual)
        mean = steps[counts == 1].mean() if (counts == 1).any() else usual
        rounded = (float(f"{mean:.{digits}e}") for digits in range(17))  # The roundest period that keeps time.
        dt = next(each for each in rounded if abs(each / mean - 1) * len(time) < 0.2)
    if time[-1] / dt > MAX_ROWS:
        raise SteepestError(f"With its gaps, the log spans over {MAX_ROWS:,} samples of {dt:g} s. Fit a part of it.")
    time = time / dt
    time = np.round(time) if abs(time - np.round(time)).max() < 0.2 else time
    grid, channels, restarts = np.arange(int(time[-1]) + 1), [], dict[int, float]()
    for at, column in enumerate(values.T):
        when, column = time[np.isfinite(column)], column[np.isfinite(column)]
        if at < inputs:  # An input is held, so each sample gets its mean over the interval that follows.
            gaps, moves = np.diff(when), np.diff(column) != 0
            unseen = (gaps > 5 * np.median(np.append(gaps, 1))) & (moves | (gaps * moves.sum() > when[-1]))
            when[1:] -= unseen * gaps / 2
            restarts |= dict(zip(when[1:][unseen].astype(int).tolist(), gaps[unseen], strict=True))
            edges = np.concatenate([[0], when[1:], [len(grid) + 1]])
            total = np.append(0, np.cumsum((column - column[0]) * np.diff(edges)))
            held = column[np.maximum(np.searchsorted(when, grid, "right") - 1, 0)]
            mean = column[0] + np.diff(np.interp(np.arange(len(grid) + 1), edges, total))
            channels.append(np.where(abs(mean - held) > 1e-6 * np.ptp(column), mean, held))
        else:
            nearest = np.round(np.interp(grid, when, np.arange(len(when)))).astype(int)
            channels.append(np.where(abs(when[nearest] - grid) < 0.75, np.interp(grid, when, column), np.nan))
    table = np.column_stack(channels)
    if missing := int(np.isnan(table).any(axis=1).sum()):
        notes.append(
            f"{missing:,} of {len(grid):,} samples are missing. Inputs were held there, and outputs not scored."
        )
    longest = sorted(restarts, key=restarts.__getitem__)[-8:]
    return Log(table[:, :inputs], table[:, inputs:], dt, sorted(longest), notes)
