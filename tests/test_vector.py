"""Vector environments in every autoreset mode."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import steepest
from steepest.policy import distributions
from steepest.rollouts import open_rollouts
from steepest.tasks.policies import network_for
from steepest.tasks.resolve import resolve

LIMIT = 12


class Countdown(gymnasium.vector.VectorEnv):
    """It shows (steps taken, steps to live), and pays 1 a step. An episode that would live past LIMIT is truncated."""

    single_observation_space, single_action_space = spaces.Box(0, 99, (2,)), spaces.Box(-1, 1, (1,))

    def __init__(self, mode=AutoresetMode.NEXT_STEP, num_envs=6, seeded=True, lives=(1, 2, 9, 40)):
        self.num_envs, self.metadata, self.lives, self.seeded = num_envs, {"autoreset_mode": mode}, lives, seeded
        self.state, self.ended, self.drawn = np.zeros((num_envs, 2)), np.zeros(num_envs, bool), 0

    def reset(self, *, seed=None, options=None):
        self.drawn = seed if self.seeded and seed is not None else self.drawn
        self.begin((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        return self.state, {}

    def begin(self, mask):
        self.drawn += 1
        self.state[mask, 0], self.ended[mask] = 0, False
        self.state[mask, 1] = np.random.default_rng(self.drawn).choice(self.lives, mask.sum())

    def step(self, actions):
        mode, waiting = self.metadata["autoreset_mode"], self.ended.copy()
        assert actions.shape == (self.num_envs, 1) and not (mode is AutoresetMode.DISABLED and waiting.any())
        self.state[:, 0] += 1
        self.begin(waiting)
        terminated, truncated = self.state[:, 0] == self.state[:, 1], self.state[:, 0] == LIMIT
        self.ended, info = terminated | truncated, {"is_success": truncated, "age": self.state[:, 0].copy()}
        if mode is AutoresetMode.SAME_STEP:
            info = {"final_obs": self.state.copy(), "final_info": info, "age": info["age"] * ~self.ended}
            self.begin(self.ended.copy())
        return self.state, np.where(waiting, 1000.0, 1.0), terminated, truncated, info


def collect(task, steps=60, slots=None, batches=1):
    actor, rng, slots = network_for(steepest.Linear(), task), np.random.default_rng(0), slots or task.max_slots
    with open_rollouts(task, actor, 1, 1000) as rollouts:
        rollouts.start(actor, np.arange(slots, dtype=np.uint64), np.full(slots, 3))
        for _ in range(batches):
            noise, seeds = (
                distributions.unit_noise(rng, task.actions, steps, slots),
                rng.integers(99, size=(steps, slots)),
            )
            batch, _ = rollouts.collect(actor, actor.initial(rng), noise, seeds.astype(np.uint64))
        return batch, rollouts.successes


def rest(observation):
    return np.zeros(1)


@pytest.mark.parametrize("slots", [6, 2])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_valid_row_is_a_true_transition_and_none_is_lost(mode, slots):
    batch, successes = collect(resolve(Countdown(mode)), slots=slots)
    valid, ended = batch.valid, batch.terminated | batch.truncated
    np.testing.assert_array_equal(batch.next_observation[valid], batch.observation[valid] + [1, 0])
    np.testing.assert_array_equal(batch.age[valid], batch.observation[valid][:, 0])
    np.testing.assert_array_equal(batch.reward, valid)
    np.testing.assert_array_equal(batch.terminated, valid & (batch.age + 1 == batch.observation[..., 1]))
    np.testing.assert_array_equal(batch.truncated, batch.age + 1 == LIMIT)
    assert valid[1:][~ended[:-1]].all() and (valid.all() or mode is AutoresetMode.NEXT_STEP)
    np.testing.assert_array_equal(successes, batch.truncated[ended])


@pytest.mark.parametrize("seeded", [True, False])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_short_episodes_are_not_favoured(mode, seeded):
    """The first 200 episodes to end would be mostly those of one or two steps."""
    result = steepest.evaluate(rest, Countdown(mode, 64, seeded), 200)
    np.testing.assert_array_equal(result.returns, result.lengths)
    assert result.returns.mean() == pytest.approx(6, abs=1)
    assert bool(result.notes) != seeded
    for episode in result.trajectories[:10]:
        np.testing.assert_array_equal(episode.info["age"], np.arange(len(episode.rewards)) + 1)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("arguments", [{}, {"action_repeat": 3}, {"max_episode_steps": 7, "action_repeat": 2}])
def test_gymnasiums_own_vectors_play_what_one_environment_would(mode, arguments):
    vector = gymnasium.make_vec("CartPole-v1", 4, "sync", {"autoreset_mode": mode})
    score = functools.partial(steepest.evaluate, lambda seen: int(seen[2] > 0), episodes=6, env_args=arguments)
    ours, theirs = score(vector, record=True), score("CartPole-v1", record=True)
    np.testing.assert_array_equal(ours.returns, theirs.returns)
    for one, other in zip(ours.trajectories, theirs.trajectories, strict=True):
        np.testing.assert_allclose(one.observations, other.observations, atol=1e-6)


def test_discrete_and_nested_spaces():
    def make():
        env = gymnasium.make("FrozenLake-v1", is_slippery=False)
        nested = spaces.Dict(cell=env.observation_space, half=spaces.Box(0, 8, ()))
        env = gymnasium.wrappers.TransformObservation(env, lambda cell: {"cell": cell, "half": cell / 2}, nested)
        return gymnasium.wrappers.TransformAction(
            env, lambda pair: pair[0] - 5, spaces.Tuple([spaces.Discrete(4, start=5)])
        )

    vector = gymnasium.vector.SyncVectorEnv([make] * 3, autoreset_mode=AutoresetMode.SAME_STEP)
    (episode,) = steepest.evaluate(lambda seen: (6,), vector, 1).trajectories
    assert list(episode.observations["cell"]) == [0, 4, 8, 12] and list(episode.observations["half"]) == [0, 2, 4, 6]


def test_a_limit_that_the_copies_do_not_keep_restarts_them():
    class Endless(Countdown):
        def step(self, actions):
            self.state[:, 0] += 1
            return self.state, np.ones(self.num_envs), *np.zeros((2, self.num_envs), bool), {}

    batch, _ = collect(resolve(Endless(), {"max_episode_steps": 5}))
    assert batch.valid.all()
    np.testing.assert_array_equal(batch.observation[:, 0, 0], np.arange(60) % 5)


def test_the_time_limit_is_found_and_copies_that_differ_are_all_scored():
    assert resolve(Countdown(num_envs=16)).horizon == LIMIT
    assert resolve(gymnasium.make_vec("CartPole-v1", 2, max_episode_steps=77)).horizon == 77
    makers = [functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=length) for length in range(1, 9)]
    task = resolve(gymnasium.vector.SyncVectorEnv(makers))
    assert {int(steepest.evaluate(rest, task, 1, seed).lengths[0]) for seed in range(40)} == set(range(1, 9))


def test_a_snapshot_restores_the_slots_and_playing_leaves_them_alone():
    task, rng = resolve(Countdown()), np.random.default_rng(0)
    actor, seeds = network_for(steepest.Linear(), task), np.arange(6, dtype=np.uint64)
    draws = actor, actor.initial(rng), distributions.unit_noise(rng, task.actions, 9, 6), np.tile(seeds, (9, 1))
    with open_rollouts(task, actor, 1, 1000) as rollouts, open_rollouts(resolve(Countdown), actor, 1, 1000) as other:
        rollouts.start(actor, seeds, np.zeros(6, int))
        for _ in range(8):  # Past the point where the log is too long, and the slots start afresh.
            assert other.restore(actor, rollouts.snapshot())
            other.play(*draws[:2], seeds, "test")
            np.testing.assert_equal(other.collect(*draws), rollouts.collect(*draws))


def test_what_cannot_work_is_named():
    with pytest.raises(steepest.SteepestError, match="cap on episodes"):
        steepest.train(Countdown, episodes=100)
    with pytest.raises(steepest.SteepestError, match="Remove the NormalizeReward"):
        resolve(gymnasium.wrappers.vector.NormalizeReward(Countdown()))


def test_a_lost_last_observation_is_not_taken_from_the_next_episode():
    class Forgetful(Countdown):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    batch, _ = collect(resolve(Forgetful(AutoresetMode.SAME_STEP)))
    assert set(batch.next_observation[batch.truncated][:, 0]) == {LIMIT - 1}


def test_a_learner_counts_and_learns_from_true_steps_only():
    """Each reset row would pay 1,000. Episodes last 6 steps on average, so one row in 7 is a reset."""
    method = steepest.TRPO(batch=96, critic_width=8, critic_epochs=1)
    run = steepest.train(Countdown(num_envs=24), method, "linear", steps=2000)
    assert run.steps / len(run.history) < 90
    assert max(row["return"] or 0 for row in run.history) <= LIMIT
