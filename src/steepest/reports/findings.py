"""What comparisons and studies state their findings in."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Interval(NamedTuple):
    """An estimate, and the ends of its confidence interval."""

    value: float
    low: float
    high: float

    def map(self, rising: Callable[[float], float]) -> "Interval":
        return Interval(*(float(rising(end)) for end in self))

    def columns(self, name: str) -> dict[str, float]:
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def listed(names: Sequence[str], last: str = "and") -> str:
    return f"{', '.join(names[:-1])} {last} {names[-1]}" if len(names) > 1 else "".join(names)
