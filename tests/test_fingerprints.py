"""A task's fingerprint ignores what running it changes, and nothing else."""

import dataclasses
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from probes import Probe, python

import steepest
from steepest.tasks.gym import copying
from steepest.tasks.identity import fingerprint
from steepest.tasks.resolve import resolve


class Busy(Probe):
    made, resets, friction = 0, 0, 0.5

    def __init__(self, position=1.0, gain=2.0, log=None):
        super().__init__()
        self.position, self.log = position, [] if log is None else log
        self.doubled = np.full(2, gain)
        self.mass = 3.0
        self.born = time.time()
        self.total = 0.0
        Busy.made += 1
        self.number = Busy.made

    def begin(self, seed):
        Busy.resets += 1

    def act(self, action):
        self.position += 1
        self.total += 1
        self.log.append(action)
        return 0.0


def print_of(task, **args):
    return resolve(task, args).fingerprint()


def used(env):
    env.reset(seed=0)
    for _ in range(2):
        env.step(env.action_space.sample())
    return env


def test_an_environments_state_and_counters_are_ignored():
    assert print_of(Busy()) == print_of(used(Busy())) == print_of(Busy)


@pytest.mark.parametrize(
    "name", ["Pendulum-v1", "CartPole-v1", "Acrobot-v1", "Hopper-v5", "LunarLander-v3", "FrozenLake-v1"]
)
def test_an_id_and_a_used_instance_of_it_are_one_task(name):
    assert print_of(name) == print_of(used(gymnasium.make(name)))


def test_real_changes_are_caught():
    def changed(env, **attributes):
        vars(env.unwrapped).update(attributes)
        return env

    heavy = gymnasium.make("Hopper-v5")
    heavy.unwrapped.model.body_mass[1] += 1
    tasks = [
        *(Busy(), Busy(gain=3.0), changed(Busy(), mass=4.0), changed(Busy(), friction=0.1), Probe()),
        *(gymnasium.wrappers.TimeLimit(Busy(), limit) for limit in (5, 6)),
        *(gymnasium.wrappers.ClipReward(Busy(), 0, most) for most in (1, 2)),
        gymnasium.wrappers.TransformReward(Busy(), lambda reward: 2 * reward),
        gymnasium.wrappers.TransformReward(Busy(), lambda reward: 3 * reward),
        *("Pendulum-v1", gymnasium.make("Pendulum-v1", g=9.0), changed(gymnasium.make("Pendulum-v1"), m=2.0)),
        *("FrozenLake-v1", gymnasium.make("FrozenLake-v1", is_slippery=False)),
        *("Hopper-v5", heavy, gymnasium.make("Hopper-v5", healthy_reward=2.0)),
    ]
    assert len(set(map(print_of, tasks))) == len(tasks)


def test_an_environment_is_known_by_the_outer_quantities_that_it_reads():
    def falling(gravity, spent=0.0):
        class Falling(Probe):
            def act(self, action):
                nonlocal spent
                spent += 1
                return gravity

        return Falling()

    assert print_of(falling(9.8)) == print_of(used(falling(9.8))) != print_of(falling(1.6))


@dataclasses.dataclass(frozen=True)
class Spring:
    stiffness: float


def closure(gain=1.0, mass=2.0, stiffness=3.0, matrix=1.0):
    calls, log, tally = 0, [], {"steps": np.zeros(1)}
    constants, spring, weights = {"mass": mass}, Spring(stiffness), np.full(2, matrix)

    def force(x):
        return spring.stiffness * x

    def step(x):
        nonlocal calls
        calls += 1
        log.append(x)
        tally["steps"][0] += 1
        return gain * force(x) / constants["mass"] * weights

    return step


def test_a_closure_is_known_by_its_constants_and_not_its_counters():
    step = closure()
    before = fingerprint(step)
    step(1.0)
    assert fingerprint(step) == before == fingerprint(closure())
    assert all(fingerprint(closure(**{name: 9.0})) != before for name in ("gain", "mass", "stiffness", "matrix"))


def test_code_without_source_is_known_by_its_instructions():
    one, same, other = (eval(text) for text in ("lambda x: x + 1", "lambda x: x + 1", "lambda x: x + 2"))
    assert fingerprint(one) == fingerprint(same) != fingerprint(other)


def test_another_process_gets_the_same_fingerprint(tmp_path):
    (tmp_path / "step").write_bytes(copying.dumps(closure()))
    code = "import pickle, steepest.tasks.identity as f; print(f.fingerprint(pickle.load(open(0, 'rb'))))"
    with (tmp_path / "step").open("rb") as file:
        finished = python("-c", code, stdin=file, cwd=Path(__file__).parent)
    assert finished.stdout.strip() == fingerprint(closure()), finished.stderr


def test_a_plant_is_known_by_its_actuator_limits():
    def plant(limit):
        return steepest.Plant(abs, max, gymnasium.spaces.Box(-limit, limit, (1,)), horizon=5)

    assert plant(1).fingerprint() == plant(1).fingerprint() != plant(100).fingerprint()
