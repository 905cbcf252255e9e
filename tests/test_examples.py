import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import steepest

EXAMPLES = Path(__file__).parents[1] / "examples"

pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_the_tuned_pid_meets_its_specification_through_its_compiled_c():
    result, shipped = runpy.run_path(EXAMPLES / "tune_pid.py")["main"](steps=600_000)
    assert result.verdict == "better" and result.met and shipped.met and not result.baseline.met
    assert shipped.returns == pytest.approx(result.returns, rel=1e-3)
    assert result.mean > 0.5 * result.baseline.mean


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_the_robot_balances_through_its_compiled_c():
    result = runpy.run_path(EXAMPLES / "balance_robot.py")["main"](steps=40_000)
    assert result.failure_rate <= 0.02
    assert result.mean > 170


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_the_quadruped_stands_at_first_and_acts_through_its_compiled_c_as_it_was_trained():
    result = runpy.run_path(EXAMPLES / "walk_quadruped.py")["main"](steps=1024, episodes=4)
    task, policy = result.task, steepest.load("quadruped.safetensors")
    assert result.lengths.mean() > 150
    episode = result.trajectories[0]
    np.testing.assert_allclose(episode.actions, list(map(policy, episode.observations[:-1])), atol=1e-5)
    assert task.observation_names[-2:] == ("speed", "turn") and "speed" in Path("quadruped.c").read_text()
