"""Whole comparisons on tiny tasks: in this process, in workers, and from the command."""

import contextlib
import csv
import functools
import json
import os
import signal
import subprocess
import sys
import threading

import cloudpickle
import filelock
import jax
import numpy as np
import psutil
import pytest
from browser import browser, measured
from gymnasium.wrappers import TimeLimit
from probes import Point, limited, python, same_weights

import steepest
from steepest.analysis.comparison import jobs, workers
from steepest.analysis.comparison.entries import default_entries, entries_for
from steepest.analysis.comparison.jobs import Job, Key
from steepest.rollouts.cluster import pack
from steepest.tasks.resolve import resolve

LQR = "lqr/double-integrator"
SMALL = {"steps": 3000, "workers": 1}

TASK_FILE = """
import os
import gymnasium
import numpy as np

class Fragile(gymnasium.Env):
    '''Does what the file `trouble` says to a policy that strays, which only a wide search does.'''
    observation_space = action_space = gymnasium.spaces.Box(-100, 100, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        print("chatter")
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {}

    def step(self, action):
        if abs(action[0]) > 50:
            if open("trouble").read() == "exit":
                os._exit(7)
            raise RuntimeError("the rig broke")
        return np.zeros(1, np.float32), -float(action[0] - 1) ** 2, True, False, {}

def make():
    return gymnasium.wrappers.TimeLimit(Fragile(), 1)
"""


def timeless(comparison):
    return [{name: value for name, value in row.items() if "seconds" not in name} for row in comparison.runs]


def trained(**options):
    """The runs that a comparison had to do."""
    done = []
    result = steepest.compare(LQR, callback=lambda key, *_: done.append(key[1:]), **options)
    return result, done


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    methods = {"=1+1 <b>search</b>": "ars", "wide": ("cma", steepest.MLP((3,))), "model": "nominal"}
    references = {"true": resolve(LQR).K, "idle": lambda x: np.zeros(1), "published": -2.5}
    return steepest.compare(LQR, methods, 3, references=references, out=tmp_path_factory.mktemp("done"), **SMALL)


def test_each_run_is_an_ordinary_one_scored_on_the_common_episodes(finished):
    row, arena = finished.runs[4], finished.terms.tasks[LQR]
    alone = steepest.train(LQR, "cma", steepest.MLP((3,)), 3000, seed=1, validate_every=arena.validate_every)
    assert (row["entry"], row["seed"], row["policy"], row["steps"]) == ("wide", 1, "mlp 3", alone.steps)
    for name, policy in {"return": alone.policy, "last_return": alone.last_policy}.items():
        assert row[name] == steepest.evaluate(policy, LQR, arena.episodes).mean
    assert same_weights(steepest.load(next(finished.out.glob("seeds/*/wide/1"))), alone.policy)
    assert all(0 < row["steps"] <= 3000 for row in finished.runs)


def test_references_meet_the_same_episodes(finished):
    levels, arena = finished.references[LQR], finished.terms.tasks[LQR]
    assert levels["true"] == steepest.evaluate(resolve(LQR).K, LQR, arena.episodes).mean
    assert (levels["idle"], levels["published"]) == (arena.untrained, -2.5)
    assert finished.standings[0]["return"] == pytest.approx(levels["true"], rel=0.02)


