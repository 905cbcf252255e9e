"""Live progress on stderr: a bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Mapping
from typing import Any, Self

_LINE_SECONDS = 2.0


class Display:
    def __init__(self) -> None:
        self._bar: Any = None
        self._budget, self._shown_at = 1, 0.0
        self._first: Mapping[str, Any] | None = None
        self._latest: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()

    def start(self, description: str, budget: int) -> None:
        print(f"Training {description}, for up to {budget:,} steps.", file=sys.stderr)
        self._budget, self._shown_at = budget, time.monotonic()
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn

            columns = (BarColumn(12), TextColumn("{task.description}", markup=False))
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=5)
            self._bar.add_task("starting", total=budget)
            self._bar.start()

    def update(self, row: Mapping[str, Any]) -> None:
        self._first = self._first or row
        self._latest |= {name: value for name, value in row.items() if value is not None}
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=row["steps"], description=self._line(self._first))
        elif row is self._first or time.monotonic() - self._shown_at >= _LINE_SECONDS:
            print(self._line(self._first), file=sys.stderr)
            self._shown_at = time.monotonic()

    def _line(self, first: Mapping[str, Any]) -> str:
        row = self._latest
        parts = [row["method"], f"{row['steps']:,} steps"]
        if (value := row.get("validation", row.get("return"))) is not None:
            parts.append(f"return {value:.5g}")
        if row["seconds"] > first["seconds"] and row["steps"] > first["steps"]:
            speed = (row["steps"] - first["steps"]) / (row["seconds"] - first["seconds"])
            parts += [f"{speed:,.0f} steps/s", f"≤ {(self._budget - row['steps']) / speed:,.0f} s left"]
        return "  ".join(parts)
