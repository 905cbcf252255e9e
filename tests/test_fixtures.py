"""Files written by earlier releases still open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from fixtures import generate

import steepest

FOLDERS = sorted((Path(__file__).parent / "fixtures").glob("format-*"))


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def test_there_are_stored_files():
    assert FOLDERS


def test_stored_policies_act_as_they_did(folder):
    for kind, expected in json.loads((folder / "expected.json").read_text()).items():
        policy = steepest.load(folder / f"{kind}.safetensors", generate.law if kind == "controller" else None)
        np.testing.assert_allclose(generate.actions(policy, expected["observations"]), expected["actions"], atol=1e-5)


@pytest.mark.parametrize("name", ["search", "learner", "replaying"])
def test_stored_runs_go_on(folder, name, tmp_path):
    out = shutil.copytree(folder / name, tmp_path / name)
    stored, rows = json.loads((out / "run.json").read_text())["result"], []
    run = steepest.resume(out, steps=2 * stored["steps"], callback=rows.append)
    assert stored["steps"] < rows[0]["steps"] <= run.steps and not run.notes
    assert [row["iteration"] for row in run.history] == list(range(1, len(run.history) + 1))
