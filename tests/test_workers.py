"""Workers when a step hangs or a signal comes, in real processes."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

# Each copy says when it is made, is closed or begins to hang. PyDLL holds the GIL throughout a call.
SCRIPT = """
import ctypes, os, signal, sys, gymnasium, numpy as np, steepest
from steepest.tasks.gym import silence

signal.signal(signal.SIGINT, signal.default_int_handler)
how, workers, parent = sys.argv[1], int(sys.argv[2]), os.getpid()
silence.SECONDS = 0.2 if workers == 1 else 30

def say(word):
    os.write(2, f"{word}\\n".encode())

class Stuck(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    def __init__(self):
        say("made")
    def close(self):
        say("closed")
    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}
    def step(self, action):
        if workers == 1 or os.getpid() != parent:
            say("hanging")
            while how == "python":
                pass
            getattr(ctypes, how)(None).sleep(600)
        return np.ones(1, np.float32), 0.0, True, False, {}

steepest.evaluate(np.zeros((1, 1)), Stuck, 4, workers=workers)
"""


def started(how, workers):
    command = [sys.executable, "-c", SCRIPT, how, str(workers)]
    process = psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    said = []
    while said.count("hanging") < workers:
        said.append(line := process.stderr.readline().strip())
        assert line or process.poll() is None, said
    return process, said


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_no_worker_survives_its_parent_though_c_code_holds_its_gil():
    process, _ = started("PyDLL", 2)
    with process:
        children = process.children(recursive=True)
        process.kill()
    deadline = time.monotonic() + 60
    while any(map(is_alive, children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(children) >= 2 and not any(map(is_alive, children))


def test_busy_workers_leave_signals_to_their_parent_and_close_their_environments():
    process, said = started("python", 2)
    with process:
        for child in process.children():
            child.terminate()
        os.killpg(process.pid, signal.SIGINT)
        said += process.stderr.read().splitlines()
    assert said.count("closed") == said.count("made") and said.count("KeyboardInterrupt") == 1


@pytest.mark.parametrize(("how", "words"), [("CDLL", "Stuck has been silent"), ("PyDLL", " in step")])
def test_a_long_silence_is_named(how, words):
    process, _ = started(how, 1)
    with process:
        try:
            assert any(words in line for line in process.stderr)
        finally:
            process.kill()
