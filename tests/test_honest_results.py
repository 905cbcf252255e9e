"""A run's words and numbers claim no more than was measured."""

import errno
import functools
import json
import os
import signal
import sys

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probes import Point, Probe, assert_same_run, limited, python

import steepest
from steepest import SteepestError
from steepest.cli import options
from steepest.policy import normaliser

SEARCH = steepest.ARS(directions=2, episodes=1)


def command(*arguments, **options):
    return python("-m", "steepest", *arguments, **options)


@pytest.mark.parametrize(("states", "inputs", "radius"), [(20, 3, 1.2), (6, 1, 1.5)])
def test_an_unstable_linear_system_gets_a_gain_near_the_best(states, inputs, radius):
    rng = np.random.default_rng(1)
    a = rng.normal(size=(states, states))
    system = steepest.LinearSystem(
        radius * a / abs(np.linalg.eigvals(a)).max(), rng.normal(size=(states, inputs)), 1, 1
    )
    facts = steepest.train(system, steps=4000).facts
    assert facts["stable"] and facts["excess_episode_cost"] < 0.02


def test_a_run_that_learnt_nothing_says_so_and_has_not_converged():
    run = steepest.train(limited(Probe), SEARCH, workers=1)
    assert (run.stopped, run.learnt) == ("stalled", False) and "learnt nothing" in run.notes[0]
    run = steepest.train(limited(Point), SEARCH, workers=1)
    assert (run.stopped, run.learnt, run.notes) == ("converged", True, [])


def test_a_start_that_cannot_be_improved_is_not_said_to_be():
    run = steepest.train(limited(Point), SEARCH, [[1.0]], 2000, workers=1)
    assert not run.learnt and "started from" in run.notes[0]


class Offset(Point):
    """The point, in units of 0.01, about an offset."""

    offset = 0.0

    def observe(self):
        return np.array([self.offset + 0.01 * self.x])


@pytest.mark.parametrize(
    "method",
    [
        steepest.CMA(episodes=2),
        steepest.TRPO(batch=200, critic_width=8),
        steepest.DPG(batch=200, slots=10, step_size=0.02, critic_width=8),
    ],
)
def test_an_inputs_offset_changes_no_return(method):
    kinds = [type("Shifted", (Offset,), {"offset": offset}) for offset in (0.0, 101325.0, -1e10)]
    zero, *others = (steepest.train(limited(kind), method, "linear", 4000, workers=1).score for kind in kinds)
    assert zero > -0.4 and others == pytest.approx([zero] * 2, abs=0.15)  # Ignoring the input gives -3.3.


def test_a_modest_offset_does_not_spoil_a_searchs_first_step():
    kinds = [type("Shifted", (Offset,), {"offset": offset}) for offset in (0.0, 60.0)]
    zero, shifted = (steepest.train(limited(kind), "es", steps=4000, workers=1).score for kind in kinds)
    assert shifted == pytest.approx(zero, abs=0.02)


def test_a_constant_input_has_no_spread_however_many_rows_there_are():
    rows = np.tile([0.1, 101325.3, 1e12 / 3], (100_001, 1))
    assert not normaliser.gain(np, normaliser.of_rows(np, rows, np.ones(len(rows)))).any()


def corridor(step_pay, prize, **options):
    def step(x, u, key):
        x = x + 0.5 * u
        return x, jnp.where(x[0] > 1, prize, step_pay(x)), x[0] > 1

    return steepest.Plant(lambda key: 0.5 * jax.random.uniform(key, (1,)), step, spaces.Box(-1, 1, (1,)), 20, **options)


@pytest.mark.parametrize(
    ("step_pay", "prize", "method"),
    [
        (lambda x: -1.0, 100.0, "cma"),
        (lambda x: -abs(1.1 - x[0]), 0.5, "es"),
        (lambda x: 0.0, 1.0, steepest.PPO(batch=64, slots=4, critic_width=4)),
    ],
)
def test_an_ending_that_pays_is_asked_about(step_pay, prize, method):
    with pytest.raises(SteepestError, match='termination="goal"'):
        steepest.train(corridor(step_pay, prize), method, "linear", 20_000)


def test_an_ending_that_only_saves_time_is_asked_about_when_nothing_is_learnt():
    run = steepest.train(corridor(lambda x: -1.0, -1.0), "cma", steps=4000)
    assert 'termination="goal"' in run.notes[-1]


def test_the_answer_is_followed_and_evaluate_asks_too():
    assert steepest.train(corridor(lambda x: -1.0, 100.0, termination="goal"), "cma", steps=5000).score >= 98
    with pytest.raises(SteepestError, match='termination="goal"'):
        steepest.evaluate(lambda x: [0.3], corridor(lambda x: -1.0, 100.0))
    for plant in (corridor(lambda x: -1.0, 100.0, termination="failure"), corridor(lambda x: -1.0, -1.0)):
        assert steepest.evaluate(lambda x: [0.3], plant).failure_rate == 1


