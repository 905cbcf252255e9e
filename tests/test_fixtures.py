"""Files written by earlier releases still open."""

import csv
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from fixtures import generate

import steepest
from steepest.core import storage

FOLDERS = sorted((Path(__file__).parent / "fixtures").glob("format-*"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def test_every_format_has_a_stored_file_of_its_present_version():
    stamps = [json.loads(file.read_text()) for folder in FOLDERS for file in folder.rglob("*.json")]
    for kind in ("policy", "checkpoint"):
        stamps += [storage.read_arrays(folder / "search" / f"{kind}.safetensors", kind)[0] for folder in FOLDERS]
    found = {(stamp.get("format"), stamp.get("version")) for stamp in stamps}
    assert found >= {tuple(storage.stamp(kind).values()) for kind in storage.VERSIONS}


def test_stored_policies_act_as_they_did(folder):
    for kind, expected in json.loads((folder / "expected.json").read_text()).items():
        policy = steepest.load(folder / f"{kind}.safetensors", generate.law if kind == "controller" else None)
        np.testing.assert_allclose(generate.actions(policy, expected["observations"]), expected["actions"], atol=1e-5)


@pytest.mark.parametrize("name", ["search", "learner", "replaying", "race"])
def test_stored_runs_go_on(folder, name, tmp_path):
    out = shutil.copytree(folder / name, tmp_path / name)
    stored, rows = json.loads((out / "run.json").read_text())["result"], []
    stored_release = json.loads((out / "run.json").read_text())["versions"]["steepest"]
    run = steepest.resume(out, steps=2 * stored["steps"], callback=rows.append)
    assert stored["steps"] < rows[0]["steps"] <= run.steps
    assert sum("Another release" in note for note in run.notes) == (stored_release != steepest.__version__)
    assert [row["iteration"] for row in run.history] == list(range(1, len(run.history) + 1))


def test_a_run_stopped_in_a_stage_that_auto_no_longer_has_goes_on(tmp_path):
    out = shutil.copytree(FOLDERS[1] / "opening", tmp_path / "opening")
    run = steepest.resume(out, callback=lambda row: signal.raise_signal(signal.SIGINT))
    assert run.history[0]["steps"] == 2560 < run.steps and run.validated >= run.history[0]["best"]


def test_a_run_of_format_1_outlives_a_resume_that_ends_before_its_first_checkpoint(tmp_path):
    out = shutil.copytree(FOLDERS[0] / "replaying", tmp_path / "replaying")
    with pytest.raises(ZeroDivisionError):
        steepest.resume(out, steps=384, on_start=lambda *_: 1 / 0)
    assert steepest.resume(out).steps == 384


def test_a_stored_comparison_keeps_its_results_and_takes_more_seeds(folder, tmp_path):
    out, done = shutil.copytree(folder / "comparison", tmp_path / "comparison"), []
    stored = json.loads((out / "comparison.json").read_text())["runs"]
    next(out.rglob("outcome.json")).unlink()  # That run goes on from its checkpoint.
    grown = generate.compare(out, "cma:episodes=1", seeds=2, callback=lambda key, *_: done.append(key.seed))
    assert sorted(done) == [0, 1, 1] and not any(row["error"] for row in grown.runs)
    kept = [row["return"] for row in grown.runs if row["seed"] == 0]
    assert kept == pytest.approx([row["return"] for row in stored], rel=1e-4)


def test_settings_that_gave_stored_runs_are_still_theirs(folder, tmp_path):
    """Though some of their defaults have changed."""
    grown = generate.compare(shutil.copytree(folder / "comparison", tmp_path / "comparison"), seeds=2)
    assert len(grown.runs) == 4 and not any(row["error"] for row in grown.runs)
    out = shutil.copytree(folder / "replaying", tmp_path / "replaying")
    record = json.loads((out / "run.json").read_text())
    settings = record["recipe"]["settings"]
    chosen = {name: value for name, value in settings.items() if name not in ("effort", "smoothing", "average")}
    assert steepest.resume(out, method=steepest.DPG(**chosen)).steps == record["result"]["steps"]


def test_a_study_is_written_with_every_field_that_a_stored_one_has(folder, tmp_path):
    """Steepest only writes these files. Users' scripts read them."""

    def fields(out):
        record = storage.read_json(out / "gradients.json", "study")
        with (out / "gradients.csv").open(newline="") as file:
            columns = next(csv.reader(file))
        lists = {name: list(record[name][0]) for name in ("estimators", "references", "agreements")}
        groups = lists | {"record": record, "settings": record["settings"], "csv": columns}
        return {(group, name) for group, names in groups.items() for name in names}

    assert fields(generate.measure(tmp_path).out) >= fields(folder / "study")


@pytest.mark.parametrize("name", ["terms.json", "outcome.json"])
def test_a_newer_comparison_is_refused_by_name(folder, name, tmp_path):
    out = shutil.copytree(folder / "comparison", tmp_path / "comparison")
    file = next(out.rglob(name))
    file.write_text(json.dumps(json.loads(file.read_text()) | {"version": 99}))
    with pytest.raises(steepest.SteepestError, match=f"{name} has comparison format 99"):
        generate.compare(out)


def test_a_newer_study_or_policy_is_refused_by_name(folder, tmp_path):
    record = storage.read_json(folder / "study" / "gradients.json", "study")
    (tmp_path / "gradients.json").write_text(json.dumps(record | {"version": 99}))
    with pytest.raises(steepest.SteepestError, match="study format 99"):
        storage.read_json(tmp_path / "gradients.json", "study")
    header, arrays = storage.read_arrays(folder / "linear.safetensors", "policy")
    storage.write_arrays(tmp_path / "policy.safetensors", "policy", header | {"version": 99}, arrays)
    with pytest.raises(steepest.SteepestError, match="policy format 99"):
        steepest.load(tmp_path)


def test_a_stored_model_simulates_as_it_did():
    simulated = steepest.Model.load(FOLDERS[2] / "model.json").simulate(generate.STEPS)
    np.testing.assert_allclose(np.ravel(simulated), generate.lagged(generate.STEPS), atol=1e-3)
