"""The units of a comparison's work, and what each hands back. These run in the workers."""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from steepest.analysis.comparison.entries import Entry
from steepest.core.trees import Array
from steepest.evaluation import Evaluation, evaluate
from steepest.planning import start
from steepest.policy.actors.controller import Controller
from steepest.policy.policy import Policy
from steepest.policy.shapes import Linear
from steepest.tasks.base import Task
from steepest.training.api import resume, train
from steepest.training.folder import RECORD, versions
from steepest.training.run import Row

Point: TypeAlias = tuple[int, float, float]


class Key(NamedTuple):
    task: str
    entry: str
    seed: int


class Job(NamedTuple):
    key: Key
    steps: int
    episodes: int
    validate_every: int
    threads: int
    out: Path | None
    wanted: Mapping[str, Any]


class Scores(NamedTuple):
    """One policy on the evaluation episodes, which are the same for every policy on a task."""

    returns: list[float]
    lengths: list[int]
    failed: list[bool]

    @classmethod
    def measure(cls, policy: Any, task: Task, episodes: int, threads: int | None) -> Self:
        return cls.of(evaluate(policy, task, episodes, workers=threads))

    @classmethod
    def of(cls, played: Evaluation) -> Self:
        return cls(played.returns.tolist(), played.lengths.tolist(), played.failed.tolist())

    @classmethod
    def from_json(cls, stored: Any, episodes: int) -> Self:
        returns, lengths, failed = _finite(stored).reshape(3, episodes)
        return cls(returns.tolist(), lengths.astype(int).tolist(), failed.astype(bool).tolist())

    @property
    def mean(self) -> float:
        return float(np.mean(self.returns))


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One run. It failed if it has an `error`, and then has nothing else but the `trace`.

    Attributes:
        seconds: Without `startup_seconds`, the compilation that only a worker's first seed pays for.
        curve: (steps, seconds, validated return) whenever the best policy changed, up to the delivered one.
    """

    error: str | None = None
    trace: str = ""
    policy: str = ""
    parameters: int = 0
    steps: int = 0
    seconds: float = 0.0
    startup_seconds: float = 0.0
    delivered: Scores | None = None
    last: Scores | None = None
    curve: list[Point] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    cautions: list[str] = dataclasses.field(default_factory=list)  # The task's notes on the episodes that scored it.
    stages: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # Of its plan.
    breach: int = 0  # The delivered policy's worst: 2 if it is unstable, and 1 more if it breaks a requirement.
    chosen: str = ""  # The method whose policy was delivered.
    success_rate: float | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], episodes: int) -> Self:
        """Only finished runs are stored. Anything else raises a built-in error, for `damage_named` to word."""
        parameters, steps, seconds, startup = _finite(
            [stored[name] for name in ("parameters", "steps", "seconds", "startup_seconds")]
        ).tolist()
        curve = [(int(at), time, value) for at, time, value in _finite(stored["curve"]).tolist()]
        if not curve or min(steps, seconds, curve[0][1]) <= 0:
            raise ValueError("its run took no steps or no time")
        return cls(
            policy=str(stored["policy"]),
            parameters=int(parameters),
            steps=int(steps),
            seconds=seconds,
            startup_seconds=startup,
            delivered=Scores.from_json(stored["delivered"], episodes),
            last=Scores.from_json(stored["last"], episodes),
            curve=curve,
            notes=list(map(str, stored["notes"])),
            versions={name: str(version) for name, version in stored["versions"].items()},
            cautions=list(map(str, stored.get("cautions", ()))),
            stages=[{"method": str(s["method"]), "settings": dict(s["settings"])} for s in stored.get("stages", ())],
            breach=int(stored.get("breach", 0)),
            chosen=str(stored.get("chosen", "")),
            success_rate=None if stored.get("success_rate") is None else float(_finite(stored["success_rate"])),
        )


def _finite(stored: Any) -> Array:
    return np.asarray_chkfinite(stored, float)


def untrained(task: Task, entry: Entry, job: Job) -> float | None:
    """The return of a linear policy that is all zeros, unless it cannot get through every episode."""
    with contextlib.suppress(Exception, SystemExit):
        zero = start.fresh(Linear(), task, 0, start.starting_units(task))
        scores = Scores.measure(Policy(zero.actor, zero.weights), task, job.episodes, threads=1)
        return None if any(scores.failed) else scores.mean
    return None


def run(task: Task, entry: Entry, job: Job) -> tuple[Outcome, Policy | None]:
    """Train one seed, or finish training it, and score its delivered and last policies."""
    try:
        return _run(task, entry, job)
    except (Exception, SystemExit) as error:
        return Outcome(f"{type(error).__name__}: {error}", traceback.format_exc()), None


def _run(task: Task, entry: Entry, job: Job) -> tuple[Outcome, Policy]:
    if job.out and (job.out / RECORD).exists():
        trained = resume(job.out, task, workers=job.threads, method=entry.method, controller=_controller(entry))
    else:
        recipe = (task, entry.method, entry.policy, job.steps, None, job.key.seed)
        trained = train(*recipe, workers=job.threads, out=job.out, validate_every=job.validate_every, **job.wanted)
    if trained.stopped == "interrupted":
        raise KeyboardInterrupt
    best, last = trained.policy, trained.last_policy
    played = evaluate(best, task, job.episodes, workers=job.threads, **job.wanted)
    delivered, breach = Scores.of(played), int(played.breaches.max())
    fault = "is unstable" if breach > 1 else "breaks a requirement"
    caution = f"A policy from {job.key.entry} on {job.key.task} {fault}, and ranks below every one that is sound."
    is_same = best.actor == last.actor and all(map(np.array_equal, best.weights, last.weights))
    startup = startup_so_far(trained.history)
    seconds = trained.seconds - startup[-1]
    outcome = Outcome(
        policy=str(best.actor),
        parameters=int(best.weights.params.size),
        steps=trained.steps,
        seconds=seconds,
        startup_seconds=startup[-1],
        delivered=delivered,
        last=delivered if is_same else Scores.measure(last, task, job.episodes, job.threads),
        curve=[*_advances(trained.history, startup, (trained.steps, seconds, trained.validated))],
        notes=trained.notes,
        cautions=task.fastest(False).notes(Scores._make(map(np.array, delivered))) + [caution] * bool(breach),
        breach=breach,
        chosen=trained.chosen,
        success_rate=played.success_rate,
        versions=versions(),
        stages=[{name: stage[name] for name in ("method", "settings")} for stage in trained.plan["stages"]],
    )
    return outcome, best


def _controller(entry: Entry) -> Controller | None:
    """The law that an entry starts from, whether or not it has been tuned before."""
    given = entry.policy.actor.controller if isinstance(entry.policy, Policy) else entry.policy
    return given if isinstance(given, Controller) else None


def startup_so_far(history: list[Row]) -> list[float]:
    """For each row: by how much each method's first iteration and validation, which compile, outlasted usual ones."""
    durations, excess = np.diff([0.0, *(row["seconds"] for row in history)]), np.zeros(len(history))
    validates = np.array([row["validation"] is not None for row in history])
    methods = np.array([row.get("method", "") for row in history])
    for rows in (np.flatnonzero(methods == method) for method in set(methods)):
        firsts = rows[[0, int(validates[rows].argmax())]]
        others = np.setdiff1d(rows, firsts)
        for index in firsts:
            alike = others[validates[others] == validates[index]]
            if len(usual := alike if len(alike) else others):
                excess[index] = max(durations[index] - np.median(durations[usual]), 0)
    return [float(total) for total in excess.cumsum()]


def _advances(history: list[Row], startup: list[float], end: Point) -> Iterator[Point]:
    points = [(row["steps"], row["seconds"] - lost, row["best"]) for row, lost in zip(history, startup, strict=True)]
    best = None
    for steps, seconds, value in [*points, end]:
        if value != best:
            best = value
            yield steps, max(seconds, 1e-4), value
