"""A run goes on only with its own task and start: every change is refused by name, and nothing else is."""

import argparse
import dataclasses
import json
import os
import shutil
import time
import types
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from probes import python
from scipy.interpolate import CubicSpline

import steepest
from steepest import SteepestError
from steepest.tasks.facts import Survey, differences
from steepest.tasks.gym import copying
from steepest.tasks.identity import start_identity
from steepest.tasks.policies import as_policy
from steepest.tasks.resolve import resolve
from steepest.tasks.stored import check_same_start, check_same_task

BOX = gymnasium.spaces.Box(-1, 1, (1,))
JACKPOT, PRIZES, wins = 100, {"far": 5.0}, 0


class Walk(gymnasium.Env):
    """No short episode reaches its goal."""

    observation_space, action_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,), np.float64), BOX
    made, friction = 0, 0.5

    def __init__(self, position=1.0, gain=2.0, log=None):
        self.position, self.log = position, [] if log is None else log
        self.doubled, self.bonus = np.full(2, gain), 3.0
        self.born, self.process = time.time(), os.getpid()
        self.arrivals, self.tally, self.buffer = 0, {"far": 0}, np.zeros(1)
        Walk.made += 1
        self.number = Walk.made

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform()
        return np.array([self.position]), {}

    def step(self, action):
        global wins
        self.position += self.friction * float(action[0])
        np.add(self.buffer, 1, out=self.buffer)
        if self.position > 30:
            wins += 1
            self.arrivals += 1
            self.tally["far"] += 1
            self.log.append(action)
            return np.array([self.position]), JACKPOT + PRIZES["far"] + self.bonus, True, False, {}
        return np.array([self.position]), 0.0, False, False, {}


def limited(env, steps=80):
    return gymnasium.wrappers.TimeLimit(env, steps)


def stored(task, **args):
    return json.loads(json.dumps(resolve(task, args).identity(), allow_nan=False))


def refusal(identity, task, **args):
    try:
        check_same_task(identity, resolve(task, args))
    except SteepestError as error:
        return str(error)
    return ""


def used(env, action=None, steps=2):
    env.reset(seed=0)
    for _ in range(steps):
        env.step(env.action_space.sample() if action is None else action)
    return env


def test_state_and_counters_are_ignored_even_those_that_no_short_episode_moves():
    identity, veteran = stored(limited(Walk())), used(limited(Walk()), np.ones(1), 70)
    assert veteran.unwrapped.arrivals and wins
    assert not refusal(identity, veteran) and not refusal(identity, Walk, max_episode_steps=80)
    assert not refusal(stored(veteran), limited(Walk()))


@pytest.mark.parametrize("name", ["Pendulum-v1", "CartPole-v1", "Hopper-v5", "LunarLander-v3", "FrozenLake-v1"])
def test_an_id_and_a_used_instance_of_it_are_one_task_and_neither_is_simulated(name):
    identity = stored(name)
    assert not refusal(identity, used(gymnasium.make(name))) and not any("trial" in fact for fact in identity["facts"])


def test_any_two_of_these_differ():
    def changed(env, **attributes):
        vars(env.unwrapped).update(attributes)
        return env

    walks = [Walk(), Walk(gain=3.0), changed(Walk(), bonus=4.0), changed(Walk(), friction=0.1)]
    walks += [gymnasium.wrappers.ClipReward(Walk(), 0, most) for most in (1, 2)]
    walks += [gymnasium.wrappers.TransformReward(Walk(), scale) for scale in (lambda r: 2 * r, lambda r: 2 + r)]
    tasks = [
        *map(limited, walks),
        limited(Walk(), 81),
        *("Pendulum-v1", gymnasium.make("Pendulum-v1", g=9.0), changed(gymnasium.make("Pendulum-v1"), m=2.0)),
        *("FrozenLake-v1", gymnasium.make("FrozenLake-v1", is_slippery=False)),
        *("Hopper-v5", gymnasium.make("Hopper-v5", healthy_reward=2.0)),
        *(steepest.LinearSystem([[0.9]], [[1.0]], [[1.0]], [[cost]], horizon=9) for cost in (1.0, 1.00001)),
    ]
    facts = [stored(task)["facts"] for task in tasks]
    assert not [(i, j) for i in range(len(facts)) for j in range(i) if not differences(facts[i], facts[j])]


@pytest.mark.parametrize(
    ("name", "value", "words"), [("JACKPOT", 101, "JACKPOT (was 100, is 101)"), ("PRIZES", {"far": 6.0}, "PRIZES.far")]
)
def test_a_constant_that_no_short_episode_reaches_is_named(name, value, words, monkeypatch):
    identity = stored(limited(Walk()))
    monkeypatch.setitem(globals(), name, value)
    assert words in refusal(identity, limited(Walk()))


