"""The commands train, resume and list."""

import json
import shlex
import sys

import pytest
from probes import python

from steepest import cli
from steepest.analysis.comparison.entries import entries_for
from steepest.cli import train as train_command
from steepest.cli.progress import Display
from steepest.methods.registry import METHODS

QUICK = "--method ars --set directions=4 --steps 1_000 --env-arg max_episode_steps=10"
TASK_FILE = """
import ctypes, gymnasium

class Chatty(gymnasium.Wrapper):
    def __init__(self, env, fails_at):
        super().__init__(env)
        self.fails_at, self.time = fails_at, 0

    def reset(self, **options):
        print("from Python")
        ctypes.CDLL(None).printf(b"from C")
        self.time = 0
        return self.env.reset(**options)

    def step(self, action):
        self.time += 1
        assert self.time != self.fails_at, "the belt slipped"
        return self.env.step(action)

def make(name="FrozenLake-v1", fails_at=0):
    return Chatty(gymnasium.make(name), fails_at)
"""


@pytest.fixture
def steepest(in_empty_folder, monkeypatch, capfd):
    """Runs a command line in this process, and returns its exit status, stdout and stderr."""
    (in_empty_folder / "task.py").write_text(TASK_FILE)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["steepest", *shlex.split(line)])
        with pytest.raises(SystemExit) as exited:
            cli.main()
        return exited.value.code or 0, *capfd.readouterr()

    return run


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train Hoper-v5", "Did you mean 'Hopper-v5'"),
        ("train Hopper-v3", "Cannot make Hopper-v3"),
        ("train nowhere:Env-v0", "Cannot import 'nowhere'"),
        ("train missing.py:make", "no file missing.py"),
        ("train task.py", "task.py:name"),
        ("train task.py:mkae", "Did you mean 'make'"),
        ("train task.py:make --env-arg fail_at=1", "Did you mean 'fails_at'"),
        ("train Pendulum-v1 --env-arg g", "KEY=VALUE"),
        ("train Pendulum-v1 --env-arg g=9,8m", "takes a value like 10.0"),
        ("train Hopper-v5 --env-arg xml_file=./missing.xml", "does not exist"),
        ("train Pendulum-v1 --env-arg max_episode_steps=0", "whole number"),
        ("train Pendulum-v1 --method trop", "Did you mean 'trpo'"),
        ("train Pendulum-v1 --method trpo --set maxkl=1", "Did you mean 'max_kl'"),
        ("train Pendulum-v1 --method trpo --set max_kl=-1", "above 0"),
        ("train Pendulum-v1 --policy mpl", "Did you mean 'mlp'"),
        ("train Pendulum-v1 --policy mpl:32", "Did you mean 'mlp'"),
        ("train Pendulum-v1 --policy mlp:histroy=4", "mlp:128x128,history=4"),
        ("train Pendulum-v1 --policy mlp:32x0", "layer's width"),
        ("train Pendulum-v1 --policy linear:history=0", "history must be"),
        ("train Pendulum-v1 --policy linear:32", "no hidden layers"),
        ("train Pendulum-v1 --steps lots", "positive whole number"),
        ("train Pendulum-v1 --steps inf", "positive whole number"),
        ("train Pendulum-v1 --method ars --steps 10", "too small"),
        ("train Pendulum-v1 --target nan", "finite"),
        ("train Pendulum-v1 --seed -1", "seed"),
        ("train Pendulum-v1 --workers 0", "workers"),
        ("train Pendulum-v1 --out task.py", "is a file"),
        ("train Pendulum-v1 --cluster tcp://127.0.0.1:1", "parameter search"),
        ("resume nowhere", "holds no run"),
    ],
)
def test_a_mistake_gets_a_message_and_status_2(steepest, line, message, in_empty_folder):
    status, out, error = steepest(line)
    assert (status, out) == (2, "") and message in error and "Traceback" not in error
    assert [path.name for path in in_empty_folder.iterdir()] == ["task.py"]


def test_a_missing_extra_is_named_with_its_command(in_empty_folder):
    code = "import sys; sys.modules['mujoco'] = None; from steepest.cli import main; main()"
    finished = python("-c", code, "train", "Hopper-v5")
    assert finished.returncode == 2 and 'pip install ".[mujoco]"' in finished.stderr


