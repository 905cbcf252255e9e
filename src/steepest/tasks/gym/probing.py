"""A few trial episodes, which show whether a seed decides one, whether copies are independent, and what ends one."""

import collections
import itertools
import math
import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from steepest.core.batch import OVERFLOW
from steepest.core.trees import Array
from steepest.policy.spaces import Actions, Observations
from steepest.tasks.gym import contents, global_random
from steepest.tasks.gym.simulations import Environments, Handling, layers

_LENGTHS = (12, 6, 2, 2, 2, 2)  # The short ones are there to catch a start that has only a few values.
_LONG = 100  # One more trial, for what a dead time hides.
FIRST_SEED = 2**31 - 1000  # Away from the small seeds that users pick by hand.
_LEAST_STEPS, _MOST_EPISODES = 200, 12  # Short episodes are often equally long by chance.
_ROUNDING, _DRIFT = 1e-6, 0.1  # Of how much each number varies.
_SLOT = np.zeros(1, int)


def random_moves(actions: Actions, trial: int) -> Array:
    """Random actions, within half of each bound."""
    rng = np.random.default_rng(trial)
    offset, scale = actions.units()
    boxes = (offset + scale * rng.uniform(-0.5, 0.5, (251, len(scale)))).clip(actions.low, actions.high)
    choices = [rng.integers(each.stop - each.start, size=251) for each in actions.logits]
    return np.column_stack([boxes, *choices]).astype(actions.dtype)[:, None]


