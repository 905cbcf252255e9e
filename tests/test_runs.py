"""Run folders: resuming, faults of the disk, and files from strangers."""

import csv
import errno
import json
import os
import shutil
import signal
import tracemalloc

import gymnasium
import numpy as np
import pytest
import safetensors.numpy
from probes import Point, assert_same_run, limited, same_weights

import steepest
from steepest import SteepestError
from steepest.core import storage
from steepest.training.folder import RunFolder

SEARCH = steepest.ARS(directions=2, episodes=1)
LEARNER = steepest.TRPO(batch=64, slots=4, critic_width=8, critic_epochs=1)
SHORT = {"max_episode_steps": 30}
LATER_KEYS = ("require", "objective", "corners", "measures", "episodes", "seconds", "units")
LAKE = {"map_name": "4x4", "max_episode_steps": 10}


def interrupt_at(iteration):
    return lambda row: row["iteration"] == iteration and signal.raise_signal(signal.SIGINT)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != ".lock"}


def edit(folder, change):
    record = json.loads((folder / "run.json").read_text())
    change(record)
    (folder / "run.json").write_text(json.dumps(record))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    out = tmp_path_factory.mktemp("original") / "run"
    steepest.train("FrozenLake-v1", SEARCH, steps=200, workers=1, out=out, env_args=LAKE)
    return out


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.mark.parametrize(
    ("task", "args", "method", "steps", "workers"),
    [
        (limited(Point), None, LEARNER, 384, 2),
        (limited(Point), None, SEARCH, 240, 1),
        ("Pendulum-v1", SHORT, LEARNER, 384, 1),
        ("Hopper-v5", SHORT, LEARNER, 384, 2),
    ],
)
def test_an_interrupted_run_keeps_a_policy_and_resumes_exactly(task, args, method, steps, workers, tmp_path):
    options = {"method": method, "policy": "linear", "steps": steps, "workers": 1, "env_args": args}
    unbroken = steepest.train(task, **options)
    broken = steepest.train(task, **options, out=tmp_path, callback=interrupt_at(3))
    assert (broken.stopped, len(broken.history), len(unbroken.history)) == ("interrupted", 3, 6)
    assert same_weights(steepest.load(tmp_path), broken.policy)
    assert_same_run(steepest.resume(tmp_path, task, workers=workers), unbroken)
    assert same_weights(steepest.load(tmp_path), unbroken.policy)
    with (tmp_path / "history.csv").open() as file:
        assert [row["iteration"] for row in csv.DictReader(file)] == list("123456")


@pytest.mark.parametrize("ending", [{"steps": 2000}, {"target": -0.5}, {}])
def test_resuming_a_finished_run_changes_nothing(ending, tmp_path):
    run = steepest.train(limited(Point), SEARCH, workers=1, out=tmp_path, **ending)
    assert run.stopped == {"steps": "budget", "target": "target", None: "converged"}[next(iter(ending), None)]
    assert_same_run(steepest.resume(tmp_path, limited(Point), workers=1), run)


def test_a_larger_budget_goes_on_and_a_smaller_one_is_refused(folder):
    before = contents(folder)
    with pytest.raises(SteepestError, match="already taken"):
        steepest.resume(folder, steps=100)
    assert contents(folder) == before
    assert 360 < steepest.resume(folder, steps=400).steps <= 400


def test_an_environment_that_cannot_be_replayed_goes_on_and_says_so(tmp_path):
    class Unseeded(Point):
        def begin(self, seed):
            self.x = np.random.default_rng().uniform(-1, 1)

    steepest.train(limited(Unseeded), LEARNER, "linear", 384, workers=1, out=tmp_path, callback=interrupt_at(3))
    run = steepest.resume(tmp_path, limited(Unseeded), workers=1)
    assert run.steps == 384 and "could not be replayed" in run.notes[0]


def test_a_controller_must_be_given_again_unchanged(tmp_path):
    def controller(sign=-1, **options):
        return steepest.Controller(lambda p, x, memory: (sign * p["k"] * x, memory), {"k": 0.2}, **options)

    run = steepest.train(limited(Point), SEARCH, controller(), 200, workers=1, out=tmp_path)
    for other in (None, controller(sign=1), controller(bounds={"k": (0, 1)})):
        with pytest.raises(SteepestError, match="Controller"):
            steepest.resume(tmp_path, limited(Point), controller=other)
    assert_same_run(steepest.resume(tmp_path, limited(Point), workers=1, controller=controller()), run)


