"""The rule behind `auto`. It reads sizes and kinds of space, and never a task's name."""

import math

import numpy as np

from steepest.core import seeds
from steepest.methods.declare import Method
from steepest.methods.first_order.settings import BPTT
from steepest.methods.model_based.settings import Nominal
from steepest.methods.off_policy.settings import DPG
from steepest.methods.on_policy.settings import NPG, TRPO
from steepest.methods.search.settings import ARS, CMA, Surrogate
from steepest.planning import memory
from steepest.planning.defaults import gradient_episodes, replaying_layers
from steepest.planning.recipe import Recipe
from steepest.planning.stage import Stage
from steepest.policy import distributions
from steepest.policy.policy import Policy
from steepest.policy.shapes import MLP, Linear, Shape
from steepest.rollouts import open_rollouts
from steepest.tasks.base import Task
from steepest.tasks.plant.smoothness import suits_gradients
from steepest.tasks.plant.task import Plant
from steepest.tasks.policies import network_for

SEARCHABLE = 40
"""Up to this many parameters, a search over them competes with a gradient through the actions."""

_MODELLED = 15
_HEAD_START = 10_000
_RIVALS_SHARE = 1 / 8  # Of a dear budget: the most that a search may spend to find that it is behind.
_OPENING_STEPS = 400_000
_TRIAL_STEPS = 64  # In each slot. Random actions would take a plant far from where it will work.


def stages(task: Task, recipe: Recipe, steps: int | None) -> list[Stage]:
    """For a task in the form in which it will run. Settings that are left open get their defaults afterwards."""
    needs_search, searched = recipe.specification.needs_search, shape_for(CMA(), task, recipe)
    is_gain = searched and task.natural_scales() and not needs_search  # Its fitted model needs fewer episodes still.
    size, is_exact = recipe.actor(searched).size, recipe.task.is_deterministic
    if recipe.episodes and not is_gain and suits_a_model(size, recipe.episodes, is_exact):
        return [Stage("main", Surrogate(), searched)]
    if needs_search:
        return [Stage("main", CMA(), searched)]
    main, *others = _without_gradients(task, recipe, steps)
    opening = _first_order(task, recipe.policy, steps)
    may_forget = recipe.policy is None and _may_need_memory(task, steps)
    if opening and may_forget and not recipe.episodes:  # A gradient's episodes leave no transitions to judge by.
        if (history := _tried_history(task, recipe)) > 1:
            main, opening, others = main.remembering(history), opening.remembering(history), []
    elif may_forget:
        main = main._replace(watch=memory.SAMPLE)
    if not opening:
        return [main, *others]
    # Once a learner has found the right basin, the gradient gets to the bottom of it sooner.
    return [main, *others, opening] + ([opening._replace(role="finish", policy=main.policy)] if main.policy else [])


def shape_for(method: Method, task: Task, recipe: Recipe) -> Shape | None:
    """The user's, or else the method's usual one; None for a policy to start from."""
    if recipe.policy is not None:
        return None if isinstance(recipe.policy, Policy) else recipe.policy
    if method.family not in ("learner", "first_order") or task.natural_scales():
        return Linear()
    return MLP(replaying_layers(task, recipe.is_hurried)) if isinstance(method, DPG) else MLP()


def suits_a_model(size: int, results: int, is_exact: bool) -> bool:
    """With more results for each parameter, CMA-ES gets as close with far less computing."""
    return size <= _MODELLED and results <= (50 if is_exact else 150) * max(size, 3)


def _first_order(task: Task, policy: Shape | Policy | None, steps: int | None) -> Stage | None:
    """The plant's own gradient finds the nearest optimum far sooner than anything else, and no other.

    A search tunes a few given parameters about as soon, and is not held by a local optimum.
    """
    head_start, cost = steps // 5 if steps else _OPENING_STEPS, gradient_episodes(task, steps) * task.horizon
    if not isinstance(task, Plant) or head_start < 10 * cost:
        return None
    if isinstance(policy, Policy):
        shape, suits = None, not _is_small(policy) and suits_gradients(task, policy.actor)
    else:
        shape = policy or MLP((32, 32))
        suits = suits_gradients(task, network_for(shape, task))
    return Stage("opening", BPTT(), shape, head_start, 50 * cost) if suits else None


