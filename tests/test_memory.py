"""Finding out whether a task needs a policy with a history."""

import collections
import json
import signal
from pathlib import Path

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import DelayObservation, TransformObservation
from probes import Probe, assert_same_run, planned

import steepest
from steepest.core import seeds
from steepest.planning import memory, start
from steepest.policy import distributions
from steepest.rollouts import open_rollouts
from steepest.tasks.resolve import resolve


def seen(name, size, look):
    space = Box(-np.inf, np.inf, (size,), np.float64)
    env = gymnasium.make(name)
    return TransformObservation(env, lambda x: look(x, env.np_random).astype(float), space)


def without_speeds():
    return seen("CartPole-v1", 2, lambda x, rng: x[::2])


class Late(Probe):
    """A leaky tank whose valve answers after six steps."""

    def begin(self, seed):
        self.level, self.pipe = self.np_random.normal(), collections.deque([0.0] * 6)

    def observe(self):
        return np.array([self.level])

    def act(self, action):
        self.pipe.append(action[0])
        self.level += self.pipe.popleft() - 0.1 * self.level
        return -abs(self.level)


class Recall(Probe):
    """Pays for naming the cue before the last."""

    action_space = Discrete(2)

    def begin(self, seed):
        self.cues = self.np_random.integers(2, size=self.length + 3)

    def observe(self):
        return self.cues[self.time + 2 :][:1].astype(float)

    def act(self, action):
        return float(action == self.cues[self.time - 1])


@pytest.mark.parametrize(
    ("make", "history"),
    [
        (without_speeds, 4),
        (lambda: DelayObservation(gymnasium.make("Pendulum-v1"), 1), 4),
        (lambda: seen("Pendulum-v1", 3, lambda x, rng: x + rng.normal(0, [0.3, 0.3, 1.5])), 4),
        (lambda: Late(50), 8),
        (lambda: Recall(50), 4),
        (lambda: seen("Pendulum-v1", 3, lambda x, rng: x + rng.normal(0, 0.001, 3)), 1),
        ("Acrobot-v1", 1),
        ("FrozenLake-v1", 1),
        ("Reacher-v5", 1),
    ],
)
def test_transitions_show_how_long_a_history_is_needed(make, history):
    task, rng = resolve(make), np.random.default_rng(0)
    actor, weights, *_ = start.fresh(steepest.Linear(), task, 0)
    with open_rollouts(task, actor, 1, 0, allow_jax=False) as rollouts:
        rollouts.start(actor, seeds.draw(rng, 16), np.zeros(16, int))
        noise = distributions.unit_noise(rng, task.actions, 384, 16)
        batch, _ = rollouts.collect(actor, weights, noise, seeds.draw(rng, 384, 16))
    assert memory.needed_history(batch, task.actions) == history


def test_auto_begins_again_with_a_history_says_so_and_resumes_exactly(tmp_path):
    def stop_at(steps):
        return lambda row: row["steps"] >= steps and signal.raise_signal(signal.SIGINT)

    job = {"steps": 3 * memory.SAMPLE, "workers": 1}
    run = steepest.train(without_speeds, **job)
    assert run.policy.actor.history == run.plan["stages"][0]["policy"]["history"] == 4
    assert "history 4" in run.description and "remembers 4 steps" in run.notes[0]
    steepest.train(without_speeds, **job, out=tmp_path, callback=stop_at(2000))
    for steps in (memory.SAMPLE, memory.SAMPLE + 2000):
        steepest.resume(tmp_path, without_speeds, workers=1, callback=stop_at(steps))
    assert_same_run(steepest.resume(tmp_path, without_speeds, workers=1), run)
    assert json.loads((tmp_path / "run.json").read_text())["plan"] == run.plan


@pytest.mark.parametrize(("observe", "history"), [(lambda x, key: x[:1], 4), (lambda x, key: jnp.sinh(x), 1)])
def test_a_smooth_plant_is_tried_before_the_run(observe, history):
    def step(x, u, key):
        return x + 0.1 * jnp.array([x[1], u[0] - x[0]]), -(x @ x), False

    plant = steepest.Plant(lambda key: key / 2.0**31 - 1, step, Box(-1, 1, (1,)), 50, observe)
    assert {stage.policy.history for stage in planned(plant).stages} == {history}


def test_a_policy_that_was_asked_for_is_kept():
    assert planned(without_speeds).stages[0].watch > 0 == planned(without_speeds, policy=steepest.MLP()).stages[0].watch


@pytest.mark.parametrize("name", ["Pendulum-v1", "Hopper-v5"])
def test_a_task_that_is_known_to_show_its_state_is_spared_the_test(name):
    assert planned(name).stages[0].watch == 0


@pytest.mark.parametrize(
    ("options", "is_tested"), [({}, True), ({"delay": 3}, True), ({"delay": 1}, False), ({"noise": 0.01}, False)]
)
def test_a_robot_that_is_only_hardened_keeps_a_policy_without_memory(options, is_tested):
    model = Path(__file__).parent.parent / "examples" / "balancer.xml"
    task = steepest.MujocoTask(model, reward=lambda sim, action: sim.qpos[:, 0], **options)
    assert bool(planned(task).stages[0].watch) == is_tested
