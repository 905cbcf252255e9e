"""Stepping Gymnasium environments, one for each slot."""

import inspect
import numbers
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.policy.spaces import Actions, Observations
from steepest.tasks.base import Simulations, Step
from steepest.tasks.gym import contents, global_random, silence

_RESET = """The environment's reset() must return (observation, info), and take a seed. \
In place of the old gym form, write:

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        ...
        return observation, {}

and end step() with: return observation, reward, terminated, truncated, info"""
_STEP = """The environment's step() must return (observation, reward, terminated, truncated, info). \
In place of the old gym form, write:

    return observation, reward, done, False, info"""

_last_reset: weakref.WeakKeyDictionary[type, object] = weakref.WeakKeyDictionary()
"""For each class of environment, the token of the simulations that last began an episode of one."""


class Handling(NamedTuple):
    """What a kind of environment needs from those who step it."""

    generators: tuple[contents.Path, ...] = ()  # Its own, to be seeded for each episode.
    uses_random: bool = True  # Seeding Python's generator at each step costs a third of a cheap one.
    routed: bool = False  # Whether the global generators are lent by routing even in the main thread.
    replays: bool = True  # Whether a seed and actions lead back to the same state.
    is_alone: bool = False  # Whether another episode in this process may overwrite its own.


def layers(env: Any) -> Iterator[Any]:
    """Each wrapper from the outside in, then the environment itself."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    yield env


class Environments(Simulations):
    """A slot is saved as its episode's seed and actions, and restored by replaying them.

    Each slot has its own stream of the global random generators, so that an environment which draws
    from them repeats whatever shares its process.
    """

    sight: Any  # The latest observation, as an environment gave it.

    def __init__(
        self,
        envs: list[Any],
        observations: Observations,
        actions: Actions,
        owned: bool,
        handling: Handling | None = None,
    ) -> None:
        self._envs, self._observations, self._actions = envs, observations, actions
        self._owned, self._handling = owned, handling or Handling()
        self._kind, self._token = type(envs[0].unwrapped), object()
        self._watch = silence.Watch(self._kind.__name__)
        self._streams = [np.random.MT19937(0) for _ in envs]
        self._seeds = [0] * len(envs)
        self._taken: list[list[Array]] = [[] for _ in envs]
        self._said: list[Any] = [None] * len(envs)
        self._latest = np.zeros((len(envs), observations.size))

    @property
    def disturbed(self) -> bool:
        return self._handling.is_alone and _last_reset.get(self._kind) is not self._token

    def reset(self, slots: Array, seeds: Array) -> Array:
        _last_reset[self._kind] = self._token
        with global_random.Loan(self._handling.routed) as loan:
            for slot, seed in zip(slots.tolist(), seeds.tolist(), strict=True):
                self._seeds[slot], self._taken[slot] = seed, []
                loan.lend(self._streams[slot], seed, 0)
                np.random.seed(seed)
                contents.reseed(self._envs[slot], self._handling.generators, seed)
                self.sight = self._reset_one(self._envs[slot], seed)
                self._latest[slot] = self._observations.flatten(np, self.sight)
        return self._latest[slots]

    def step(self, actions: Array, running: Array | None) -> Step:
        count = len(self._envs)
        rewards, terminated, truncated = np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)
        slots = range(count) if running is None else running.nonzero()[0].tolist()
        info: dict[str, Array] | None = {} if self.reports else None
        with global_random.Loan(self._handling.routed, self._handling.uses_random) as loan:
            for slot in slots:
                rewards[slot], terminated[slot], truncated[slot], said = self._step_one(loan, slot, actions[slot])
                self._said[slot] = said
                if info is not None:
                    for name, number in _numbers(said):
                        info.setdefault(name, np.full(count, np.nan))[slot] = number
        return Step(self._latest.copy(), rewards, terminated, truncated, info)

    def successes(self, slots: Array) -> Array:
        infos = [self._said[slot] for slot in slots.tolist()]
        flags = [info.get("is_success") if isinstance(info, Mapping) else None for info in infos]
        return np.array([np.nan if flag is None else np.all(flag) for flag in flags], float)

    def snapshot(self, slot: int) -> dict[str, Array]:
        replayed = self._taken[slot] if self._handling.replays else []
        taken: Array = np.array(replayed, self._actions.dtype).reshape(-1, self._actions.size)
        return {"seed": np.uint64(self._seeds[slot]), "actions": taken, "latest": self._latest[slot].copy()}

    def restore(self, slot: int, saved: Mapping[str, Array]) -> bool:
        if not self._handling.replays:
            return False
        self.reset(np.array([slot]), np.reshape(saved["seed"], 1))
        with global_random.Loan(self._handling.routed) as loan:
            ended = any(any(self._step_one(loan, slot, action)[1:3]) for action in saved["actions"])
        return not ended and np.array_equal(self._latest[slot], saved["latest"], equal_nan=True)

    def close(self) -> None:
        self._watch.close()
        for env in self._envs if self._owned else ():
            env.close()

    def _reset_one(self, env: Any, seed: int) -> Any:
        self._watch.call = seed, 0
        try:
            result = env.reset(seed=seed)
        except TypeError as error:
            if all(_takes_seed(layer.reset) for layer in layers(env)):
                raise
            raise SteepestError(_RESET) from error
        finally:
            self._watch.call = None
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping | None)):
            raise SteepestError(_RESET)
        return result[0]

    def _step_one(self, loan: global_random.Loan, slot: int, action: Array) -> tuple[float, bool, bool, Any]:
        taken, seed = self._taken[slot], self._seeds[slot]
        taken.append(action)
        loan.lend(self._streams[slot], seed, len(taken))
        self._watch.call = seed, len(taken)
        try:
            result = self._envs[slot].step(self._actions.decode(np, action))
        except ValueError as error:  # Gymnasium's wrappers unpack what they wrap.
            if "unpack (expected 5, got 4)" not in str(error):
                raise
            raise SteepestError(_STEP) from error
        finally:
            self._watch.call = None
        try:
            self.sight, reward, terminated, truncated, info = result
        except (TypeError, ValueError) as error:
            raise SteepestError(_STEP) from error
        try:
            if not isinstance(reward, float):
                reward = np.asarray(reward).item() + 0.0
        except (TypeError, ValueError) as error:
            raise SteepestError(f"The environment's step() must return one number as the reward: {error}") from error
        self._latest[slot] = self._observations.flatten(np, self.sight)
        return reward, bool(terminated), bool(truncated), info


def _takes_seed(reset: Any) -> bool:
    parameters = inspect.signature(reset).parameters
    return {"seed", "options"} <= parameters.keys() or any(
        each.kind is each.VAR_KEYWORD for each in parameters.values()
    )


def _numbers(info: Any, prefix: str = "") -> Iterator[tuple[str, float]]:
    """The single numbers and flags in a step's `info`. Those of a nested dict have dotted names."""
    for name, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{name}.")
        elif isinstance(value, numbers.Real):
            yield f"{prefix}{name}", float(value)
        elif getattr(value, "size", 0) == 1 and np.asarray(value).dtype.kind in "biuf":
            yield f"{prefix}{name}", float(value.item())