def test_another_task_is_refused(folder):
    for task, args in (("FrozenLake-v1", {"is_slippery": False}), ("FrozenLake8x8-v1", None)):
        with pytest.raises(SteepestError, match="differs"):
            steepest.resume(folder, task, env_args=args)
    assert steepest.resume(folder, gymnasium.make("FrozenLake-v1", **LAKE)).stopped == "budget"


def test_arguments_that_json_cannot_hold_are_asked_for_again(tmp_path):
    args = {"desc": np.array([list("SF"), list("FG")]), "max_episode_steps": np.int64(5)}
    run = steepest.train("FrozenLake-v1", SEARCH, steps=100, out=tmp_path, env_args=args)
    with pytest.raises(SteepestError, match="give it again"):
        steepest.resume(tmp_path)
    assert_same_run(steepest.resume(tmp_path, env_args=args), run)


@pytest.mark.parametrize("kept", [None, "policy.safetensors", "history.csv", "report.html"])
def test_a_folder_with_results_is_never_overwritten(folder, kept):
    for name in contents(folder) if kept else ():
        if name != kept:
            (folder / name).unlink()
    before = contents(folder)
    with pytest.raises(SteepestError, match="already holds"):
        steepest.train(Point, SEARCH, out=folder)
    assert contents(folder) == before


