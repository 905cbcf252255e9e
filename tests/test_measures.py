"""Ready measures against python-control's `step_info`."""

import control as ct
import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest

import steepest
from steepest.evaluation import measures

DT, STEPS = 0.05, 400
MODEL = ct.c2d(ct.ss([[0, 1], [-4, -1.2]], [[0], [4]], [[1, 0]], 0), DT)
INFO = ct.step_info(MODEL, T=DT * np.arange(STEPS + 1))
EXPECTED = [INFO["Overshoot"] / 100, INFO["RiseTime"], INFO["SettlingTime"]]
MAKERS = measures.overshoot, measures.rise_time, measures.settling_time


def episode(set_point, start=0.0, limit=np.inf):
    """The model, driven by its set point."""

    def step(s, u, key):
        x = MODEL.A @ s["x"] + MODEL.B[:, 0] * u
        return {"x": x, "k": s["k"] + 1}, 0.0, x[0] > limit

    task = steepest.Plant(
        lambda key: {"x": jnp.array([start, 0]), "k": 0},
        step,
        gymnasium.spaces.Box(-99, 99, (), np.float64),
        STEPS,
        lambda s, key: {"r": set_point(s["k"]), "y": s["x"][0]},
        dt=DT,
    )
    ready = {"settling": measures.settling_time("y", "r", end=0.05 * STEPS)} if limit < np.inf else {}
    result = steepest.evaluate(lambda seen: seen["r"], task, episodes=2, record=True, measures=ready)
    assert all(name in str(result) for name in ready)
    return result.trajectories[0]


def test_every_way_to_name_a_signal_gives_step_info():
    played = episode(lambda k: 1.0)
    ways = [("y", "r"), ("x[0]", 1), (1, 1.0), (lambda e: e.states["x"][:, 0], lambda e: e.observations["r"][0])]
    for way in ways:
        assert [make(*way)(played) for make in MAKERS] == pytest.approx(EXPECTED)
    wide = ct.step_info(MODEL, T=played.time, SettlingTimeThreshold=0.1)["SettlingTime"]
    assert measures.settling_time("y", 1, band=0.1)(played) == pytest.approx(wide)
    assert measures.steady_error("y", 1.25)(played) == pytest.approx(0.25, abs=1e-4)
    assert measures.rise_time("y", 2)(played) == measures.settling_time("y", 2)(played) == np.inf
    # The velocity has no step, so it settles against its own peak.
    speed = abs(played.states["x"][:, 1])
    last = played.time[np.flatnonzero(speed > 0.02 * speed.max())[-1] + 1]
    assert measures.settling_time("x", [1, 0])(played) == pytest.approx(max(last, EXPECTED[2]))
    for measure, message in [
        (measures.overshoot("yy", 1), "Did you mean 'y'"),
        (measures.overshoot(2, 1), "index below 2"),
        (measures.overshoot("x", [1, 2, 3]), "each of 2 channels"),
        (measures.overshoot(lambda e: e.actions), "401 instants"),
        (measures.overshoot("y", lambda e: e.time), "changes at every sample"),
        (measures.overshoot("y", start=99), "nothing lies"),
    ]:
        with pytest.raises(steepest.SteepestError, match=message):
            measure(played)


def test_a_late_step_down_from_an_offset_counts_from_the_step():
    played = episode(lambda k: jnp.where(k < 50, 50.0, 47.0), start=50.0)
    assert [make("y", "r")(played) for make in MAKERS] == pytest.approx(EXPECTED)
    assert measures.settling_time("y", "r", tolerance=0.06)(played) == pytest.approx(EXPECTED[2])
    assert measures.overshoot("y", "r", end=3)(played) == 0
    assert (measures.peak_effort()(played), measures.peak_effort(0, rest=50)(played)) == (50, 3)


def test_an_episode_that_fails_meets_no_bound():
    played = episode(lambda k: 1.0, limit=0.99)
    assert [make("y", "r")(played) for make in (*MAKERS, measures.steady_error)] == [np.inf] * 4
