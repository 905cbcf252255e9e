"""The replay ring."""

import jax
import numpy as np
import pytest

from steepest.core.batch import Batch
from steepest.core.runtime import jax_scope
from steepest.estimators import replay


def batch_of(rewards, terminated, first=0.0):
    """One slot, whose observation counts the steps from a large offset."""
    count = len(rewards)
    seen = 1e9 + first + np.arange(count + 1.0).reshape(-1, 1, 1)
    ended, never = np.reshape(terminated, (-1, 1)).astype(bool), np.zeros((count, 1), bool)
    reward, age = np.reshape(rewards, (-1, 1)).astype(float), np.arange(count)[:, None]
    return Batch(seen[:-1], np.zeros((count, 1, 1)), reward, ended, never, never, seen[1:], age, ~never)


def added(*batches, capacity):
    with jax_scope():
        memory = jax.device_put(replay.empty(capacity, 1, 1, 1))
        for batch in batches:
            memory = replay.add(memory, batch, 0.5, 3)
        return memory


def test_targets_look_ahead_to_the_end_of_the_episode_or_the_batch():
    ring = added(batch_of([1, 2, 4, 8, 16, 32], [0, 0, 0, 1, 0, 0]), capacity=6).ring
    assert ring.reward.tolist() == [3, 6, 8, 8, 32, 32]
    assert ring.goes_on.tolist() == [1, 0, 0, 0, 1, 1]
    assert (ring.later_age - ring.age).tolist() == [3, 3, 2, 1, 2, 1]
    assert ring.later_inputs.ravel().tolist() == [3, 4, 4, 4, 6, 6]


@pytest.mark.parametrize(("batches", "held"), [(1, [0, 1, 2, 3]), (2, [2, 3, 4, 5, 6, 7])])
def test_draws_come_from_what_is_held_and_favour_the_newest(batches, held):
    memory = added(*(batch_of([0] * 4, [0] * 4, 4 * index) for index in range(batches)), capacity=6)
    with jax_scope():
        drawn = np.asarray(replay.draw(memory, jax.numpy.uint64(1), 20_000, 2.0).inputs).ravel()
    values, counts = np.unique(drawn, return_counts=True)
    assert values.tolist() == held
    assert counts / counts.sum() == pytest.approx(np.diff(np.linspace(0, 1, len(held) + 1) ** 2), abs=0.015)
