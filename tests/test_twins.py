"""The fast versions of Gymnasium's tasks, against the installed Gymnasium."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from scipy import stats

from steepest import MLP
from steepest.rollouts import open_rollouts
from steepest.tasks.gym.task import EnvironmentTask
from steepest.tasks.policies import network_for
from steepest.tasks.resolve import resolve

WALKERS = [(f"{name}-v5", {}) for name in ("Swimmer", "Hopper", "HalfCheetah", "Walker2d", "Ant", "Humanoid")] + [
    ("Swimmer-v5", {"ctrl_cost_weight": 0.3, "exclude_current_positions_from_observation": False}),
    ("Hopper-v5", {"healthy_state_range": (-4.0, 4.0), "frame_skip": 2, "forward_reward_weight": 3.0}),
    ("Walker2d-v5", {"terminate_when_unhealthy": False, "healthy_reward": 2.5, "reset_noise_scale": 0.1}),
    ("Ant-v5", {"include_cfrc_ext_in_observation": False, "main_body": "aux_1", "healthy_z_range": (0.4, 0.9)}),
    ("Humanoid-v5", {"include_cinert_in_observation": False, "contact_cost_range": (0.1, 0.2)}),
]
CLASSICS = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]


def is_twinned(env):
    return not isinstance(resolve(env).fastest(), EnvironmentTask)


@pytest.mark.parametrize(("name", "args"), WALKERS)
def test_a_walker_steps_as_gymnasiums_does(name, args):
    twin = resolve(name, args).fastest()
    assert twin.path == "mujoco"
    simulations, envs = twin.simulations(2, threads=1), [gymnasium.make(name, **args) for _ in range(2)]
    rng, ended, endings = np.random.default_rng(0), np.ones(2, bool), 0
    for _ in range(120):
        for slot in np.flatnonzero(ended):
            seed = rng.integers(2**32, size=1, dtype=np.uint64)
            start = simulations.reset(np.array([slot]), seed)[0]
            np.testing.assert_array_equal(start, envs[slot].reset(seed=int(seed[0]))[0])
        actions = rng.uniform(twin.actions.low, twin.actions.high, (2, twin.actions.size)).astype(np.float32)
        step = simulations.step(actions, None)
        observations, rewards, ended, _, _ = zip(*map(lambda env, a: env.step(a), envs, actions), strict=True)
        np.testing.assert_array_equal(step.observation, observations)
        np.testing.assert_allclose(step.reward, rewards, atol=1e-6)  # Gymnasium sums the control cost in float32.
        np.testing.assert_array_equal(step.terminated, ended)
        endings += sum(ended)
    can_fall = name.startswith(("Hopper", "Walker", "Humanoid")) and args.get("terminate_when_unhealthy", True)
    assert endings or not can_fall


def state_of(name, observation):
    if name == "Pendulum-v1":
        return np.array([np.arctan2(observation[1], observation[0]), observation[2]])
    if name == "Acrobot-v1":
        return np.array([*np.arctan2(observation[[1, 3]], observation[[0, 2]]), *observation[4:]])
    return observation.copy()


@pytest.mark.parametrize("allow_jax", [True, False])
@pytest.mark.parametrize("name", CLASSICS)
def test_a_classic_task_starts_and_steps_as_gymnasiums_does(name, allow_jax):
    """Random linear policies pump in enough energy to reach the walls, the speed limits and the goals."""
    task, env, count = resolve(name), gymnasium.make(name).unwrapped, 300
    actor, rng = network_for(MLP((4,)), task), np.random.default_rng(0)
    population = rng.normal(0, 1, (count, actor.size)).astype(np.float32)
    gain = 4 / np.minimum(task.observation_space.high, 5).astype(float)
    weights = actor.initial(rng)._replace(params=population, gain=gain)
    with open_rollouts(task, actor, 1, 1, allow_jax) as rollouts:
        assert not isinstance(rollouts.task, EnvironmentTask) and (rollouts.path == "compiled") == allow_jax
        batch = rollouts.play(actor, weights, np.arange(count, dtype=np.uint64), 0, limit=200, record=True).trajectories

    starts = np.array([env.reset(seed=count + seed)[0] for seed in range(count)])
    for ours, theirs in zip(batch.observation[0].T, starts.T, strict=True):
        assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 1e-3

    assert batch.terminated.any() or name == "Pendulum-v1"
    chosen = batch.terminated | (batch.valid & (rng.random(batch.valid.shape) < 600 / batch.valid.sum()))
    for at in map(tuple, np.argwhere(chosen)):
        env.reset(seed=0)
        env.state = state_of(name, batch.observation[at])
        action = actor.actions.decode(np, actor.legal(np, batch.action[at][None])[0])
        observation, reward, terminated, _, _ = env.step(action)
        np.testing.assert_allclose(batch.next_observation[at], observation, rtol=1e-4, atol=2e-5)
        assert batch.reward[at] == pytest.approx(reward, abs=1e-4) and batch.terminated[at] == terminated


def test_a_changed_constant_reaches_the_twin():
    cart, hopper = gymnasium.make("CartPole-v1"), gymnasium.make("Hopper-v5")
    cart.unwrapped.force_mag, hopper.unwrapped.model.opt.gravity[2] = 3.0, -1.0
    for env, action in ((cart, 1), (hopper, np.ones(3, np.float32))):
        twin = resolve(env).fastest(allow_jax=False)
        assert not isinstance(twin, EnvironmentTask)
        simulations = twin.simulations(1, threads=1)
        simulations.reset(np.array([0]), np.array([5], np.uint64))
        env.reset(seed=5)
        step = simulations.step(twin.actions.encode(np, action)[None], None)
        np.testing.assert_allclose(step.observation[0], env.step(action)[0], atol=1e-6)


@pytest.mark.parametrize(
    "change",
    [
        lambda env: gymnasium.wrappers.TransformReward(env, lambda reward: 2 * reward),
        lambda env: gymnasium.Wrapper(env),
        lambda env: setattr(env.unwrapped, "step", functools.partial(CartPoleEnv.step, env.unwrapped)),
        lambda env: setattr(env, "reset", lambda **options: (np.zeros(4), {})),
        lambda env: setattr(env.unwrapped, "kinematics_integrator", "semi-implicit"),
        lambda env: setattr(env.unwrapped, "__class__", type("CartPoleEnv", (CartPoleEnv,), {})),
    ],
)
def test_anything_not_provably_the_same_takes_the_general_path(change):
    env = gymnasium.make("CartPole-v1")
    assert is_twinned(env)
    assert not is_twinned(change(env) or env)


def test_a_patched_class_takes_the_general_path(monkeypatch):
    step = CartPoleEnv.step
    monkeypatch.setattr(CartPoleEnv, "step", functools.wraps(step)(lambda self, action: step(self, 1 - action)))
    assert not is_twinned("CartPole-v1")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["Hopper-v4", "Reacher-v5"])
def test_other_mujoco_tasks_take_the_general_path(name):
    assert not is_twinned(name)


def test_a_model_that_may_sleep_takes_the_general_path():
    import mujoco

    env = gymnasium.make("Hopper-v5")
    env.unwrapped.model.opt.enableflags |= mujoco.mjtEnableBit.mjENBL_SLEEP
    assert isinstance(resolve(env).fastest(), EnvironmentTask)