def test_a_refused_run_leaves_no_folder(tmp_path):
    with pytest.raises(SteepestError, match=r"too small.* needs 40"):
        steepest.train(limited(Point), SEARCH, steps=39, out=tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_folder_has_one_user_at_a_time(folder):
    with RunFolder(folder), pytest.raises(SteepestError, match="Another process"):
        steepest.resume(folder)


@pytest.mark.parametrize("failing_write", range(5))
def test_a_full_disk_is_named_and_leaves_whole_files(folder, original, failing_write, monkeypatch, tmp_path):
    writes = iter(range(100))

    def fsync(descriptor):
        if next(writes) >= failing_write:
            os.ftruncate(descriptor, 5)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(SteepestError, match=r"Cannot write .*No space left"):
        patch.setattr(os, "fsync", fsync)
        steepest.resume(folder, steps=400)
    assert contents(folder).keys() == contents(original).keys()
    steepest.load(folder)
    untroubled = shutil.copytree(original, tmp_path / "untroubled")
    assert_same_run(steepest.resume(folder, steps=400), steepest.resume(untroubled, steps=400))


def test_a_folder_that_cannot_be_made_is_named(folder):
    with pytest.raises(SteepestError, match=r"Cannot write .*run\.json"):
        steepest.train(Point, SEARCH, out=folder / "run.json" / "inside")


@pytest.mark.skipif(os.geteuid() == 0, reason="Permissions do not bind root.")
def test_a_read_only_folder_is_named(folder):
    before = contents(folder)
    folder.chmod(0o555)
    with pytest.raises(SteepestError, match=r"Cannot write .*Permission denied"):
        steepest.resume(folder, steps=400)
    assert contents(folder) == before


def test_links_in_a_strangers_folder_are_not_written_through(folder, tmp_path):
    precious = tmp_path / "precious"
    precious.write_text("mine")
    for name in ("history.csv", ".history.csv.partial", ".run.json.partial"):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(precious)
    steepest.resume(folder, steps=400)
    assert precious.read_text() == "mine"


@pytest.mark.parametrize(
    "identity",
    [
        {"name": "trap.py:make"},
        {"name": "trap:FrozenLake-v1"},
        {"name": "system.npz"},
        {"name": "Hopper-v5", "args": {"xml_file": "trap"}},
        {"args": {"map_name": "../trap.py"}},
    ],
)
def test_no_code_or_path_is_taken_from_a_stored_run(folder, identity, in_empty_folder, monkeypatch):
    (in_empty_folder / "trap.py").write_text("open('sprung', 'w')")
    monkeypatch.syspath_prepend(in_empty_folder)
    edit(folder, lambda record: record["recipe"]["task"].update(identity))
    with pytest.raises(SteepestError, match="If you trust it"):
        steepest.resume(folder)
    assert not (in_empty_folder / "sprung").exists()


@pytest.mark.parametrize("value", ["text", -1.5, [1], {"a": 1}, KeyError])
def test_any_edit_of_the_recipe_gets_a_message(folder, value):
    whole = (folder / "run.json").read_text()
    recipe = json.loads(whole)["recipe"]
    paths = [("recipe",), ("version",), *(("recipe", key) for key in recipe)]
    paths += [("recipe", part, key) for part in ("task", "settings") for key in recipe[part]]
    for *parents, key in paths:
        part = record = json.loads(whole)
        for parent in parents:
            part = part[parent]
        if value is KeyError and key in LATER_KEYS:
            continue  # Earlier releases did not write these.
        part.pop(key) if value is KeyError else part.update({key: value})
        (folder / "run.json").write_text(json.dumps(record))
        with pytest.raises(SteepestError):
            steepest.resume(folder)


@pytest.mark.parametrize("name", ["run.json", "checkpoint.safetensors"])
def test_damaged_and_misplaced_files_get_a_message(folder, name):
    whole = (folder / name).read_bytes()
    others = (b"", b"[]", whole[: len(whole) // 2], whole[:-1] + b"?", (folder / "policy.safetensors").read_bytes())
    for content in others:
        (folder / name).write_bytes(content)
        with pytest.raises(SteepestError, match=name):
            steepest.resume(folder)


def test_newer_formats_are_refused_by_name(folder):
    header, arrays = storage.read_arrays(folder / "checkpoint.safetensors", "checkpoint")
    storage.write_arrays(folder / "checkpoint.safetensors", "checkpoint", header | {"version": 99}, arrays)
    with pytest.raises(SteepestError, match="checkpoint format 99"):
        steepest.resume(folder)
    edit(folder, lambda record: record.update(version=99))
    with pytest.raises(SteepestError, match="run format 99"):
        steepest.resume(folder)


def test_arrays_are_written_as_safetensors_writes_them(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "arrays"
    shapes = [(), (0, 2), (3,), (3, 5)]
    arrays = {
        f"{code}{shape}": rng.integers(99, size=shape).astype(code) for code in "?bhilBHILefdF" for shape in shapes
    }
    storage.write_arrays(path, "checkpoint", {"text": 'é"'}, arrays | {"strided": arrays["d(3, 5)"].T})
    _, read = storage.read_arrays(path, "checkpoint")
    np.testing.assert_equal(read, arrays | {"strided": arrays["d(3, 5)"].T})
    with safetensors.safe_open(path, "numpy") as file:
        assert path.read_bytes() == safetensors.numpy.save(read, file.metadata())
    with pytest.raises(SteepestError, match="wave has the type complex128"):
        storage.write_arrays(path, "checkpoint", {}, {"wave": np.zeros(1, complex)})


def test_writing_arrays_copies_none(tmp_path):
    ring = np.zeros((1000, 1000), np.float32)
    tracemalloc.start()
    storage.write_arrays(tmp_path / "arrays", "checkpoint", {}, {"ring": ring})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ring.nbytes / 10


def test_going_on_with_other_libraries_is_noted_once(folder, monkeypatch):
    first = gymnasium.__version__
    monkeypatch.setattr(gymnasium, "__version__", "99.0")
    assert "Versions" not in str(steepest.resume(folder).notes)  # It is finished, and takes no step.
    for steps in (400, 600):
        (note,) = [note for note in steepest.resume(folder, steps=steps).notes if "Versions" in note]
        assert f"(gymnasium {first} to 99.0)" in note


def test_the_record_says_what_auto_chose(tmp_path):
    announced, both = [], "cma (linear), after a try of nominal (linear)"
    steepest.train("lqr/double-integrator", steps=3000, out=tmp_path, on_start=lambda text, _: announced.append(text))
    assert announced == [json.loads((tmp_path / "run.json").read_text())["result"]["description"]] == [both]


@pytest.mark.parametrize("given", ["function", "instance"])
def test_every_environment_that_steepest_makes_is_closed(given):
    class Counted(Point):
        live = 0

        def __new__(cls, *_):
            cls.live += 1
            return super().__new__(cls)

        def close(self):
            type(self).live -= 1

    make = limited(Counted)
    steepest.train(make if given == "function" else make(), SEARCH, steps=80, workers=1)
    assert Counted.live == (given == "instance")  # The user's own is left open.