class Probe:
    """Works on one copy of an environment, or two. An error only ends a trial: the real policy may never meet it."""

    def __init__(self, envs: list[Any], observations: Observations, actions: Actions, routed: bool) -> None:
        self._envs, self._observations, self._actions = envs, observations, actions
        self.steps, self.seconds_per_step, self.has_raised, self.is_endless = 0, math.inf, False, False
        self.episodes = 0
        self.space = observations.space  # With the precision that observations really come in.
        self.handling = Handling(uses_random=False, routed=routed)
        uses_random = self._draws_from_random() or any(global_random.may_use_random(type(x)) for x in layers(envs[0]))
        self.handling = Handling(self._unseeded_generators(), uses_random, routed)
        self._first: list[Array] = []
        self._long: list[Array] = []

    def is_repeatable(self, copy: int = 0) -> bool:
        """Whether the episodes are the same after another history.

        A contact solver, such as Box2D's, keeps its order from earlier episodes. That moves a few of them slightly.
        """
        if not self._first:
            self._long = [self._record(self._episode(env, 0, _LONG)) for env in self._envs[:-1]]
            self._first = self._alone(self._envs[0])
        gaps = _gaps(self._alone(self._envs[copy], -1), self._first)
        if copy:
            gaps = np.append(gaps, _gaps([self._record(self._episode(self._envs[copy], 0, _LONG))], self._long))
        return bool(gaps.max() <= _DRIFT and np.median(gaps) <= _ROUNDING)

    def is_independent(self) -> bool:
        """Whether they are the same in the second copy, with the same history, while the first takes turns with it."""
        episodes = []
        for trial, steps in [(0, _LONG), *enumerate(_LENGTHS)]:
            ours = self._episode(self._envs[1], trial, steps)
            theirs = self._episode(self._envs[0], trial + 1, min(steps, max(_LENGTHS)))
            episodes.append(self._record(row for row, _ in itertools.zip_longest(ours, theirs)))
        gap = max(*_gaps(episodes[1:], self._first), *_gaps(episodes[:1], self._long))
        if gap > _ROUNDING:
            return False
        return not (contents.shares_a_generator([*layers(self._envs[0])]) or self._shares_a_variable())

    def _shares_a_variable(self) -> bool:
        """Its effect may show too late for a trial. A step moves it and a reset puts it back, unlike a log's."""
        env, other = self._envs
        readings = []
        for steps in (0, 2, 0):
            self._record(self._episode(env, 0, steps))
            readings.append(contents.numbers([*layers(other)], [*layers(env)]))
        begun, stepped, again = readings
        return any(again.get(path) == value != stepped.get(path, value) for path, value in begun.items())

    def own_limit(self, most: int) -> tuple[int, bool]:
        """The longest episode that the environment timed out, or 0; and whether it always does so at that step."""
        ends: list[tuple[int, bool]] = []
        longest, is_fixed = 0, False
        for trial in range(_MOST_EPISODES):
            before = self.steps
            (last,) = collections.deque(self._episode(self._envs[0], trial, most), 1)
            if not last[-2:].any() or not np.isfinite(last).all():
                self.is_endless = self.steps - before == most
                return 0, False
            ends.append((self.steps - before, bool(last[-1])))
            lengths, truncated = [length for length, _ in ends], [length for length, is_cut in ends if is_cut]
            timed = lengths if len(set(lengths)) == 1 else truncated
            longest, is_fixed = max(timed, default=0), len(timed) > 1 and min(timed) == max(lengths)
            may_yet_show = len(timed) == 1 and longest == max(lengths)
            if sum(lengths) >= _LEAST_STEPS and not may_yet_show:
                break
        return longest, is_fixed

    def _draws_from_random(self) -> bool:
        """Through whatever module. This first episode also makes the generators that are made on first use."""
        with global_random.Loan(self.handling.routed):
            state = random.getstate()
            for env in self._envs:
                self._record(self._episode(env, 0, 3))
            return self.handling.routed or random.getstate() != state

    def _unseeded_generators(self) -> tuple[contents.Path, ...]:
        """Those that outlive a reset, and belong to one copy alone."""
        env, *others = self._envs
        before = contents.generators(env)
        for each in self._envs:
            self._record(self._episode(each, 0, 0))
        shared = {id(generator) for other in others for generator in contents.generators(other).values()}
        lasting = {path: found for path, found in contents.generators(env).items() if found is before.get(path)}
        return tuple(path for path, found in lasting.items() if id(found) not in shared)

    def _episode(self, env: Any, trial: int, steps: int) -> Iterator[Array]:
        """Rows of (observation..., reward, terminated, truncated), from the reset on."""
        simulations = Environments([env], self._observations, self._actions, False, self.handling)
        self.episodes += 1
        try:
            yield np.append(simulations.reset(_SLOT, np.array([FIRST_SEED + trial])), [0, 0, 0])
            self.space = self.space.as_precise_as(simulations.sight)
            for action in itertools.islice(itertools.cycle(random_moves(self._actions, trial)), steps):
                self.steps, began = self.steps + 1, time.perf_counter()
                observation, *outcome, _ = simulations.step(action, None)
                self.seconds_per_step = min(self.seconds_per_step, time.perf_counter() - began)
                if steps <= max(_LENGTHS):
                    self.space = self.space.as_precise_as(simulations.sight)
                yield (row := np.concatenate([observation[0], *outcome]))
                if row[-2] or row[-1] or not np.abs(row).max() < OVERFLOW:
                    break
        except Exception:
            self.has_raised = True
            yield np.full(self._observations.size + 3, np.nan)
        finally:
            simulations.close()

    @staticmethod
    def _record(rows: Any) -> Array:
        return np.nan_to_num([row for row in rows if row is not None]).clip(-OVERFLOW, OVERFLOW)

    def _alone(self, env: Any, order: int = 1) -> list[Array]:
        return [self._record(self._episode(env, *trial)) for trial in [*enumerate(_LENGTHS)][::order]][::order]


def _gaps(episodes: list[Array], first: list[Array]) -> Array:
    """How far each is from the first time that it was played."""
    spread = np.ptp(np.concatenate(first), axis=0, keepdims=True) + 1 / OVERFLOW
    pairs = zip(episodes, first, strict=True)
    return np.array([(abs(new - old) / spread).max() if new.shape == old.shape else np.inf for new, old in pairs])