def test_the_data_files_hold_the_results(finished):
    assert json.loads((finished.out / "comparison.json").read_text())["runs"] == finished.summary()["runs"]
    with (finished.out / "runs.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["return"]) for row in rows] == [row["return"] for row in finished.runs]
    assert rows[0]["entry"] == "'=1+1 <b>search</b>"


def test_the_page_leads_with_the_verdict_and_fits_any_screen(finished):
    (view,) = measured(finished.out / "report.html", [360])
    assert view["text"].index(finished.findings[-1]) < view["text"].index("Entry against entry")
    assert "=1+1 <b>search</b>, seed 2" in view["text"] and "b" not in view["tags"]
    assert [chart["axes"][0] for chart in view["charts"]] == ["steps", "seconds (log scale)"]
    assert {"=1+1 <b>search</b> (linear)", "target", "published"} <= set(view["charts"][0]["legend"])
    assert len(view["links"]) == 4 + 9
    scrolled = "(t => (t.scrollLeft = 300, [t.scrollLeft, t.querySelector('tbody th').getBoundingClientRect().left]))"
    assert browser().run(scrolled + "(document.querySelector('.table'))") == [300, 16]  # Row names stay in view.


def test_a_seeds_page_shares_the_chart_library_and_says_why_its_return_differs(finished):
    page = next(finished.out.glob("seeds/*/model/0/report.html"))
    (view,) = measured(page, [1000])
    assert "gives another return for this policy" in view["text"] and "../../../../report.html" in view["links"]
    assert view["charts"] and page.stat().st_size < 200_000


def test_seeds_and_methods_are_added_and_nothing_is_redone(tmp_path):
    trained(methods=["ars:sigma=0.2"], seeds=2, out=tmp_path, **SMALL)
    grown, done = trained(methods=["cma"], seeds=3, out=tmp_path, workers=1)
    assert done == [("ars:sigma=0.2", 2), ("cma", 0), ("cma", 1), ("cma", 2)]
    assert timeless(grown) == timeless(steepest.compare(LQR, ["ars:sigma=0.2", "cma"], 3, **SMALL))
    again, done = trained(methods="cma", seeds=1, target=-1e6, out=tmp_path)
    assert done == [] and [row["reached_target"] for row in again.standings] == [3, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 4000}, "steps = 3000, not 4000"),
        ({"episodes": 7}, "episodes"),
        ({"env_args": {"horizon": 5}}, "differs"),
        ({"tasks": "lqr/laplacian"}, "not among the tasks"),
        ({"methods": {"model": "ars"}}, "other settings"),
        ({"methods": {"wide": "cma"}}, "another policy"),
    ],
)
def test_other_settings_are_refused_and_change_nothing(finished, change, message):
    before = {path: path.read_bytes() for path in finished.out.glob("*.*") if path.name != ".lock"}
    with pytest.raises(steepest.SteepestError, match=message):
        steepest.compare(**{"tasks": LQR, "methods": {"model": "nominal"}, "seeds": 3} | change, out=finished.out)
    assert all(path.read_bytes() == content for path, content in before.items())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"steps": 5}, "ars on lqr/double-integrator: A budget of 5 steps is too small"),
        ({"tasks": limited(Point), "methods": ["ars", "nominal"]}, "nominal on Point"),
        ({"methods": ["ars", "ars"]}, "twice"),
        ({"methods": []}, "at least one"),
        ({"methods": "ars:sigma"}, "KEY=VALUE"),
        ({"methods": "ars:sigm=1"}, "Did you mean 'sigma'"),
        ({"methods": "ars:policy=lineer"}, "Did you mean 'linear'"),
        ({"seeds": 10**6}, "seeds must be"),
        ({"references": {"gain": [1, 2, 3]}}, "shape"),
    ],
)
def test_a_mistake_is_refused_before_any_run_and_leaves_no_folder(tmp_path, mistake, message):
    with pytest.raises(steepest.SteepestError, match=message):
        steepest.compare(**{"tasks": LQR, "methods": "ars", "workers": 1} | mistake, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_folder_in_use_or_with_other_files_or_damage_is_refused(tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(steepest.SteepestError, match="Another process"):
        steepest.compare(LQR, "ars", 1, out=tmp_path, **SMALL)
    (tmp_path / "runs.csv").write_text("mine")
    with pytest.raises(steepest.SteepestError, match="not a comparison's"):
        steepest.compare(LQR, "ars", 1, out=tmp_path, **SMALL)
    (tmp_path / "terms.json").write_text('{"format": "steepest-comparison", "version": 1}')
    with pytest.raises(steepest.SteepestError, match="damaged"):
        steepest.compare(LQR, "ars", 1, out=tmp_path, **SMALL)
    assert (tmp_path / "runs.csv").read_text() == "mine"


def test_a_start_that_was_code_must_be_given_again(tmp_path):
    law = steepest.Controller(lambda params, x, memory: (-params["k"] * x, memory), {"k": 0.5})
    options = {"steps": 2000, "episodes": 4, "workers": 1, "out": tmp_path}
    steepest.compare(limited(Point), {"tuned": ("cma", law)}, 1, **options)
    assert len(steepest.compare(limited(Point), "ars", 1, **options).runs) == 2
    with pytest.raises(steepest.SteepestError, match="'tuned' has runs to do"):
        steepest.compare(limited(Point), "ars", 2, **options)


@pytest.mark.parametrize("value", ["text", -1.5, [1], {"a": 1}, None, KeyError])
def test_an_edited_record_gets_a_message_or_does_no_harm(tmp_path, value):
    def go_on():
        return steepest.compare(LQR, "ars:directions=2,episodes=1", 1, 200, out=tmp_path, workers=1, references=[])

    returns = go_on().standings[0]["return"]
    terms, outcome = tmp_path / "terms.json", next(tmp_path.rglob("outcome.json"))
    wholes = {file: file.read_text() for file in (terms, outcome)}
    for file, parents in [(terms, []), (terms, ["tasks", LQR]), (outcome, ["outcome"])]:
        for key in functools.reduce(dict.get, parents, json.loads(wholes[file])):
            record = json.loads(wholes[file])
            part = functools.reduce(dict.get, parents, record)
            part.pop(key) if value is KeyError else part.update({key: value})
            file.write_text(json.dumps(record))
            with contextlib.suppress(steepest.SteepestError):
                assert go_on().standings[0]["return"] == returns
            for each, whole in wholes.items():
                each.write_text(whole)


def test_a_half_done_run_from_a_tuned_controller_goes_on(tmp_path):
    law = steepest.Controller(lambda params, x, memory: (-params["k"] * x, memory), {"k": 0.5})
    tuned = steepest.train(limited(Point), "cma", law, 1000, workers=1).policy
    job = {"methods": {"again": ("cma", tuned)}, "seeds": 1, "steps": 1000, "episodes": 4, "workers": 1}
    unbroken = steepest.compare(limited(Point), **job, out=tmp_path)
    next(tmp_path.rglob("outcome.json")).unlink()
    assert timeless(steepest.compare(limited(Point), **job, out=tmp_path)) == timeless(unbroken)


def test_ctrl_c_stops_the_comparison_and_the_half_done_run_goes_on(tmp_path):
    class Interrupting(Point):
        def act(self, action):
            steps.append(1)
            if len(steps) == interrupt_at:
                signal.raise_signal(signal.SIGINT)
            return super().act(action)

    def run(out):
        steps.clear()
        return steepest.compare({"point": limited(Interrupting)}, "ars", 1, 4000, out=out, episodes=4, workers=1)

    steps, interrupt_at = [], None
    unbroken, whole = run(None), len(steps)
    interrupt_at = whole // 2
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path)
    assert not list(tmp_path.rglob("outcome.json"))
    assert "Interrupted after 0 of 1 runs" in (tmp_path / "report.html").read_text()
    interrupt_at = None
    assert timeless(run(tmp_path)) == timeless(unbroken)
    assert len(steps) < 0.7 * whole


def test_an_environment_that_cannot_be_copied_is_compared_in_this_process():
    env = TimeLimit(Point(), 10)
    env.unwrapped.handle = threading.Lock()
    result = steepest.compare(env, "ars", 2, 2000, episodes=4, workers=2)
    assert [row["error"] for row in result.runs] == [None, None]


def test_entries_take_variants_and_label_themselves():
    entries = entries_for(["ppo:policy=linear, epochs=3", steepest.TRPO(max_kl=0.02), ("ars", "mlp")])
    assert [entry.label for entry in entries] == ["ppo:policy=linear, epochs=3", "trpo:max_kl=0.02", "ars:policy=mlp"]
    assert (entries[0].method, entries[0].policy) == (steepest.PPO(epochs=3), "linear")
    assert [entry.label for entry in default_entries([resolve(LQR)])] == ["auto", "npg", "ppo", "ars", "cma", "nominal"]
    assert [entry.label for entry in default_entries([resolve("CartPole-v1")])] == ["auto", "trpo", "ppo", "ars", "cma"]


def test_the_default_entries_hold_what_train_would_choose_and_suit_a_requirement():
    result = steepest.compare(LQR, None, 1, require="peak_sensitivity <= 3", **SMALL)
    assert result.labels == ["auto", "ars", "cma"] and not any(row["error"] for row in result.runs)
    assert f"from {result.methods_of('auto')[0]}" in str(result)


def test_start_up_is_the_excess_of_the_first_iteration_and_the_first_validation():
    rows = zip(np.cumsum([11, 1, 7, 1, 2, 1, 2]), [None, None, 0.0, None, 0.0, None, 0.0], strict=True)
    history = [{"seconds": seconds, "validation": validation} for seconds, validation in rows]
    assert jobs.startup_so_far(history) == [10, 10, 15, 15, 15, 15, 15]
    assert jobs.startup_so_far(history[:1]) == [0]
    later = [row | {"seconds": 25 + row["seconds"], "method": "second"} for row in history]
    assert jobs.startup_so_far(history + later)[-1] == 30


def test_a_worker_keeps_to_what_it_has_compiled():
    a, b, c = (Job(Key("task", entry, 0), 1, 1, 1, 1, None, {}) for entry in "abc")
    assert workers.next_job([a, b, c], own={c.key[:2]}, others={a.key[:2]}) == c
    assert workers.next_job([a, b], own={c.key[:2]}, others={a.key[:2]}) == b
    assert workers.next_job([a], own={c.key[:2]}, others={a.key[:2]}) == a


def test_a_worker_compiles_for_its_first_seed_only():
    task, events = resolve("CartPole-v1"), []
    packed = pack(task, *entries_for("trpo:policy=linear"), task.identity())

    def listen(event, *_, **__):
        events.append(event)

    def programs_built(seed):
        events.clear()
        job = Job(Key("task", "trpo", seed), 6000, 2, 1000, 1, None, {})
        outcome, _ = cloudpickle.loads(workers._call(jobs.run, bytes(bytearray(packed)), job))
        assert outcome.error is None
        return events.count("/jax/core/compile/jaxpr_to_mlir_module_duration")

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        assert programs_built(0) > 0 and programs_built(1) == 0
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(("trouble", "message"), [("raise", "RuntimeError: the rig broke"), ("exit", "exit code 7")])
def test_the_command_shows_failed_runs_and_finishes_the_others(in_empty_folder, trouble, message):
    (in_empty_folder / "rig.py").write_text(TASK_FILE)
    (in_empty_folder / "trouble").write_text(trouble)
    methods = ["--method", "cma:sigma=0.01", "--method", "ars:sigma=100"]
    options = ["--seeds", 1, "--steps", 300, "--workers", 2, "--reference", "ideal=0", "--json"]
    done = python("-m", "steepest", "compare", "rig.py:make", *methods, *options)
    result = json.loads(done.stdout)
    assert done.returncode == 0 and result["references"] == {"rig.py:make": {"ideal": 0}}
    assert result["runs"][0]["error"] is None and message in result["runs"][1]["error"]
    assert trouble == "exit" or 'rig.py", line' in done.stderr
    assert (in_empty_folder / result["out"] / "report.html").exists()


def test_the_command_goes_on_after_ctrl_c_and_a_kill(tmp_path):
    command = [sys.executable, "-m", "steepest", "compare", LQR, "--method", "ars", "--method", "cma", "--seeds", "12"]
    command += ["--steps", "1e4", "--workers", "2", "--out", tmp_path]
    for stop, status in [(signal.SIGINT, 1), (signal.SIGKILL, -signal.SIGKILL)]:
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            assert "seed" in process.stderr.readline()
            children = psutil.Process(process.pid).children(recursive=True)
            os.kill(process.pid, stop)
            rest = process.stderr.read()  # Ends only when every worker has let go of the pipe.
        assert process.returncode == status and len(children) >= 2
        assert stop == signal.SIGKILL or ("To go on" in rest and "Traceback" not in rest)
    stored = len(list(tmp_path.rglob("outcome.json")))
    result, done = trained(methods=["ars", "cma"], seeds=12, out=tmp_path, workers=1)
    assert stored >= 2 and len(done) == 24 - stored > 0
    assert timeless(result) == timeless(steepest.compare(LQR, ["ars", "cma"], 12, 10_000, workers=1))