def test_what_only_decides_a_log_or_a_crash_is_not_the_task():
    def task(crash_at, is_armed, log_name, prize):
        calls = [0]

        class Fragile(Walk):
            def __init__(self, crash_at):
                super().__init__()
                self.crash_at = crash_at

            def step(self, action):
                calls[0] += 1
                if is_armed and calls[0] == self.crash_at:
                    with open(log_name, "a") as log:
                        log.write(f"{prize}")
                    raise RuntimeError
                assert self.tally.setdefault("prize", prize)
                return np.zeros(1), self.tally["prize"] * (self.position > 30), False, False, {}

        return limited(Fragile(crash_at))

    identity = stored(task(10**6, True, "first.log", 1))
    assert not refusal(identity, task(0, False, "second.log", 1))
    assert "prize (was 1, is 2)" in refusal(identity, task(10**6, True, "first.log", 2))


def test_a_constant_of_an_imported_module_is_named():
    params = types.ModuleType("params")
    params.__file__, params.SIGN, params.EPOCHS = "params.py", 1, 5
    task = gymnasium.wrappers.TransformReward(limited(Walk()), lambda reward: params.SIGN * reward)
    identity, params.EPOCHS = stored(task), 6
    assert not refusal(identity, task)
    params.SIGN = -1
    assert "params.SIGN (was 1, is -1)" in refusal(identity, task)


def test_of_a_scripts_options_only_those_that_the_task_reads_count():
    class Optioned(Walk):
        def __init__(self, options):
            super().__init__()
            self.options = options

        def step(self, action):
            return super().step(action * (self.options.boost if self.position > 20 else 1))

    def task(**options):
        return limited(Optioned(argparse.Namespace(**options)))

    identity = stored(task(boost=2, resume=False))
    assert not refusal(identity, task(boost=2, resume=True)) and "boost" in refusal(identity, task(boost=3))


def test_a_function_counts_though_some_state_has_its_name_or_none_stood_there():
    def task(prizes):
        def reward(position):
            return prizes[0] * (position > 30)

        class Paid(Walk):
            def step(self, action):
                self.reward = reward(self.position)
                return super().step(action)

        return limited(Paid())

    assert "prizes.0 (was 1, is 2)" in refusal(stored(task([1])), task([2]))
    assert differences(Survey({"ends": None}).facts, Survey({"ends": lambda sim: False}).facts) == ["ends"]


def test_a_data_file_is_compared_up_to_rounding(tmp_path):
    file = tmp_path / "prices.txt"

    class Market(Walk):
        def step(self, action):
            return super().step(action)[0], float(file.read_text()), False, False, {}

    file.write_text("2.0")
    identity = stored(limited(Market()))
    file.write_text("2.00000001")
    assert not refusal(identity, limited(Market()))
    file.write_text("2.001")
    assert "rewards" in refusal(identity, limited(Market()))


@pytest.mark.parametrize(
    "held",
    [np.array, list, lambda year: np.array(["dates", *year], object), lambda year: CubicSpline(range(8760), year)],
)
def test_one_late_row_of_a_table_is_noticed(held, tmp_path):
    class Weather(Walk):
        def __init__(self):
            super().__init__()
            self.hours = held(np.load(tmp_path / "year.npy"))

    year = np.linspace(-5, 30, 8760)
    np.save(tmp_path / "year.npy", year)
    identity = stored(Weather, max_episode_steps=9)
    np.save(tmp_path / "year.npy", year * (1 + 1e-13))
    assert not refusal(identity, Weather, max_episode_steps=9)
    year[8000] += 0.1
    np.save(tmp_path / "year.npy", year)
    assert "env.hours" in refusal(identity, Weather, max_episode_steps=9)


def test_a_task_that_does_not_repeat_is_refused_only_for_a_change():
    class Noisy(Walk):
        def __init__(self, gain=2.0):
            super().__init__(gain=gain)
            self.gusts = np.random.default_rng().normal(size=9, scale=gain)

        def step(self, action):
            return super().step(action)[0], np.random.default_rng().normal(), False, False, {}

    identity = stored(limited(Noisy()))
    assert not refusal(identity, used(limited(Noisy()))) and "doubled" in refusal(identity, limited(Noisy(gain=1.0)))


@pytest.mark.parametrize("option", ["density", "viscosity", "cone", "disableflags"])
def test_a_mujoco_option_is_named(option):
    def robot(env):
        return steepest.MujocoTask(env.unwrapped.model, reward=lambda sim, action: sim.qvel[:, 0], horizon=5)

    plain, edited = gymnasium.make("Hopper-v5"), gymnasium.make("Hopper-v5")
    setattr(edited.unwrapped.model.opt, option, 1)
    assert f"opt.{option}" in refusal(stored(plain), edited) and f"opt.{option}" in refusal(
        stored(robot(plain)), robot(edited)
    )
    assert not refusal(stored(robot(plain)), robot(plain))


