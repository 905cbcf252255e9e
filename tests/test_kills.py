"""Ctrl-C and kill -9 at random moments, in real processes. STEEPEST_KILLS sets how many."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from probes import Point, assert_same_run, limited, same_weights

import steepest

KILLS = int(os.environ.get("STEEPEST_KILLS", "4"))
METHODS = {
    "search": (steepest.CMA(episodes=1), 4000),
    "learner": (steepest.TRPO(batch=64, slots=4, critic_width=8, critic_epochs=1), 2560),
}

# It saves at every iteration, and reports each write while its file is still incomplete.
VICTIM = """
import os, signal, sys, steepest, steepest.training.loop as loop
from probes import Point, limited
signal.signal(signal.SIGINT, signal.default_int_handler)
loop._CHECKPOINT_SECONDS, loop._CHECKPOINT_SHARE = 0, float("inf")

def fsync(descriptor):
    if os.path.exists(sys.argv[1]):
        print(flush=True)
        sys.stdin.readline()

os.fsync = fsync
steepest.train(limited(Point), steepest.{method!r}, "linear", {steps}, workers=2, out=sys.argv[1])
"""


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(("kind", "kills"), [("search", KILLS), ("learner", max(KILLS // 12, 1))])
def test_a_killed_run_resumes_to_the_unbroken_result_and_leaves_no_worker(kind, kills, tmp_path):
    method, steps = METHODS[kind]
    unbroken, rng = steepest.train(limited(Point), method, "linear", steps, workers=1), np.random.default_rng(0)
    for attempt in range(kills):
        out = tmp_path / str(attempt)
        command = [sys.executable, "-c", VICTIM.format(method=method, steps=steps), out]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with psutil.Popen(command, cwd=Path(__file__).parent, start_new_session=True, **pipes) as victim:
            victim.stdin.write(b"\n" * (passed := rng.integers(60)))
            assert all(victim.stdout.readline() for _ in range(passed + 1))
            workers = victim.children(recursive=True)
            if attempt % 2:  # Otherwise it dies in the middle of a write.
                victim.stdin.write(b"\n" * 6)
                time.sleep(rng.uniform(0, 0.02))
            if attempt % 6 == 3:
                os.killpg(victim.pid, signal.SIGINT)  # A terminal sends it to the workers as well.
                victim.communicate(timeout=120)
                assert victim.returncode == 0
            else:
                victim.kill()
        assert_same_run(steepest.resume(out, limited(Point), workers=1), unbroken)
        assert same_weights(steepest.load(out), unbroken.policy) and not list(out.glob(".*.partial"))
        deadline = time.monotonic() + 60
        while not all(map(has_ended, workers)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert len(workers) >= 2 and all(map(has_ended, workers))
