"""One plan decides everything, and a run keeps to it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from probes import Point, limited, planned, python, same_weights

import steepest
from steepest.core import objective, storage
from steepest.core.batch import Episodes
from steepest.methods.registry import METHODS
from steepest.planning import defaults
from steepest.planning.plan import Plan

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("task", ["Pendulum-v1", "lqr/laplacian"])
@pytest.mark.parametrize("method", METHODS)
def test_a_plan_leaves_nothing_open_and_is_read_back_whole(task, method):
    plan = planned({"nominal": "lqr/laplacian", "bptt": "Pendulum-v1"}.get(method, task), method, target=0.0)
    text = json.dumps(plan.to_json())
    assert "null" not in text and Plan.from_json(json.loads(text), METHODS[method]()) == plan


@pytest.mark.parametrize("method", METHODS.values())
def test_each_open_setting_has_its_row_in_the_table(method):
    assert {name for name, (default, _) in method.rules().items() if default is None} == defaults.rows_for(
        method
    ).keys()


def test_a_dry_run_prints_the_plan_that_a_run_stores_and_writes_nothing(tmp_path):
    job = ("-m", "steepest", "train", "CartPole-v1", "--steps", "5000")
    printed = json.loads(python(*job, "--dry-run", "--json", cwd=tmp_path).stdout)
    assert "max_kl: 0.05" in python(*job, "--dry-run", cwd=tmp_path).stdout and not list(tmp_path.iterdir())
    steepest.train("CartPole-v1", steps=5000, out=tmp_path)
    assert json.loads((tmp_path / "run.json").read_text())["plan"] == printed


def test_a_resume_keeps_the_plan_whatever_the_defaults_and_the_budget_have_become(tmp_path, monkeypatch):
    first = steepest.train(limited(Point), "ars", steps=700, workers=1, out=tmp_path)
    monkeypatch.setitem(defaults.DEFAULTS[steepest.ARS], "directions", defaults.Default(lambda case: 7, ""))
    again = steepest.resume(tmp_path, limited(Point), steps=2000, workers=1)
    assert again.plan == first.plan | {"budget": 2000}


@pytest.mark.parametrize("folder", ["format-1", "format-2"])
@pytest.mark.parametrize("name", ["search", "learner", "replaying", "race"])
def test_an_older_checkpoint_keeps_its_policies_history_and_state(folder, name, tmp_path):
    out = shutil.copytree(FIXTURES / folder / name, tmp_path / name)
    _, before = storage.read_arrays(out / "checkpoint.safetensors", "checkpoint")
    history = json.loads(before["history"].tobytes())
    best, run = steepest.load(out), steepest.resume(out, steps=history[-1]["steps"])
    assert same_weights(run.policy, best) and run.history == history
    assert run.steps == run.history[-1]["steps"]
    _, after = storage.read_arrays(out / "checkpoint.safetensors", "checkpoint")
    kept = {leaf.tobytes() for leaf in after.values()}
    learnt = [path for path in before if any(part in path for part in ("delivered", "moments", "0.mean", "1.variance"))]
    assert learnt and [path for path in learnt if before[path].tobytes() not in kept] == []


def test_a_later_release_with_other_defaults_goes_on_from_the_last_policy(tmp_path, monkeypatch):
    method = steepest.TRPO(batch=64, slots=2)
    first = steepest.train(limited(Point), method, "linear", 640, workers=1, out=tmp_path)
    monkeypatch.setattr(steepest, "__version__", "99.0")
    monkeypatch.setitem(
        defaults.DEFAULTS[defaults.OnPolicyMethod], "critic_width", defaults.Default(lambda case: 4, "")
    )
    same = steepest.resume(tmp_path, limited(Point), workers=1)
    assert same_weights(same.last_policy, first.last_policy) and same_weights(same.policy, first.policy)
    monkeypatch.setattr(steepest, "__version__", "100.0")
    longer = steepest.resume(tmp_path, limited(Point), steps=704, workers=1)
    assert longer.plan["stages"][0]["settings"]["critic_width"] == 4 and "Another release" in longer.notes[0]
    np.testing.assert_allclose(longer.last_policy.params, first.last_policy.params, atol=0.1)


def episodes(returns, failed_at):
    failed_at = np.array(failed_at)
    return Episodes(np.array(returns, float), np.where(failed_at, failed_at, 10), failed_at > 0, failed_at < 0)


def test_every_view_of_the_objective_puts_episodes_in_one_order():
    played = episodes([-1, -5, -90, -20], [1, 5, 0, 0])
    ranks = [objective.Objective().rank(Episodes(*(field[[n]] for field in played[:4]))) for n in range(4)]
    assert ranks == sorted(ranks) and (np.diff(objective.fitness(played)) > 0).all() and objective.worst(played) == 0


@pytest.mark.parametrize(("share", "value"), [(1, 2.5), (0.5, 1.5), (0.3, 1.5), (0, 1)])
def test_the_objective_is_the_mean_of_the_worst_share(share, value):
    assert objective.Objective(share).value(np.array([3.0, 1, 4, 2])) == value