def test_a_compiled_plant_is_known_by_its_limits_and_by_every_number_in_its_trace(monkeypatch):
    def step(state, action, key):
        return state + action[0], (state > 1e6) * float(os.environ["BONUS"]), False

    def plant(limit=1):
        return steepest.Plant(lambda key: 0.0, step, gymnasium.spaces.Box(-limit, limit, (1,)), horizon=5)

    monkeypatch.setenv("BONUS", "5")
    identity = stored(plant())
    assert not refusal(identity, plant()) and "action bounds" in refusal(identity, plant(100))
    monkeypatch.setenv("BONUS", "6")
    assert "numbers in its step" in refusal(identity, plant())


@dataclasses.dataclass(frozen=True)
class Spring:
    stiffness: float


def closure(gain=1.0, mass=2.0, stiffness=3.0, matrix=1.0):
    calls, log, tally = 0, [], {"steps": np.zeros(1)}
    constants, spring, weights = {"mass": mass}, Spring(stiffness), np.full(2, matrix)

    def force(x):
        return spring.stiffness * x

    def law(params, x, memory):
        nonlocal calls
        calls += 1
        log.append(x)
        tally["steps"][0] += 1
        return gain * force(x[:1]) / constants["mass"] * weights[0], memory

    return law


def test_a_controller_is_known_by_its_constants_and_not_its_counters():
    def start(law):
        return as_policy(steepest.Controller(law, {"k": 1.0}), resolve("Pendulum-v1"))

    identity, veteran = json.loads(json.dumps(start_identity(start(closure())))), closure()
    veteran(None, np.ones(3), None)
    check_same_start(identity, start(veteran))
    check_same_start("0123456789abcdef", start(veteran))  # As format 2 stored it.
    for name, word in {"gain": "gain", "mass": "mass", "stiffness": "stiffness", "matrix": "weights"}.items():
        with pytest.raises(SteepestError, match=f"Controller.*{word}"):
            check_same_start(identity, start(closure(**{name: 9.0})))


def test_a_networks_hash_is_that_of_format_2():
    policy = steepest.load(Path(__file__).parent / "fixtures" / "format-2" / "mlp.safetensors")
    check_same_start("28dabeddaa5b14ba", policy)
    with pytest.raises(SteepestError, match="weights"):
        check_same_start("0123456789abcdef", policy)


def test_code_without_source_is_known_by_its_instructions():
    one, same, other = (Survey({"law": eval(f"lambda x: x {sign} 1")}).facts for sign in "++-")
    assert not differences(one, same) and differences(one, other)


def test_another_process_finds_the_same_facts_without_jax(tmp_path):
    (tmp_path / "task").write_bytes(copying.dumps((Walk, closure())))
    code = """import json, pickle, sys; from steepest.tasks import facts, resolve
kind, law = pickle.load(open(0, 'rb')); found = resolve.resolve(kind, {'max_episode_steps': 80}).identity()['facts']
print(json.dumps(['jax' in sys.modules, found | facts.Survey({'law': law}).facts]))"""
    with (tmp_path / "task").open("rb") as file:
        finished = python("-c", code, stdin=file, cwd=Path(__file__).parent)
    here = stored(Walk, max_episode_steps=80)["facts"] | Survey({"law": closure()}).facts
    assert json.loads(finished.stdout) == [False, here], finished.stderr


def test_a_run_of_format_2_is_checked_against_its_id(tmp_path):
    out = shutil.copytree(Path(__file__).parent / "fixtures" / "format-2" / "search", tmp_path / "run")
    identity = json.loads((out / "run.json").read_text())["recipe"]["task"]
    name, args = identity["name"], identity["args"]
    assert not refusal(identity, gymnasium.make(name, **args))
    assert "time limit" in refusal(identity, gymnasium.make(name, **args | {"max_episode_steps": 3}))
    unnamed = identity | {"name": None, "label": "Walk"}
    assert not refusal(unnamed, limited(Walk())) and "name" in refusal(unnamed, gymnasium.make("CartPole-v1"))


def test_a_run_of_format_2_may_be_told_the_time_base_that_it_assumed(tmp_path):
    (file := tmp_path / "s.toml").write_text("A = [[0.9]]\nB = [[1]]\nQ = 1\nR = 1\ndt = 0.1")
    identity = stored(file, continuous=False) | {"args": {}}
    del identity["facts"]
    assert not refusal(identity, file, continuous=False) and "arguments" in refusal(identity, file, continuous=True)
