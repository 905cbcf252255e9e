"""Tables and numbers: for a terminal, for pages and as CSV."""

import csv
import dataclasses
import io
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Self

_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclasses.dataclass(frozen=True)
class Link:
    """Text that leads, on a page, to the file at a relative path."""

    text: str
    href: str

    def __str__(self) -> str:
        return self.text


@dataclasses.dataclass(frozen=True)
class Table:
    """Cells are text, links, numbers, booleans, or None for no value. The first of a row names it."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]
    caption: str = ""

    @classmethod
    def of_pairs(cls, pairs: Mapping[str, Any], caption: str = "") -> Self:
        """Names beside their values, with no header."""
        return cls((), list(pairs.items()), caption)

    @classmethod
    def of_rows(cls, rows: Sequence[Mapping[str, Any]], caption: str = "") -> Self:
        """A column for each name that any row has."""
        columns = list({name: None for row in rows for name in row})
        return cls(columns, [[row.get(name, "") for name in columns] for row in rows], caption)

    def to_csv(self) -> str:
        """Numbers keep every digit. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
        text = io.StringIO()
        csv.writer(text).writerows(map(_inert, row) for row in (self.columns, *self.rows))
        return text.getvalue()

    def to_text(self, digits: int = 4) -> str:
        """Aligned columns for a terminal, under the caption."""
        rows = [[printable(show(cell, digits)) for cell in row] for row in (self.columns, *self.rows) if row]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([printable(self.caption), *lines] if self.caption else lines)


def printable(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    return "".join(character if character.isprintable() else " " for character in text)


def show(value: Any, digits: int = 4) -> str:
    """A cell as people read it."""
    if value is None:
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, numbers.Integral):
        return f"{value:,}"
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(float(value)) < 1e9 else f"{value:.{digits}g}"
    return str(value)


def percent(share: float) -> str:
    """Rounded, but never to "none" or "all" from a share that is neither."""
    rounded = f"{100 * share:.2g}" if share < 0.01 else f"{100 * share:.0f}"
    return "over 99%" if rounded == "100" and share < 1 else f"{rounded}%"


def listed(names: Sequence[str], last: str = "and") -> str:
    return f"{', '.join(names[:-1])} {last} {names[-1]}" if len(names) > 1 else "".join(names)


def _inert(value: Any) -> Any:
    if value is None or isinstance(value, numbers.Real):
        return value
    text = str(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r")) else text
