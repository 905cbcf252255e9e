"""One short job for each library. `.ci/floors` runs these with the lowest versions that are allowed."""

import json
import sys

import numpy as np
import pytest

import steepest
from steepest import cli


@pytest.fixture
def command(in_empty_folder, monkeypatch, capfd):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["steepest", *line.split()])
        with pytest.raises(SystemExit) as exited:
            cli.main()
        printed = capfd.readouterr()
        assert not exited.value.code, printed.err
        return printed.out

    return run


def test_a_learner_trains_resumes_and_is_evaluated_and_exported(command, in_empty_folder):
    assert "train" in command("--help") and "--steps" in command("train --help")
    command("train CartPole-v1 --method ppo --steps 5000 --out run")
    assert json.loads(command("resume run --steps 10000 --json"))["steps"] > 5000
    scores = json.loads(command("eval run --episodes 2 --plot p.svg --video v.mp4 --json"))
    assert scores["return"] > 8
    command("export run policy.onnx")
    assert all((in_empty_folder / name).stat().st_size for name in ("run/report.html", "p.svg", "v.mp4", "policy.onnx"))
    assert steepest.load("run")(np.zeros(4)) in (0, 1)


def test_a_search_runs_in_workers_and_on_mujoco():
    assert steepest.train("FrozenLake-v1", "cma", steps=20_000, workers=2).path == "processes"
    assert steepest.train("Hopper-v5", "ars", steps=40_000).path == "mujoco"


def test_a_scalar_riccati_equation_is_solved():
    system = steepest.LinearSystem(A=1.0, B=1.0, Q=1.0, R=1.0)
    assert system.lqr()(np.ones(1)) == pytest.approx((1 - 5**0.5) / 2, rel=1e-3)
