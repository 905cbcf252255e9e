"""A comparison's folder: its terms, and a folder for each run. Each result is stored as it arrives."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from steepest.analysis.comparison.jobs import Key, Outcome
from steepest.analysis.comparison.terms import Terms
from steepest.core import storage
from steepest.core.errors import SteepestError
from steepest.policy.policy import FILE_NAME as POLICY
from steepest.policy.policy import Policy
from steepest.reports import charts
from steepest.reports.page import FILE_NAME as PAGE
from steepest.reports.page import LIBRARY
from steepest.training.folder import LOCK, RECORD, locked

TERMS, OUTCOME = "terms.json", "outcome.json"
RESULTS, SUMMARY, RUNS, CURVES = "comparison.json", "summary.csv", "runs.csv", "curves.csv"


class ComparisonFolder:
    """Holds the folder's lock while it is entered."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_dir():
            raise SteepestError(f"{self.path} is a file; a comparison needs a folder.")
        for name in (RESULTS, SUMMARY, RUNS, CURVES, PAGE, LIBRARY, RECORD, "seeds"):
            if (self.path / name).exists() and not (self.path / TERMS).exists():
                raise SteepestError(f"{self.path} holds a {name} that is not a comparison's. Choose another folder.")
        self._is_new = not self.path.exists()
        with storage.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
        self._lock = locked(self.path, "comparison")
        return self

    def __exit__(self, *error: object) -> None:
        if self._is_new and not (self.path / TERMS).exists():  # It was refused, and leaves nothing behind.
            with contextlib.suppress(OSError):
                (self.path / LOCK).unlink()
                self.path.rmdir()
        self._lock.release()

    def read_terms(self) -> dict[str, Any] | None:
        return storage.read_json(self.path / TERMS, "comparison") if (self.path / TERMS).exists() else None

    def write(self, name: str | Path, content: Mapping[str, Any]) -> None:
        storage.write_atomically(self.path / name, json.dumps(storage.stamp("comparison") | dict(content)) + "\n")

    def begin(self, terms: Terms) -> None:
        self.write(TERMS, dataclasses.asdict(terms))
        storage.write_atomically(self.path / LIBRARY, charts.library())

    def run_folder(self, key: Key) -> Path:
        return self.path / relative(key)

    def has_begun(self, key: Key) -> bool:
        return self.run_folder(key).exists()

    def read_outcomes(self, terms: Terms) -> dict[Key, Outcome]:
        """Of the runs that are finished."""
        outcomes = {}
        for key in terms.runs():
            if (path := self.run_folder(key) / OUTCOME).exists():
                with storage.damage_named(path):
                    stored = storage.read_json(path, "comparison")["outcome"]
                    outcomes[key] = Outcome.from_json(stored, terms.tasks[key.task].episodes)
        return outcomes

    def write_outcome(self, key: Key, outcome: Outcome, policy: Policy) -> None:
        folder = self.run_folder(key)
        with storage.writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        policy.save(folder / POLICY)  # A cluster's worker cannot.
        self.write(relative(key) / OUTCOME, {"outcome": dataclasses.asdict(outcome)})


def relative(key: Key) -> Path:
    """A run's folder, from its comparison's."""
    return Path("seeds", _folder_name(key.task), _folder_name(key.entry), str(key.seed))


def _folder_name(label: str) -> str:
    """Safe on every file system, and different for labels that differ only in case or punctuation."""
    if re.fullmatch(r"[a-z0-9]{1,40}", label):
        return label
    digest = hashlib.sha256(label.encode(errors="replace")).hexdigest()[:8]
    return f"{re.sub(r'[^A-Za-z0-9]+', '-', label).strip('-')[:40]}_{digest}"
