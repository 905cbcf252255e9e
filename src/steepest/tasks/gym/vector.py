"""A Gymnasium vector environment, whose copies step together and begin their own next episodes."""

import contextlib
import copy
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward

from steepest.core.errors import SteepestError, whole_number
from steepest.core.objective import Outcomes
from steepest.core.trees import Array
from steepest.policy.spaces import Observations
from steepest.tasks import witness
from steepest.tasks.base import MAX_HORIZON, Simulations, Task, Traits
from steepest.tasks.facts import Survey
from steepest.tasks.gym import copying
from steepest.tasks.gym.copies import Copies, is_envpool
from steepest.tasks.gym.global_random import make_repeatably
from steepest.tasks.gym.lockstep import Lockstep
from steepest.tasks.gym.probing import FIRST_SEED, random_moves
from steepest.tasks.gym.task import EPISODE_CAP, refuse_normalising

_TRIAL_STEPS = 4
_POOL_PLUMBING = ("seed", "env_seed", "base_path", "num_threads", "batch_size", "thread_affinity_offset")


class _Findings(NamedTuple):
    observations: Observations
    is_seeded: bool  # Whether one seed decides the episodes of all its copies together.
    limit: int | None  # In its own steps.


class VectorTask(Task):
    """`vector` plays whole episodes. Training runs on a second one from `make`, if its episodes will be others."""

    path = "vector"
    has_info = True

    def __init__(self, vector: VectorEnv[Any, Any, Any], make: Callable[[], Any] | None, limit: Any = None) -> None:
        if make:
            weakref.finalize(self, vector.close)
        refuse_normalising(_layers(vector), NormalizeObservation | NormalizeReward)
        for name in ("num_envs", "single_observation_space", "single_action_space"):
            if getattr(vector, name, None) is None:
                raise SteepestError(f"The vector environment {type(vector).__name__} must set its {name}.")
        self.vector, self._make, self.max_slots = vector, make, whole_number("num_envs", vector.num_envs)
        self._limit = None if limit is None else whole_number("max_episode_steps", limit, most=MAX_HORIZON)
        self.observation_space, self.action_space = vector.single_observation_space, vector.single_action_space
        core: Any = vector.unwrapped
        self.label = getattr(core.spec, "id", type(core).__name__.removesuffix("GymnasiumEnvPool"))
        period = getattr(core.envs[0].unwrapped if hasattr(core, "envs") else core, "dt", None)
        self.dt = float(period) if isinstance(period, float) else None

    @functools.cached_property
    def _shared(self) -> Copies:
        return self._opened(self.vector, owned=False)

    def _opened(self, vector: Any, owned: bool = True) -> Copies:
        return Copies(vector, self._declared_observations(), self.actions, owned)

    def holding(self, repeat: int) -> Task:
        task = copy.copy(self)
        task.dt = self.dt and self.dt * repeat
        return task

    @functools.cached_property
    def _findings(self) -> _Findings:
        if self.is_rationed:
            raise SteepestError(
                "A vector environment plays episodes in all its copies, so it cannot keep to a cap on episodes. "
                "Give steps, or one environment."
            )
        space, is_seeded = self._declared_observations().space, False
        if not is_envpool(self.vector):
            first, _, again = (np.array([*self._trial(seed, _TRIAL_STEPS)]) for seed in (0, 1, 0))
            space, is_seeded = space.as_precise_as(self._shared.sight), np.array_equal(first, again, equal_nan=True)
        own = _declared_limit(self.vector) or (None if self._limit else self._observed_limit())
        return _Findings(Observations(space), is_seeded, min(filter(None, (own, self._limit)), default=None))

    def _trial(self, seed: int, steps: int) -> Iterator[Array]:
        """At each step, rows of (observation..., reward, terminated, truncated) under random actions."""
        count, moves = self.max_slots, random_moves(self.actions, seed)[:, 0]
        simulations = Lockstep(self._copies, count, self.actions)
        with contextlib.closing(simulations):
            simulations.reset(np.arange(count), FIRST_SEED + seed * count + np.arange(count))
            for time in range(steps):
                step = simulations.step(moves[(time + np.arange(count)) % len(moves)], None)
                self.overhead_steps += count - int(simulations.idle.sum())
                yield np.column_stack([np.asarray(field) for field in step[:4]])

    def _observed_limit(self) -> int | None:
        """The length at which the last first episodes end, if they are truncated or all end together."""
        going = np.ones(self.max_slots, bool)
        for length, rows in enumerate(self._trial(0, EPISODE_CAP), 1):
            ending = going & rows[:, -2:].any(axis=1)
            if np.array_equal(ending, going):
                return length if rows[ending, -1].any() or ending.sum() == len(going) > 1 else None
            going &= ~ending
        return None

    @property
    def observations(self) -> Observations:
        return self._findings.observations

    @property
    def time_limited(self) -> bool:  # type: ignore[override]
        return self._findings.limit is not None

    @property
    def horizon(self) -> int:  # type: ignore[override]
        return math.ceil((self._findings.limit or EPISODE_CAP) / self.action_repeat)

    @property
    def traits(self) -> Traits:
        guard = max(EPISODE_CAP, 4 * self.horizon) if self.time_limited else self.horizon
        return Traits(repeatable=False, copyable=False, guard=None if self._limit else guard)

    def simulations(self, count: int, threads: int) -> Simulations:
        replayed = 4 * self.horizon * self.action_repeat if self._findings.is_seeded else 0
        return Lockstep(self._copies, count, self.actions, self.action_repeat, self._limit, replayed)

    def _copies(self, count: int, seed: int, runs_on: bool) -> Copies:
        """EnvPool takes a seed only when it is made, so each use gets a pool of its own."""
        pool: Any = self.vector
        if pool is pool.unwrapped and is_envpool(pool):
            changes = {"num_envs": count, "batch_size": count, "seed": seed // 2, "env_seed": []}
            config = pool.spec.gen_config(**pool.config | {key: changes[key] for key in changes.keys() & pool.config})
            return self._opened(type(pool)(type(pool.spec)(config)))
        if runs_on and self._findings.is_seeded and (make := self._make or copying.copier(pool)):
            with contextlib.suppress(Exception):  # A simulator may refuse to open twice.
                if (second := make_repeatably(make)).unwrapped is not pool.unwrapped:
                    return self._opened(second)
        return self._shared

    def skip(self, episodes: int) -> None:
        if not (self._findings.is_seeded or is_envpool(self.vector)):
            for _ in range(self.episodes_begun, episodes, self.max_slots):
                self._shared.reset(np.zeros(self.max_slots, int))
        self.episodes_begun = max(self.episodes_begun, episodes)

    def notes(self, episodes: Outcomes) -> list[str]:
        unseeded = "This vector environment's reset ignores its seed, so policies may have met different episodes."
        return self.cut_notes(episodes) + [unseeded] * (not self._findings.is_seeded)

    def facts(self) -> dict[str, Any]:
        core: Any = self.vector.unwrapped
        made_with = core.config if is_envpool(core) else getattr(core.spec, "kwargs", {})
        parts = {
            "its class or wrappers": " ".join(type(layer).__name__ for layer in _layers(self.vector)),
            "its spaces": f"{self.observations.space} {self.actions.space}",
            "its number of copies": self.max_slots,
            "its time limit": self._findings.limit,
            "env": core,
            "env arguments": {name: made_with[name] for name in made_with.keys() - {*_POOL_PLUMBING, "render_mode"}},
        }
        facts = Survey(parts).facts
        if not self._findings.is_seeded:
            return facts
        with contextlib.closing(self.simulations(1, threads=1)) as simulations:
            return facts | witness.played(self, simulations)


def _layers(vector: Any) -> list[Any]:
    return [vector, *(_layers(vector.env) if isinstance(vector, VectorWrapper) else ())]


def _declared_limit(vector: Any) -> int | None:
    core = vector.unwrapped
    given = core.config if is_envpool(core) else vars(core.spec) | core.spec.kwargs if core.spec else {}
    limit = given.get("max_episode_steps") or getattr(core, "max_episode_steps", None)
    return limit if isinstance(limit, int) and 0 < limit <= MAX_HORIZON else None
