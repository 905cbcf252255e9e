"""One contract, which every rollout path meets. `packages/` holds outside simulators to it too."""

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
    "vector": (
        lambda max_episode_steps: gymnasium.make_vec("CartPole-v1", 6, max_episode_steps=max_episode_steps),
        1,
        True,
    ),
}


class Bench:
    def __init__(self, name, workers=1, allow_jax=True, repeat=1, terminates=True):
        task = resolve(name, {"max_episode_steps": HORIZON * repeat, "action_repeat": repeat})
        self.terminates, self.is_seeded = terminates, task.repeatable
        self.actor = network_for(steepest.MLP((8,), history=2), task)
        self.rollouts = open_rollouts(task, self.actor, workers, 1000, allow_jax)
        rng = np.random.default_rng(0)
        weights = self.actor.initial(rng)
        self.weights = weights._replace(params=rng.normal(0, 0.5, weights.params.shape).astype(np.float32))
        self.noise = distributions.unit_noise(rng, task.actions, STEPS, SLOTS)
        self.following = seeds.draw(rng, STEPS, SLOTS)
        # A compiled program may round differently for another shape; the host never does.
        self.tolerance = 1e-5 if self.rollouts.path == "compiled" else 0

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
    made = {path: Bench(*PATHS[path]) for path in PATHS}
    yield made
    for bench in made.values():
        bench.rollouts.close()


@pytest.fixture(params=PATHS)
def bench(request, benches):
    assert request.param == "arrays" or benches[request.param].rollouts.path == request.param
    return benches[request.param]


@pytest.fixture(params=[path for path in PATHS if path != "vector"])
def seeded(request, benches):
    """Those on which a seed decides an episode, and a slot can be reset alone."""
    return benches[request.param]


def test_a_batch_holds_transitions_that_follow_on(bench):
    bench.start()
    batch = bench.collect()
    assert all(field.shape[:2] == (STEPS, SLOTS) for field in batch)
    assert batch.terminated.any() == bench.terminates and not batch.failed.any()
    ended = (batch.terminated | batch.truncated)[:-1]
    assert batch.valid.all() or (bench.rollouts.path == "vector" and batch.valid[1:][~ended].all())
    goes_on = batch.valid[:-1] & ~ended
    np.testing.assert_array_equal(batch.observation[1:][goes_on], batch.next_observation[:-1][goes_on])
    assert (
        (batch.observation[1:][ended] != batch.next_observation[:-1][ended]).any(axis=1)[batch.valid[1:][ended]].all()
    )
    np.testing.assert_array_equal(batch.age[1:], np.where(goes_on, batch.age[:-1] + 1, 0))
    np.testing.assert_array_equal(batch.truncated, batch.age == HORIZON - 1)


def test_actions_are_the_policys_samples(bench):
    bench.start()
    batch, actor = bench.collect(), bench.actor
    inputs, noise = batch.observation.reshape(STEPS * SLOTS, -1), bench.noise.reshape(STEPS * SLOTS, -1)
    sample, _, _ = actor.act(np, actor.bind(np, bench.weights), inputs, actor.blank(np, len(inputs)), noise)
    np.testing.assert_allclose(batch.action.reshape(sample.shape), sample, atol=1e-5)


def test_a_first_episode_is_truncated_from_its_age_and_the_next_starts_from_its_seed(seeded):
    seeded.start([HORIZON - 2] * SLOTS)
    batch = seeded.collect()
    assert batch.truncated[1].all() and not batch.truncated[0].any()
    played = seeded.record(seeded.following[1])
    np.testing.assert_allclose(batch.observation[2], played.trajectories.observation[0], atol=seeded.tolerance)


def test_played_episodes_are_the_collected_ones(seeded):
    seeded.start()
    batch, played = seeded.collect(), seeded.record()
    recorded = played.trajectories
    np.testing.assert_array_equal(played.lengths, (batch.terminated | batch.truncated).argmax(0) + 1)
    np.testing.assert_array_equal(recorded.valid, np.arange(played.lengths.max())[:, None] < played.lengths)
    for whole, collected in zip(recorded, batch, strict=True):
        kept = collected[: len(whole)][recorded.valid]
        np.testing.assert_allclose(whole[recorded.valid], kept, atol=seeded.tolerance)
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
    if bench.is_seeded:
        np.testing.assert_allclose(short.returns, whole.trajectories.reward[:3].sum(0), rtol=1e-12)


def test_each_member_of_a_population_scores_as_it_would_alone(seeded):
    """More members than an environment has slots, so that they take several rounds."""
    population = np.random.default_rng(1).normal(0, 1, (19, seeded.actor.size)).astype(np.float32)
    episode_seeds = np.arange(19, dtype=np.uint64)
    together = seeded.play(episode_seeds, seeded.weights._replace(params=population))
    assert len(set(together.returns)) > 1
    for member in (0, 7, 16, 18):
        alone = seeded.play(episode_seeds[[member]], seeded.weights._replace(params=population[member]))
        np.testing.assert_allclose(alone.returns[0], together.returns[member], atol=seeded.tolerance)


def test_playing_leaves_open_slots_alone_and_a_snapshot_restores_them(seeded):
    seeded.start(range(SLOTS))
    seeded.collect()
    saved = seeded.rollouts.snapshot()
    expected = seeded.collect()
    seeded.start()
    assert seeded.rollouts.restore(seeded.actor, saved)
    seeded.record()
    np.testing.assert_equal(seeded.collect(), expected)


def test_workers_give_what_one_process_gives_and_take_its_snapshots(benches):
    alone, shared = benches["in-process"], benches["processes"]
    np.testing.assert_equal(alone.record(), shared.record())
    alone.start(range(SLOTS))
    alone.collect()
    assert shared.rollouts.restore(shared.actor, alone.rollouts.snapshot())
    np.testing.assert_equal(alone.collect(), shared.collect())
