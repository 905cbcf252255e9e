"""What a run stores about its task and its start, so that it never goes on with others."""

import contextlib
from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

from steepest.core import trees
from steepest.policy.policy import Policy
from steepest.policy.spaces import Space
from steepest.tasks import witness
from steepest.tasks.facts import Facts, Survey, arguments, differences, digest

TRANSPARENT = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker)
"""Wrappers that change no step."""


def naming(task: Any) -> dict[str, Any]:
    """How the task was named, which is all that a policy stores. It costs nothing."""
    args = trees.map_leaves(lambda _, value: _storable(value), dict(task.origin.args))
    return {"label": task.label, "name": task.origin.name, "args": args, "source": task.origin.source}


def identify(task: Any) -> dict[str, Any]:
    """The naming, and the facts. Only a task with code that Steepest does not know is simulated."""
    survey = Survey(_parts(task, getattr(task, "env", None)))
    facts = survey.facts
    with contextlib.suppress(Exception):  # The run itself will meet the fault, and report it.
        if survey.foreign and getattr(task, "traceable", False):
            facts |= witness.traced(task)
        elif survey.foreign and task.repeatable and not task.is_rationed:
            facts = _witnessed(task)
    files = {f"the file {name}": content for name, (_, content) in getattr(task.origin, "files", {}).items()}
    return naming(task) | {"facts": files | facts}


def start_identity(policy: object) -> Facts | str | None:
    """A Controller's facts, or the hash of a network's weights."""
    if not isinstance(policy, Policy):
        return None
    law = getattr(policy.actor, "controller", None)
    if law is None:
        return digest(b"".join(np.asarray(array).tobytes() + b"\0" for array in policy.weights))
    names = ("function", "memory", "low", "high", "scale")
    return Survey({name: getattr(law, name) for name in names} | {"params": policy.weights.params}).facts


def _witnessed(task: Any) -> Facts:
    """The facts that hold in both of two passes. Any other is of a state, a clock or an unseeded generator."""
    with contextlib.closing(task.simulations(1, threads=1)) as simulations:
        given, stepped = (task.env, simulations._envs[0]) if hasattr(task, "env") else (None, None)
        first, before = witness.played(task, simulations), Survey(_parts(task, given), on_trial=True).facts
        second, after = witness.played(task, simulations), Survey(_parts(task, stepped), on_trial=True).facts
    steady = {name: fact for name, fact in before.items() if after.get(name) == fact}
    return steady | first if not differences(first, second) else steady


def _parts(task: Any, env: Any) -> dict[str, Any]:
    parts = {
        "its termination": task.termination,
        "its observation space": str(Space.describe(task.observation_space, "observation")),
        "its action space": str(task.actions.space),
        "its action bounds": np.append(task.actions.low, task.actions.high),
    }
    if env is None:
        parts |= {"its time limit": task.horizon, "its class or wrappers": type(task).__name__, "class": type(task)}
        return parts | {name: part for name, part in arguments(task).items() if name not in ("horizon", "termination")}
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    limits = [layer._max_episode_steps for layer in layers if isinstance(layer, wrappers.TimeLimit)]
    layers = [layer for layer in layers if type(layer) not in TRANSPARENT]
    parts["its time limit"] = min(limits, default=None)
    parts["its class or wrappers"] = " ".join(type(layer).__name__ for layer in layers)
    for depth, layer in enumerate(reversed(layers)):
        name = f"wrapper {depth}" if depth else "env"
        made_with = layer.spec.kwargs if layer.spec and not depth else vars(layer).get("_saved_kwargs", {})
        parts |= {name: layer, f"{name} arguments": {key: made_with[key] for key in made_with.keys() - {"render_mode"}}}
    return parts


def _storable(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, str | int | float) else f"<{type(value).__name__} object>"
