"""Environments for which a seed does not decide an episode, copies are not independent, or no TimeLimit ends one."""

import collections
import functools
import random
import threading
import time
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from probes import Point, Probe, assert_same_run, limited, same_weights

import steepest
from steepest import SteepestError
from steepest.policy.spaces import Observations, Space
from steepest.rollouts import cluster, open_rollouts
from steepest.tasks.policies import network_for
from steepest.tasks.resolve import resolve

LEARNER = steepest.TRPO(batch=64, slots=4, critic_width=8, critic_epochs=1)


def rest(_):
    return [0.0]


def search(task, steps=600, workers=1, **options):
    return steepest.train(task, steepest.ARS(directions=3, episodes=1), steps=steps, workers=workers, **options)


def plain_loop(env, policy, seeds):
    returns = []
    for seed in seeds:
        (observation, _), total, ended = env.reset(seed=int(seed)), 0.0, False
        while not ended:
            observation, reward, *ends, _ = env.step(np.float32(policy(observation)).clip(-1, 1))
            total, ended = total + reward, any(ends)
        returns.append(total)
    return returns


class Lottery(Probe):
    """Pays what `draw` gives at each step, and never passes its seed on."""

    def __init__(self, make, draw):
        super().__init__(2)
        self.parts, self.draw = {"noise": [types.SimpleNamespace(source=make())]}, draw

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def act(self, action):
        return float(self.draw(self, self.parts["noise"][0].source))


@pytest.mark.parametrize("as_instance", [False, True])
@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: np.random.default_rng(7), lambda env, source: source.random()),
        (np.random.RandomState, lambda env, source: source.rand()),
        (lambda: random.Random(7), lambda env, source: source.random()),
        (lambda: spaces.Box(0, 1, (), float), lambda env, source: source.sample()),
        (dict, lambda env, source: env.np_random.random()),
    ],
)
def test_an_environment_s_own_generator_follows_the_seed(make, draw, as_instance):
    task = Lottery(make, draw) if as_instance else lambda: Lottery(make, draw)
    first, again, other = (steepest.evaluate(rest, task, 100, seed).returns for seed in (0, 0, 1))
    assert np.array_equal(first, again) and len({*first, *other}) == 200
    assert first.mean() == pytest.approx(1, abs=0.15) and resolve(task).copyable


class Calendar(Probe):
    """Each episode is the next day, and pays its number."""

    def __init__(self, days=10**9):
        super().__init__(2)
        self.days, self.day = days, -1

    def begin(self, seed):
        self.day = (self.day + 1) % self.days

    def act(self, action):
        return self.day / 2


@pytest.mark.parametrize("days", [2, 3, 7, 365])
@pytest.mark.parametrize("as_instance", [False, True])
def test_scenarios_that_take_turns_are_met_as_in_a_plain_loop(days, as_instance):
    result = steepest.evaluate(rest, Calendar(days) if as_instance else lambda: Calendar(days), 40)
    assert result.returns.tolist() == [day % days for day in range(40)]


def test_a_fork_meets_the_same_scenarios():
    task = resolve(Calendar)
    steepest.evaluate(rest, task, 5)
    fork = task.fork()
    assert [steepest.evaluate(rest, each, 2).returns.tolist() for each in (task, fork)] == [[5, 6]] * 2


def test_no_scenario_serves_twice_in_a_run():
    run = search(Calendar, workers=2, validate_every=100)
    assert run.returns.min() > max(row["return"] for row in run.history)
    assert len(set(run.returns)) == len(run.returns) and "seed does not decide" in " ".join(run.notes)


def test_a_task_can_go_on_from_where_another_stood():
    first, second = resolve(Calendar), resolve(Calendar)
    steepest.evaluate(rest, first, 5)
    second.skip(first.episodes_begun)
    assert steepest.evaluate(rest, second, 2).returns.tolist() == [5, 6]


def test_the_seeds_of_a_comparison_meet_different_scenarios():
    rows = steepest.compare(Calendar, ["ars"], seeds=3, steps=400, episodes=4, workers=2).runs
    assert len({row["return"] for row in rows}) == 3


def test_a_cluster_is_refused_what_its_workers_would_replay():
    with pytest.raises(SteepestError, match="replay each other's"):
        cluster.pack(resolve(Calendar))


def test_copies_that_differ_from_birth_are_not_mixed():
    class Born(Probe):
        def __init__(self):
            super().__init__(1)
            self.size = np.random.default_rng().random()

        def act(self, action):
            return self.size

    assert len(set(steepest.evaluate(rest, Born, 40).returns)) == 1


