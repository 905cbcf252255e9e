"""Every random number derives from the run's seed, a purpose and counters; never from a worker.

The draws here are stateless hashes (SplitMix64). They need nothing saved to resume, give each row
the same numbers whatever its neighbours, and compile far sooner than `jax.random`.
"""

import enum

import numpy as np

from steepest.core.trees import Array, Namespace

_GOLDEN = np.array(0x9E3779B97F4A7C15, np.uint64)  # Arrays wrap around silently, where scalars warn.


class Purpose(enum.IntEnum):
    START = 0
    TRAIN = 1
    SEARCH = 2
    VALIDATE = 3
    CONFIRM = 4
    SCORE = 5
    EVALUATE = 6
    STUDY = 7
    AUDIT = 8


def generator(seed: int, purpose: Purpose, *counters: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *counters)))


def draw(rng: np.random.Generator, *shape: int) -> Array:
    """Seeds for episodes. They fit 32 bits, which is all that many simulators accept."""
    return rng.integers(2**32, size=shape, dtype=np.uint64)


def derive(seed: Array, counter: Array) -> Array:
    """An independent uint64 seed for each (seed, counter) pair; both are uint64 and broadcast."""
    z = seed * np.uint64(0xD1342543DE82EF95) + (counter + np.uint64(1)) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def uniform(xp: Namespace, seed: Array, count: int) -> Array:
    """`[..., count]` draws in (0, 1) for seeds `[...]`."""
    bits = derive(seed[..., None], xp.arange(count, dtype=xp.uint64).reshape((1,) * seed.ndim + (count,)))
    return ((bits >> np.uint64(12)).astype(xp.float64) + 0.5) * 2.0**-52


def normal(xp: Namespace, seed: Array, count: int) -> Array:
    """`[..., count]` standard normal draws for seeds `[...]`, by the Box-Muller transform."""
    draws = uniform(xp, seed, 2 * count)
    return xp.sqrt(-2 * xp.log(draws[..., :count])) * xp.cos(2 * np.pi * draws[..., count:])
