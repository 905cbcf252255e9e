"""Stepping a vector environment, whose copies can be neither paused nor reset one by one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, utils

from steepest.core.errors import SteepestError
from steepest.core.trees import Array
from steepest.policy.spaces import Actions, Observations, is_one_hot
from steepest.tasks.base import Simulations, Step
from steepest.tasks.gym import contents, global_random, silence

_FORM = (
    "A vector environment's reset(seed=...) must return (observations, info), and its step() (observations, rewards, "
    "terminated, truncated, info), with a row in each array for each of its num_envs copies"
)


def is_envpool(vector: Any) -> bool:
    return hasattr(vector.unwrapped, "all_env_ids")


def _joint(seeds: Array) -> int:
    """One seed from many. It has 31 bits, since environments add each copy's number to it."""
    return int(np.random.SeedSequence(seeds.astype(np.uint32)).generate_state(1)[0] >> 1)


def _batch(space: Any, rows: list[Any]) -> Any:
    empty: Any = utils.create_empty_array(space, len(rows))
    return utils.concatenate(space, rows, empty)


class Copies:
    """A vector environment, with the autoreset modes made alike."""

    sight: Any  # The latest observations, as it gave them.
    user: object = None  # Whoever reset it last.

    def __init__(self, vector: Any, owned: bool = False) -> None:
        self.vector, self.owned, self.count = vector, owned, vector.num_envs
        if getattr(vector.unwrapped, "is_async", False):
            raise SteepestError("Inside a wrapper, an EnvPool must step all its copies at once: leave out batch_size.")
        declared = vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(vector.unwrapped, "autoreset_mode", declared))
        self._generators, self._stream = tuple(contents.generators(vector)), np.random.MT19937(0)

    def reset(self, seeds: Array) -> None:
        """Gymnasium's own vectors take a seed for each copy, which then plays what one environment would."""
        seed, self._ended = _joint(seeds), np.zeros(self.count, bool)
        each = isinstance(self.vector.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        with self._loan() as loan:
            loan.lend(self._stream, seed, 0)
            np.random.seed(seed)
            contents.reseed(self.vector, self._generators, seed)
            result = self.vector.reset(seed=None if is_envpool(self.vector) else seeds.tolist() if each else seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise SteepestError(f"{_FORM}.")
        self.sight = result[0]

    def step(self, action: Any, flatten: Callable[..., Array]) -> tuple[Step, Array, Array, Any]:
        """The true step of each copy; what each sees now; which have just begun an episode; and the `info`."""
        with self._loan() as loan:
            loan.lend(self._stream, 0, 0)
            result, count = self.vector.step(action), self.count
            try:
                self.sight, reward, terminated, truncated, info = result
                reward, terminated = np.array(reward, float).reshape(count), np.array(terminated, bool).reshape(count)
                truncated = np.array(truncated, bool).reshape(count)
            except (TypeError, ValueError) as error:
                raise SteepestError(f"{_FORM}: {error}") from error
            info = info if isinstance(info, dict) else {}
            now = successors = flatten(self.sight)
            begun = ended = terminated | truncated
            finals = info.get("final_obs", info.get("final_observation"))
            if self._mode is AutoresetMode.NEXT_STEP and finals is None:
                begun, self._ended = self._ended & ~ended, ended
            elif self._mode is AutoresetMode.DISABLED and ended.any():
                self.sight, _ = self.vector.reset(options={"reset_mask": ended.copy()})
                now = np.where(ended[:, None], flatten(self.sight), successors)
            elif finals is not None and ended.any():
                successors = now.copy()
                successors[ended] = self._last_sights(finals, ended, flatten)
        return Step(successors, reward, terminated, truncated), now, begun, info

    def _last_sights(self, finals: Any, ended: Array, flatten: Callable[..., Array]) -> Array:
        """They come as a batch, or as a list in which the other copies have None."""
        if not (isinstance(finals, list) or getattr(finals, "dtype", None) == np.dtype(object)):
            return flatten(finals)[ended]
        rows = [finals[row] for row in np.flatnonzero(ended)]
        return flatten(_batch(self.vector.single_observation_space, rows), len(rows))

    def _loan(self) -> global_random.Loan:
        return global_random.Loan(routed=False, python=False)


class Lockstep(Simulations):
    """A slot whose episode is over is `idle` until its copy begins the next. So whole episodes are played in rounds.

    `source(count, seed, runs_on)` gives the copies. Up to `replayed` steps are kept, from which to restore the slots.
    """

    is_lockstep = True
    idle: Array

    def __init__(
        self,
        source: Callable[[int, int, bool], Copies],
        count: int,
        observations: Observations,
        actions: Actions,
        repeat: int = 1,
        limit: int | None = None,
        replayed: int = 0,
    ) -> None:
        self._source, self._count, self._observations, self._actions = source, count, observations, actions
        self._repeat, self._limit, self._replayed = repeat, limit, replayed
        self._copies: Copies | None = None
        self._watch = silence.Watch("The vector environment")
        self._rest: Array = np.append(actions.units()[0], np.zeros(len(actions.logits))).astype(actions.dtype)

    @property
    def disturbed(self) -> bool:
        """Also when the slots had better start afresh: the log is long, or most wait for copies that do not end."""
        if self._copies is None or self._copies.user is not self:
            return True
        return 0 < self._replayed < len(self._log) or 2 * int((self.idle & self._was_idle).sum()) > self._count

    def reset(self, slots: Array, seeds: Array) -> Array:
        """Of every copy. Where they outnumber the slots, those in use are drawn at random, since they may differ."""
        count, self._seeds = self._count, np.resize(seeds, self._count).astype(np.uint64)
        copies = self._copies = self._copies or self._source(count, _joint(seeds), self.runs_on)
        rng = np.random.default_rng(_joint(self._seeds))
        self._rows: Any = slice(None) if len(slots) == copies.count else rng.permutation(copies.count)[:count]
        every = rng.integers(2**32, size=copies.count, dtype=np.uint64)
        every[self._rows] = self._seeds
        self._watch.call, copies.user = (int(seeds[0]), 0), self
        copies.reset(every)
        self._watch.call, self._now = None, self._flatten(copies.sight)[self._rows]
        self._is_new = self.idle = self._was_idle = np.zeros(count, bool)
        self._going, self._time, self._steps = np.arange(count) < len(slots), np.zeros(count, int), 0
        self._success: Array | None = None
        self._log: list[Array] = []
        return self._now[slots]

    def renew(self, slots: Array, seeds: Array) -> Array:
        if len(slots) == self._count and not self._is_new.all():
            return self.reset(slots, seeds)
        self._going[slots], self._time[slots] = self._is_new[slots], 0
        return self._now[slots]

    def step(self, actions: Array, running: Array | None) -> Step:
        """Under an action repeat, a copy that begins its next episode early rests for the remaining steps."""
        going = self._going if running is None else self._going & running
        self._was_idle, self.idle = self.idle, ~going
        whole, self._is_new, ended = self._own_step(actions, going)
        for _ in range(1, self._repeat):
            going = going & ~ended
            step, begun, ended = self._own_step(actions, going)
            whole, self._is_new = whole.then(step, going), begun | (self._is_new & ~ended)
        self._going = going & ~ended
        return whole

    def successes(self, slots: Array) -> Array | None:
        return None if self._success is None else np.abs(np.sign(self._success[slots]))

    def _own_step(self, actions: Array, going: Array) -> tuple[Step, Array, Array]:
        """Also which slots' copies have just begun an episode, and which have ended one."""
        is_full = np.count_nonzero(going) == len(going)
        step, begun, said = self._advance(actions if is_full else np.where(going[:, None], actions, self._rest))
        observation, reward, terminated, truncated, _ = step
        if self._limit:
            self._time += going
            truncated = truncated | (self._time == self._limit)
        ended, numbers, last = terminated | truncated, None, said.get("final_info")
        if self.reports or "is_success" in said or (isinstance(last, dict) and "is_success" in last):
            numbers = dict(self._numbers(said, ended))
        if self._success is not None or "is_success" in (numbers or ()):
            before = np.nan if self._success is None else self._success
            self._success = np.where(going, (numbers or {}).get("is_success", np.nan), before)
        if not is_full:
            reward, terminated, truncated = np.where(going, reward, 0.0), terminated & going, truncated & going
        return Step(observation, reward, terminated, truncated, numbers if self.reports else None), begun, ended

    def _advance(self, actions: Array) -> tuple[Step, Array, Mapping[str, Any]]:
        """The copies that no slot uses rest."""
        copies, rows, self._steps = self._copies, self._rows, self._steps + 1
        assert copies is not None
        if self._replayed and self.runs_on:
            self._log.append(actions)
        if is_partial := not isinstance(rows, slice):
            used, actions = actions, np.tile(self._rest, (copies.count, 1))
            actions[rows] = used
        self._watch.call = int(self._seeds[0]), self._steps
        try:
            step, now, begun, info = copies.step(self._decode(actions), self._flatten)
        finally:
            self._watch.call = None
        self._now = now[rows]
        if is_partial:
            step = Step._make(None if field is None else field[rows] for field in step)
        return step, begun[rows], info

    def _numbers(self, info: Mapping[str, Any], ended: Array, prefix: str = "") -> Iterator[tuple[str, Array]]:
        """Each array of one number for each copy. `_name` says which copies gave it, and an ending's come last."""
        for name, value in sorted(info.items(), key=lambda item: item[0] == "final_info"):
            if isinstance(value, Mapping) and name == "final_info":
                others = dict(self._numbers({key: info[key] for key in info.keys() & value.keys()}, ended))
                for key, last in self._numbers(value, ended):
                    yield key, np.where(ended, last, others.get(key, np.nan))
            elif isinstance(value, Mapping):
                yield from self._numbers(value, ended, f"{prefix}{name}.")
            elif self._is_column(value) and not name.startswith("_"):
                yield f"{prefix}{name}", np.where(info.get(f"_{name}", True), value, np.nan)[self._rows]

    def _is_column(self, value: Any) -> bool:
        assert self._copies is not None
        return getattr(value, "shape", None) == (self._copies.count,) and value.dtype.kind in "biuf"

    def _flatten(self, sights: Any, count: int = 0) -> Array:
        assert self._copies is not None
        layout, count, parts = self._observations, count or self._copies.count, []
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
        assert self._copies is not None
        layout, space = self._actions.space, self._copies.vector.single_action_space
        if layout.children or (layout.kind == "Box" and not layout.dtype.startswith("float")):
            return _batch(space, [self._actions.decode(np, row) for row in actions])
        return (
            (actions if layout.kind == "Box" else actions + layout.low).astype(layout.dtype).reshape(-1, *layout.shape)
        )

    def snapshot(self, slot: int) -> dict[str, Array]:
        """The first slot's holds what restores them all."""
        if slot or self.disturbed or not self._replayed:
            return {"is_disturbed": np.array(self.disturbed)}
        log: Array = np.array(self._log, self._actions.dtype).reshape(-1, self._count, self._actions.size)
        slots = {"going": self._going.copy(), "time": self._time.copy(), "idle": self.idle, "now": self._now}
        return slots | {"seeds": self._seeds, "log": log}

    def restore(self, slot: int, saved: Mapping[str, Array]) -> bool:
        if slot or "log" not in saved:
            return bool(slot or saved["is_disturbed"])  # Those start afresh, as they would have.
        self.reset(np.arange(self._count), saved["seeds"])
        for actions in saved["log"]:
            self._advance(actions)
        self._going, self._time, self.idle = (np.array(saved[name]) for name in ("going", "time", "idle"))
        return np.array_equal(self._now, saved["now"], equal_nan=True)

    def close(self) -> None:
        self._watch.close()
        if self._copies and self._copies.owned:
            self._copies.vector.close()
