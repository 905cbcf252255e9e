"""Figures as Markdown."""

import math
import statistics


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def median(values):
    """A miss (None) counts as infinitely slow."""
    return statistics.median(math.inf if value is None else value for value in values)


def each(values, form=".1f"):
    return ", ".join("miss" if value is None else format(value, form) for value in values)


def verdict(met):
    return "met" if met else "**missed**"
