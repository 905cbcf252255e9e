"""Any Gymnasium environment, as a task."""

import contextlib
import functools
import importlib
import inspect
import math
import sys
import weakref
from collections.abc import Callable, Iterable
from copy import copy as shallow_copy
from typing import Any, NamedTuple, TypeAlias

import gymnasium
import numpy as np
from gymnasium import wrappers

from steepest.core.errors import SteepestError, whole_number
from steepest.policy.spaces import Observations, Space
from steepest.tasks.base import MAX_HORIZON, Simulations, Task, Traits
from steepest.tasks.gym import copying, global_random
from steepest.tasks.gym.dm import DmEnvironment
from steepest.tasks.gym.global_random import make_repeatably
from steepest.tasks.gym.probing import Probe
from steepest.tasks.gym.simulations import Environments, Handling, layers
from steepest.tasks.identity import TRANSPARENT

Env: TypeAlias = gymnasium.Env[Any, Any]

EPISODE_CAP = 10_000
"""Episodes of an environment with no time limit are truncated after this many steps."""

_SEARCHED_CAPS = 11  # How far to look for an environment's own limit: a year of five-minute steps is 105,120.


class Findings(NamedTuple):
    space: Space  # Of observations.
    traits: Traits = Traits()
    handling: Handling = Handling()
    own_limit: int | None = None
    seconds_per_step: float = 0.0


