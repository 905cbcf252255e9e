"""What rollouts hand to methods: arrays, and never an environment."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from steepest.core.trees import Array

OVERFLOW = 1e30
"""An observation or reward beyond this size counts as infinite: its square must stay finite."""


class Batch(NamedTuple):
    """Transitions, each field `[T, N, ...]` for T steps of N slots."""

    observation: Array  # The policy's raw inputs, its window of history included.
    action: Array  # As sampled: before scaling and clipping.
    reward: Array
    terminated: Array
    truncated: Array
    failed: Array  # Terminated by a non-finite number, or by what the task declares a failure.
    next_observation: Array  # The true successor, also where the episode ends.
    age: Array  # Steps of the episode before this one.
    valid: Array  # False for the padding after the end of a whole episode.


class Moments(NamedTuple):
    count: Array
    mean: Array
    variance: Array


class Extremes(NamedTuple):
    """One named number over each episode's steps; NaN for an episode that never gave it."""

    min: Array
    max: Array
    last: Array


class Episodes(NamedTuple):
    """Whole episodes, each field `[E, ...]`."""

    returns: Array
    lengths: Array
    failed: Array
    cut: Array  # Still running at the step limit.
    final_rewards: Array = None  # Of the step on which each one terminated; 0 if it did not.
    inputs: Moments | None = None  # Of the policy's raw inputs, for each episode.
    trajectories: Batch | None = None
    faults: tuple[str, ...] = ()  # Where each non-finite number appeared.
    info: Mapping[str, Extremes] | None = None  # The numbers in an environment's `info`, if asked for.
    step_info: Mapping[str, Array] | None = None  # The same as `[T, E]`, with trajectories; NaN where not given.
    states: Any = None  # A compiled plant's `[T + 1, E, ...]` states, with trajectories and `info`.
    successes: Array | None = None  # `is_success` in each one's last `info`, as 1, 0 or NaN; None if none had it.

    @property
    def steps(self) -> int:
        return int(self.lengths.sum())
