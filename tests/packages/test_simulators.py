"""Other people's simulators, as they are. `.ci/packages` installs them and runs this."""

import functools

import dm_env
import envpool
import gymnax
import jax
import numpy as np
import pytest
from brax import envs as brax_envs
from dm_control import suite
from gymnax.wrappers import LogWrapper
from mujoco_playground import dm_control_suite
from test_rollouts import (  # noqa: F401 (they are collected here, with this file's fixtures)
    Bench,
    test_a_batch_holds_transitions_that_follow_on,
    test_a_first_episode_is_truncated_from_its_age_and_the_next_starts_from_its_seed,
    test_a_limit_cuts_episodes_and_says_so,
    test_actions_are_the_policys_samples,
    test_moments_are_those_of_each_episodes_inputs,
    test_played_episodes_are_the_collected_ones,
    test_playing_leaves_open_slots_alone_and_a_snapshot_restores_them,
)

import steepest
from steepest.tasks.facts import differences
from steepest.tasks.resolve import resolve


def pool(max_episode_steps=500, **options):
    return envpool.make_gymnasium("CartPole-v1", num_envs=6, max_episode_steps=max_episode_steps, **options)


BENCHES = {
    "dm_control": lambda: Bench(functools.partial(suite.load, "cartpole", "swingup"), repeat=2, terminates=False),
    "gymnax": lambda: Bench(gymnax.make("CartPole-v1")),
    "envpool": lambda: Bench(pool),
}
made = functools.cache(lambda name: BENCHES[name]())


@pytest.fixture(params=BENCHES)
def bench(request):
    return made(request.param)


@pytest.fixture(params=[name for name in BENCHES if name != "envpool"])
def seeded(request):
    return made(request.param)


@pytest.mark.parametrize("repeat", [1, 3])
def test_dm_control_plays_as_its_own_loop_does(repeat):
    """1,000 is no multiple of 3, so the last observation is one that a repeat would otherwise skip."""
    env, action = suite.load("cartpole", "swingup"), np.array([0.3])
    result = steepest.evaluate(lambda seen: action, env, 2, record=True, env_args={"action_repeat": repeat})
    ours = result.trajectories[0]
    env = suite.load("cartpole", "swingup", {"random": ours.seed})
    step, total = env.reset(), 0.0
    while not step.last():
        total += (step := env.step(action)).reward
    assert result.returns[0] == pytest.approx(total) != result.returns[1]
    np.testing.assert_array_equal(ours.observations["velocity"][-1], step.observation["velocity"])
    assert len(ours.rewards) == np.ceil(1000 / repeat) and ours.time[1] == pytest.approx(0.01 * repeat)


def test_dm_control_tasks_with_the_same_spaces_are_told_apart():
    facts = [resolve(suite.load("walker", name)).identity()["facts"] for name in ("walk", "run", "run")]
    assert differences(*facts[:2]) and not differences(*facts[1:])


class Guess(dm_env.Environment):
    """It pays for naming the side that it shows, and a wrong guess ends it."""

    def __init__(self):
        self.rng = np.random.RandomState()

    def observation_spec(self):
        return dm_env.specs.Array((1,), np.float32)

    def action_spec(self):
        return dm_env.specs.DiscreteArray(2)

    def reset(self):
        self.time, self.side = 0, self.rng.randint(2)
        return dm_env.restart(np.float32([self.side]))

    def step(self, action):
        self.action_spec().validate(action)
        is_right, self.time, self.side = action == self.side, self.time + 1, self.rng.randint(2)
        outcome = dm_env.termination if not is_right else dm_env.truncation if self.time == 10 else dm_env.transition
        return outcome(float(is_right), np.float32([self.side]))


def test_any_dm_env_is_learnt_and_resumed(tmp_path):
    steepest.train(Guess, "cma", steps=500, out=tmp_path / "run")
    assert steepest.resume(tmp_path / "run", Guess, 3000).score == 10


def test_envpool_takes_its_seeds_from_the_run_and_is_learnt():
    score = functools.partial(steepest.evaluate, lambda seen: 0, episodes=30)
    first, again, other = score(pool()), score(pool(batch_size=2)), score(pool(), seed=1)
    assert list(first.returns) == list(again.returns) != list(other.returns)
    assert first.returns.mean() == pytest.approx(score("CartPole-v1").returns.mean(), abs=0.5)
    assert steepest.train(pool, "cma", steps=60_000).score > 400


def own_return(episode, state, step, is_done):
    """Of an episode's actions, replayed from its first state in the package's own float32 loop."""
    total = 0.0
    for action in episode.actions:
        assert not is_done(state)
        state, reward = step(state, action)
        total += float(reward)
    return total, is_done(state)


def first_state(episode):
    return jax.tree.map(lambda rows: jax.numpy.asarray(rows[0]), episode.states[0])


@pytest.mark.parametrize("wrap", [lambda env: env, LogWrapper])
def test_gymnax_plays_as_its_own_loop_does(wrap):
    env, params = gymnax.make("Pendulum-v1")
    env, params = wrap(env), params.replace(g=3.0, max_steps_in_episode=15)
    (episode,) = steepest.evaluate([[0.0, 0.0, 0.1]], (env, params), 1).trajectories

    def step(now, action):
        _, state, reward, done, _ = env.step(jax.random.key(0), now[0], action.astype(np.float32), params)
        return (state, done), reward

    total, is_done = own_return(episode, (first_state(episode), False), step, lambda now: now[1])
    assert is_done and episode.rewards.sum() == pytest.approx(total, rel=1e-5)
    assert {leaf.dtype for leaf in jax.tree.leaves(episode.states[0]) if leaf.dtype.kind == "f"} == {np.dtype("f4")}


def test_playground_meets_the_contract():
    """Each program takes seconds to compile, so these are the tests that share three."""
    bench = Bench(dm_control_suite.load("CartpoleBalance", config_overrides={"impl": "jax"}), terminates=False)
    test_a_batch_holds_transitions_that_follow_on(bench)
    test_played_episodes_are_the_collected_ones(bench)
    test_playing_leaves_open_slots_alone_and_a_snapshot_restores_them(bench)


def test_a_float32_episode_is_replayed_to_the_bit():
    """MJX rounds otherwise in a batch of one."""
    env = dm_control_suite.load("CartpoleSwingup", config_overrides={"impl": "jax"})
    result = steepest.evaluate([[0.3, 1.0, -2.0, 0.2, -0.7]], env, 20)
    assert result.trajectories[7].rewards.sum() == pytest.approx(result.returns[7], rel=1e-12)


def test_brax_on_mjx_plays_as_its_own_loop_does():
    env = brax_envs.create("inverted_pendulum", backend="mjx", episode_length=50, batch_size=8)
    task = resolve(env)
    (episode,) = steepest.evaluate([[0.0, -0.1, 0.0, 0.0]], task, 1).trajectories
    advance = jax.jit(env.unwrapped.step)

    def step(state, action):
        return (state := advance(state, action.astype(np.float32))), state.reward

    total, is_done = own_return(episode, first_state(episode), step, lambda state: bool(state.done))
    assert (task.horizon, task.dt) == (50, 0.04) and is_done and episode.rewards.sum() == total