def _may_need_memory(task: Task, steps: int | None) -> bool:
    """And has the budget to begin again with it."""
    shows_state = task.natural_scales() or (isinstance(task, Plant) and not task.observe)
    fits = memory.HISTORIES[0] * (task.observations.size + task.actions.outputs) <= memory.MOST_INPUTS
    has_time = (steps or math.inf) >= 3 * memory.SAMPLE
    return (task.unheld or task).may_need_memory and not shows_state and fits and has_time


def _tried_history(task: Task, recipe: Recipe) -> int:
    """From random actions about the resting one."""
    actor, weights, *_ = recipe.start(Linear())
    rng, slots = np.random.default_rng(0), memory.SAMPLE // _TRIAL_STEPS
    noise = distributions.unit_noise(rng, task.actions, _TRIAL_STEPS, slots) / 2
    with open_rollouts(task, actor, 1, memory.SAMPLE) as rollouts:
        rollouts.start(actor, seeds.draw(rng, slots), np.zeros(slots, int))
        batch, _ = rollouts.collect(actor, weights, noise, seeds.draw(rng, _TRIAL_STEPS, slots))
    return memory.needed_history(batch, task.actions)


def _is_small(policy: Policy) -> bool:
    return not policy.actor.has_distribution or policy.actor.size <= SEARCHABLE


def _without_gradients(task: Task, recipe: Recipe, steps: int | None) -> list[Stage]:
    if isinstance(policy := recipe.policy, Policy):
        return [Stage("main", CMA() if _is_small(policy) else TRPO(initial_std=0.2, max_kl=0.02), None)]
    linear = Linear() if policy is None or policy.hidden else policy
    searchable = not (policy and policy.hidden) and network_for(linear, task).size <= SEARCHABLE
    if task.natural_scales():
        main = Stage("main", CMA() if searchable else NPG(), policy or linear)
        return [main, *(_model(task, steps) if main.policy == Linear() else ())]
    has_scale = (task.actions.bounded | getattr(task.unheld or task, "servos", False)).all()
    # On classic control with discrete actions, `trpo` gets there as soon and compiles sooner.
    replays = has_scale and not (task.actions.logits and task.cheap and not isinstance(task, Plant))
    method = DPG() if replays else TRPO()
    learner, search = _race(task, Stage("main", method, shape_for(method, task, recipe)), linear)
    is_affordable = task.cheap or search.patience <= _RIVALS_SHARE * (steps or math.inf)
    return [learner, search] if searchable and is_affordable else [learner]


def _model(task: Task, steps: int | None) -> list[Stage]:
    """A fitted model finds a stable gain at once, where a search from zero may never. Validation keeps the better."""
    ample = 20 * max(task.horizon, 2 * (task.observations.size + task.actions.size))
    return [Stage("opening", Nominal(), Linear(), max(ample, (steps or 0) // 20))]


def _race(task: Task, learner: Stage, linear: Shape) -> list[Stage]:
    """A learner against a search.

    Where episodes end early, each ending teaches the learner something and its plateaus pass. Where they never
    do, a plateau often means that the reward is sparse or that the discount hides the better behaviour, and a
    search over whole episodes minds neither. Where steps cost next to nothing and need no compiling, the search
    goes first. CMA-ES ends closer to an optimum; narrow random search gets near one in fewer episodes.
    """
    patience = int(500 * math.sqrt(min(max(task.horizon, 200), 1000)))
    search = CMA(sigma=1.0) if task.cheap else ARS(step_size=1.5)
    head_start = _HEAD_START if task.cheap and not isinstance(task, Plant) else 0
    return [
        learner._replace(patience=(1 if task.cheap else 5) * patience, patience_once_ending=8 * patience),
        Stage("rival", search, linear, head_start, 3 * patience, 3 * patience),
    ]