class EnvironmentTask(Task):
    """`env` is only inspected, unless there can be just one copy: `make` is None, or trials show it.

    An `owned` one was made by Steepest, and is closed when the task is dropped or Python exits.
    `limit` declares a time limit that no wrapper does.
    """

    path = "in-process"
    has_info = True

    def __init__(self, env: Env, make: Callable[[], Env] | None, owned: bool = False, limit: int | None = None) -> None:
        if owned:
            weakref.finalize(self, env.close)
        self.env, self.make, self._owned = env, make, owned
        self._uses_mujoco = "mujoco" in sys.modules
        self.observation_space, self.action_space = env.observation_space, env.action_space
        core = env.unwrapped
        self.label = env.spec.id if env.spec else core.label if isinstance(core, DmEnvironment) else type(core).__name__
        refuse_normalising(layers(env), wrappers.NormalizeObservation | wrappers.NormalizeReward)
        self.dt, self.declared_limit = _timing(env, core.time_limit if isinstance(core, DmEnvironment) else limit)

    @functools.cached_property
    def is_stock(self) -> bool:
        """Whether it is all Gymnasium's own code, which is known to follow its seed and to leave time to TimeLimit."""
        own = [layer for layer in layers(self.env) if type(layer) is not HeldEnvironment]
        return all(type(layer) in TRANSPARENT for layer in own[:-1]) and not any(map(_is_patched, own))

    @functools.cached_property
    def findings(self) -> Findings:
        """Established on first use, and sent along to workers."""
        with global_random.kept():
            return self._examine()

    @property
    def traits(self) -> Traits:
        return self.findings.traits

    @functools.cached_property
    def observations(self) -> Observations:
        return Observations(self.findings.space)

    @functools.cached_property
    def horizon(self) -> int:  # type: ignore[override]
        return self.declared_limit or self.findings.own_limit or self.traits.guard or EPISODE_CAP

    @functools.cached_property
    def time_limited(self) -> bool:  # type: ignore[override]
        return bool(self.declared_limit or self.findings.own_limit)

    @functools.cached_property
    def max_slots(self) -> int:  # type: ignore[override]
        return 16 if self.copyable else 1

    def __getstate__(self) -> dict[str, Any]:
        if "mujoco" in sys.modules and importlib.import_module("steepest.tasks.mujoco.model").python_callbacks():
            raise SteepestError("MuJoCo's callbacks belong to this process, and another would run without them.")
        dropped = ["_twin", "overhead_steps", "unheld", *["env"] * bool(self.make)]
        state = {"findings": self.findings} | vars(self)
        return {name: value for name, value in state.items() if name not in dropped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._uses_mujoco:
            importlib.import_module("steepest.tasks.mujoco.model")  # Keeps MuJoCo's log out of the folder.

    @functools.cached_property
    def env(self) -> Env:
        """Made again in another process only if it is inspected there."""
        assert self.make is not None
        env: Env = make_repeatably(self.make)
        weakref.finalize(self, env.close)
        return env

    def environments(self, count: int) -> tuple[list[Env], bool]:
        """Environments to step, and whether they are new. A shared simulator's is, for its constructor sets it up."""
        if self.make and (self.copyable or (self.repeatable and self._owned)):
            return [make_repeatably(self.make, self.findings.handling.routed) for _ in range(count)], True
        return [self.env], False

    def simulations(self, count: int, threads: int) -> Simulations:
        envs, are_new = self.environments(count)
        return Environments(envs, self.observations, self.actions, are_new, self.findings.handling)

    def holding(self, repeat: int) -> Task:
        make = self.make and functools.partial(_make_held, self.make, repeat)
        task = type(self)(HeldEnvironment(self.env, repeat), make)
        task._owned = self._owned  # It is still closed through this task.
        return task

    def skip(self, episodes: int) -> None:
        if not self.repeatable:
            with contextlib.closing(self.simulations(1, threads=1)) as simulations:
                for seed in range(self.episodes_begun, episodes):
                    simulations.reset(np.zeros(1, int), np.array([seed]))
            self.episodes_begun = max(self.episodes_begun, episodes)

    def fork(self) -> Task:
        if self.repeatable or not (make := copying.copier(self.env)):
            return self
        fork = object.__new__(type(self))
        vars(fork).update(vars(self), env=make(), make=make, overhead_steps=0)
        weakref.finalize(fork, fork.env.close)
        return fork

    def _examine(self) -> Findings:
        routed = global_random.must_route() or global_random.has_company()
        before = routed and global_random.state()
        findings, has_raised = self._try_out(routed)
        if routed and (has_raised or not findings.traits.repeatable):
            # Routing misses a function that was imported by name, and Numba cannot compile a routed one.
            if not global_random.must_route():
                return self._try_out(routed=False)[0]
            if not findings.traits.repeatable and global_random.state() != before:
                raise SteepestError(
                    f"{self.label} does not repeat from a seed in this thread, and the global random generators, which "
                    "all threads share, moved while it ran. Run it in the main thread, or draw from self.np_random."
                )
        return findings

    def _try_out(self, routed: bool) -> tuple[Findings, bool]:
        declared, copies = self._declared_observations(), self._trial_copies(routed)
        probe = Probe(copies or [self.env], declared, self.actions, routed)
        repeatable = self.is_stock or probe.is_repeatable()
        copyable = bool(copies) and repeatable and (self.is_stock or probe.is_independent())
        if copies and repeatable and not copyable:
            repeatable = probe.is_repeatable(copy=1)  # Copies that differ from each other would fail that test too.
        traits, own_limit = (
            Traits(repeatable, copyable, None if self.declared_limit else EPISODE_CAP),
            None,
        )
        if not (self.declared_limit or self.is_stock):
            most = _SEARCHED_CAPS * EPISODE_CAP
            longest, is_fixed = probe.own_limit(most)
            guard, own_limit = max(EPISODE_CAP, 4 * longest), longest if is_fixed else None
            traits = traits._replace(guard=guard, longest=None if probe.is_endless else max(guard, most))
        for copy in copies:
            if copyable or (repeatable and self._owned):
                copy.close()
            else:  # It could take with it a simulator that `env` is about to use.
                weakref.finalize(self, copy.close)
        self.overhead_steps, self.trials = self.overhead_steps + probe.steps, self.trials + probe.episodes
        generators = probe.handling.generators if repeatable else ()
        handling = probe.handling._replace(generators=generators, replays=repeatable, is_alone=not copyable)
        return Findings(probe.space, traits, handling, own_limit, probe.seconds_per_step), probe.has_raised

    def _trial_copies(self, routed: bool) -> list[Env]:
        """None if it cannot be made again: a simulator may refuse to open twice, or a function give one object."""
        copies: list[Env] = []
        with contextlib.suppress(Exception):
            while self.make and (copy := make_repeatably(self.make, routed)).unwrapped is not self.env.unwrapped:
                copies.append(copy)
                if len(copies) == 2 or self.is_stock:
                    return copies
        for copy in copies:
            weakref.finalize(self, copy.close)
        self.make = None
        return []


class HeldEnvironment(wrappers.RepeatAction[Any, Any]):
    """It also stops at a fault, and gives each step an action of its own, since some environments change theirs."""

    def step(self, action: Any) -> Any:
        env: Any = self.env
        total = 0.0
        unseen = env.step_unseen if type(env) is DmEnvironment else env.step
        for left in reversed(range(self.num_repeats)):
            observation, reward, terminated, truncated, info = (unseen if left else env.step)(shallow_copy(action))
            total = total + reward
            if terminated or truncated or total != total:
                break
        return observation, total, terminated, truncated, info


def refuse_normalising(wrapped: Iterable[Any], kinds: Any) -> None:
    for layer in wrapped:
        if isinstance(layer, kinds):
            raise SteepestError(
                f"Remove the {type(layer).__name__} wrapper: its statistics would not be part of the "
                "policy. Steepest's built-in normaliser already scales observations and rewards."
            )


def _make_held(make: Callable[[], Env], repeat: int) -> Env:
    return HeldEnvironment(make(), repeat)


def _timing(env: Env, limit: int | None) -> tuple[float | None, int | None]:
    """The control period and the time limit, as they are outside every wrapper."""
    dt = getattr(env.unwrapped, "dt", None)
    dt = float(dt) if isinstance(dt, float) else None
    for layer in reversed([*layers(env)]):
        if isinstance(layer, wrappers.TimeLimit):
            limit = min(
                limit or MAX_HORIZON, whole_number("The time limit", layer._max_episode_steps, most=MAX_HORIZON)
            )
        elif isinstance(layer, wrappers.RepeatAction):
            dt, limit = dt and dt * layer.num_repeats, limit and math.ceil(limit / layer.num_repeats)
    return dt, limit


def _is_patched(layer: Any) -> bool:
    """Whether any of its methods is not Gymnasium's own, on the object or on its class."""
    members = [member for base in type(layer).__mro__ for member in vars(base).values() if inspect.isfunction(member)]
    homes = {str(member.__globals__.get("__name__")).partition(".")[0] for member in members}
    return any(map(callable, vars(layer).values())) or not homes <= {"gymnasium", "typing"}
