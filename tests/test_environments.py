"""Training on the user's own environments, awkward ones included."""

import functools
import os
import random
import sys
import threading

import gymnasium
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from gymnasium import spaces, wrappers
from probes import Point, Probe, assert_same_run, limited, python, same_weights

import steepest
from steepest import SteepestError
from steepest.core.objective import fitness
from steepest.policy import distributions
from steepest.policy.actors.controller import ControllerActor
from steepest.rollouts import open_rollouts
from steepest.rollouts.processes import ProcessRollouts
from steepest.tasks.policies import network_for
from steepest.tasks.resolve import resolve

LEARNER = steepest.TRPO(batch=64, slots=4, critic_width=8, critic_epochs=1)


def search(task, steps=3000, workers=1, **options):
    return steepest.train(task, steepest.ARS(directions=3, episodes=1), steps=steps, workers=workers, **options)


def learn(task, workers=1, **options):
    """Every task here has the same sizes, so that they share one compilation."""
    return steepest.train(task, LEARNER, "linear", steps=320, workers=workers, **options)


def opened(task, workers=1):
    task = resolve(task)
    actor = network_for(steepest.Linear(), task)
    return open_rollouts(task, actor, workers, 1), actor, actor.initial(np.random.default_rng(0))


def collect(rollouts, actor, weights, steps=12, ages=(0, 0, 0)):
    rollouts.start(actor, np.arange(3, dtype=np.uint64), np.array(ages))
    noise = distributions.unit_noise(np.random.default_rng(0), actor.actions, steps, 3)
    return rollouts.collect(actor, weights, noise, np.full((steps, 3), 100, np.uint64))


class Scribbler(Point):
    action_space = spaces.Box(-0.1, 0.1, (1,), np.float32)

    def act(self, action):
        assert self.action_space.contains(action)
        reward = super().act(action)
        action[:] = 99
        return reward


def test_the_environment_sees_legal_actions_and_cannot_overwrite_the_sample():
    rollouts, actor, weights = opened(Scribbler)
    batch, _ = collect(rollouts, actor, weights._replace(spread=np.float32([4])))
    np.testing.assert_array_equal(
        batch.action, 4 * distributions.unit_noise(np.random.default_rng(0), actor.actions, 12, 3)
    )
    assert rollouts.restore(actor, rollouts.snapshot())


@pytest.mark.parametrize("train", [search, learn])
def test_a_reward_in_an_array_gives_the_same_run(train):
    boxed = wrappers.TransformReward(limited(Point)(), lambda reward: np.array([reward]))
    assert_same_run(train(boxed), train(limited(Point)))


@pytest.mark.parametrize("train", [search, learn])
def test_episodes_have_their_true_length_and_raw_return(train):
    run = train(lambda: wrappers.TimeLimit(Probe(3), 10))
    assert {row["return"] for row in run.history} == {3.0} and set(run.returns) == {3.0}


def test_an_endless_episode_is_cut_at_a_stated_cap(monkeypatch):
    monkeypatch.setattr("steepest.tasks.gym.task.EPISODE_CAP", 50)
    run = search(lambda: Probe(np.inf), steps=600)
    assert run.score == 50 and run.steps <= 600 and "cut at 50 steps" in run.notes[0]


@pytest.mark.parametrize("task", ["MountainCar-v0", lambda: gymnasium.Wrapper(gymnasium.make("MountainCar-v0"))])
def test_a_horizon_above_the_registered_limit_is_honoured(task):
    assert steepest.evaluate(lambda _: 1, task, 2, env_args={"max_episode_steps": 250}).returns.tolist() == [-250] * 2


@pytest.mark.parametrize("train", [search, learn])
def test_validation_never_changes_training(train):
    often, never = (train(limited(Point), validate_every=every) for every in (1, 0))
    assert often.evaluation_steps > never.evaluation_steps
    assert same_weights(often.last_policy, never.last_policy)


class ShortOrLong(Probe):
    def begin(self, seed):
        self.length = 100 if seed % 2 else 1


@pytest.mark.parametrize("workers", [1, 2])
def test_short_episodes_are_not_favoured(workers):
    rollouts, actor, weights = opened(ShortOrLong, workers)
    with rollouts:
        assert rollouts.play(actor, weights, np.arange(8, dtype=np.uint64), 0).returns.mean() == 50.5


class Careless(Point):
    """Draws from both global generators, in its constructor too."""

    def __init__(self, length):
        super().__init__(length)
        self.drift = 0.1 * np.random.rand() + 0.1 * random.random()

    def begin(self, seed):
        self.x = np.random.randn() + random.random()

    def act(self, action):
        self.x += float(action[0]) + self.drift + 0.1 * np.random.randn() + 0.1 * random.random()
        return -(self.x**2)


