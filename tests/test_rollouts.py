"""One contract, which every rollout path meets."""

import functools

import gymnasium
import numpy as np
import pytest

import steepest
from steepest.core import seeds
from steepest.policy import distributions
from steepest.rollouts import open_rollouts
from steepest.tasks.policies import network_for
from steepest.tasks.resolve import resolve

HORIZON, SLOTS, STEPS = 20, 5, 30
SEEDS = np.arange(100, 100 + SLOTS, dtype=np.uint64)


def wrapped_cart_pole(max_episode_steps):
    return gymnasium.Wrapper(gymnasium.make("CartPole-v1", max_episode_steps=max_episode_steps))


PATHS = {
    "compiled": ("CartPole-v1", 1, True),
    "arrays": ("CartPole-v1", 1, False),
    "mujoco": (functools.partial(gymnasium.make, "Hopper-v5", healthy_angle_range=(-0.05, 0.05)), 2, True),
    "in-process": (wrapped_cart_pole, 1, True),
    "processes": (wrapped_cart_pole, 3, True),
}


class Bench:
    def __init__(self, path):
        name, workers, allow_jax = PATHS[path]
        task = resolve(name, {"max_episode_steps": HORIZON})
        self.actor = network_for(steepest.MLP((8,), history=2), task)
        self.rollouts = open_rollouts(task, self.actor, workers, 1000, allow_jax)
        rng = np.random.default_rng(0)
        weights = self.actor.initial(rng)
        self.weights = weights._replace(params=rng.normal(0, 0.5, weights.params.shape).astype(np.float32))
        self.noise = distributions.unit_noise(rng, task.actions, STEPS, SLOTS)
        self.following = seeds.draw(rng, STEPS, SLOTS)
        # A compiled program may round differently for another shape; the host never does.
        self.tolerance = 1e-5 if path == "compiled" else 0

    def start(self, ages=(0,) * SLOTS):
        self.rollouts.start(self.actor, SEEDS, np.array(ages))

    def collect(self):
        batch, faults = self.rollouts.collect(self.actor, self.weights, self.noise, self.following)
        assert not faults
        return batch

    def play(self, episode_seeds=SEEDS, weights=None, **options):
        return self.rollouts.play(self.actor, weights or self.weights, episode_seeds, "test", **options)

    def record(self, episode_seeds=SEEDS, **options):
        return self.play(episode_seeds, noise=self.noise[:HORIZON], record=True, measure=True, **options)


@pytest.fixture(scope="module")
def benches():
    made = {path: Bench(path) for path in PATHS}
    yield made
    for bench in made.values():
        bench.rollouts.close()


@pytest.fixture(params=PATHS)
def bench(request, benches):
    assert request.param == "arrays" or benches[request.param].rollouts.path == request.param
    return benches[request.param]


def test_a_batch_holds_transitions_that_follow_on(bench):
    bench.start()
    batch = bench.collect()
    assert all(field.shape[:2] == (STEPS, SLOTS) for field in batch)
    assert batch.valid.all() and batch.terminated.any() and not batch.failed.any()
    ended = (batch.terminated | batch.truncated)[:-1]
    np.testing.assert_array_equal(batch.observation[1:][~ended], batch.next_observation[:-1][~ended])
    assert (batch.observation[1:][ended] != batch.next_observation[:-1][ended]).any(axis=1).all()
    np.testing.assert_array_equal(batch.age[1:], np.where(ended, 0, batch.age[:-1] + 1))
    np.testing.assert_array_equal(batch.truncated, batch.age == HORIZON - 1)


def test_actions_are_the_policys_samples(bench):
    bench.start()
    batch, actor = bench.collect(), bench.actor
    inputs, noise = batch.observation.reshape(STEPS * SLOTS, -1), bench.noise.reshape(STEPS * SLOTS, -1)
    sample, _, _ = actor.act(np, actor.bind(np, bench.weights), inputs, actor.blank(np, len(inputs)), noise)
    np.testing.assert_allclose(batch.action.reshape(sample.shape), sample, atol=1e-5)


def test_a_first_episode_is_truncated_from_its_age_and_the_next_starts_from_its_seed(bench):
    bench.start([HORIZON - 2] * SLOTS)
    batch = bench.collect()
    assert batch.truncated[1].all() and not batch.truncated[0].any()
    played = bench.record(bench.following[1])
    np.testing.assert_allclose(batch.observation[2], played.trajectories.observation[0], atol=bench.tolerance)


def test_played_episodes_are_the_collected_ones(bench):
    bench.start()
    batch, played = bench.collect(), bench.record()
    recorded = played.trajectories
    np.testing.assert_array_equal(played.lengths, (batch.terminated | batch.truncated).argmax(0) + 1)
    np.testing.assert_array_equal(recorded.valid, np.arange(played.lengths.max())[:, None] < played.lengths)
    for whole, collected in zip(recorded, batch, strict=True):
        kept = collected[: len(whole)][recorded.valid]
        np.testing.assert_allclose(whole[recorded.valid], kept, atol=bench.tolerance)
        assert not whole[~recorded.valid].any()
    np.testing.assert_allclose(played.returns, recorded.reward.sum(0), rtol=1e-12)


def test_moments_are_those_of_each_episodes_inputs(bench):
    played = bench.record()
    for episode, length in enumerate(played.lengths):
        inputs = played.trajectories.observation[:length, episode]
        assert played.inputs.count[episode] == length
        np.testing.assert_allclose(played.inputs.mean[episode], inputs.mean(0), atol=1e-12)
        np.testing.assert_allclose(played.inputs.variance[episode], inputs.var(0), atol=1e-12)


def test_a_limit_cuts_episodes_and_says_so(bench):
    whole, short = bench.record(), bench.record(limit=3)
    assert short.cut.all() and not whole.cut.any() and short.steps == 3 * SLOTS
    assert short.trajectories.truncated[-1].all()
    np.testing.assert_allclose(short.returns, whole.trajectories.reward[:3].sum(0), rtol=1e-12)


def test_each_member_of_a_population_scores_as_it_would_alone(bench):
    """More members than an environment has slots, so that they take several rounds."""
    population = np.random.default_rng(1).normal(0, 1, (19, bench.actor.size)).astype(np.float32)
    episode_seeds = np.arange(19, dtype=np.uint64)
    together = bench.play(episode_seeds, bench.weights._replace(params=population))
    assert len(set(together.lengths)) > 1
    for member in (0, 7, 16, 18):
        alone = bench.play(episode_seeds[[member]], bench.weights._replace(params=population[member]))
        np.testing.assert_allclose(alone.returns[0], together.returns[member], atol=bench.tolerance)


def test_playing_leaves_open_slots_alone_and_a_snapshot_restores_them(bench):
    bench.start(range(SLOTS))
    bench.collect()
    saved = bench.rollouts.snapshot()
    expected = bench.collect()
    bench.start()
    assert bench.rollouts.restore(bench.actor, saved)
    bench.record()
    np.testing.assert_equal(bench.collect(), expected)


def test_workers_give_what_one_process_gives_and_take_its_snapshots(benches):
    alone, shared = benches["in-process"], benches["processes"]
    np.testing.assert_equal(alone.record(), shared.record())
    alone.start(range(SLOTS))
    alone.collect()
    assert shared.rollouts.restore(shared.actor, alone.rollouts.snapshot())
    np.testing.assert_equal(alone.collect(), shared.collect())
