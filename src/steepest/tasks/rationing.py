"""Whether a task has any randomness and, where its episodes are capped, as few trials of it as will do."""

import ast
import contextlib
import inspect
import itertools
import math
import re
import textwrap
from typing import Any

import numpy as np

from steepest.core import tracing
from steepest.core.batch import OVERFLOW
from steepest.core.errors import SteepestError, whole_number
from steepest.core.trees import Array
from steepest.tasks.base import Task, Traits
from steepest.tasks.gym import contents, global_random
from steepest.tasks.gym.probing import random_moves
from steepest.tasks.gym.simulations import Environments, Handling, layers
from steepest.tasks.gym.task import EPISODE_CAP, EnvironmentTask, Findings
from steepest.tasks.plant.task import Plant

TRIALS = 2
_AMPLE = 2000  # Episodes that can spare the forty or so which show that copies may run side by side.
_PLANT_RESETS = 10  # At most, while finding that a plant cannot be compiled.
_SEEDS = (2**31 - 1000, 2**31 - 997)
_RANDOM = re.compile("seed|rand|rng|sample", re.IGNORECASE)
_NEUTRAL = re.compile(r"gymnasium\.(core|utils|wrappers\.common)|typing")  # Modules that only pass a seed on.


def examine(task: Task, episodes: Any = None, played: int = 0) -> None:
    """Before anything else examines the task. Sets its `is_rationed`, `is_deterministic` and `trials`."""
    task.is_rationed, task.trials, core = episodes is not None, 0, task
    left = whole_number("episodes", episodes) - played if task.is_rationed else math.inf
    if isinstance(task, Plant):
        task.is_deterministic = not (task.corners or _draws(task))
        if task.traceable:
            return
        core, task.trials = task.fastest(allow_jax=False), _PLANT_RESETS
    if not isinstance(core, EnvironmentTask) or core.fastest(allow_jax=False) is not core:
        return
    if left < (least := task.trials + TRIALS + 3):
        raise SteepestError(too_few(episodes, played + least, played))
    if core is task:
        kinds = (base for layer in layers(core.env) for base in type(layer).__mro__[:-1])
        task.is_deterministic = not any(_may_be_random(kind) for kind in kinds if not _NEUTRAL.match(kind.__module__))
    task.is_deterministic = task.is_deterministic and (task.is_rationed or _starts_alike(core))
    if not (task.is_rationed or task.is_deterministic):
        return
    core.trials = task.trials
    with global_random.kept():
        findings, is_quiet = _brief_trial(core)
    if left < _AMPLE:
        core.make, vars(core)["findings"] = None, findings
    task.is_deterministic &= is_quiet and core.repeatable
    task.trials = core.trials


def too_few(episodes: int, least: int, played: int = 0) -> str:
    so_far = f" It has played {played:,}, and the cap is its total." * bool(played)
    return f"{episodes:,} episodes are too few: this run needs at least {least:,}, checks and scoring included.{so_far}"


def _starts_alike(task: EnvironmentTask) -> bool:
    """Two resets show most randomness, and spare the two whole episodes of a trial."""
    handling = Handling(routed=global_random.must_route())
    simulations = Environments([task.env], task._declared_observations(), task.actions, False, handling)
    with global_random.kept(), contextlib.closing(simulations), contextlib.suppress(Exception):
        return np.array_equal(*(simulations.reset(np.zeros(1, int), np.array([seed])) for seed in _SEEDS))
    return False


def _brief_trial(task: EnvironmentTask) -> tuple[Findings, bool]:
    """Findings for playing in turn on one environment, which is always right; and whether two seeds gave the same
    episode with no generator drawn from."""
    routed, declared = global_random.must_route(), task._declared_observations()
    simulations = Environments([task.env], declared, task.actions, False, Handling(routed=routed))
    space, episodes, held, is_quiet = declared.space, [], [], not global_random.may_use_random(type(task.env.unwrapped))
    with contextlib.closing(simulations):
        for seed in _SEEDS:
            rows: list[Array] = []
            task.trials += 1
            with contextlib.suppress(Exception):  # The real policy may never meet it.
                rows.append(np.append(simulations.reset(np.zeros(1, int), np.array([seed])), [0, 0, 0]))
                moves = itertools.cycle(random_moves(task.actions, 0))
                for action in itertools.islice(moves, task.declared_limit or EPISODE_CAP):
                    observation, *outcome, _ = simulations.step(action, None)
                    rows.append(row := np.concatenate([observation[0], *outcome]))
                    space = space.as_precise_as(simulations.sight)
                    task.overhead_steps += 1
                    if row[-2:].any() or not np.abs(row).max() < OVERFLOW:
                        break
            episodes.append(np.array(rows))
            held.append(contents.generators(task.env))
            untouched = [np.random.RandomState(seed).bytes(8), np.random.default_rng(seed).bytes(8)]
            after = [np.random.RandomState(simulations._streams[0]), *held[-1].values()]
            is_quiet &= all(hasattr(each, "bytes") and each.bytes(8) in untouched for each in after)
    lengths = {len(rows) - 1 if len(rows) and rows[-1, -1] else 0 for rows in episodes}
    own_limit = max(lengths) if len(lengths) == 1 and not task.declared_limit else 0
    traits = Traits(True, False, None if task.declared_limit else max(EPISODE_CAP, 4 * max(lengths)))
    lasting = tuple(path for path, found in held[1].items() if found is held[0].get(path))
    findings = Findings(space, traits, Handling(lasting, routed=routed, is_alone=True), own_limit or None)
    return findings, is_quiet and len(episodes[0]) > 1 and np.array_equal(episodes[0], episodes[1])


def _draws(plant: Plant) -> bool:
    """Whether its keys may reach its results: by its trace or, without one, by its source."""
    if not plant.traceable:
        keys = {plant.reset: 0, plant.step: 2} | ({plant.observe: 1} if plant.observe else {})
        return any(itertools.starmap(_may_be_random, keys.items()))
    import jax.numpy as jnp

    def results(seed: Array, action: Array) -> Any:
        begun = plant.begin(jnp, seed)
        episode, *outcome = plant.advance(jnp, begun, action)
        return begun.state, episode.state, plant.sight(jnp, episode), outcome

    return tracing.is_reached(tracing.trace(results, np.uint64(0), random_moves(plant.actions, 0)[0, 0]), slice(1))


def _may_be_random(code: Any, key: int | None = None) -> bool:
    """Whether a class or function names a seed, a generator or its argument number `key`, but to hand it to `reset`.

    Trials cannot show that a rare event never comes.
    """
    try:
        if not (inspect.isclass(code) or inspect.isfunction(code)) or code.__name__ == "<lambda>":
            return True
        keys = () if key is None else [list(inspect.signature(code).parameters)[key]]
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    except (OSError, TypeError, SyntaxError, IndexError):
        return True
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    passed = {part for call in calls if ast.unparse(call.func) == "super().reset" for part in ast.walk(call)}
    used = [node for node in nodes if node not in passed]
    names = {getattr(node, "id", getattr(node, "attr", "")) for node in used}
    names |= {node.value for node in used if isinstance(node, ast.Constant) and node.value == "seed"}
    return any(_RANDOM.search(str(name)) or name in keys for name in names)
