"""Which runs are worth a GPU, and the batch sizes that suit one.

The rule reads the task, the settings and the budget, and never the machine: one recipe gets the same shapes
on every GPU. Batches grow only as far as leaves enough iterations to learn in.
"""

from typing import TypeAlias

import numpy as np

from steepest.methods.declare import Method
from steepest.methods.on_policy.settings import OnPolicyMethod
from steepest.methods.search.settings import ES, SearchMethod
from steepest.planning.defaults import default_budget
from steepest.policy.actors.base import Actor
from steepest.rollouts import compiles
from steepest.tasks.base import Task

Sizes: TypeAlias = dict[str, float]

# The fewest that enlarged batches leave. However well a generation is measured, it moves a search by about a sigma.
GENERATIONS, UPDATES = 2000, 500

# Work is counted in multiplications by one of the policy's weights.
_STEP_WORK = 400  # What a compiled step costs beside its policy.
_LEARNING_WORK = 60_000  # What a learner spends on each step beside its policy, mostly on the critic.
_LEARNING_PASSES = 20  # Through the policy, for each step.
_RUN_WORK = 3e11  # Less does not repay starting a GPU and compiling for it.
_STEP_WORK_AT_ONCE = 1e6  # Less, and launching a step's kernels takes longer than a CPU's whole step.
_UPDATE_WORK = 1e9  # The same for an update.

# Rows times the widest layer, which bounds the GPU's memory.
_GENERATION_NUMBERS, _BATCH_NUMBERS, _LEAST_WIDTH = 2**25, 2**26, 64
_POPULATION_NUMBERS, _MOST_CANDIDATES = 2**20, 1024  # Candidates are drawn on the host, while the GPU waits.
_LEAST_SCENARIOS = 16  # A fixed number replaces the rounds that noise would add, so it must be as many.
_SLOT_STEPS, _MINIBATCHES, _MOST_MINIBATCH, _CRITIC_STEPS = 128, 8, 8192, 64


def gpu_sizes(task: Task, asked: Method, usual: Method, actor: Actor, steps: int | None) -> Sizes | None:
    """Values for settings that `asked` leaves open, or None if the run is better off on a CPU, with `usual`."""
    left_open = {name for name, value in vars(asked).items() if value is None}
    if isinstance(usual, SearchMethod):
        return _search_sizes(task, usual, left_open, actor, steps)
    if isinstance(usual, OnPolicyMethod) and actor.has_distribution:
        return _learner_sizes(task, usual, left_open, actor, steps)
    return None


def _search_sizes(
    task: Task, usual: SearchMethod, left_open: set[str], actor: Actor, steps: int | None
) -> Sizes | None:
    size, work = actor.size, actor.size + _STEP_WORK
    population, scenarios = usual.candidates(size), usual.episodes
    room = _power_of_two(min((steps or 0) / GENERATIONS / task.horizon, _GENERATION_NUMBERS / _width(actor)))
    least = _LEAST_SCENARIOS if "episodes" in left_open else scenarios
    most = _power_of_two(min(room / least, _POPULATION_NUMBERS / size, _MOST_CANDIDATES))
    sizes: Sizes = {}
    if most > population and "population" in left_open:
        # Averaging more candidates shortens a step, most of which is noise where parameters outnumber them.
        longer = min(most / population, (size / most) ** 0.5)
        if longer > 1 and isinstance(usual, ES) and "step_size" in left_open:
            sizes["step_size"] = round(usual.step_size * longer, 2)
        sizes["population"] = population = most
    if "episodes" in left_open and room >= _LEAST_SCENARIOS * population:
        sizes["episodes"] = scenarios = _power_of_two(room / population)
    episodes = population * scenarios
    budget = steps or default_budget(episodes * task.horizon)
    large = episodes * work >= _STEP_WORK_AT_ONCE and budget * work >= _RUN_WORK
    return sizes if large and compiles(task, actor) else None


def _learner_sizes(
    task: Task, usual: OnPolicyMethod, left_open: set[str], actor: Actor, steps: int | None
) -> Sizes | None:
    """An update takes about as many optimiser steps as it does on a CPU, each on more samples."""
    batch = usual.batch if "episodes" in left_open else usual.episodes * task.horizon or usual.batch
    work = _LEARNING_PASSES * actor.size + _LEARNING_WORK
    if (steps or default_budget(batch)) * work < _RUN_WORK:
        return None
    sizes: Sizes = {}
    if compiles(task, actor):  # A simulator on the host is no faster for a larger batch: there only the update moves.
        if {"batch", "episodes"} <= left_open:
            slots = np.inf if "slots" in left_open else usual.slots
            room = min((steps or 0) / UPDATES, _BATCH_NUMBERS / _width(actor), slots * _SLOT_STEPS)
            batch = max(batch, _power_of_two(room))
        minibatch = int(np.clip(batch // _MINIBATCHES, usual.critic_minibatch, _MOST_MINIBATCH))
        sizes = {
            "batch": batch,
            "slots": int(np.clip(batch // _SLOT_STEPS, usual.slots, _BATCH_NUMBERS // _LEAST_WIDTH // _SLOT_STEPS)),
            "critic_minibatch": minibatch,
            "minibatch": max(batch // (2 * _MINIBATCHES), getattr(usual, "minibatch", 1)),
        }
        if "critic_minibatch" in left_open:
            sizes["critic_epochs"] = int(np.clip(_CRITIC_STEPS * minibatch // batch, 1, usual.critic_epochs))
    return {name: sizes[name] for name in sizes if name in left_open} if batch * work >= _UPDATE_WORK else None


def _width(actor: Actor) -> int:
    return max(_LEAST_WIDTH, actor.width)


def _power_of_two(limit: float) -> int:
    """The largest that is within `limit`, or 0."""
    return 1 << int(limit).bit_length() >> 1
