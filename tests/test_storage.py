import os
import signal
import subprocess
import sys

import numpy as np

from steepest.core import storage

WRITER = """
import resource, signal, sys, pathlib, numpy as np
from steepest.core import storage
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
storage.write_arrays(pathlib.Path(sys.argv[1]), "checkpoint", {}, {"ring": np.ones(100_000)})
"""


def overfill(path, at_the_limit):
    storage.write_arrays(path, "checkpoint", {}, {"ring": np.zeros(1)})
    result = subprocess.run([sys.executable, "-B", "-c", WRITER, path, at_the_limit], capture_output=True, text=True)
    assert storage.read_arrays(path, "checkpoint")[1]["ring"].tolist() == [0]
    return result


def test_a_write_that_runs_out_of_room_leaves_only_the_old_file(tmp_path):
    result = overfill(tmp_path / "arrays", "SIG_IGN")
    assert "SteepestError: Cannot write" in result.stderr and "File too large" in result.stderr
    assert os.listdir(tmp_path) == ["arrays"]


def test_what_a_killed_writer_left_goes_with_the_next_write(tmp_path):
    assert overfill(tmp_path / "arrays", "SIG_DFL").returncode == -signal.SIGXFSZ
    assert len(os.listdir(tmp_path)) == 2
    storage.write_arrays(tmp_path / "arrays", "checkpoint", {}, {})
    assert os.listdir(tmp_path) == ["arrays"]


def test_arrays_can_be_read_by_whoever_can_read_other_files(tmp_path):
    storage.write_arrays(tmp_path / "arrays", "policy", {}, {})
    (tmp_path / "text").write_text("")
    assert (tmp_path / "arrays").stat().st_mode == (tmp_path / "text").stat().st_mode
