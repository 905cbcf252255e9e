"""The answer to a specification, from the rows of a run or an evaluation."""

from collections.abc import Mapping, Sequence
from typing import Any

from steepest.reports.tables import Table, listed, percent

Rows = Sequence[Mapping[str, Any]]

_BINDING = -0.05  # Within this share of its bound.
_MARGINS = {
    "spectral_radius": "How fast the slowest mode decays in a step. Under 1 is stable.",
    "peak_sensitivity": "The most that feedback amplifies a disturbance. Under 2 is usual.",
    "gain_margin": "The factor by which the gain may change. Over 2 is usual.",
    "phase_margin": "The lag that may be added, in degrees. Over 30 is usual.",
    "delay_margin": "The delay that may be added: in seconds, or in steps if the task has no period.",
}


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


def margins_table(worst: Mapping[str, float]) -> Table:
    rows = [[name.replace("_", " "), worst[name], meaning] for name, meaning in _MARGINS.items() if name in worst]
    return Table(["margin", "worst", "meaning"], rows, "Margins of the loop around its equilibrium")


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