@pytest.mark.parametrize("train", [search, learn])
def test_a_run_repeats_for_any_workers_whatever_the_environment_draws_from(train):
    np.random.seed(1)
    random.seed(1)
    alone, shared, other = (train(limited(Careless), workers=w, seed=s) for w, s in ((1, 0), (2, 0), (1, 1)))
    assert (alone.path, shared.path) == ("in-process", "processes")
    assert_same_run(alone, shared)
    assert not set(alone.returns) & set(other.returns)
    assert (np.random.rand(), random.random()) == (np.random.RandomState(1).rand(), random.Random(1).random())


def test_a_mujoco_run_repeats_for_any_threads():
    short = {"max_episode_steps": 20}
    assert_same_run(*(search("Hopper-v5", 600, workers, env_args=short) for workers in (1, 3)))


class PickyError(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class Breaks(Probe):
    def __init__(self, how, parent):
        super().__init__(10)
        self.how, self.parent = how, parent

    def act(self, action):
        if self.time == 7 and os.getpid() != self.parent:
            self.how()
        return 0.0


def raise_picky():
    raise PickyError("gear", "belt")


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (lambda: 1 / 0, "division by zero"),
        (raise_picky, "gear and belt"),
        (functools.partial(sys.exit, 5), "exit code 5"),
        (functools.partial(os._exit, 7), "exit code.*7"),
    ],
)
def test_a_failure_in_a_worker_is_reported_and_leaves_no_worker(how, message):
    before = set(psutil.Process().children())
    task = resolve(functools.partial(Breaks, how, os.getpid()))
    actor = network_for(steepest.Linear(), task)
    with pytest.raises(Exception, match=message) as caught, ProcessRollouts(task, workers=1) as rollouts:
        collect(rollouts, actor, actor.initial(np.random.default_rng(0)))
    assert "exit" in message or "self.how()" in str(caught.value.__cause__)
    assert not [child for child in set(psutil.Process().children()) - before if "popen_loky" in str(child.cmdline())]


SCRIPT = """
import gymnasium, numpy as np, steepest

calls = 0

class Line(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}
    def step(self, action):
        global calls
        calls += 1
        return np.ones(1, np.float32), float(action[0]), False, False, {}

gymnasium.register("Line-v0", Line, max_episode_steps=2)
tasks = (("Line-v0", 2), (gymnasium.make("Line-v0"), 2), (gymnasium.make("Line-v0"), 1))
runs = []
for task, workers in tasks:
    calls = 0
    runs.append(steepest.train(task, "cma", steps=1000, workers=workers))
print(*(run.score for run in runs), runs[0].path, runs[1].path, calls == runs[2].steps + runs[2].evaluation_steps)
"""