def test_a_generator_shared_by_all_copies_is_left_to_run():
    shared = np.random.default_rng(0)
    task = resolve(lambda: Lottery(lambda: shared, lambda env, source: source.random()))
    assert not task.repeatable and len(set(steepest.evaluate(rest, task, 50).returns)) == 50


def test_a_generator_in_a_class_is_noticed_however_late_it_is_drawn_from():
    class Stormy(Probe):
        weather = np.random.default_rng(0)

        def act(self, action):
            return self.weather.random() if self.time == self.length - 1 else 0.0

    assert not resolve(lambda: Stormy(50)).repeatable and not resolve(lambda: Stormy(150)).copyable


class Static(Point):
    """Its state is one for all instances, and so is a gain that the constructor sets."""

    simulator = types.SimpleNamespace()

    def __init__(self, length=10, gain=1.0):
        super().__init__(length)
        self.simulator.gain = gain

    x = property(lambda self: self.simulator.x, lambda self, value: setattr(self.simulator, "x", value))

    def act(self, action):
        return super().act(self.simulator.gain * action)


class SharedClock(Point):
    """Only a clock is shared, and only steps move it."""

    clock = np.zeros(1)

    def begin(self, seed):
        super().begin(seed)
        self.clock[0] = 0

    def act(self, action):
        self.clock[0] += 1
        return super().act(action) * self.clock[0]


class LateClock(SharedClock):
    """The clock matters only after more steps than any trial takes."""

    def __init__(self):
        super().__init__(130)

    def act(self, action):
        self.clock[0] += 1
        return float(self.clock[0] > 120)


def delayed():
    """The shared state is where no search of attributes finds it, as in C, and shows after 40 steps."""
    pipe = collections.deque(maxlen=40)

    class Delayed(Point):
        def begin(self, seed):
            super().begin(seed)
            pipe.extend([np.zeros(1)] * 40)

        def act(self, action):
            oldest = pipe[0]
            pipe.append(action)
            return super().act(oldest)

    return functools.partial(Delayed, 60)


@pytest.mark.parametrize("kind", [Static, SharedClock, LateClock, delayed()])
@pytest.mark.parametrize("as_instance", [False, True])
def test_a_shared_simulator_is_scored_as_by_hand(kind, as_instance):
    result = steepest.evaluate(np.negative, kind() if as_instance else kind, 20)
    assert result.returns.tolist() == plain_loop(kind(), np.negative, result.seeds)


def test_each_value_of_a_sweep_sets_a_shared_simulator_up():
    swept = steepest.sweep(np.negative, Static, "gain", [0.0, 1.0], 5)
    for gain, result in zip(swept.values, swept.evaluations, strict=True):
        assert result.returns.tolist() == plain_loop(Static(gain=gain), np.negative, result.seeds)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_plant_around_a_shared_simulator_scores_as_one_with_its_own_state(workers):
    def plant(place):
        def reset(key):
            (box := place())["x"] = float(np.random.default_rng(key).uniform(-1, 1))
            return box

        def step(box, action, key):
            (box := shared if place is outside else box)["x"] += float(action[0]) / 2
            return box, -(box["x"] ** 2), False

        return steepest.Plant(reset, step, Probe.action_space, 5)

    shared = {}

    def outside():
        return shared

    one, other = (search(plant(place), 120, workers) for place in (outside, dict))
    assert_same_run(one, other)


def test_a_shared_log_costs_no_copies():
    class Logged(Point):
        log = types.SimpleNamespace(steps=0, last=0.0, envs=[])

        def act(self, action):
            self.log.steps, self.log.last = self.log.steps + 1, float(action[0])
            self.log.envs.append(self)
            return super().act(action)

    assert resolve(Logged).copyable


def test_a_contact_solver_s_drift_costs_no_copies():
    assert resolve(gymnasium.Wrapper(gymnasium.make("BipedalWalker-v3"))).copyable


def test_nothing_else_disturbs_a_shared_simulator_s_training_episode():
    def learn(**options):
        return steepest.train(limited(Static), LEARNER, "linear", steps=320, workers=2, **options).last_policy

    meddled = learn(validate_every=1, callback=lambda row: steepest.evaluate(rest, limited(Static), 1))
    assert same_weights(meddled, learn(validate_every=0))


