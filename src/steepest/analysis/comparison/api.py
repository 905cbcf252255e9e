"""`compare`."""

import contextlib
import numbers
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from steepest.analysis.comparison import jobs, report
from steepest.analysis.comparison.entries import Entry, default_entries, entries_for, labelled, stored_entry
from steepest.analysis.comparison.folder import TERMS, ComparisonFolder
from steepest.analysis.comparison.jobs import Job, Key, Outcome, Scores
from steepest.analysis.comparison.report import Comparison
from steepest.analysis.comparison.terms import (
    MAX_EPISODES,
    MAX_SEEDS,
    TaskTerms,
    Terms,
    fresh_task_terms,
    refuse_mismatch,
    stored_terms,
)
from steepest.analysis.comparison.workers import Died, Workers, open_workers
from steepest.core.errors import SteepestError, finite_number, whole_number
from steepest.core.runtime import cores_for
from steepest.core.storage import damage_named
from steepest.evaluation.requirements import Specification, specify
from steepest.planning.plan import plan
from steepest.planning.recipe import Recipe
from steepest.planning.start import interpret
from steepest.tasks.base import Task
from steepest.tasks.linear.system import LinearSystem
from steepest.tasks.resolve import resolve
from steepest.training.interruption import stop_signals

Progress: TypeAlias = Callable[[Key, Outcome, int, int], object]

MAX_ENTRIES, MAX_RUNS = 100, 20_000


