import base64
import csv
import io
import json
import os
import re
import subprocess
import sys
import time
from html import unescape

import gymnasium
import numpy as np
import pytest
from browser import browser, measured
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from probes import Point, limited

import steepest
from steepest.evaluation import video
from steepest.reports import charts
from steepest.reports.charts import Chart, Series
from steepest.reports.page import Page, Section
from steepest.reports.run import run_page
from steepest.reports.tables import Link, Table, percent, show
from steepest.tasks.resolve import resolve
from steepest.training import behaviour

MARKUP = '"></script><script>document.title = 1</script><img src=x> {{ 7 * 7 }} $$x$$ é'


def history(count, scale=lambda steps: steps):
    return [
        {"steps": n, "seconds": n / 1e4, "return": -1e4 / scale(n), "validation": -9e3 / scale(n), "kl": 1 / n}
        for n in range(100, 100 * count + 1, 100)
    ]


def page_of_run(rows, label="Pendulum-v1", stopped="budget"):
    recipe = {"task": {"label": label, "name": label, "args": {"g": label}}, "policy": None, "target": -5.0}
    result = {"return": -1.25, "return_low": -2.0, "return_high": -0.5, "episodes": 16, "failure_rate": 0.0}
    result |= {"stopped": stopped, "steps": 12_000, "seconds": 1.5, "evaluation_steps": 800, "notes": [label]}
    result |= {"chosen": "trpo", "policy": "mlp 64x64", "out": "run"}
    record = {"recipe": recipe, "plan": {"stages": [{"method": "trpo", "settings": {"max_kl": 0.01}}]}}
    return run_page(record, result, rows, {"numpy": np.__version__})


def read(out):
    """A run's page: its text, and the charts of each section by title."""
    html = (out / "report.html").read_text(encoding="utf-8").rpartition("</details>")[0]
    sections = {}
    for section in html.split("<h2>")[1:]:
        found = map(json.loads, re.findall('application/json">(.*?)</script>', section))
        sections[section.partition("<")[0]] = {chart["title"]: chart["series"] for chart in found}
    return unescape(html), sections


def test_a_chart_shows_values_hides_lines_and_saves_itself_with_its_legend(tmp_path):
    lines = [Series(MARKUP[:20], [1, 10, 100], [1, 2, 3]), Series("other", [1, 10, 100], [7, 8.5, 9])]
    chart = Chart(MARKUP, MARKUP, "y", lines, log_x=True, caption=MARKUP)
    table = Table([MARKUP] * 2, [[Link(MARKUP, "report.html"), MARKUP + "x" * 200]], MARKUP)
    Page(MARKUP, [MARKUP], [Section(MARKUP, [MARKUP], [chart], [table], [MARKUP])]).write(tmp_path / "report.html")
    (view,), page = measured(tmp_path / "report.html", [360]), browser()
    assert view["text"].count(MARKUP) == 11 and "img" not in view["tags"] and page.run("document.title") == MARKUP
    assert view["charts"][0]["axes"][0] == f"{MARKUP} (log scale)"

    def point_at(element, click=False):
        page.mouse(
            *page.run(f"(b => [b.x + b.width / 2, b.y + b.height / 2])({element}.getBoundingClientRect())"), click
        )
        return page.run("document.querySelector('.tip').textContent")

    page.run("plots()[0].el.scrollIntoView(); window.legend = Bokeh.index.find_one(plots()[0].model.below[1]); 0")
    assert point_at("plots()[0].frame.el").splitlines()[1:] == [f"{MARKUP[:20]}: 2", "other: 8.5"]
    point_at("legend.entries[0].el", click=True)
    assert point_at("plots()[0].frame.el").splitlines()[1:] == ["other: 8.5"]
    dashes = page.run("plots()[0].model.renderers.map(line => String(line.glyph.line_dash.value))")
    assert len(set(dashes)) == 2

    page.call("Browser.setDownloadBehavior", behavior="deny")
    page.run("window.saved = new Promise(done => URL.createObjectURL = blob => done(blob) ?? 'data:,'); 0")
    point_at("Bokeh.index.find_one(plots()[0].model.toolbar).tool_button_views.at(-1).el", click=True)
    content = page.run("saved.then(blob => blob.arrayBuffer()).then(b => [...new Uint8Array(b)])")
    saved = np.asarray(Image.open(io.BytesIO(bytes(content))).convert("RGB"))
    below = saved[page.run("plots()[0].frame.bbox.bottom") + 30 :].astype(int)
    assert (abs(below - [0xD5, 0x5E, 0]).sum(axis=-1) < 60).any()  # The legend's sample of the second line.


