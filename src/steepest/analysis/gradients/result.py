"""What a study found."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from steepest.analysis.gradients import statistics
from steepest.analysis.gradients.sampling import Estimator, Sample
from steepest.analysis.gradients.statistics import Quality
from steepest.core import storage
from steepest.core.statistics import Interval
from steepest.core.trees import Array


class Reference(NamedTuple):
    """An objective's gradient: "exact", exact ones "averaged" over perturbations, or "sampled" from episodes."""

    objective: str
    kind: Literal["exact", "averaged", "sampled"]
    sample: Sample

    @property
    def gradient(self) -> Array:
        return self.sample.mean

    @property
    def accuracy(self) -> Interval | None:
        """Its cosine to the true gradient; None when it shows no direction at all."""
        return statistics.accuracy(self.sample)


class Measured(NamedTuple):
    estimator: Estimator
    quality: Quality
    sample: Sample
    flat: bool  # No group of its episodes held two different returns.

    @property
    def mean(self) -> Array:
        return self.sample.mean

    @property
    def steps_needed(self) -> Interval | None:
        """To come within 45° of the reference."""
        least = 1.0 if self.estimator.divisible else self.sample.group_steps
        return self.quality.steps and self.quality.steps.map(lambda steps: max(steps, least))

    def row(self, batch: int) -> dict[str, Any]:
        estimator, quality = self.estimator, self.quality
        return {
            "name": estimator.name,
            "objective": estimator.objective,
            "reference": estimator.reference,
            "unbiased": estimator.unbiased,
            "steps": int(self.sample.steps.sum()),
            "batches": len(self.sample.steps),
            **_ends("variance", quality.noise.map(lambda noise: noise / batch) if estimator.scaled else None),
            **_ends("cosine", quality.cosine),
            **_ends("limit_cosine", quality.limit),
            **_ends("steps_needed", self.steps_needed),
        }


@dataclasses.dataclass(frozen=True)
class Study:
    """Every estimator's quality at one policy. Printing it gives the table and the answer.

    Attributes:
        batch: The steps of one estimate, at which variances and cosines are stated.
        total_steps: All that was simulated, references and the critic's data included.
    """

    settings: Mapping[str, Any]
    batch: int
    total_steps: int
    estimators: Sequence[Measured]
    references: Sequence[Reference]
    notes: Sequence[str]
    out: Path | None = None

    def __getitem__(self, name: str) -> Measured:
        return {measured.estimator.name: measured for measured in self.estimators}[name]

    def __str__(self) -> str:
        from steepest.analysis.gradients import wording

        return "\n\n".join([wording.terminal_table(self), "\n".join(self.answer)])

    @property
    def answer(self) -> list[str]:
        from steepest.analysis.gradients import wording

        return [*wording.answer(self), *self.notes]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Plain data for each estimator, with None for what the data cannot tell."""
        return [measured.row(self.batch) for measured in self.estimators]

    def agreements(self) -> list[tuple[str, str, Interval | None]]:
        """The cosine between the true gradients of each two objectives."""
        pairs = itertools.combinations(self.references, 2)
        return [(a.objective, b.objective, statistics.agreement(a.sample, b.sample)) for a, b in pairs]

    def summary(self) -> dict[str, Any]:
        references = [
            {"objective": each.objective, "kind": each.kind, "steps": int(each.sample.steps.sum())}
            | _ends("accuracy", each.accuracy)
            for each in self.references
        ]
        return {
            "answer": self.answer,
            "settings": dict(self.settings),
            "batch_steps": self.batch,
            "total_steps": self.total_steps,
            "estimators": self.rows,
            "references": references,
            "agreements": [{"objectives": [a, b]} | _ends("cosine", cosine) for a, b, cosine in self.agreements()],
            "out": self.out and str(self.out),
        }


def _ends(name: str, interval: Interval | None) -> dict[str, Any]:
    return storage.finite_or_null((interval or Interval(math.nan, math.nan, math.nan)).columns(name))