class Trips(Point):
    def act(self, action):
        return np.nan if self.np_random.random() < 0.02 else super().act(action)


def test_a_target_that_failures_keep_from_being_confirmed_says_so():
    run = steepest.train(limited(Trips), SEARCH, steps=2000, target=-5, workers=1)
    assert run.stopped == "budget" and run.score > -5 and "failures kept it" in run.notes[-1]


def test_short_noisy_episodes_are_scored_by_the_thousand_with_an_interval():
    run = steepest.train("Blackjack-v1", "cma", steps=6000, workers=1)
    truth = steepest.evaluate(run.policy, "Blackjack-v1", 8000, workers=1)
    assert run.interval.high - run.interval.low < 0.08 and abs(run.score - truth.mean) < 0.05
    assert run.summary()["return_low"] == run.interval.low


def test_a_rare_loss_in_short_episodes_is_not_missed():
    class Insured(Probe):
        def act(self, action):
            return -200.0 * (self.np_random.random() < 0.005)

    runs = [steepest.train(lambda: Insured(1), "cma", steps=2000, seed=seed, workers=1) for seed in range(4)]
    assert all(run.interval.low < run.score < 0 for run in runs)


class Lucky(Point):
    """Worth a little less than 0 whatever is done, though most episodes pay more."""

    def act(self, action):
        return 1.0 if self.np_random.random() < 0.9 else -9.5


def test_a_confirmed_target_never_has_a_closing_score_below_it(tmp_path):
    train = functools.partial(steepest.train, limited(Lucky, 1), SEARCH, steps=60, target=0, workers=1)
    confirmed = {seed: run for seed in range(30) if (run := train(seed=seed)).stopped == "target"}
    assert confirmed and all(run.score >= 0 for run in confirmed.values())
    first = train(seed=min(confirmed), out=tmp_path)
    assert_same_run(steepest.resume(tmp_path, limited(Lucky, 1), workers=1), first)


def test_the_description_names_only_what_ran():
    announced = []
    run = steepest.train(
        "CartPole-v1", steps=5000, env_args={"max_episode_steps": 20}, on_start=lambda text, _: announced.append(text)
    )
    assert "trpo" in announced[0] and run.description == "cma (linear)"


def test_a_missed_target_exits_with_3_and_a_hopeless_run_is_not_told_to_go_on(tmp_path):
    job = ("MountainCar-v0", "--method", "ars", "--steps", 12_000, "--target", -10, "--out", tmp_path / "a b")
    job += ("--env-arg", "max_episode_steps=20")  # Too few to reach the flag.
    done = command("train", *job, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 3 and "missed" in done.stdout and "learnt nothing" in done.stdout
    assert "resume" not in done.stdout and f'eval "{tmp_path}/a b"' in done.stdout


def test_suggested_commands_suit_cmd_exe(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    words = ["eval", r"runs\a-1", r"C:\my runs\a", "limits=(0,1)"]
    assert options.command_line(words) == r'eval runs\a-1 "C:\my runs\a" "limits=(0,1)"'


def test_sigterm_is_as_ctrl_c(tmp_path):
    def stop(row):
        if row["iteration"] == 3:
            signal.raise_signal(signal.SIGTERM)

    run = steepest.train(limited(Point), SEARCH, steps=400, workers=1, out=tmp_path, callback=stop)
    assert run.stopped == "interrupted" and (tmp_path / "report.html").exists()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_an_exit_while_the_task_is_made_is_an_error(tmp_path):
    (tmp_path / "task.py").write_text("import sys\nsys.exit(0)")
    done = command("train", "task.py:make", cwd=tmp_path)
    assert done.returncode and "sys.exit" in done.stderr


@pytest.mark.parametrize(("name", "code"), [("checkpoint.safetensors", errno.ENOSPC), ("history.csv", errno.EACCES)])
def test_a_file_that_cannot_be_written_does_not_cost_the_run(name, code, tmp_path, monkeypatch):
    replace = os.replace

    def refuse(source, target):
        if os.path.basename(target) == name:
            raise OSError(code, os.strerror(code))
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse)
    run = steepest.train(gymnasium.make("FrozenLake-v1"), SEARCH, steps=2000, workers=1, out=tmp_path)
    assert np.array_equal(steepest.load(tmp_path).params, run.policy.params) and name in run.notes[0]
    assert json.loads((tmp_path / "run.json").read_text())["result"]["notes"] == run.notes


def test_a_report_that_cannot_be_written_does_not_cost_the_result(tmp_path):
    def block(row):
        (tmp_path / "report.html" / "taken").mkdir(parents=True, exist_ok=True)

    run = steepest.train(limited(Point), SEARCH, steps=400, workers=1, out=tmp_path, callback=block)
    assert "report.html" in run.notes[-1] and np.array_equal(steepest.load(tmp_path).params, run.policy.params)
