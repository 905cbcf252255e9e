"""Loops around linear plants, their ready controllers, and the way from a log to C."""

import ctypes
import runpy
import shutil
import subprocess
from pathlib import Path

import control
import numpy as np
import pytest
from scipy import signal

import steepest
from steepest import SteepestError
from steepest.tasks.identity import start_identity

S = control.tf("s")
LAG = 2 / ((10 * S + 1) * (3 * S + 1))


@pytest.mark.parametrize(
    "given",
    [LAG, control.ss(LAG), signal.lti([2], [30, 13, 1]), signal.lti([2], [30, 13, 1]).to_zpk(), [[LAG]]],
    ids=["tf", "ss", "scipy", "zpk", "rows"],
)
def test_every_form_of_a_plant_is_sampled_exactly_with_a_fractional_delay(given):
    a, b, c, d = steepest.Loop(given, dt=0.5, delay=1.3).plants[0].matrices()
    found = signal.dstep((a, b, c, d, 0.5), n=60)[1][0][:, 0]
    exact = control.step_response(LAG, 0.1 * np.arange(300)).outputs
    assert found == pytest.approx(np.append(np.zeros(13), exact)[:300:5], abs=1e-9)


def test_a_discrete_system_keeps_its_period_and_its_feedthrough_is_read_a_sample_later():
    task = steepest.Loop(control.ss(0.5, 1, 3, 4, 0.1))
    z = np.exp(0.3j)
    assert task.dt == 0.1
    assert task.plants[0].response([z]).item() == pytest.approx(3 / (z - 0.5) + 4 / z)


def test_the_pid_is_the_law_that_its_gains_print_and_its_margins_are_python_controls():
    task = steepest.Loop(LAG, dt=0.5, delay=2)
    policy = task.design("pid")
    p, z = policy.params, control.tf([1, 0], 1, 0.5)
    law = p["kp"] + p["ki"] * 0.5 / (z - 1) + p["kd"] * (z - 1) / ((p["tf"] + 0.5) * z - p["tf"])
    sensitivity = control.feedback(1, law * control.c2d(LAG, 0.5) * z**-4)
    peak = abs(sensitivity(np.exp(1j * np.linspace(1e-3, np.pi, 3000)))).max()
    assert steepest.margins(policy, task, episodes=2).peak_sensitivity == pytest.approx(peak, rel=0.01)
    assert 1.3 < peak < 2
    assert f"Ti = {p['kp'] / p['ki']:.5g} s" in task.assess(policy)["standard_form"]


@pytest.mark.parametrize("kind", ["pi", "pid", "lqg"])
def test_a_ready_law_starts_without_a_bump_does_not_wind_up_and_loads_by_itself(kind, tmp_path):
    (designed := steepest.Loop(LAG, (0, 10), dt=1, delay=2).design(kind)).save(tmp_path / "law")
    policy = steepest.load(tmp_path / "law")
    assert start_identity(policy) == start_identity(designed)  # Or a run from it could not be resumed.
    assert policy(np.array([14.0, 14.0])) == pytest.approx(7, rel=0.01)
    plant = control.ss(control.c2d(LAG, 1) * control.tf(1, [1, 0, 0], 1))
    x, outputs = np.zeros(4), []
    for set_point in [100.0] * 300 + [10.0] * 100:  # The first is out of reach.
        outputs.append((plant.C @ x).item())
        x = plant.A @ x + plant.B @ policy(np.array([set_point, outputs[-1]]))
    assert outputs[299] == pytest.approx(20)
    assert outputs[-40:] == pytest.approx([10] * 40, abs=0.2)


def test_a_column_with_crossed_inputs_is_paired_by_relative_gain():
    rows = [[-18.9 / (21 * S + 1), 12.8 / (16.7 * S + 1)], [-19.4 / (14.4 * S + 1), 6.6 / (10.9 * S + 1)]]
    task = steepest.Loop(rows, dt=1, delay=[[3, 1], [3, 7]])
    policy = task.design("pi")
    assert policy.actor.controller.function.pairs.tolist() == [[0, 1], [1, 0]]
    assert np.sign(policy.params["kp"]).tolist() == [-1, 1]


@pytest.mark.parametrize("plant", [1 / (5 * S - 1), -0.2 / S, (1 - 4 * S) * LAG, 1 / (S**2 + 0.1 * S + 1)])
def test_the_first_pid_is_stable_on_awkward_plants(plant):
    task = steepest.Loop(plant, dt=0.2, delay=0.4)
    p, z = task.design("pid").params, control.tf([1, 0], 1, 0.2)
    law = p["kp"] + p["ki"] * 0.2 / (z - 1) + p["kd"] * (z - 1) / ((p["tf"] + 0.2) * z - p["tf"])
    assert abs(control.feedback(law * control.c2d(plant, 0.2) * z**-2).poles()).max() < 1


def test_nominal_is_lqg_with_integral_action_within_the_default_margin(tmp_path):
    task = steepest.Loop(LAG, (-5, 5), dt=1, delay=3)
    run = steepest.train(task, "nominal", require=["overshoot <= 0.05", "steady_error <= 0.01"], out=tmp_path / "r")
    assert run.met and all(row["met"] for row in run.requirements)
    assert steepest.resume(tmp_path / "r", task).score == run.score


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (LAG, {"limits": (5, 1)}, "low below high"),
        (LAG, {"delay": -1}, "delay is a time"),
        (LAG, {"delay": 100, "dt": 0.01}, "longer dt"),
        (1 / S, {"limits": (0, 1), "dt": 1}, "must surround"),
        (S + 1, {"dt": 1}, "proper"),
        (control.c2d(LAG, 1), {"dt": 2}, "do not agree"),
        (np.eye(2), {}, "python-control or SciPy"),
    ],
)
def test_a_bad_loop_is_named(model, options, message):
    with pytest.raises(SteepestError, match=message):
        steepest.Loop(model, **options)


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.usefixtures("in_empty_folder")
def test_three_commands_take_a_log_to_c_that_controls_the_true_oven():
    runpy.run_path(Path(__file__).parents[1] / "examples" / "oven.py")["main"]()
    subprocess.run(["gcc", "-std=c99", "-Wall", "-Werror", "-shared", "-fPIC", "pid.c", "-o", "pid.so"], check=True)
    library, state = ctypes.CDLL(str(Path("pid.so").resolve())), ctypes.create_string_buffer(64)
    assert library.policy_self_test() == 0
    library.policy_reset(state)
    plant = control.ss(control.c2d(1.5 / (180 * S**2 + 36 * S + 1), 1) * control.tf(1, [1, 0, 0, 0, 0], 1))
    x, heater, temperatures = np.zeros(6), (ctypes.c_float * 1)(), []
    for _ in range(150):
        temperatures.append(65 + (plant.C @ x).item())
        library.policy_act((ctypes.c_float * 2)(85, temperatures[-1]), heater, state)
        x = plant.A @ x + plant.B[:, 0] * (heater[0] - 30)
    assert max(temperatures) < 85 + 0.055 * 20
    assert temperatures[70:] == pytest.approx([85] * 80, abs=0.4)
