"""A real Dask scheduler and workers, started here on loopback, each worker in a folder of its own."""

import contextlib
import json
import subprocess
import sys
import threading
import time

import pytest
from gymnasium.wrappers import TimeLimit
from probes import Point, assert_same_run, python

import steepest
from steepest.tasks.resolve import import_named, resolve

distributed = pytest.importorskip("distributed")

# Workers cannot import this file. In a folder that holds `hang`, a step says so and never returns.
TASK_FILE = """
import os, pathlib, time
import gymnasium
import numpy as np

class Drift(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-9, 9, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1)
        return self.x, {}

    def step(self, action):
        if action[0] and os.path.exists("hang"):
            pathlib.Path("hanging").touch()
            time.sleep(600)
        self.x = self.x + 0.2 * action + 0.01 * np.random.normal()
        return self.x, -float(self.x[0] ** 2), False, False, {}

def make():
    return gymnasium.wrappers.TimeLimit(Drift(), 5)
"""

WORKER = """
import asyncio, sys
from distributed import Worker

async def serve():
    async with Worker(sys.argv[1], host="127.0.0.1", dashboard_address="127.0.0.1:0", nthreads=2) as worker:
        await worker.finished()

asyncio.run(serve())
"""


@contextlib.contextmanager
def worker(client, folder):
    before = set(client.nthreads())
    command = [sys.executable, "-c", WORKER, client.scheduler.address]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            while not set(client.nthreads()) - before:
                assert process.poll() is None
                time.sleep(0.1)
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    options = {"host": "127.0.0.1", "protocol": "tcp://", "scheduler_port": 0, "silence_logs": 50}
    quiet = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=0, **options, **quiet) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        worker(client, tmp_path_factory.mktemp("steady")),
    ):
        yield client


@pytest.fixture
def task(tmp_path):
    (tmp_path / "drift.py").write_text(TASK_FILE)
    return f"{tmp_path / 'drift.py'}:make"


@contextlib.contextmanager
def worker_killed_at_work(client, folder):
    folder.mkdir()
    (folder / "hang").touch()
    with worker(client, folder) as process:

        def kill_once_it_hangs():
            while process.poll() is None and not (folder / "hanging").exists():
                time.sleep(0.02)
            process.kill()

        threading.Thread(target=kill_once_it_hangs, daemon=True).start()
        yield
    assert (folder / "hanging").exists()


def test_a_comparison_survives_a_killed_worker_and_equals_the_local_one(client, task, tmp_path):
    def results(**options):
        runs = steepest.compare(task, ["ars", "cma"], 3, 1500, episodes=5, **options).runs
        return [{name: value for name, value in row.items() if "seconds" not in name} for row in runs]

    with worker_killed_at_work(client, tmp_path / "doomed"):
        remote = results(cluster=client.scheduler.address, out=tmp_path / "out")
    assert remote == results(workers=1) and not any(row["error"] for row in remote)
    saved = steepest.load(next(tmp_path.glob("out/seeds/*/cma/2/policy.safetensors")))
    assert steepest.evaluate(saved, task, 5).mean == remote[-1]["return"]
    assert saved.about["task"] == resolve(task).about()["task"]


def test_a_search_survives_a_killed_worker_and_equals_the_local_one(client, task, tmp_path):
    with worker_killed_at_work(client, tmp_path / "doomed"):
        remote = steepest.train(import_named(task), "cma", steps=1500, cluster=client)
    assert_same_run(remote, steepest.train(task, "cma", steps=1500, workers=1))
    assert remote.path == "cluster" and client.status == "running"


def test_the_command_trains_on_a_cluster(client, task, tmp_path):
    options = ["--method", "ars", "--steps", 1500, "--out", tmp_path / "out", "--json"]
    done = python("-m", "steepest", "train", task, *options, "--cluster", client.scheduler.address)
    assert json.loads(done.stdout)["return"] == steepest.train(task, "ars", steps=1500).score


def test_what_a_cluster_cannot_do_is_refused(client, task):
    env = TimeLimit(Point(), 10)
    env.unwrapped.handle = threading.Lock()
    with pytest.raises(steepest.SteepestError, match="cannot be copied"):
        steepest.compare(env, "ars", cluster=client)
    with pytest.raises(steepest.SteepestError, match="parameter search"):
        steepest.train(task, "ppo", cluster=client)
    with pytest.raises(steepest.SteepestError, match="scheduler's address"):
        steepest.compare(task, "ars", cluster="")
