"""Ctrl-C and kill -9 at random moments, in real processes. STEEPEST_KILLS sets how many for each kind of run."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import numpy as np
import psutil
import pytest
from probes import Point, assert_same_run, limited, same_weights

import steepest

POINT = {"task": limited(Point), "policy": "linear"}
JOBS = {
    "search": POINT | {"method": steepest.CMA(episodes=1), "steps": 4000},
    "learner": POINT | {"method": steepest.TRPO(batch=64, slots=4, critic_width=8, critic_epochs=1), "steps": 2560},
    "dpg": POINT | {"method": steepest.DPG(batch=64, slots=4, memory=512, minibatch=16, replays=1), "steps": 1920},
    "auto": {"task": "Pendulum-v1", "steps": 16_000, "env_args": {"max_episode_steps": 50}},  # A race, in one process.
}

# It saves at every iteration, and reports each write while its file is still incomplete.
VICTIM = """
import os, pickle, signal, sys, steepest, steepest.training.loop as loop
signal.signal(signal.SIGINT, signal.default_int_handler)
loop._CHECKPOINT_SECONDS, loop._CHECKPOINT_SHARE = 0, float("inf")

def fsync(descriptor):
    if os.path.exists(sys.argv[1]):
        print(flush=True)
        sys.stdin.readline()

os.fsync = fsync
steepest.train(**pickle.loads(bytes.fromhex(sys.argv[2])), workers=2, out=sys.argv[1])
"""


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("kind", JOBS)
def test_a_killed_run_resumes_to_the_unbroken_result_and_leaves_no_worker(kind, tmp_path):
    job, rng = JOBS[kind], np.random.default_rng(0)
    unbroken = steepest.train(**job, workers=1)
    assert kind != "auto" or len({row["method"] for row in unbroken.history}) == 2
    writes = 2 * len(unbroken.history) - 8  # A checkpoint and a history each time, and some to spare.
    for attempt in range(int(os.environ.get("STEEPEST_KILLS", 4 if kind == "search" else 1))):
        out = tmp_path / str(attempt)
        command = [sys.executable, "-c", VICTIM, out, cloudpickle.dumps(job).hex()]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with psutil.Popen(command, cwd=Path(__file__).parent, start_new_session=True, **pipes) as victim:
            victim.stdin.write(b"\n" * (passed := rng.integers(writes)))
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
        assert_same_run(steepest.resume(out, job["task"], workers=1), unbroken)
        assert same_weights(steepest.load(out), unbroken.policy) and not list(out.glob(".*.partial"))
        deadline = time.monotonic() + 60
        while not all(map(has_ended, workers)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert (kind == "auto" or len(workers) >= 2) and all(map(has_ended, workers))
        shutil.rmtree(out)
