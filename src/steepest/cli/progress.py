"""Live progress on stderr: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Mapping
from typing import Any, Self

_LINE_SECONDS = 2.0


class Display:
    def __init__(self, episodes: int | None = None, seconds: float | None = None) -> None:
        self._bar: Any = None
        self._limits = {name: n for name, n in (("episodes_played", episodes), ("seconds", seconds)) if n}
        self._shown_at = 0.0
        self._first: Mapping[str, Any] | None = None
        self._latest: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()

    def start(self, description: str, budget: int) -> None:
        limits = [f"{n:,.10g} {name.removesuffix('_played')}" for name, n in self._limits.items()]
        print(f"Training {description}, for up to {' or '.join(limits) or f'{budget:,} steps'}.", file=sys.stderr)
        self._limits["steps"], self._shown_at = budget, time.monotonic()
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn

            columns = (BarColumn(12), TextColumn("{task.description}", markup=False))
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=5)
            self._bar.add_task("starting", total=1)
            self._bar.start()

    def update(self, row: Mapping[str, Any]) -> None:
        self._first = self._first or row
        self._latest |= {name: value for name, value in row.items() if value is not None}
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=self._share(row), description=self._line(self._first))
        elif row is self._first or time.monotonic() - self._shown_at >= _LINE_SECONDS:
            print(self._line(self._first), file=sys.stderr)
            self._shown_at = time.monotonic()

    def _share(self, row: Mapping[str, Any]) -> float:
        return float(max(row[name] / limit for name, limit in self._limits.items()))

    def _line(self, first: Mapping[str, Any]) -> str:
        row = self._latest
        parts = [row["method"], f"{row['steps']:,} steps"]
        if (value := row.get("validation", row.get("return"))) is not None:
            parts.append(f"return {value:.5g}")
        if row["seconds"] > first["seconds"] and row["steps"] > first["steps"]:
            speeds = {name: (row[name] - first[name]) / (row["seconds"] - first["seconds"]) for name in self._limits}
            left = min((limit - row[name]) / speeds[name] for name, limit in self._limits.items() if speeds[name])
            parts += [f"{speeds['steps']:,.0f} steps/s", f"≤ {max(left, 0):,.0f} s left"]
        return "  ".join(parts)
