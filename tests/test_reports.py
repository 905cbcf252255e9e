import csv
import io
import subprocess
import sys

import numpy as np
import pytest
from browser import measured
from hypothesis import given
from hypothesis import strategies as st

from steepest.reports import charts
from steepest.reports.charts import Chart, Series
from steepest.reports.page import Page, Section
from steepest.reports.run import run_page
from steepest.reports.tables import Table, percent, show

MARKUP = '"><script>document.title = 1</script><img src=x> {{ 7 * 7 }} é'


def history(count):
    steps = 100 * np.arange(1, count + 1)
    return [
        {"steps": n, "seconds": n / 1e4, "return": -1e4 / n, "validation": -9e3 / n if n % 300 else None, "kl": 1 / n}
        for n in steps.tolist()
    ]


def page_of_run(rows, label="Pendulum-v1"):
    recipe = {"task": {"label": label, "args": {"g": label}}, "settings": {"max_kl": 0.01}, "target": -5.0}
    result = {"return": -1.25, "return_std": 2.0, "episodes": 16, "failure_rate": 0.0, "chosen": "trpo"}
    result |= {"stopped": "budget", "steps": 12_000, "seconds": 1.5, "evaluation_steps": 800, "notes": [label]}
    result |= {"return_low": -2.0, "return_high": -0.5}
    record = {"recipe": recipe, "plan": {"stages": [{"method": "trpo", "settings": {"max_kl": 0.01}}]}}
    return run_page(record, result, rows, {"numpy": np.__version__})


def points(text):
    return np.array([point.split(",") for point in text.split()], float).reshape(-1, 2)


def test_a_runs_page_fits_narrow_and_wide_screens_and_shows_text_as_text(tmp_path):
    page_of_run(history(120), MARKUP + "x" * 200).write(tmp_path / "report.html")
    for view in measured(tmp_path / "report.html"):
        assert MARKUP in view["text"]
        assert "Return -1.25 (95% interval -2 to -0.5)" in view["text"]
        assert not {"script", "img", "link"} & set(view["tags"])
        assert (view["overflow"], view["requests"]) == (0, 0)
        assert len(view["chart_widths"]) == 3 and min(view["chart_widths"]) > 300
        assert min(view["line_lengths"]) > 300


def test_markup_is_escaped_wherever_it_is_put():
    chart = Chart(*[MARKUP] * 3, [Series(MARKUP, [0, 1], [0, 1])], levels=[(MARKUP, 0.5)], caption=MARKUP)
    html = Page(MARKUP, [MARKUP], [Section(MARKUP, [MARKUP], [chart], [Table([MARKUP], [[MARKUP]], MARKUP)])]).to_html()
    assert html.count("&lt;script&gt;") == 15
    assert "<script" not in html and "<img" not in html


@pytest.mark.parametrize("count", [0, 1, 100_000])
def test_a_runs_page_is_small_for_any_length_of_history(count):
    assert len(page_of_run(history(count)).to_html()) < 100_000


def test_a_page_needs_no_heavy_library():
    code = "import sys, steepest.reports.run; assert not {'matplotlib', 'scipy', 'jax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("log", "values"), [(False, [0, 10, 20, 30]), (True, [1, 10, 100, 1000])])
def test_points_lie_on_the_ticks_of_their_values(log, values):
    drawing = charts.draw(Chart("", "", "", [Series("", values, values)], log_x=log, log_y=log))
    for axis, ticks in enumerate([drawing["x_ticks"], drawing["y_ticks"]]):
        at = {float(label.replace("k", "e3")): pixel for pixel, label in ticks}
        assert points(drawing["shapes"][0]["line"])[:, axis].tolist() == [at[value] for value in values]


def test_close_ticks_get_labels_that_differ():
    labels = [label for _, label in charts.draw(Chart("", "", "", [Series("", [0, 1], [350, 350.001])]))["y_ticks"]]
    assert labels[:2] == ["350", "350.0002"]


@pytest.mark.parametrize("level", [0.0, 1.0])
def test_the_labels_of_close_levels_stay_apart_and_in_view(level):
    drawing = charts.draw(Chart("", "", "", [Series("", [0, 1], [0, 1])], levels=[(name, level) for name in "abc"]))
    heights = [height for *_, height in drawing["levels"]]
    assert min(np.diff(heights)) >= 12 and charts.TOP + 10 < heights[0] < heights[-1] < charts.BOTTOM


@given(st.lists(st.tuples(*[st.floats() | st.none()] * 3), max_size=5), st.booleans(), st.booleans())
def test_any_numbers_are_drawn_inside_the_chart(rows, log_x, log_y):
    x, y, low = ([row[column] for row in rows] for column in range(3))
    drawing = charts.draw(Chart("", "", "", [Series("", x, y, low, y)], log_x, log_y))
    drawn = points(drawing["shapes"][0]["line"])
    assert ((drawn >= [charts.LEFT, charts.TOP]) & (drawn <= [charts.RIGHT, charts.BOTTOM])).all()
    assert 1 <= len(drawing["y_ticks"]) <= 9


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
