"""The answer to a specification, from the rows of a run or an evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any

from steepest.reports.tables import Table, listed, percent

Rows = Sequence[Mapping[str, Any]]

_BINDING = -0.05  # Within this share of its bound.


def table(rows: Rows, rival: str = "start") -> Table:
    return Table.of_rows(
        [
            {
                "requirement": row["requirement"] + " (default)" * row["default"],
                "worst": row["worst"],
                "result": "pass" if row["met"] else f"FAIL in {row['broken']:,}",
                **({rival: row["start"]} if "start" in row else {}),
                "failure rate (95% sure)": f"under {percent(row['failure_rate_bound'])}",
            }
            for row in rows
        ],
        f"Requirements on {rows[0]['scenarios']:,} fresh scenarios",
    )


def verdict(rows: Rows) -> str:
    """Names what binds, the most broken first."""
    rows = sorted(rows, key=lambda row: -row["excess"])
    broken = [row for row in rows if not row["met"]]
    if unmet := [row["requirement"] for row in broken if not row["default"]]:
        missing = " A worst value of nan means that a scenario failed, or did not give it."
        return f"The requirements are not met. What binds: {listed(unmet)}." + missing * any(
            row["worst"] != row["worst"] for row in broken
        )
    if broken:
        return f"The default {listed([row['requirement'] for row in broken])} does not hold."
    near = [row["requirement"] for row in rows if row["excess"] > _BINDING]
    return "Every requirement is met." + (f" Within 5% of the bound: {listed(near)}." if near else "")


def lines(rows: Rows, rival: str = "start") -> list[str]:
    return [table(rows, rival).to_text(), verdict(rows)] if rows else []