def test_the_commands_that_a_run_suggests_work(steepest, in_empty_folder):
    status, out, error = steepest(f"train task.py:make {QUICK}")
    assert status == 0 and "Training ars" in error
    files = {path.name for path in (in_empty_folder / "runs/task-py-make-1").glob("[!.]*")}
    assert files == {"policy.safetensors", "run.json", "history.csv", "report.html", "checkpoint.safetensors"}
    suggested = out.partition("Next:\n")[2].splitlines()
    assert [steepest(line.removeprefix("  steepest "))[0] for line in suggested] == [0, 0, 0]

    for command in ("eval", "resume"):
        status, _, error = steepest(f"{command} runs/task-py-make-1")
        assert status == 2 and "--task task.py:make" in error
    status, _, error = steepest("train Pendulum-v1 --policy runs/task-py-make-1")
    assert status == 2 and "does not fit" in error
    (in_empty_folder / "task.py").write_text(TASK_FILE + "# Edited.")
    status, _, error = steepest("resume runs/task-py-make-1 --task task.py:make")
    assert status == 2 and "has changed" in error


def test_runs_that_choose_the_same_name_both_get_a_folder(steepest, monkeypatch):
    names = iter(["first", "first", "second"])
    monkeypatch.setattr(train_command.options, "unused_folder", lambda task: next(names))
    results = [json.loads(steepest(f"train FrozenLake-v1 {QUICK} --json")[1]) for _ in range(2)]
    assert [result["out"] for result in results] == ["first", "second"]


@pytest.mark.parametrize("workers", [1, 2])
def test_json_is_alone_on_stdout_and_mujoco_leaves_no_log(steepest, workers, in_empty_folder):
    line = f"train task.py:make {QUICK} --env-arg name=HalfCheetah-v5 --workers {workers} --out run --json"
    finished = python("-m", "steepest", *line.split())
    assert {"return", "steps", "seconds", "method", "out"} <= json.loads(finished.stdout).keys()
    assert "from Python" in finished.stderr
    assert sorted(path.name for path in in_empty_folder.iterdir()) == ["run", "task.py"]


def test_an_error_in_the_users_code_shows_their_traceback(steepest):
    finished = python("-m", "steepest", *f"train task.py:make {QUICK} --env-arg fails_at=2 --workers 2".split())
    assert finished.returncode == 1
    assert 'task.py", line 17, in step\n    assert self.time != self.fails_at' in finished.stderr


@pytest.mark.parametrize(
    ("text", "hidden", "history"),
    [
        ("MLP", [64, 64], 1),
        ("mlp:8x4,history=3", [8, 4], 3),
        ("mlp:history=3,hidden=8,4", [8, 4], 3),
        ("mlp:history=2", [64, 64], 2),
        ("linear:history=4", [], 4),
    ],
)
def test_a_policy_is_named_with_its_layers_and_history(steepest, text, hidden, history):
    plan = json.loads(steepest(f"train FrozenLake-v1 --method cma --policy {text} --dry-run --json")[1])
    (entry,) = entries_for([f"cma:sigma=1,policy={text},episodes=2"])
    assert plan["stages"][0]["policy"] == {"hidden": hidden, "history": history} and entry.policy == text


def test_progress_shows_the_present_and_ends_on_the_last_step(capsys):
    def row(steps, method, value, episodes=10):
        numbers = {"steps": steps, "seconds": steps / 100, "return": value, "episodes": episodes, "best": 90.0}
        return numbers | {"method": method, "validation": 90.0 if steps == 100 else None, "estimated_return": 3.0}

    with Display() as display:
        display.start("a race", 1000)
        for each in (row(100, "cma", 80), row(200, "dpg", None, 0), row(300, "dpg", 50), row(400, "dpg", 20)):
            display.update(each)
    lines = capsys.readouterr().err.splitlines()
    assert lines[2].startswith("dpg  200 steps  2 s  return about 3 ")
    assert lines[-1] == "dpg  400 steps  4 s  return 20  best validated 90  100 steps/s  ≤ 6 s left"


def test_list_shows_every_method_and_setting(steepest):
    status, out, _ = steepest("list")
    assert status == 0 and "lqr/laplacian" in out
    assert all(
        f"\n{name}: " in out and all(f" {key}=" in out for key in kind.rules()) for name, kind in METHODS.items()
    )


def test_help_and_loading_import_nothing_heavy(steepest):
    steepest(f"train FrozenLake-v1 {QUICK} --out run")
    for code in ("import steepest.cli as cli; cli.app(['--help'], standalone_mode=False)", "steepest.load('run')(0)"):
        finished = python("-c", f"import sys, steepest; {code}; print(*sys.modules)")
        assert finished.returncode == 0
        assert not {"jax", "mujoco", "gymnasium", "scipy", "jinja2"} & set(finished.stdout.split())