def test_a_script_needs_no_main_guard_and_keeps_its_classes(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    finished = python("script.py", cwd=tmp_path)
    assert finished.stdout.split() == ["2.0"] * 3 + ["processes"] * 2 + ["True"], finished.stderr


class Poisoned(Probe):
    """The episode with seed 1 goes wrong at step `when`."""

    def __init__(self, field, when, value):
        super().__init__(5)
        self.field, self.when, self.value = field, when, value

    def begin(self, seed):
        self.seed = seed

    def spoil(self, field, number):
        return self.value if (self.seed, self.time, field) == (1, self.when, self.field) else number

    def observe(self):
        return np.array([self.spoil("observation", self.time)], float)

    def act(self, action):
        assert np.isfinite(action).all()
        return self.spoil("reward", -1.0)


@pytest.mark.parametrize(
    ("field", "when", "value"),
    [("reward", 2, np.nan), ("reward", 2, np.inf), ("observation", 3, -np.inf), ("observation", 0, np.inf)],
)
def test_a_number_that_is_not_finite_is_named_and_fails_its_episode(field, when, value):
    rollouts, actor, weights = opened(wrappers.TimeLimit(Poisoned(field, when, value), 10))
    played = rollouts.play(actor, weights, np.arange(3, dtype=np.uint64), 0, record=True, measure=True)
    batch, faults = collect(rollouts, actor, weights, ages=(0, 4, 0))
    assert faults == list(played.faults) and faults[0].startswith(f"episode with seed 1, step {when}: {field}")
    assert played.failed.tolist() == [False, True, False] and fitness(played).argmin() == 1
    assert played.inputs.count.tolist() == [5, 0, 5]
    assert batch.failed.sum() == 1 and (~batch.valid).sum() == (when == 0)
    assert all(np.isfinite(array).all() for array in (*batch, *played.trajectories, *played.inputs, played.returns))


def test_a_compiled_task_names_and_fails_such_episodes_too():
    """The first key decides whether the start, the third step or nothing goes wrong."""

    def reset(key):
        return {"kind": 1.0 * (key[0] % 3), "time": jnp.where(key[0] % 3 == 0, jnp.nan, 0.0)}

    def step(state, action, key):
        time = state["time"] + 1
        return state | {"time": time}, jnp.where((state["kind"] == 1) & (time == 3), jnp.inf, -1.0), False

    rollouts, actor, weights = opened(steepest.Plant(reset, step, Probe.action_space, 5))
    played = rollouts.play(actor, weights, np.arange(20, dtype=np.uint64), 0, record=True, measure=True)
    causes = {fault.partition(", ")[2].partition("[")[0] for fault in played.faults}
    assert causes == {"step 0: observation", "step 3: reward is not finite"}
    assert fitness(played)[played.failed].max() < fitness(played)[~played.failed].min() == -5
    assert all(np.isfinite(array).all() for array in (*played.trajectories, *played.inputs, played.returns))


def test_an_action_that_is_not_finite_never_reaches_the_environment():
    task = resolve(lambda: Poisoned("nothing", 0, 0))
    law = steepest.Controller(lambda params, seen, memory: (np.nan if seen[0] == 2 else 0.0, memory), {"k": 1.0})
    actor = ControllerActor(law, task.observations, task.actions)
    played = open_rollouts(task, actor, 1, 1).play(actor, actor.initial(), np.zeros(1, np.uint64), 0)
    assert played.faults == ("episode with seed 0, step 3: the policy's action is not finite",)


def test_a_diverging_mujoco_model_is_named_and_leaves_no_log(in_empty_folder):
    env = gymnasium.make("Hopper-v5", max_episode_steps=5)
    env.unwrapped.model.opt.gravity[2] = -1e14
    run = search(env, steps=60)
    assert run.failure_rate == 1 and "MuJoCo diverged" in run.notes[0] and np.isfinite(run.score)
    assert not list(in_empty_folder.iterdir())


@pytest.mark.parametrize("wrapper", [wrappers.NormalizeObservation, wrappers.NormalizeReward])
def test_normalising_wrappers_are_refused(wrapper):
    with pytest.raises(SteepestError, match=f"{wrapper.__name__}.*built-in normaliser"):
        search(gymnasium.Wrapper(wrapper(Point())))


@pytest.mark.parametrize("workers", [1, 2])
def test_every_copy_has_the_changes_made_to_an_instance(workers):
    """Gymnasium's own pickling of a MuJoCo environment would lose them."""
    env = gymnasium.Wrapper(gymnasium.make("Hopper-v5", max_episode_steps=2))
    env.unwrapped._healthy_reward = 100.0
    returns = steepest.evaluate(lambda _: np.zeros(3), env, 4, workers=workers).returns
    np.testing.assert_allclose(returns, 200, atol=1)


@pytest.mark.parametrize("train", [search, learn])
def test_an_environment_that_cannot_be_copied_is_trained_on_as_it_is(train):
    env = limited(Point)()
    env.unwrapped.lock, env.unwrapped.close = threading.Lock(), pytest.fail
    often, never = (train(env, workers=2, validate_every=every) for every in (64, 0))
    assert often.path == "in-process" and same_weights(often.last_policy, never.last_policy)


class Nested(Probe):
    observation_space = spaces.Dict(cue=spaces.Discrete(2, start=5), rest=spaces.Tuple([spaces.MultiBinary(1)]))
    action_space = spaces.Tuple([spaces.Discrete(2, start=5), spaces.Dict(heat=spaces.Box(10, 30, (1, 1)))])

    def begin(self, seed):
        self.cue = 5 + seed % 2

    def observe(self):
        return {"cue": self.cue, "rest": (np.zeros(1, np.int8),)}

    def act(self, action):
        assert self.action_space.contains(action)
        return (action[0] == self.cue) - abs(action[1]["heat"].item() - 25) / 10


@pytest.mark.parametrize("method", ["cma", steepest.TRPO(batch=256, critic_width=8, critic_epochs=1)])
def test_nested_spaces_are_learnt(method):
    run = steepest.train(limited(Nested, 1), method, "linear", steps=10_000, workers=1)
    for cue in (5, 6):
        choice, rest = run.policy({"cue": cue, "rest": ([0],)})
        assert choice == cue and rest["heat"].item() == pytest.approx(25, abs=1)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("reset", np.zeros(1), r"reset\(\) must return"),
        ("step", (np.zeros(1), 0.0, False, {}), r"step\(\) must return"),
        ("step", (np.zeros(1), [1, 2], False, False, {}), "one number as the reward"),
        ("step", (np.zeros(2), 0.0, False, False, {}), "observation does not fit"),
    ],
)
def test_a_broken_interface_is_named(method, result, message):
    with pytest.raises(SteepestError, match=message):
        search(type("Broken", (Probe,), {method: lambda *_, **__: result}))