class Timed(Point):
    """Truncates itself, or terminates, after `length` steps, give or take `spread`."""

    def __init__(self, length, terminates=False, spread=0):
        super().__init__(length)
        self.terminates, self.usual, self.spread = terminates, length, spread

    def begin(self, seed):
        super().begin(seed)
        self.length = self.usual + self.np_random.integers(self.spread + 1)

    def step(self, action):
        observation, reward, ended, _, info = super().step(action)
        return observation, reward, ended and self.terminates, ended and not self.terminates, info


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("method", ["ars", LEARNER])
def test_an_environment_s_own_limit_gives_the_run_that_naming_it_does(method, terminates):
    own, named = (
        steepest.train(
            Timed, method, "linear", 1500, workers=1, env_args={"length": 10, "terminates": terminates} | more
        )
        for more in ({}, {"max_episode_steps": 10})
    )
    assert_same_run(own, named)


@pytest.fixture
def low_cap(monkeypatch):
    monkeypatch.setattr("steepest.tasks.gym.task.EPISODE_CAP", 50)


@pytest.mark.parametrize(("terminates", "spread"), [(False, 0), (True, 0), (False, 200), (True, 200)])
def test_episodes_longer_than_the_cap_are_played_whole(low_cap, terminates, spread):
    result = steepest.evaluate(rest, Timed(120, terminates, spread), 6)
    assert result.returns.tolist() == plain_loop(Timed(120, terminates, spread), rest, result.seeds)


def test_a_year_of_half_hours_is_played_whole():
    assert steepest.evaluate(rest, Probe(17_520), 1).returns.tolist() == [17_520]


class Tightrope(Probe):
    """Any move ends it at step 5, which looks like a limit. Keeping still lasts until `length`."""

    def step(self, action):
        observation, reward, ended, _, info = super().step(action)
        return observation, reward, bool(action[0]) and self.time == 5, ended, info


@pytest.mark.parametrize(("length", "played", "notes"), [(30, 30, 0), (200, 200, 0), (np.inf, 50, 1)])
def test_a_policy_may_outlast_the_trials(low_cap, length, played, notes):
    result = steepest.evaluate(rest, Tightrope(length), 3)
    assert result.returns.tolist() == [played] * 3 and len(result.task.notes(result)) == notes


def test_the_trials_are_short_and_made_once():
    task = resolve(limited(Point, 1000))
    assert task.repeatable and task.copyable and 0 < task.overhead_steps <= 330
    assert search(task, 6000).evaluation_steps - search(task, 6000).evaluation_steps <= 330 and not task.overhead_steps
    twinned = resolve("CartPole-v1")
    assert twinned.copyable and not twinned.overhead_steps


def test_an_action_that_the_environment_refuses_does_not_stop_the_trials():
    class Strict(Point):
        def act(self, action):
            assert action[0] == 0
            return super().act(action)

    assert len(steepest.evaluate(rest, Strict, 3).returns) == 3


def test_observations_keep_the_precision_that_they_come_in():
    class Offset(Probe):
        observation_space = spaces.Box(0, 2e6, (1,))

        def observe(self):
            return np.array([1e6 + 0.01])

        def act(self, action):
            return float(action[0])

    assert steepest.evaluate(lambda seen: seen - 1e6, Offset, 1).mean == pytest.approx(0.03)


class Noisy(Point):
    """Draws from both global generators, and lets other threads run meanwhile."""

    helper = types.SimpleNamespace(gauss=lambda: __import__("random").gauss(0, 1))

    def begin(self, seed):
        self.x = np.random.randn()

    def act(self, action):
        time.sleep(0)
        self.x += float(action[0]) + 0.1 * np.random.randn() + 0.1 * self.helper.gauss()
        return -(self.x**2)


def host_draws(numpy=np.random, python=random):
    return numpy.randn(), python.gauss(0, 1)


@pytest.mark.parametrize("threads", [0, 2])
def test_threads_and_the_host_leave_each_other_s_draws_alone(threads):
    alone, runs, drawn = search(limited(Noisy), 200), [], []
    np.random.seed(5)
    random.seed(5)
    done, original = threading.Event(), np.random.randn

    def draw():
        while not done.wait(1e-4):
            drawn.append(host_draws())

    def train():
        runs.append(search(limited(Noisy), 200))

    host, trainers = threading.Thread(target=draw), [threading.Thread(target=train) for _ in range(threads)]
    for thread in (host, *trainers):
        thread.start()
    train()
    for thread in trainers:
        thread.join()
    done.set()
    host.join()
    assert len(runs) == threads + 1 and np.random.randn is original
    for run in runs:
        assert_same_run(run, alone)
    private = np.random.RandomState(5), random.Random(5)
    assert drawn == [host_draws(*private) for _ in drawn]


