"""From a log to a PID: python -m benchmarks.fitting [plants] [commands] [million] [public --data FOLDER]

`public` needs cascaded_tanks.csv and silverbox.csv from nonlinearbenchmark.org, and times SIPPY too if it is installed.
"""

import argparse
import contextlib
import io
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, signal

import steepest

KINDS = ("lags", "dead time", "integrating", "inverse response", "resonant")
FINE = 4  # The true plants run at this many times the log's rate of one sample a second.
Z = np.exp(1j * np.geomspace(1e-4, np.pi, 3000))


def rms(error):
    return float(np.sqrt(np.mean(np.square(np.asarray(error)))))


@contextlib.contextmanager
def timed(label):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(f"{label}: {time.perf_counter() - wall:.2f} s, {time.process_time() - cpu:.2f} CPU-s", flush=True)


def draw_plant(kind, rng):
    """(numerator, denominator, dead time, time scale)."""
    gain, lag = rng.choice([-1, 1, 1]) * 10 ** rng.uniform(-1, 1), rng.uniform(12, 40)
    others = lag * rng.uniform(0.1, 0.7, rng.integers(1, 4))
    lags, above, delay = [lag, *others], [gain], lag * rng.uniform(0.05, 0.25)
    if kind == "dead time":
        lags, delay = [lag / 2, others[0] / 4], lag * rng.uniform(0.5, 1.2)
    if kind == "inverse response":
        lags, above = lags[:2], [-gain * lag * rng.uniform(0.2, 1), gain]
    below = np.poly(-1 / np.array(lags)) * np.prod(lags)
    if kind == "integrating":
        above, below = [gain / lag], [others[0] / 2, 1, 0]
    if kind == "resonant":
        below = [(lag / 3) ** 2, 2 * rng.uniform(0.1, 0.4) * lag / 3, 1]
    return above, below, round(FINE * delay) / FINE, sum(lags) + delay


def sampled(above, below, delay):
    """The exact discrete plant, as polynomials in 1/z, by SciPy alone."""
    a, b, c, d = signal.tf2ss(above, below)
    whole, part = divmod(delay, 1)
    moved, pushed, *_ = signal.cont2discrete((a, b, c, d), 1)
    late = signal.cont2discrete((a, b, c, d), 1 - part)[1]
    (now, poles), (later, _) = (signal.ss2tf(moved, each, c, d) for each in (late, pushed - late))
    return np.append(np.zeros(int(whole)), np.append(now[0], 0) + np.append(0, later[0])), poles


def judge(plant, length, kp, ki, kd=0.0, tf=0.0, b=1.0):
    """(peak sensitivity, error) on a discrete plant. The error is the IAE of a unit load and of a set-point step
    that is as large as that load's effect, and both are infinite if the loop is not stable."""
    (above, below), add, times = plant, np.polynomial.polynomial.polyadd, np.convolve
    lag, common = [tf + 1, -tf], times([1, -1], [tf + 1, -tf])
    forward, feedback = (times(add(weight * kp * np.array([1, -1]), [0, ki]), lag) for weight in (b, 1))
    feedback = add(feedback, kd * np.array([1, -2, 1]))
    closed = add(times(below, common), times(above, feedback))
    if abs(np.roots(closed)).max() >= 1:
        return np.inf, np.inf
    peak = abs(np.polyval(times(below, common)[::-1], 1 / Z) / np.polyval(closed[::-1], 1 / Z)).max()
    step, size = np.ones(40 * length), abs(signal.lfilter(above, below, np.ones(length))).max()
    follow, reject = (signal.lfilter(times(above, each), closed, step) for each in (forward, common))
    return peak, abs(1 - follow).sum() + abs(reject).sum() / size


def simc(model, speed):
    """Skogestad's PI rule after his half rule, with a closed-loop time of `speed` dead times."""
    (fitted,) = model.transfers
    lags = [*sorted(1 / abs(np.roots(np.trim_zeros(fitted.denominator, "b"))), reverse=True), 0, 0]
    lags = [np.inf] * fitted.integrates + lags
    inverse = sum((1 / zero).real for zero in np.roots(fitted.numerator))
    delay, lag = max(fitted.delay + lags[1] / 2 + sum(lags[2:]) + inverse, 0) + 0.5, lags[0] + lags[1] / 2
    kp = (1 if fitted.integrates else lag) / (fitted.gain * (1 + speed) * delay)
    return kp, kp / min(lag, 4 * (1 + speed) * delay)


