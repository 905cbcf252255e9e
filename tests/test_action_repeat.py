"""An action that is held, against the same task stepped one step at a time."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import steepest
from steepest.tasks.resolve import resolve

THRICE = {"action_repeat": 3}
SLIDER = """<mujoco><worldbody><body><joint name="x" type="slide" axis="1 0 0"/><geom size="0.1"/></body></worldbody>
<actuator><motor joint="x" gear="30" ctrlrange="-1 1"/></actuator></mujoco>"""


def walk(traceable=True):
    def step(x, u, key):
        x = x + 0.1 * u + 0.1 * (jax.random.normal(key) if traceable else np.random.default_rng(key).normal())
        return x, -(x[0] ** 2), x[0] > 0.8

    return steepest.Plant(lambda key: jnp.zeros(1), step, gymnasium.spaces.Box(-1, 1, (1,)), 20, dt=0.1)


def slider():
    def reset(data, rng):
        data.qvel = rng.uniform(-1, 1)

    functions = {"reward": lambda sim, u: sim.qpos[:, 0], "terminated": lambda sim: sim.qpos[:, 0] > 0.1}
    return steepest.MujocoTask(SLIDER, **functions, reset=reset, dt=0.01, horizon=20)


TASKS = {
    "environment": lambda: gymnasium.Wrapper(gymnasium.make("Pendulum-v1", max_episode_steps=20)),
    "classic twin": functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=20),
    "mujoco twin": functools.partial(gymnasium.make, "Hopper-v5", max_episode_steps=32),
    "plant": walk,
    "untraceable plant": functools.partial(walk, False),
    "mujoco": slider,
    "linear": lambda: steepest.LinearSystem([[0.9]], [[1.0]], [[1.0]], [[1.0]], horizon=20, dt=0.1),
}


@pytest.mark.parametrize("kind", TASKS)
def test_held_steps_are_the_tasks_own_steps_summed(kind):
    """No horizon is a multiple of the repeat, and some episodes end in the middle of an action."""
    size = resolve(TASKS[kind]).actions.size
    score = functools.partial(steepest.evaluate, lambda seen: np.full(size, 0.4), TASKS[kind], 6, record=True)
    plain, held = score(), score(env_args=THRICE)
    np.testing.assert_array_equal(held.lengths, np.ceil(plain.lengths / 3))
    np.testing.assert_array_equal(held.failed, plain.failed)
    for one, three in zip(plain.trajectories, held.trajectories, strict=True):
        firsts = np.arange(0, len(one.rewards), 3)
        np.testing.assert_allclose(three.rewards, np.add.reduceat(one.rewards, firsts), rtol=1e-9)
        np.testing.assert_allclose(three.observations, one.observations[[*firsts, -1]], rtol=1e-9)
        np.testing.assert_allclose(three.time[:-1], one.time[firsts])


def test_a_twin_stays_fast_and_gymnasiums_own_wrapper_sets_the_period():
    task = resolve("Pendulum-v1", THRICE)
    assert task.fastest().traceable and task.fastest(allow_jax=False).cheap
    wrapped = resolve(lambda: gymnasium.wrappers.RepeatAction(gymnasium.make("Pendulum-v1"), 3))
    assert (wrapped.dt, wrapped.horizon) == (task.dt, task.horizon) == (pytest.approx(0.15), 67)


def test_a_run_keeps_its_repeat_for_resuming_evaluating_and_exporting(tmp_path):
    make, out = TASKS["classic twin"], tmp_path / "run"
    train = functools.partial(steepest.train, make, "cma", env_args=THRICE)
    whole, _ = train(steps=4000), train(steps=2000, out=out)
    with pytest.raises(steepest.SteepestError, match=r"action repeat \(was 3, is 2\)"):
        steepest.resume(out, make, 4000, env_args={"action_repeat": 2})
    np.testing.assert_equal(steepest.resume(out, make, 4000).last_policy.weights, whole.last_policy.weights)
    assert whole.policy.about["dt"] == pytest.approx(0.15)
    assert set(steepest.evaluate(out, make, 2).lengths) == {7}
    assert set(steepest.evaluate(out, make, 2, env_args={"action_repeat": 1}).lengths) == {20}
    steepest.export(whole.policy, tmp_path / "policy.c")
    assert "0.15" in (tmp_path / "policy.c").read_text()


def test_a_maker_with_its_own_action_repeat_keeps_it():
    task = resolve(lambda action_repeat: gymnasium.make("Pendulum-v1", g=action_repeat), THRICE)
    assert (task.env.unwrapped.g, task.horizon) == (3, 200)


@pytest.mark.parametrize("repeat", [0, 1.5, "two"])
def test_a_bad_repeat_is_named(repeat):
    with pytest.raises(steepest.SteepestError, match="action_repeat"):
        resolve("Pendulum-v1", {"action_repeat": repeat})


def test_a_robot_with_servos_starts_from_its_pose_under_a_repeat_too():
    model = SLIDER.replace('<motor joint="x" gear="30" ctrlrange="-1 1"/>', '<position joint="x" ctrlrange="-1 9"/>')
    task = steepest.MujocoTask(model, reward=lambda sim, u: -(u[:, 0] ** 2), horizon=6)
    plain, held = (steepest.train(task, "ars", steps=400, env_args=args).policy.actor for args in ({}, THRICE))
    assert plain == held and abs(held.units[0]) < 1