@pytest.mark.parametrize("use", [search, lambda task: steepest.evaluate(rest, task, 2)])
def test_the_host_keeps_its_second_gaussian(use):
    np.random.seed(5)
    random.seed(5)
    first, _, second = host_draws(), use(limited(Noisy)), host_draws()
    private = np.random.RandomState(5), random.Random(5)
    assert [first, second] == [host_draws(*private), host_draws(*private)]


def test_a_function_imported_by_name_is_refused_in_a_thread():
    uniform, errors = np.random.uniform, []

    def train():
        with pytest.raises(SteepestError, match="main thread") as caught:
            search(lambda: Lottery(dict, lambda *_: uniform()))
        errors.append(caught)

    (thread := threading.Thread(target=train)).start()
    thread.join()
    assert errors


class Reporter(Probe):
    def begin(self, seed):
        self.length = 2 + seed % 3

    def step(self, action):
        *result, _ = super().step(action)
        info = {"heat": np.float32(-self.time), "arm": {"ok": True}, "text": "no", "picture": np.zeros(4)}
        return *result, info | ({"late": np.array([7])} if self.time == 4 else {})


@pytest.mark.parametrize("workers", [1, 2])
def test_steps_carry_the_numbers_of_info(workers):
    task = resolve(Reporter)
    actor = network_for(steepest.Linear(), task)
    arguments = actor, actor.initial(np.random.default_rng(0)), np.arange(20, dtype=np.uint64), 0
    with open_rollouts(task, actor, workers, 1) as rollouts:
        played = rollouts.play(*arguments, info=True, record=True)
        assert rollouts.play(*arguments).info is None
    lengths = 2 + np.arange(20) % 3
    assert set(played.info) == {"heat", "arm.ok", "late"}
    np.testing.assert_equal([*played.info["heat"]], [-lengths, np.full(20, -1), -lengths])
    np.testing.assert_equal(played.info["late"].last, np.where(lengths == 4, 7, np.nan))
    np.testing.assert_equal(played.step_info["heat"][:, 1], [-1, -2, -3, np.nan])


def test_a_trajectory_has_them_too():
    trajectory = steepest.evaluate(rest, Reporter, 3).trajectories[2]
    assert trajectory.info["heat"].tolist() == [-1.0 - step for step in range(len(trajectory.rewards))]


@pytest.mark.parametrize(
    ("space", "value", "named"),
    [
        (spaces.Discrete(3), 3, "3"),
        (spaces.Discrete(3, start=1), 0, "0"),
        (spaces.Discrete(3), 1.5, "1.5"),
        (spaces.MultiDiscrete([2, 5]), [4, 1], "4"),
        (spaces.Dict(a=spaces.Tuple([spaces.MultiBinary(2)])), {"a": ([0, -1],)}, "-1"),
    ],
)
def test_a_value_outside_a_discrete_space_is_named(space, value, named):
    message = f"does not fit the space .*(Discrete|Binary).*: {named} is not"
    with pytest.raises(SteepestError, match=message):
        Observations(Space.describe(space, "observation")).flatten(np, value)
    with pytest.raises(SteepestError, match=message):
        search(type("Wrong", (Probe,), {"observation_space": space, "observe": lambda self: value}))


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: TimeLimit(env, 5)])
@pytest.mark.parametrize(
    ("methods", "lines"),
    [
        ({"reset": lambda self: np.zeros(1)}, r"def reset\(self, \*, seed=None"),
        ({"step": lambda self, action: (np.zeros(1), 0.0, True, {})}, "done, False, info"),
    ],
)
def test_a_half_ported_environment_is_given_the_lines_to_write(methods, lines, wrap):
    with pytest.raises(SteepestError, match=lines):
        search(wrap(type("Old", (Probe,), methods)()))


@pytest.mark.parametrize("method", ["__init__", "begin", "act"])
def test_a_call_of_sys_exit_is_an_error(method):
    def leave(*_):
        raise SystemExit(0)

    with pytest.raises(SteepestError, match="exit code 0"):
        search(type("Leaver", (Probe,), {method: leave}))


def test_a_mujoco_callback_is_honoured():
    import mujoco

    def drag(model, data):
        data.qfrc_passive[:] -= 50 * data.qvel

    policy = steepest.train("Hopper-v5", "ars", steps=500, workers=1, env_args={"max_episode_steps": 5}).policy
    env = gymnasium.make("Hopper-v5", max_episode_steps=5)
    mujoco.set_mjcb_passive(drag)
    try:
        result = steepest.evaluate(policy, env, 2, workers=2)
        assert result.returns.tolist() == pytest.approx(plain_loop(env, policy, result.seeds))
    finally:
        mujoco.set_mjcb_passive(None)
