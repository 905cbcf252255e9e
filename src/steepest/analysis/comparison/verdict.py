"""What the tests show, in plain words."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from steepest.analysis.comparison import statistics
from steepest.core.statistics import LEVEL
from steepest.core.trees import Array
from steepest.reports.tables import listed

Figure: TypeAlias = Callable[[str, Sequence[str]], str]
"""A sentence that sets one entry's figure against those of others."""

_LETTERS = 60  # For the names in one list.
_MOST_FIGURES = 3


@dataclasses.dataclass(frozen=True)
class Contest:
    """By one measure. `leaders` are the entries that no other is shown to beat; a `winner` beats every other.

    `order` has every entry, by mean score.
    """

    winner: str | None
    leaders: list[str]
    order: list[str]
    p_values: list[list[float]]
    text: str

    def better(self, i: int, j: int, labels: Sequence[str]) -> str | None:
        """Which of two entries is shown to be, if either."""
        return min(labels[i], labels[j], key=self.order.index) if self.p_values[i][j] <= LEVEL else None


@dataclasses.dataclass(frozen=True)
class Simplest:
    """`as_good` is None when the seeds cannot tell."""

    entry: str
    as_good: bool | None
    text: str


def contest(
    labels: Sequence[str], scores: Array, measure: str, figure: Figure, ties: Array, at_best: Array | None = None
) -> Contest:
    """Where a score is only known to lie between `scores` and `at_best`, a lead within that gap counts for nothing.

    `ties` orders entries whose mean scores are equal, the lowest first.
    """
    p = statistics.p_values(scores)
    if at_best is not None:
        clear = np.median(scores, 2).mean(1)[:, None] > np.median(at_best, 2).mean(1)[None, :]
        p = np.where(clear | clear.T, p, 1.0)
    beats = statistics.beats(scores, p)
    ranked = np.lexsort((ties, -scores.mean((1, 2)))).tolist()
    leaders = [labels[index] for index in ranked if not beats[:, index].any()]
    beaten = [labels[index] for index in ranked if beats[:, index].any()]
    rivals = [labels[index] for index in ranked[1:] if not beats[ranked[0], index]]
    first, winner = labels[ranked[0]], None
    if len(labels) == 1:
        text = f"{first} is the only entry, so there is no winner to name."
    elif scores.shape[2] < statistics.MIN_SEEDS:
        text = f"these seeds cannot separate the entries: a verdict needs at least {statistics.MIN_SEEDS}."
    elif not rivals:
        winner, text = first, f"{first} wins, ahead of {few(beaten)}."
    else:
        behind = [label for label in beaten if label not in rivals]
        text = f"no winner. These seeds cannot separate {first} from {few(rivals, 'or')}."
        text += f" {first} does beat {few(behind)}." if behind else ""
    order = [labels[index] for index in ranked]
    text += f" {figure(first, _fitting(order[1:])[:_MOST_FIGURES])}" if len(order) > 1 else ""
    return Contest(winner, leaders, order, p.tolist(), f"By {measure}: {text}")


def worth_it(labels: Sequence[str], by_return: Contest, is_gradient: Sequence[bool | None]) -> str:
    """The best entry that follows a policy gradient, against the best that does not."""
    kinds = [[each for each in by_return.order if is_gradient[labels.index(each)] is kind] for kind in (True, False)]
    if not all(kinds):
        return ""
    (gradient, *_), (rival, *_) = kinds
    answer, relation = {
        gradient: ("Yes", "does better than"),
        rival: ("No", "does worse than"),
        None: ("These seeds do not show it", "is not separated from"),
    }[by_return.better(labels.index(gradient), labels.index(rival), labels)]
    return f"Was policy gradient worth it? {answer}: the best, {gradient}, {relation} the best alternative, {rival}."


def close_behind(labels: Sequence[str], scores: Array, margin: float) -> str:
    """A sentence on the entries that are shown to be within the margin of the leader, if any are."""
    if scores.shape[2] < statistics.MIN_SEEDS:
        return ""
    leader = int(scores.mean((1, 2)).argmax())
    gaps = [statistics.shortfall_bounds(scores, index)[1][leader] for index in range(len(labels))]
    close = [label for index, label in enumerate(labels) if index != leader and gaps[index] < margin]
    return f" Within {margin * 100:g}% of {labels[leader]}: {few(close)}." if close else ""


def simplest(labels: Sequence[str], scores: Array, index: int, margin: float, p: Array) -> Simplest:
    """As good only if shown to be within the margin of every other entry. Not being beaten is not enough."""
    label, within = labels[index], f"the margin of {margin * 100:g}%"
    if scores.shape[2] < statistics.MIN_SEEDS:
        return Simplest(label, None, f"These seeds cannot tell whether the simplest entry, {label}, is as good.")
    low, high = statistics.shortfall_bounds(scores, index)
    far_ahead = (low > margin) & statistics.beats(scores, p)[:, index]
    if far_ahead.any():
        better = few([other for other, ahead in zip(labels, far_ahead, strict=True) if ahead])
        return Simplest(label, False, f"The simplest entry, {label}, is worse than {better} by more than {within}.")
    if (high < margin).all():
        return Simplest(label, True, f"The simplest entry, {label}, is as good as any other, to within {within}.")
    doubt = f"it may be up to {high.max():.0%} behind {labels[int(high.argmax())]}"
    return Simplest(
        label, None, f"These seeds cannot tell whether the simplest entry, {label}, is within {within}: {doubt}."
    )


def few(names: Sequence[str], last: str = "and") -> str:
    """As many as read easily, and a count of the rest."""
    shown = _fitting(names)
    return listed(names if len(names) - len(shown) < 2 else [*shown, f"{len(names) - len(shown)} others"], last)


def _fitting(names: Sequence[str]) -> Sequence[str]:
    return names[: max(int((np.cumsum([len(name) + 2 for name in names]) <= _LETTERS).sum()), 1)]
