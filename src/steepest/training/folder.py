"""A run's folder. From the moment it exists, it can be resumed."""

import contextlib
import json
import platform
import shutil
import sys
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import filelock

from steepest.core import storage
from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.policy.actors.base import Weights
from steepest.policy.policy import FILE_NAME, Policy
from steepest.reports import page
from steepest.reports.run import Behaviour, run_page
from steepest.reports.tables import Table
from steepest.training.run import Row, Run

RECORD, HISTORY, CHECKPOINT, START = "run.json", "history.csv", "checkpoint.safetensors", "start.safetensors"
LOCK = ".lock"


class FolderTaken(SteepestError):
    """The folder belongs to another run or comparison."""


class RunFolder:
    """Holds the folder's lock while it is entered."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.saved: Weights | None = None  # Of the policy that was last written.
        self.unsaved: dict[str, str] = {}  # A note for each file whose last writing failed.

    @classmethod
    def create(cls, path: Path, record: Mapping[str, Any], start: Policy | None) -> Self:
        with storage.writing(path):
            if not path.exists():
                # Filled under another name, so that no moment finds the folder without its record.
                draft = cls(path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}"))
                draft.path.mkdir(parents=True)
                try:
                    draft._begin(record, start)
                    draft.path.rename(path)
                    return cls(path)
                except OSError:
                    if not path.exists():
                        raise
                finally:
                    shutil.rmtree(draft.path, ignore_errors=True)
            refuse_taken(path)
            with cls(path) as folder:
                refuse_taken(path)
                folder._begin(record, start)
        return folder

    def __enter__(self) -> Self:
        self._lock = locked(self.path, "run")
        return self

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def read_record(self) -> dict[str, Any]:
        if not (self.path / RECORD).exists():
            raise SteepestError(f"{self.path} holds no run: there is no {RECORD} in it.")
        return storage.read_json(self.path / RECORD, "run")

    def write_record(self, record: Mapping[str, Any], result: Mapping[str, Any] | None = None) -> None:
        whole = {**storage.stamp("run"), **record, "result": storage.finite_or_null(result), "versions": versions()}
        storage.write_atomically(self.path / RECORD, json.dumps(whole, indent=2) + "\n")

    def write_progress(
        self, best: Policy | None, header: Mapping[str, Any], arrays: Mapping[str, Array], history: list[Row]
    ) -> None:
        if best and best.weights is not self.saved:  # First, since a full disk may still have room for it.
            best.save(self.path / FILE_NAME)
            self.saved = best.weights
        with self._dispensable(CHECKPOINT, "A resume goes on from the last checkpoint that was written."):
            storage.write_arrays(self.path / CHECKPOINT, "checkpoint", header, arrays)
        with self._dispensable(HISTORY, "If it is open in another program, close that; a resume writes it again."):
            self._write_history(history)

    @contextlib.contextmanager
    def _dispensable(self, name: str, advice: str) -> Iterator[None]:
        """A file that cannot be written must not cost the run. The result says so, unless a later try succeeds."""
        self.unsaved.pop(name, None)
        try:
            yield
        except SteepestError as error:
            self.unsaved[name] = f"{error} {advice}"

    def _write_history(self, history: list[Row]) -> None:
        columns = list({name: None for row in history for name in row})
        table = Table(columns, [[row.get(name) for name in columns] for row in history])
        storage.write_atomically(self.path / HISTORY, table.to_csv())

    def write_result(self, record: Mapping[str, Any], run: Run, shown: Behaviour) -> None:
        self.write_record(record, run.summary())
        run_page(record, run.summary(), run.history, versions(), run.facts, shown).write(self.path / page.FILE_NAME)

    def _begin(self, record: Mapping[str, Any], start: Policy | None) -> None:
        if start:
            start.save(self.path / START)
        self.write_record(record)


def locked(path: Path, kind: str) -> filelock.BaseFileLock:
    """The folder's lock, held. The system releases it if the process dies."""
    lock = filelock.FileLock(path / LOCK, timeout=0)
    with storage.writing(path):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise FolderTaken(f"Another process is using the {kind} in {path}.") from None
    return lock


def refuse_taken(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise SteepestError(f"{path} is a file; a run needs a folder.")
    if (path / RECORD).exists():
        raise FolderTaken(f"{path} already holds a run. Choose another folder, or go on with: steepest resume {path}")
    for name in (FILE_NAME, HISTORY, CHECKPOINT, START, page.FILE_NAME):
        if (path / name).exists():
            raise FolderTaken(f"{path} already holds a {name}, which a run would overwrite. Choose another folder.")


def versions() -> dict[str, str]:
    """Of the libraries in use."""
    loaded = (sys.modules.get(name) for name in ("steepest", "numpy", "gymnasium", "mujoco", "jax", "optax"))
    return {"python": platform.python_version()} | {module.__name__: module.__version__ for module in loaded if module}
