import runpy
import shutil
from pathlib import Path

import pytest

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
    result = runpy.run_path(EXAMPLES / "balance_robot.py")["main"](steps=60_000)
    assert result.failure_rate <= 0.02
    assert result.mean > 170
