"""Which runs are worth a GPU, and the batch sizes that suit one.

The rule reads the task, the settings and the budget, and never the machine: one recipe gets the same shapes
on every GPU. Batches grow only as far as leaves enough iterations to learn in.
"""

from typing import TypeAlias

import numpy as np

from steepest.methods import search as searches
from steepest.methods.declare import Method
from steepest.methods.on_policy.settings import OnPolicyMethod
from steepest.methods.search.settings import ES, SearchMethod
from steepest.policy.actors.controller import ControllerActor
from steepest.policy.actors.network import Network
from steepest.rollouts import compiles
from steepest.tasks.base import Task
from steepest.training.loop import default_budget
from steepest.training.searching import default_scenarios, width
from steepest.training.start import Start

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


def gpu_sizes(task: Task, method: Method, start: Start, steps: int | None) -> Sizes | None:
    """Values for the settings that the user left open, or None if the run is better off on a CPU."""
    if isinstance(method, SearchMethod):
        return _search_sizes(task, method, start, steps)
    if isinstance(method, OnPolicyMethod) and isinstance(start.actor, Network):
        return _learner_sizes(task, method, start.actor, steps)
    return None


def _search_sizes(task: Task, method: SearchMethod, start: Start, steps: int | None) -> Sizes | None:
    size = start.weights.params.size
    work = size + _STEP_WORK
    if not size or (steps and steps * work < _RUN_WORK):
        return None
    population = usual = searches.create(method, np.zeros(size), 1.0, -np.inf, np.inf, 0).population
    scenarios = method.episodes or default_scenarios(task, start)
    room = _power_of_two(min((steps or 0) / GENERATIONS / task.horizon, _GENERATION_NUMBERS / _width(start.actor)))
    sizes: Sizes = {}
    most = _power_of_two(
        min(room / (method.episodes or _LEAST_SCENARIOS), _POPULATION_NUMBERS / size, _MOST_CANDIDATES)
    )
    if most > population and method.leaves_open("population"):
        sizes["population"] = population = most
    # Averaging more candidates shortens a step, most of which is noise where parameters outnumber them.
    longer = min(population / usual, (size / population) ** 0.5)
    if longer > 1 and isinstance(method, ES) and method.leaves_open("step_size"):
        sizes["step_size"] = round(method.step_size * longer, 2)
    if method.episodes is None and room >= _LEAST_SCENARIOS * population:
        sizes["episodes"] = scenarios = _power_of_two(room / population)
    episodes = population * scenarios
    budget = steps or default_budget(episodes * task.horizon)
    large = episodes * work >= _STEP_WORK_AT_ONCE and budget * work >= _RUN_WORK
    return sizes if large and compiles(task.fastest(), start.actor) else None


def _learner_sizes(task: Task, method: OnPolicyMethod, network: Network, steps: int | None) -> Sizes | None:
    usual = method.suited(is_gain=False)
    batch = method.episodes * task.horizon if method.episodes else usual.batch
    work = _LEARNING_PASSES * network.size + _LEARNING_WORK
    if (steps or default_budget(batch)) * work < _RUN_WORK:
        return None
    sizes: Sizes = {}
    # A simulator on the host is no faster for a larger batch, so there only the update moves.
    if compiles(task.fastest(), network):
        if method.batch is None and method.episodes is None:
            room = min((steps or 0) / UPDATES, _BATCH_NUMBERS / _width(network), (method.slots or np.inf) * _SLOT_STEPS)
            batch = max(batch, _power_of_two(room))
        sizes = _learner_sizes_for(batch, method, usual)
    return sizes if batch * work >= _UPDATE_WORK else None


def _learner_sizes_for(batch: int, method: OnPolicyMethod, usual: OnPolicyMethod) -> Sizes:
    """An update takes about as many optimiser steps as it does on a CPU, each on more samples."""
    minibatch = int(np.clip(batch // _MINIBATCHES, usual.critic_minibatch, _MOST_MINIBATCH))
    sizes = {
        "batch": batch,
        "slots": int(np.clip(batch // _SLOT_STEPS, usual.slots, _BATCH_NUMBERS // _LEAST_WIDTH // _SLOT_STEPS)),
        "critic_minibatch": minibatch,
        "minibatch": max(batch // (2 * _MINIBATCHES), getattr(usual, "minibatch", 1)),
    }
    if method.leaves_open("critic_minibatch"):
        sizes["critic_epochs"] = int(np.clip(_CRITIC_STEPS * minibatch // batch, 1, usual.critic_epochs))
    return {name: value for name, value in sizes.items() if method.leaves_open(name)}


def _width(actor: Network | ControllerActor) -> int:
    return max(_LEAST_WIDTH, width(actor))


def _power_of_two(limit: float) -> int:
    """The largest that is within `limit`, or 0."""
    return 1 << int(limit).bit_length() >> 1