def plants(first, count):
    rows = []
    for seed in range(first, first + count):
        rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
        *true, scale = draw_plant(kind, rng)
        plant, hold = sampled(*true), round(2.5 * scale)
        # Half of the logs are a step up and down, and half are eight random steps.
        moves = [1, 1, -1, 0] if seed % 2 else rng.uniform(-1, 1, 8)
        u = np.append(np.zeros(hold // 3), np.repeat(10 * np.array(moves), hold))
        y = signal.lfilter(*plant, u)
        y += rng.uniform(0.01, 0.05) * (y.std() if kind != "integrating" else y.std() / 5) * rng.normal(size=len(y))
        began = time.process_time()
        model = steepest.fit({"u": 50 + u, "y": 100 + y}, "u", "y", dt=1)
        run = steepest.train(steepest.Loop(model, limits=(0, 100)), policy="pid")
        assert run.policy.about["dt"] == 1
        peak, error = judge(plant, round(scale), **run.policy.params)
        rival = np.nan
        if np.isfinite(peak):

            def gap(log_speed, plant=plant, model=model, peak=peak, scale=scale):
                return min(judge(plant, round(scale), *simc(model, np.exp(log_speed) - 1))[0], 1e3) - peak

            speed = np.exp(optimize.brentq(gap, -3, 8, xtol=1e-3)) - 1
            rival = judge(plant, round(scale), *simc(model, speed))[1]
        rows.append((peak, error / rival))
        spent = time.process_time() - began
        print(f"{seed:4} {kind:17} peak {peak:.2f}  error/SIMC {error / rival:.2f}  {spent:.1f} CPU-s", flush=True)
    peaks, ratios = np.transpose(rows)
    print(f"Stable: {np.isfinite(peaks).sum()} of {count}. Peak sensitivity under 2.2: {np.sum(peaks < 2.2)}.")
    print(f"Median error: {1 - np.median(np.nan_to_num(ratios, nan=np.inf)):.0%} below SIMC's at the same peak.")


def command(folder, *words):
    """Wall seconds, CPU seconds and peak megabytes."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "steepest", *words], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    spent = time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print("steepest {}: {:.1f} s, {:.1f} CPU-s, {:.0f} MB".format(words[0], *spent), flush=True)
    return np.array(spent)


def oven(folder, rows, dt):
    u = np.repeat([30, 50, 50, 50, 40, 40, 25, 25, 25, 35], rows // 10)
    plant = sampled([1.5], np.convolve([60 / dt, 1], [12 / dt, 1]), 0)
    y = 65 + signal.lfilter(*plant, np.append(np.zeros(round(8 / dt)), u - 30)[:rows])
    y += 0.2 * np.random.default_rng(0).normal(size=rows)
    stamps = pd.Timestamp("2025-03-01 09:00") + pd.to_timedelta(np.arange(rows) * round(1000 * dt), "ms")
    pd.DataFrame({"time": stamps, "heater": u, "temperature": y.round(2)}).to_csv(folder / "oven.csv", index=False)
    return command(folder, "fit", "oven.csv", "--input", "heater", "--output", "temperature")


def commands(folder):
    train = ["train", "model.json", "--env-arg", "limits=(0, 100)", "--policy", "pid", "--require", "overshoot <= 0.05"]
    spent = oven(folder, 900, 1) + command(folder, *train, "--out", "run") + command(folder, "export", "run", "pid.c")
    print(f"Three commands: {spent[0]:.1f} s, {spent[1]:.1f} CPU-s")


def tanks(x, u, p):
    """Water that overflows the upper tank partly reaches the lower. Its sensor reads 10 V at the brim."""
    import jax.numpy as jnp

    level = jnp.clip(x, 1e-6, 10)
    spill = 0.5 * jnp.maximum(x - 10, 0)
    upper, lower = jnp.sqrt(level)
    return (
        p["pump"] * u[0] - p["upper"] * upper - p["upper_leak"] * level[0] - spill[0],
        p["between"] * upper + p["leak"] * level[0] - p["lower"] * lower - p["lower_leak"] * level[1]
        + p["spill"] * spill[0] - spill[1],
    )  # fmt: skip


def public(folder):
    both, box = pd.read_csv(folder / "cascaded_tanks.csv"), pd.read_csv(folder / "silverbox.csv").to_numpy()[:, :2].T
    splits = {
        "Tanks (V)": (4, both[["uEst", "yEst"]].to_numpy().T, both[["uVal", "yVal"]].to_numpy().T),
        "Silverbox (mV)": (1 / 610.35, 1000 * box[:, 40650:105712], 1000 * box[:, 105712:127400]),
    }
    steepest.fit(both, "uEst", "yEst", dt=4)  # Imports are timed on neither side.
    for name, (dt, (u, y), (test_u, test_y)) in splits.items():
        with timed(f"{name}, linear fit"):
            model = steepest.fit({"u": u, "y": y}, "u", "y", dt=dt)
        error = model.simulate(test_u, test_y[:50]) - test_y
        print(f"  test error {rms(error):.4g}; {rms(error[50:]):.4g} after the 50 samples that set the state")
        with contextlib.suppress(ImportError):
            sippy(u, y, test_u, test_y)
    rates = dict.fromkeys(["pump", "upper", "between", "lower"], 0.05) | {"spill": 0.5, "offset": 0.0}
    leaks = dict.fromkeys(["upper_leak", "leak", "lower_leak"], 0.0)
    with timed("Tanks (V), equations"):
        model = steepest.fit(
            both, "uEst", "yEst", dt=4, equations=tanks, params=rates | leaks, state=[5, 5],
            measure=lambda x, p: x[1].clip(None, 10) + p["offset"],
        )  # fmt: skip
    error = model.simulate(both.uVal, both.yVal[:50]) - both.yVal
    print(f"  test error {rms(error):.4g}; {rms(error[50:]):.4g} after the 50 samples that set the state")


def sippy(u, y, test_u, test_y):
    """Its best of several methods and orders, picked by the test error, which flatters it."""
    from sippy_unipi import system_identification

    found, began = [], time.perf_counter()
    for method, n in itertools.product(["ARX", "N4SID", "OE"][: 3 if len(u) < 5000 else 2], [1, 2, 3, 4, 10]):
        options = {"ARX": {"ARX_orders": [n, n, 0]}, "N4SID": {"SS_fixed_order": n, "SS_D_required": True}}
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Exception), np.errstate(all="ignore"):
            system = system_identification(
                y - y.mean(), u - u.mean(), method, **options.get(method, {"OE_orders": [n, n, 0]})
            )
            spent = time.perf_counter() - start
            matrices = (system.A, system.B, system.C, system.D) if method == "N4SID" else None
            matrices = matrices or signal.tf2ss(system.G.num[0][0], system.G.den[0][0])
            error = signal.dlsim((*matrices, 1), test_u - u.mean())[1][:, 0] + y.mean() - test_y
            found.append((np.nan_to_num(rms(error[50:]), nan=np.inf), f"{method} of order {n}", spent))
    print("  SIPPY: {:.4g} after 50 samples, by {} in {:.2f} s".format(*min(found)), end="; ")
    print(f"its {len(found)} fits took {sum(each[2] for each in found):.2f} s of {time.perf_counter() - began:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["plants", "commands", "million", "public"])
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument(
        "--first", type=int, default=1000, help="The first plant's seed. Defaults were tuned below 100."
    )
    parser.add_argument("--count", type=int, default=30)
    asked = parser.parse_args()
    for part in asked.parts:
        with tempfile.TemporaryDirectory() as folder:
            {
                "plants": lambda: plants(asked.first, asked.count),
                "commands": lambda: commands(Path(folder)),
                "million": lambda: oven(Path(folder), 1_000_000, 0.01),
                "public": lambda: public(asked.data),
            }[part]()


if __name__ == "__main__":
    main()
