"""Fitting simulated logs, whose plants are known."""

import functools
import json

import control
import numpy as np
import pandas as pd
import pytest
from scipy import signal
from typer.testing import CliRunner

import steepest
from steepest import SteepestError
from steepest.cli import app
from steepest.identification import logs


def respond(numerator, denominator, delay, u, dt=1.0):
    """By SciPy, at four times the rate, so that a dead time may be a quarter of a sample."""
    fine = np.append(np.zeros(round(4 * delay / dt)), np.repeat(u, 4))[: 4 * len(u)]
    above, below, _ = signal.cont2discrete((numerator, denominator), dt / 4)
    return signal.lfilter(above[0], below, fine)[::4]


def steps(length, hold, seed=0):
    levels = np.random.default_rng(seed).uniform(-1, 1, length // hold + 1)
    return np.repeat(np.append(0, levels), hold)[:length]


def noise(length, size, seed=1):
    return size * np.random.default_rng(seed).normal(size=length)


@functools.cache
def oven():
    u = 40 + 10 * steps(300, 50).round(1)
    y = 1200 + respond([30], [20, 1], 5.5, u - 40) + noise(300, 1)
    return pd.DataFrame({"time": np.arange(300.0), "heater": u, "temperature": y.round(2)})


@pytest.mark.parametrize(
    ("numerator", "denominator", "delay"),
    [
        ([2], [30, 1], 7.25),
        ([-0.5], [300, 40, 1], 12),
        ([0.05], [8, 1, 0], 3),
        ([-20, 1], [200, 30, 1], 2),
        ([3], [25, 1.5, 1], 4.5),
    ],
)
def test_a_fit_recovers_the_plant(numerator, denominator, delay):
    u, other = steps(700, 70), steps(400, 25, seed=5)
    y = respond(numerator, denominator, delay, u)
    model = steepest.fit({"u": u + 50, "y": 20 + y + noise(700, 0.01 * y.std())}, "u", "y", dt=1)
    (found,) = model.transfers
    assert (len(found.numerator), len(found.denominator)) == (len(numerator), len(denominator))
    assert found.delay == pytest.approx(delay, abs=0.5)
    assert model.noise == pytest.approx(0.01 * y.std(), rel=0.15)
    expected = respond(numerator, denominator, delay, other)
    assert model.simulate(other + 50) == pytest.approx(20 + expected, abs=0.03 * np.ptp(expected))


def test_a_log_that_begins_in_mid_response_keeps_its_dead_time():
    u = np.tile(np.repeat([1.0, -1], 90), 4)
    y = respond([2], [20, 1], 30, u) + noise(720, 0.02)
    (found,) = steepest.fit({"u": u[25:], "y": y[25:]}, "u", "y", dt=1).transfers
    assert (found.gain, *found.denominator, found.delay) == pytest.approx((2, 20, 1, 30), rel=0.02)


def test_a_tank_that_starts_out_of_balance_gives_its_resting_inflow():
    u = 30 + 5 * steps(500, 40)
    model = steepest.fit({"u": u, "y": 2 + 0.01 * np.cumsum(np.append(0, u[:-1] - 28)) + noise(500, 0.02)}, "u", "y", 1)
    assert model.transfers[0].integrates
    assert model.u0 == pytest.approx(28, abs=0.05)


def test_each_pair_of_a_column_gets_its_own_lag_and_dead_time():
    u = np.column_stack([steps(500, 40), steps(500, 55, seed=3)])
    true = [(12.8, 16.7, 1), (-18.9, 21, 3), (6.6, 10.9, 7)]
    parts = [respond([k], [lag, 1], delay, u[:, at % 2]) for at, (k, lag, delay) in enumerate(true)]
    log = {"a": u[:, 0], "b": u[:, 1], "top": parts[0] + parts[1] + noise(500, 0.1), "low": parts[2] + noise(500, 0.1)}
    model = steepest.fit(log, ["a", "b"], ["top", "low"], dt=1)
    assert [each[:2] for each in model.transfers] == [(0, 0), (0, 1), (1, 0)]
    found = [(each.gain, each.denominator[0], each.delay) for each in model.transfers]
    assert np.array(found) == pytest.approx(np.array(true), rel=0.02, abs=0.2)
    moved = np.vstack([model.u0 + 1, model.u0 - 1, u])
    oracle = control.forced_response(model.to_control(), U=(moved - model.u0).T).outputs.T + model.y0
    assert model.simulate(moved) == pytest.approx(oracle)
    assert model.to_control(pade=3).dcgain()[0] == pytest.approx([found[0][0], found[1][0]])


def test_the_draws_spread_as_repeated_fits_do():
    u = np.repeat([0.0, 1], [20, 100])
    y = respond([2], [15, 1], 4, u)
    models = [steepest.fit({"u": u, "y": y + noise(120, 0.05, seed)}, "u", "y", dt=1) for seed in range(8)]
    claimed = np.median([np.std([draw[0].gain for draw in model.draws]) for model in models])
    assert 0.4 < claimed / np.sqrt(np.mean([(model.transfers[0].gain - 2) ** 2 for model in models])) < 2.5


def test_a_long_log_is_searched_in_brief_and_refined_in_full():
    u = steps(100_000, 9000)
    log = {"u": u, "y": respond([3], [20, 1], 4, u, dt=0.01) + noise(len(u), 0.1)}
    (found,) = steepest.fit(log, "u", "y", dt=0.01).transfers
    assert (found.gain, *found.denominator, found.delay) == pytest.approx((3, 20, 1, 4), rel=0.01)


def test_gaps_uneven_times_and_wild_readings_leave_the_plant():
    u = steps(4000, 300)
    log = pd.DataFrame({"t": np.arange(4000) / 10, "u": u, "y": respond([2], [12, 1], 3, u, 0.1) + noise(4000, 0.01)})
    kept = np.cumsum(np.random.default_rng(0).integers(3, 8, 700))
    log = log.iloc[kept[(kept < 1100) | (kept > 1600)]].copy()
    log.iloc[50, 2] = -9999
    model = steepest.fit(log, "u", "y")
    assert model.transfers[0].gain == pytest.approx(2, rel=0.02)
    assert model.transfers[0].delay == pytest.approx(3, abs=0.5)
    assert "-9999" in model.notes[0] and "missing" in model.notes[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda log: log.assign(heater=3), "never moves"),
        (lambda log: log[40:60], "too few samples"),
        (lambda log: log.assign(temperature=noise(300, 1)), "too poor"),
        (lambda log: log.drop(columns="time"), "--dt"),
        (lambda log: log.assign(time=log.time % 200), "backwards on row 200"),
        (lambda log: log.assign(time=log.time // 5), "repeats its times"),
        (lambda log: log.assign(time=45000 + log.time / 86400), "spreadsheet's date"),
        (lambda log: log.rename(columns={"heater": "heatr"}), "Did you mean 'heatr'"),
        (lambda log: log.to_numpy(), "a DataFrame or a dict"),
    ],
)
def test_a_log_that_cannot_support_a_model_says_why(change, message):
    with pytest.raises(SteepestError, match=message):
        steepest.fit(change(oven()), "heater", "temperature")


def dated(layout):
    return (pd.Timestamp("2025-02-01 23:58") + pd.to_timedelta(oven().time, "s")).dt.strftime(layout)


SAVED = {
    "tabs": lambda log: log.to_csv(sep="\t", index=False),
    "spaces": lambda log: log.to_string(index=False),
    "decimal commas": lambda log: log.to_csv(sep=";", decimal=",", index=False),
    "thousands": lambda log: log.assign(temperature=log.temperature.map("{:,.2f}".format)).to_csv(),
    "title and units": lambda log: "\ufeffOven 3, heater test\n\n" + log.to_csv().replace("\n", "\n,s,%,°C\n", 1),
    "blank rows": lambda log: log.to_csv().replace("\n", "\r\n\r\n,,,\r\n"),
    "other names": lambda log: log.set_axis(["Time", " HEATER ", "Temperature [°C]"], axis=1).to_csv(),
    "minutes": lambda log: log.assign(time=log.time / 60).rename(columns={"time": "time (min)"}).to_csv(),
    "Unix milliseconds": lambda log: log.assign(time=1.7e12 + 1000 * log.time).to_csv(),
    "newest first": lambda log: log[::-1].to_csv(),
    "ISO dates": lambda log: log.assign(time=dated("%Y-%m-%dT%H:%M:%SZ")).to_csv(),
    "day first": lambda log: log.assign(time=dated("%d/%m/%Y %H:%M:%S")).to_csv(),
    "month first": lambda log: log.assign(time=dated("%m/%d/%Y %I:%M:%S %p")).to_csv(),
    "clock": lambda log: log.assign(time=dated("%H:%M:%S")).to_csv(),
    "date and clock": lambda log: log.assign(Date=dated("%d.%m.%Y"), time=dated("%H:%M:%S")).to_csv(sep=";"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_log_reads_the_same_however_it_was_saved(form, tmp_path):
    (path := tmp_path / "log.csv").write_bytes(SAVED[form](oven()).encode())
    log = logs.read(path, ["heater"], ["temperature"], None, None, None)
    assert np.hstack([log.u, log.y]) == pytest.approx(oven().to_numpy()[:, 1:], rel=1e-12)
    assert (log.dt, log.notes) == (1, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t\tu\ty\n0\t1\t1,250\n1\t2\t1,375\n", "--decimal"),
        ("t,u,y\n0,1,20,5\n1,2,20,75\n", "more fields"),
        ("t,u,y\n0,1,20\n\n1,2,2O.5\n", "line 4, '2O.5'"),
        ("t,u,u,y\n0,1,2,3\n", "twice"),
        ("t\0,\0u\0,\0y\0", "UTF-8"),
    ],
)
def test_an_ambiguous_file_is_refused(text, message, tmp_path):
    (path := tmp_path / "log.csv").write_text(text)
    with pytest.raises(SteepestError, match=message):
        steepest.fit(path, "u", "y")


@pytest.mark.parametrize(("root", "compiles"), [(lambda x: x**0.5, True), (np.sqrt, False)])
def test_equations_give_physical_parameters_and_a_linearisation(root, compiles):
    u, level = 1 + 0.5 * steps(100, 20), [1.0]
    for inflow in np.repeat(u, 200):
        level.append(level[-1] + (0.3 * inflow - 0.2 * level[-1] ** 0.5) / 200)
    log = {"u": u, "y": np.array(level[:-1:200]) + noise(100, 0.002)}
    guesses = {"params": {"pump": 0.5, "drain": 0.4}, "state": [1.2]}
    model = steepest.fit(log, "u", "y", 1, equations=lambda x, u, p: p["pump"] * u - p["drain"] * root(x), **guesses)
    assert model.physics._compiles == compiles
    assert model.params == pytest.approx({"pump": 0.3, "drain": 0.2}, rel=0.01)
    assert model.simulate(u[50:], log["y"][50:60]) == pytest.approx(level[10_000:-1:200], abs=0.01)
    assert model.transfers[0].gain == pytest.approx(2 * 1.5**2 * model.u0[0], rel=0.02)


def test_the_command_writes_a_model_that_loads_and_a_page(tmp_path):
    oven().assign(fan=steps(300, 35, seed=4)).to_csv(tmp_path / "log.csv")
    arguments = ["fit", tmp_path / "log.csv", "--input", "heater", "fan", "--output", "temperature"]
    result = CliRunner().invoke(app, list(map(str, [*arguments, "--out", out := tmp_path / "oven.json"])))
    assert "heater -> temperature" in result.output and "fan ->" not in result.output
    assert "simulated" in out.with_suffix(".html").read_text(encoding="utf-8")
    model = steepest.Model.load(out)
    assert model.simulate(oven().assign(fan=0)) == pytest.approx(oven().temperature, abs=5)
    stored = json.loads(out.read_text())
    stored["transfers"][0]["delay"] = -1
    out.write_text(json.dumps(stored))
    with pytest.raises(SteepestError, match="damaged"):
        steepest.Model.load(out)
