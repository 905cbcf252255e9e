"""Live progress on stderr: a bar on a terminal, plain lines anywhere else."""

import collections
import sys
import time
from collections.abc import Mapping
from typing import Any, Self

_LINE_SECONDS = 2.0
_RECENT_EPISODES = 10  # One episode's return would flicker.


class Display:
    """The method now running, how far it has got, and what its latest episodes returned."""

    def __init__(self, episodes: int | None = None, seconds: float | None = None) -> None:
        self._bar: Any = None
        self._limits = {name: n for name, n in (("episodes_played", episodes), ("seconds", seconds)) if n}
        self._shown_at, self._unshown = 0.0, ""
        self._first: Mapping[str, Any] = {}
        self._method, self._recent = "", collections.deque[Mapping[str, Any]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()
        elif self._unshown:
            print(self._unshown, file=sys.stderr)

    def start(self, description: str, budget: int) -> None:
        limits = [f"{n:,.10g} {name.removesuffix('_played')}" for name, n in self._limits.items()]
        print(f"Training {description}, for up to {' or '.join(limits) or f'{budget:,} steps'}.", file=sys.stderr)
        self._limits["steps"] = budget
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn
            from rich.table import Column

            columns = (BarColumn(10), TextColumn("{task.description}", markup=False, table_column=Column()))
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=5)
            self._bar.add_task("starting", total=1)
            self._bar.start()

    def update(self, row: Mapping[str, Any]) -> None:
        self._first, is_new = self._first or row, row["method"] != self._method
        if is_new:
            self._method = row["method"]
            self._recent.clear()
        if row["episodes"]:
            self._recent.append(row)
            while sum(each["episodes"] for each in self._recent) - self._recent[0]["episodes"] >= _RECENT_EPISODES:
                self._recent.popleft()
        self._unshown = self._line(row)
        if self._bar:
            share = max(row[name] / limit for name, limit in self._limits.items())
            self._bar.update(self._bar.task_ids[0], completed=share, description=self._unshown)
        elif is_new or time.monotonic() - self._shown_at >= _LINE_SECONDS:
            print(self._unshown, file=sys.stderr)
            self._shown_at, self._unshown = time.monotonic(), ""

    def _line(self, row: Mapping[str, Any]) -> str:
        first, parts = self._first, [row["method"], f"{row['steps']:,} steps", f"{row['seconds']:,.0f} s"]
        parts += [f"{row['episodes_played']:,} episodes"] if "episodes_played" in row else []
        if (value := self._recent_mean("return")) is not None:
            parts.append(f"return {value:.5g}")
        elif "estimated_return" in row:
            parts.append(f"return about {row['estimated_return']:.3g}")
        if (rate := self._recent_mean("success_rate")) is not None:
            parts.append(f"success {rate:.0%}")
        parts += [] if row["best"] is None else [f"best validated {row['best']:.5g}"]
        if row["seconds"] > first["seconds"] and row["steps"] > first["steps"]:
            speeds = {name: (row[name] - first[name]) / (row["seconds"] - first["seconds"]) for name in self._limits}
            left = min((limit - row[name]) / speeds[name] for name, limit in self._limits.items() if speeds[name])
            parts += [f"{speeds['steps']:,.0f} steps/s", f"≤ {max(left, 0):,.0f} s left"]
        return "  ".join(parts)

    def _recent_mean(self, name: str) -> float | None:
        rows = [row for row in self._recent if row.get(name) is not None]
        count = sum(row["episodes"] for row in rows)
        return sum(row[name] * row["episodes"] for row in rows) / count if count else None