@pytest.mark.parametrize("count", [0, 1, 30_000])
def test_a_runs_page_has_the_same_size_for_any_length_of_history(count):
    assert len(page_of_run(history(count)).to_html()) < len(charts.library()) + 150_000


@pytest.mark.parametrize(
    ("rows", "stopped", "words"),
    [
        (history(30), "budget", "It was still improving: the last third of training added 1.74"),
        (history(30, lambda steps: min(steps, 500)), "budget", "It had levelled off"),
        (history(30), "converged", "It had stopped improving"),
        (history(1), "interrupted", "too short to show"),
    ],
)
def test_a_runs_page_says_whether_it_was_still_improving(rows, stopped, words):
    page = page_of_run(rows, stopped=stopped)
    assert words in page.answer[2] and "3.75 above the target of -5" in page.answer[1]
    assert any("steepest resume run" in line for each in page.sections for line in each.commands) == (
        stopped != "converged"
    )


def test_a_page_needs_no_heavy_library():
    heavy = "{'bokeh', 'PIL', 'loky', 'matplotlib', 'scipy', 'jax'}"
    code = f"import sys, steepest.training.behaviour; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("budget", [{"steps": 3000}, {"episodes": 80}])
def test_a_page_shows_episodes_of_the_score_and_counts_any_that_it_adds(tmp_path, monkeypatch, budget):
    steps = []
    monkeypatch.setattr(Point, "act", lambda self, action, act=Point.act: steps.append(1) or act(self, action))
    run = steepest.train(limited(Point), "cma", workers=1, out=tmp_path, **budget)
    assert len(steps) == run.steps + run.evaluation_steps
    sections = read(tmp_path)[1]
    typical, worst = (sections[f"{name} episode"]["return so far"] for name in ("A typical", "The worst"))
    expected = [np.sort(run.returns)[len(run.returns) // 2], run.returns.min()]
    assert [typical[0]["y"][-1], worst[0]["y"][-1]] == pytest.approx(expected, rel=1e-6)
    assert [line["label"] for line in worst] == ["policy", "untrained"][: 1 + ("steps" in budget)]


def test_a_tuned_loop_is_shown_beside_its_start_and_set_point_with_its_margins(tmp_path):
    names = {"state_names": ["level set point", "level"], "horizon": 10}
    tank = steepest.LinearSystem(np.diag([0.99, 0.9]), [[0], [1]], [[1, -1], [-1, 1]], [[0.1]], **names)
    steepest.train(tank, "cma", [[0, 0.1]], steps=1500, require="peak_sensitivity <= 3", out=tmp_path)
    text, sections = read(tmp_path)
    assert [line["label"] for line in sections["A typical episode"]["level"]] == ["policy", "start", "set point"]
    assert "the start returns" in text and "peak_sensitivity <= 3" in text and "The lag that may be added" in text


@pytest.mark.parametrize("task", ["CartPole-v1", "InvertedPendulum-v5", "Hopper-v5"])
def test_a_sketch_of_the_episode_moves(tmp_path, task):
    steepest.train(task, "cma", steps=14_000, workers=1, out=tmp_path)
    clip = base64.b64decode(re.search(r'svg\+xml;base64,([^"]*)', read(tmp_path)[0])[1]).decode()
    assert max(len(set(frames.split(";"))) for frames in re.findall('"points" values="([^"]*)', clip)) > 2


class Painter(Point):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012

    def __init__(self, trouble=None):
        super().__init__()
        self.trouble = trouble

    def render(self):
        if self.trouble == "crash":
            os._exit(9)
        return np.full((20, 30, 3), int(abs(self.x) * 200) % 256, np.uint8)


@pytest.mark.parametrize(("trouble", "shown"), [(None, "data:image/gif"), ("crash", "No clip could be drawn here")])
def test_a_renderer_cannot_end_a_run(tmp_path, monkeypatch, trouble, shown):
    monkeypatch.setattr(behaviour, "_CLIP_AFTER", 0)
    steepest.train(
        lambda: gymnasium.wrappers.TimeLimit(Painter(trouble), 10), "cma", steps=500, workers=1, out=tmp_path
    )
    assert shown in read(tmp_path)[0]


def test_a_renderer_that_hangs_is_ended():
    class Stuck(Painter):
        def render(self):
            time.sleep(600)

    task = resolve(limited(Stuck))
    with pytest.raises(steepest.SteepestError, match="crashed or hung"):
        video.clip(lambda x: -x, task, 0, seconds=0.1, patience=2)


@given(st.lists(st.tuples(*[st.floats() | st.none()] * 3), max_size=5), st.booleans(), st.booleans())
def test_any_numbers_give_strict_json(rows, log_x, log_y):
    x, y, low = ([row[column] for row in rows] for column in range(3))
    chart = Chart("", "", "", [Series("", x, y, low, y)], log_x, log_y, levels=[("", -1.0)]).to_json()
    json.dumps(chart, allow_nan=False)
    assert not log_y or all(min(series["y"] + series["low"]) > 0 for series in chart["series"])


def test_a_long_series_keeps_its_spikes():
    y = np.where(np.arange(50_000) == 12_345, 9.0, 0.0)
    (drawn,) = Chart("", "", "", [Series("", np.arange(len(y)), y)]).to_json()["series"]
    assert len(drawn["x"]) <= charts.MAX_POINTS and drawn["x"][drawn["y"].index(9)] == 12_345


def test_a_vast_first_cost_does_not_flatten_the_curve():
    def chart(*returns):
        return charts.costs_on_log_axis(Chart("", "", "", [Series("", [0, 1, 2], returns)], levels=[("", -50.0)]))

    assert not chart(-1e9, 5, 3000).log_y and not chart(-120, -110, -100).log_y
    costs = chart(-1e9, None, -100)
    assert costs.log_y and costs.levels == [("", 50)]
    np.testing.assert_equal(costs.series[0].y, [1e9, np.nan, 100])


def test_csv_keeps_numbers_exact_and_formulas_inert():
    cells = ["=1+1", " @SUM(A1)", "-2", "+x", "\tx", 'a,"b"\nc', -0.1 - 0.2, np.float64(-1.5), None]
    header, row = csv.reader(io.StringIO(Table(["=name"], [cells]).to_csv()))
    assert header == ["'=name"]
    assert row == ["'=1+1", "' @SUM(A1)", "'-2", "'+x", "'\tx", 'a,"b"\nc', "-0.30000000000000004", "-1.5", ""]


def test_a_share_is_never_rounded_to_none_or_all():
    assert list(map(percent, [0, 0.0004, 0.25, 0.9996, 1])) == ["0%", "0.04%", "25%", "over 99%", "100%"]


def test_terminal_tables_align_and_obey_no_control_codes():
    assert Table(["a", "b"], [["\x1b[2J", 1234.5], [None, True]]).to_text() == "a     b\n [2J  1,234\n–     yes"
    assert [show(0.000123456), show(10**6), show(-np.inf)] == ["0.0001235", "1,000,000", "-inf"]