def compare(
    tasks: Any,
    methods: Any = None,
    seeds: int = 10,
    steps: float | None = None,
    target: float | None = None,
    references: Any = None,
    out: str | Path | None = None,
    *,
    require: Sequence[str] | str | None = None,
    objective: str | float = "mean",
    env_args: Mapping[str, Any] | None = None,
    episodes: int | None = None,
    margin: float = 0.05,
    workers: int | None = None,
    cluster: Any = None,
    callback: Progress | None = None,
) -> Comparison:
    """Run every method on every task with many seeds, and say what that shows.

    `tasks`, `methods` and `references` are each a list, or {label: value}.

    Args:
        methods: Each a name, a variant such as "ppo:policy=linear,epochs=4", a settings object, or a pair of one
            of those and a policy. By default "auto", a natural gradient, PPO, ARS, CMA-ES, and nominal control or
            back-propagation where they apply.
        seeds: How many: each run trains as `train` does with seed 0, 1, ...
        steps: Every run's budget, which it spends whole. By default 500 episodes' worth, within 50,000 to 500,000.
        target: The return to count steps and seconds to. By default it lies 10% short of the best entry's.
        references: Fixed controllers (whatever `evaluate` takes) or plain returns; or for each, {task label: that}.
            By default a linear system has its Riccati gain.
        out: A folder for the report, the data and every run. Given again, it keeps what is finished.
        require: As for `train`, with `objective`; every method must then be a search. A policy that breaks one, or
            is unstable, ranks below all that do not.
        episodes: On which each policy is scored.
        margin: How far behind the simplest entry may be and still count as good, in normalised score.
        workers: Cores to use. `cluster`, a Dask scheduler's address or a client, takes their place.
        callback: Called as each run ends, with its key and outcome, and the numbers of runs done and in all.
    """
    asked: dict[str, Any] = {
        "steps": None if steps is None else whole_number("steps", steps),
        "episodes": None if episodes is None else whole_number("episodes", episodes, least=2, most=MAX_EPISODES),
        "target": None if target is None else finite_number("target", target),
    }
    seeds, margin = whole_number("seeds", seeds, most=MAX_SEEDS), finite_number("margin", margin, positive=True)
    cores = cores_for(workers)
    entries = None if methods is None else entries_for(methods)
    resolved = _resolve_all(tasks, env_args)
    specifications = {label: specify(task, None, require, objective) for label, task in resolved.items()}
    searched = [own for own in specifications.values() if own.needs_search]
    asked["wanted"] = {"require": searched[0].asked, "objective": searched[0].objective.share} if searched else {}
    with stop_signals(), contextlib.nullcontext() if out is None else ComparisonFolder(Path(out)) as folder:
        terms, runnable = _agree(resolved, entries, seeds, asked, folder)
        levels = {label: _levels(references, label, resolved[label], own) for label, own in terms.tasks.items()}
        outcomes = folder.read_outcomes(terms) if folder else {}
        missing = [key for key in terms.runs() if key not in outcomes]
        for label in {key.entry for key in missing} - runnable.keys():
            raise SteepestError(f"{label!r} has runs to do, and a folder holds no code. Give that method again.")
        groups = {key[:2]: (resolved[key.task], runnable[key.entry]) for key in missing}
        # Threads follow from the whole comparison, so that a late addition is timed as the others were.
        total = len(terms.runs())
        threads = 1 if cluster is not None else max(cores // total, 1)
        todo = [_job(key, terms, threads, folder if cluster is None else None) for key in missing]
        on_gpu = [
            _suits_gpu(specifications[label], entry, terms.tasks[label].steps, label)
            for (label, _), (_, entry) in groups.items()
        ]
        with open_workers(groups, min(cores, total), cluster, not any(on_gpu), bool(folder)) as do:
            _measure_untrained(do, todo, terms)
            if folder:
                folder.begin(terms)
            try:
                for job, result in do(jobs.run, todo):
                    outcome, policy = (Outcome(str(result)), None) if isinstance(result, Died) else result
                    if folder and policy:
                        folder.write_outcome(job.key, outcome, policy)
                    outcomes[job.key] = outcome
                    if callback:
                        callback(job.key, outcome, len(outcomes), total)
            except KeyboardInterrupt:
                if folder:
                    report.write_unfinished(terms, outcomes, folder)
                raise
        in_order = {key: outcomes[key] for key in terms.runs()}
        comparison = Comparison(terms, in_order, levels, margin, folder.path if folder else None)
        if folder:
            report.write(comparison, folder)
        return comparison


def _resolve_all(tasks: Any, env_args: Mapping[str, Any] | None) -> dict[str, Task]:
    if isinstance(tasks, Mapping):
        return {str(label): resolve(task, env_args) for label, task in tasks.items()}
    resolved = [resolve(task, env_args) for task in (tasks if isinstance(tasks, list | tuple) else [tasks])]
    return labelled("task", resolved, lambda task: task.label)


def _agree(
    tasks: Mapping[str, Task],
    entries: Sequence[Entry] | None,
    seeds: int,
    asked: Mapping[str, Any],
    folder: ComparisonFolder | None,
) -> tuple[Terms, dict[str, Entry]]:
    """The terms asked for, joined with the folder's; and every entry that can be run."""
    if not tasks or entries == []:
        raise SteepestError("A comparison needs at least one task and one method.")
    runnable = {entry.label: entry for entry in entries or default_entries(list(tasks.values()), bool(asked["wanted"]))}
    by_task = {
        label: fresh_task_terms(task, asked["steps"], asked["episodes"], bool(folder)) for label, task in tasks.items()
    }
    described = {label: entry.to_json(tasks.values()) for label, entry in runnable.items()}
    terms = Terms(by_task, described, seeds, asked["target"], asked["wanted"])
    if folder and (record := folder.read_terms()):
        with damage_named(folder.path / TERMS):
            if stored := stored_terms(record, folder.has_begun):
                refuse_mismatch(stored, tasks, described, asked)
                target = stored.target if terms.target is None else terms.target
                added = {label: entry for label, entry in described.items() if label not in stored.entries}
                terms = Terms(
                    by_task | stored.tasks, stored.entries | added, max(seeds, stored.seeds), target, stored.wanted
                )
                for label, entry in stored.entries.items():
                    if again := stored_entry(label, entry, runnable.get(label)):
                        runnable[label] = again
    if len(terms.entries) > MAX_ENTRIES or len(terms.tasks) * len(terms.entries) * terms.seeds > MAX_RUNS:
        raise SteepestError(f"A comparison holds at most {MAX_ENTRIES} methods and {MAX_RUNS:,} runs.")
    return terms, runnable


def _levels(references: Any, label: str, task: Task, own: TaskTerms) -> dict[str, float]:
    """The return of each reference on one task."""
    if references is None:
        references = {"true lqr": task.lqr()} if isinstance(task, LinearSystem) else {}
    levels = {}
    for name, given in labelled("reference", references, _reference_label).items():
        reference = given.get(label) if isinstance(given, Mapping) else given
        if isinstance(reference, numbers.Real):
            levels[name] = finite_number(f"The reference {name!r}", reference)
        elif reference is not None:
            levels[name] = Scores.measure(reference, task, own.episodes, None).mean
    return levels


def _reference_label(reference: Any) -> str:
    if isinstance(reference, str | Path | numbers.Real):
        return str(reference)
    function = getattr(reference, "function", reference)
    return str(getattr(function, "__name__", type(reference).__name__))


def _job(key: Key, terms: Terms, threads: int, folder: ComparisonFolder | None) -> Job:
    own = terms.tasks[key.task]
    out = folder.run_folder(key).resolve() if folder else None
    return Job(key, own.steps, own.episodes, own.validate_every, threads, out, terms.wanted)


def _suits_gpu(wanted: Specification, entry: Entry, steps: int, label: str) -> bool:
    """Planning also refuses the user's mistakes, before any time is spent."""
    try:
        start = interpret(entry.policy, wanted.task, entry.method.name)
        recipe = Recipe(wanted.task, entry.method, start, steps, specification=wanted)
        return plan(recipe, lambda: True).gpu is not None
    except SteepestError as error:
        raise SteepestError(f"{entry.label} on {label}: {error}") from error
    except (Exception, SystemExit):  # A fault in the user's code is left for the runs to show.
        return False


def _measure_untrained(do: Workers, todo: Sequence[Job], terms: Terms) -> None:
    unmeasured = {job.key.task: job for job in todo if terms.tasks[job.key.task].untrained is None}
    for job, level in do(jobs.untrained, list(unmeasured.values())):
        terms.tasks[job.key.task].untrained = None if isinstance(level, Died) else level
