"""Whole episodes side by side in NumPy, one in each slot."""

from typing import Any

import numpy as np

from steepest.core.batch import Batch, Episodes, Extremes
from steepest.core.trees import Array
from steepest.policy.actors.base import Actor, Weights
from steepest.rollouts.pieces import episode_moments, if_any, select
from steepest.rollouts.stepping import Stepper
from steepest.tasks.base import Task


def play_round(
    task: Task,
    stepper: Stepper,
    actor: Actor,
    weights: Weights,
    seeds: Array,
    limit: int,
    noise: Array | None,
    record: bool,
    measure: bool,
) -> Episodes:
    count = len(seeds)
    live = np.arange(count)
    stepper.keep(live)
    bound, (inputs, memory) = actor.bind(np, weights), stepper.reset(live, seeds)
    lengths, failed, faulted = np.full(count, limit), np.zeros(count, bool), np.zeros(count, bool)
    final_rewards, successes = np.zeros(count), np.full(count, np.nan)
    # Sums are taken from each episode's first inputs, which keeps a large offset out of the variance.
    first = origin = inputs
    totals = [np.zeros(count), *np.zeros((2 * measure, *first.shape))]
    sums, rows = [total.copy() for total in totals], []
    extremes: dict[str, Extremes] = {}
    said: list[tuple[int, Array, dict[str, Array]]] = []
    for t in range(limit):
        kick = None if noise is None else noise[t, live] * weights.spread
        sample, memory, step, faulty = stepper.step(bound, inputs, memory, kick, seeds, t)
        sums[0] += step.reward
        if measure:
            moved = inputs - origin
            sums[1] += moved
            sums[2] += moved * moved
        if step.info:
            _widen(extremes, step.info, live, count)
            said += [(t, live, step.info)] * record
        following = actor.inputs(np, step.observation, memory)
        if record:
            truncated = (t + 1 == limit) | (False if step.truncated is None else step.truncated)
            rows.append((live, (inputs, sample, step.reward, step.terminated, truncated, faulty, following, t, True)))
        inputs = following
        ended = step.terminated if step.truncated is None else step.terminated | step.truncated
        if np.count_nonzero(ended):
            done, going = live[ended], ~ended
            lengths[done], faulted[done] = t + 1, faulty[ended]
            successes[done] = stepper.successes(done)
            final_rewards[done] = np.where(step.terminated, step.reward, 0.0)[ended]
            if task.termination == "failure":
                failed[done] = step.terminated[ended]
            for total, partial in zip(totals, sums, strict=True):
                total[done] = partial[ended]
            live, seeds, inputs, memory, origin, *sums = (
                a[going] for a in (live, seeds, inputs, memory, origin, *sums)
            )
            if not len(live):
                break
            stepper.keep(live)
            if weights.params.ndim == 2:
                bound = actor.bind(np, select(weights, None, live)[0])
    for total, partial in zip(totals, sums, strict=True):
        total[live] = partial
    cut = np.zeros(count, bool)
    cut[live], successes[live] = limit < task.max_steps, stepper.successes(live)
    moments = episode_moments(np, lengths, faulted, first, *totals[1:]) if measure else None
    trajectories = stepper.finish(_scatter(rows, count)) if record else None
    step_info = {name: np.full((len(rows), count), np.nan) for name in extremes if record}
    for t, slots, numbers in said:
        for name, values in numbers.items():
            step_info[name][t, slots] = values
    outcome = (totals[0], lengths, failed | faulted, cut, final_rewards)
    reported = (extremes or None, step_info or None, None, if_any(successes))
    return Episodes(*outcome, moments, trajectories, tuple(stepper.faults), *reported)


def _widen(extremes: dict[str, Extremes], numbers: dict[str, Array], live: Array, count: int) -> None:
    for name, values in numbers.items():
        least, most, last = extremes.setdefault(name, Extremes(*np.full((3, count), np.nan)))
        least[live], most[live] = np.fmin(least[live], values), np.fmax(most[live], values)
        last[live] = np.where(np.isnan(values), last[live], values)


def _scatter(rows: list[tuple[Array, tuple[Any, ...]]], count: int) -> Batch:
    """The live episodes' fields at each step, as `[T, N]` arrays padded with zeros."""
    fields = [np.zeros((len(rows), count, *np.shape(one)[1:]), np.asarray(one).dtype) for one in rows[0][1]]
    for t, (live, values) in enumerate(rows):
        for field, value in zip(fields, values, strict=True):
            field[t, live] = value
    return Batch._make(fields)
