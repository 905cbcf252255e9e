"""A vector environment in flat arrays, with its autoreset modes made alike."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, utils

from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.policy.spaces import Actions, Observations, is_one_hot
from steepest.tasks.base import Step
from steepest.tasks.gym import contents, global_random

_FORM = (
    "A vector environment's reset(seed=...) must return (observations, info), and its step() (observations, rewards, "
    "terminated, truncated, info), with a row in each array for each of its num_envs copies"
)


def is_envpool(vector: Any) -> bool:
    return hasattr(vector.unwrapped, "all_env_ids")


def joint_seed(seeds: Array) -> int:
    """One seed from many. It has 31 bits, since environments add each copy's number to it."""
    return int(np.random.SeedSequence(seeds.astype(np.uint32)).generate_state(1)[0] >> 1)


class Copies:
    sight: Any  # The latest observations, as the environment gave them.
    now: Array  # The same, flat. After an ending, they may be the next episode's.
    begun: Array  # Which copies the latest step left at the start of an episode.
    ended: Array  # And whose episodes it ended.
    user: object = None  # Whoever reset it last.

    def __init__(self, vector: Any, observations: Observations, actions: Actions, owned: bool = False) -> None:
        self.vector, self.owned, self.count = vector, owned, int(vector.num_envs)
        self._observations, self._actions = observations, actions
        if getattr(vector.unwrapped, "is_async", False):
            raise SteepestError("Inside a wrapper, an EnvPool must step all its copies at once: leave out batch_size.")
        declared = vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(vector.unwrapped, "autoreset_mode", declared))
        space = actions.space
        self._is_plain = not space.children and (space.kind != "Box" or space.dtype.startswith("float"))
        self._lowest = np.array(space.low) if self._is_plain and space.kind != "Box" and any(space.low) else None
        self._generators, self._stream = tuple(contents.generators(vector)), np.random.MT19937(0)

    def reset(self, seeds: Array) -> None:
        """Gymnasium's own vectors take a seed for each copy, which then plays what one environment would."""
        seed, self.ended = joint_seed(seeds), np.zeros(self.count, bool)
        takes_each = isinstance(self.vector.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        with global_random.Loan(routed=False, python=False) as loan:
            loan.lend(self._stream, seed, 0)
            np.random.seed(seed)
            contents.reseed(self.vector, self._generators, seed)
            result = self.vector.reset(seed=None if is_envpool(self.vector) else seeds.tolist() if takes_each else seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise SteepestError(f"{_FORM}.")
        self.sight, self.now = result[0], self._flatten(result[0])

    def step(self, actions: Array) -> Step:
        """Each copy's true successor, also where its episode ends."""
        count, before = self.count, self.now
        with global_random.Loan(routed=False, python=False) as loan:
            loan.lend(self._stream, 0, 0)
            result = self.vector.step(self._decode(actions))
            try:
                self.sight, reward, terminated, truncated, info = result
                reward, terminated = np.array(reward, float).reshape(count), np.array(terminated, bool).reshape(count)
                truncated = np.array(truncated, bool).reshape(count)
            except (TypeError, ValueError) as error:
                raise SteepestError(f"{_FORM}: {error}") from error
            self._info = info if isinstance(info, dict) else {}
            self.now = successors = self._flatten(self.sight)
            self.begun = ended = terminated | truncated
            finals = self._info.get("final_obs", self._info.get("final_observation"))
            if self._mode is AutoresetMode.NEXT_STEP and finals is None:
                self.begun = self.ended & ~ended
            elif self._mode is AutoresetMode.DISABLED and ended.any():
                self.sight, _ = self.vector.reset(options={"reset_mask": ended.copy()})
                self.now = np.where(ended[:, None], self._flatten(self.sight), successors)
            elif ended.any():  # If the last observation is lost, the one before is the nearest to it.
                successors = successors.copy()
                successors[ended] = before[ended] if finals is None else self._last_sights(finals, ended)
        self.ended = ended
        return Step(successors, reward, terminated, truncated)

    def mentions(self, name: str) -> bool:
        last = self._info.get("final_info")
        return name in self._info or (isinstance(last, dict) and name in last)

    def numbers(self) -> dict[str, Array]:
        """Those in the latest `info`, with NaN for a copy that gave none. An ending's own come in `final_info`."""
        numbers = dict(self._columns({name: part for name, part in self._info.items() if name != "final_info"}))
        lasts = self._columns(self._info.get("final_info"))
        return numbers | {name: np.where(self.ended, last, numbers.get(name, np.nan)) for name, last in lasts}

    def _columns(self, info: Any, prefix: str = "") -> Iterator[tuple[str, Array]]:
        for name, value in info.items() if isinstance(info, Mapping) else ():
            if isinstance(value, Mapping):
                yield from self._columns(value, f"{prefix}{name}.")
            elif getattr(value, "shape", None) == (self.count,) and value.dtype.kind in "biuf" and name[:1] != "_":
                yield f"{prefix}{name}", np.where(info.get(f"_{name}", True), value, np.nan)

    def _last_sights(self, finals: Any, ended: Array) -> Array:
        """They come as a batch, or as a list in which the other copies have None."""
        if isinstance(finals, list) or getattr(finals, "dtype", None) == np.dtype(object):
            return np.array([self._observations.flatten(np, finals[row]) for row in np.flatnonzero(ended)])
        return self._flatten(finals)[ended]

    def _flatten(self, sights: Any) -> Array:
        layout, count, parts = self._observations, self.count, []
        try:
            if layout.space.kind == "Box":
                return np.array(sights, float).reshape(count, layout.size)
            for leaf, value in zip(layout.leaves, layout.space.split(sights), strict=True):
                flat = np.asarray(value).reshape(count, leaf.elements)
                if is_one_hot(leaf):
                    parts += [flat[:, [i]] - leaf.low[i] == np.arange(n) for i, n in enumerate(leaf.choices)]
                else:
                    parts.append(flat)
            return np.concatenate(parts, axis=1, dtype=float)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise SteepestError(f"The observations are not {count} of the space {layout.space}: {error}") from error

    def _decode(self, actions: Array) -> Any:
        layout = self._actions.space
        if not self._is_plain:
            space = self.vector.single_action_space
            empty: Any = utils.create_empty_array(space, self.count)
            return utils.concatenate(space, [self._actions.decode(np, row) for row in actions], empty)
        values = actions if self._lowest is None else actions + self._lowest
        return values.astype(layout.dtype).reshape(-1, *layout.shape)
