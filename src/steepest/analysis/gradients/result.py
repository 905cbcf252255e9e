"""What a study found."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from steepest.analysis.gradients import wording
from steepest.analysis.gradients.measuring import Measured, Reference
from steepest.analysis.gradients.quality import agreement
from steepest.core import storage
from steepest.core.statistics import Interval
from steepest.reports.tables import Table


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
    references: Sequence[Reference]
    notes: Sequence[str]
    out: Path | None = None

    def __getitem__(self, name: str) -> Measured:
        return {_spelt(measured.estimator.name): measured for measured in self.estimators}[_spelt(name)]

    def __str__(self) -> str:
        parts = [f"{wording.title(self.settings)}\n{wording.legend(self.batch)}"]
        for each in self.families:
            table = wording.table(each.judged, self.batch)
            text = Table(table.columns, [list(map(_spelt, row)) for row in table.rows]).to_text()
            parts.append(f"{wording.FAMILIES[each.objective]}. {wording.describe(each)}\n{text}")
        return "\n\n".join([*parts, _spelt("\n".join(self.answer))])

    @property
    def estimators(self) -> list[Measured]:
        """The cheapest first."""
        return sorted((each for reference in self.references for each in reference.judged), key=lambda each: each.rank)

    @property
    def families(self) -> list[Reference]:
        """The references that have estimators, in the order of their cheapest."""
        return sorted((each for each in self.references if each.judged), key=lambda each: each.judged[0].rank)

    @functools.cached_property
    def answer(self) -> list[str]:
        return [*wording.answer(self.estimators, self.families, self.agreements(), self.batch), *self.notes]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Plain data for each estimator, with None for what the data cannot tell."""
        return [self._row(measured) for measured in self.estimators]

    def agreements(self) -> list[tuple[str, str, Interval | None]]:
        """The cosine between the true gradients of each two objectives."""
        pairs = itertools.combinations(self.references, 2)
        return [(a.objective, b.objective, agreement(a.sample, b.sample)) for a, b in pairs]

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

    def _row(self, measured: Measured) -> dict[str, Any]:
        estimator, quality, sample, _ = measured
        return {
            **{name: getattr(estimator, name) for name in ("name", "objective", "reference", "unbiased")},
            "steps": int(sample.steps.sum()),
            "batches": len(sample.steps),
            **_ends("variance", quality.noise.map(lambda noise: noise / self.batch) if estimator.scaled else None),
            **_ends("cosine", quality.cosine),
            **_ends("limit_cosine", quality.limit),
            **_ends("steps_needed", measured.steps_needed),
        }


def _spelt(text: str) -> str:
    """Python cannot print Greek letters to a file or a pipe on Windows."""
    return text.translate(str.maketrans({"μ": "mu", "λ": "lambda", "γ": "gamma", "ᵗ": "^t"}))


def _ends(name: str, interval: Interval | None) -> dict[str, Any]:
    return storage.finite_or_null((interval or Interval(math.nan, math.nan, math.nan)).columns(name))
