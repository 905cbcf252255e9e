"""Margins against python-control, on loops that are built a second time as state-space models."""

import control as ct
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import steepest
from steepest.evaluation.margins import Analyser, margins, obstacle
from steepest.policy.shapes import MLP
from steepest.tasks.policies import as_policy, network_for

DT = 0.05
Z = ct.tf([1, 0], [1], DT)


def box(limit, *shape):
    return gymnasium.spaces.Box(-limit, limit, shape)


def sampled(a, b, c):
    return ct.c2d(ct.ss(a, b, c, 0), DT)


def response(system, count=4000):
    """On a grid that is dense around every pole."""
    poles = system.poles()
    near = abs(np.angle(poles))[:, None] + (1 - abs(poles))[:, None] * np.linspace(-3, 3, 61)
    angles = np.unique(np.append(np.geomspace(1e-6, np.pi, count), near).clip(1e-6, np.pi))
    return angles / DT, np.moveaxis(system(np.exp(1j * angles), squeeze=False), 2, 0)


def expected(loop):
    """A loop transfer's margins. Each channel is broken with the others closed."""
    s = ct.feedback(ct.ss([], [], [], np.eye(loop.ninputs), DT), loop)
    frequencies, values = response(s)
    factors, lags, delays = [0, np.inf], [], [np.inf]
    for channel in range(loop.ninputs):
        own = 1 / values[:, channel, channel] - 1
        gains, phases, _, _, crossovers, _ = ct.stability_margins(ct.frd(own, frequencies, smooth=True), returnall=True)
        factors += [*gains, *(-1 / end.real for end in own[[0, -1]] if abs(end.imag) < -1e-2 * end.real)]
        lags, delays = [*lags, *phases], [*delays, *np.radians(phases % 360) / crossovers]
    up, down = min(f for f in factors if f > 1), max(f for f in factors if f < 1)
    return {
        "spectral_radius": abs(s.poles()).max(),
        "peak_sensitivity": np.linalg.norm(values, 2, axis=(1, 2)).max(),
        "gain_margin": min(up, 1 / max(down, 1e-9)),
        "phase_margin": min(np.abs(lags), default=np.inf),
        "delay_margin": min(delays),
    }


def agree(found, loop, index=0, side=""):
    radius = abs(ct.feedback(loop, np.eye(loop.ninputs)).poles()).max()
    assert found.spectral_radius[index] - 1 == pytest.approx(radius - 1, rel=2e-3)
    assert found.stable[index] == (radius < 1)
    wanted = {"peak_sensitivity": np.inf, "gain_margin": 1, "phase_margin": 0, "delay_margin": 0}
    for name, value in (expected(loop) if radius < 1 else wanted).items():
        if name in wanted:
            assert getattr(found, name + side)[index] == pytest.approx(value, rel=3e-3), name


def servo(model, delay=0, set_point=lambda t: 1.0 * (t > 1), uncertain=False, noisy=False):
    """A linear model with a delay, clocks, a load step, a running total and an observed set point."""

    def noise(key):
        return jax.random.normal(key) if noisy else 0

    def reset(key):
        gain = jax.random.uniform(key, minval=0.8, maxval=1.2) if uncertain else 1.0
        return {
            "x": jnp.zeros(model.nstates),
            "line": jnp.zeros(delay + 1),
            "gain": gain,
            "t": 0.0,
            "k": 0,
            "used": 0.0,
        }

    def step(s, u, key):
        line = jnp.append(u, s["line"][:-1])
        x = model.A @ s["x"] + model.B[:, 0] * (s["gain"] * line[-1] + 0.1 * (s["k"] > 60) + noise(key) / 9)
        moved = {"x": x, "line": line, "t": s["t"] + DT, "k": s["k"] + 1, "used": s["used"] + u**2}
        return s | moved, -((set_point(s["t"]) - model.C[0] @ x) ** 2), False

    def observe(s, key):
        return {"r": set_point(s["t"]), "y": model.C[0] @ s["x"] + 0.01 * noise(key)}

    return steepest.Plant(reset, step, box(3.0), 120, observe, dt=DT)


def pid(p, seen, memory):
    error, (integral, previous) = seen["r"] - seen["y"], memory
    wanted = p["kp"] * error + integral - p["kd"] * (seen["y"] - previous) / DT
    return wanted, (integral + jnp.where(abs(wanted) > 3, 0, p["ki"] * error * DT), seen["y"])


def numpy_pid(p, seen, memory):
    error, (integral, previous) = seen["r"] - seen["y"], memory
    wanted = p["kp"] * error + integral - p["kd"] * (seen["y"] - previous) / DT
    if abs(wanted) <= 3:
        integral = integral + p["ki"] * error * DT
    return float(np.clip(wanted, -3, 3)), (integral, seen["y"])


def pid_model(kp, ki, kd):
    return ct.ss(kp + (ki * DT / (Z - 1) if ki else 0) + kd * (Z - 1) / Z / DT)


def tuned(*gains, law=pid):
    return steepest.Controller(law, dict(zip(("kp", "ki", "kd"), gains, strict=True)), (0.0, 0.0))


def states(policy, task, name, episodes):
    return [each.states[name][0] for each in steepest.evaluate(policy, task, episodes, record=True).trajectories]


LAG = sampled([[-1, 0], [2, -2]], [[1], [0]], [[0, 1]])
DELAYED, DELAYED_MODEL = servo(LAG, 6, uncertain=True, noisy=True), LAG * ct.ss(1 / Z**6)


@pytest.mark.parametrize("law", [pid, numpy_pid])
def test_a_pid_on_the_scenarios_that_evaluate_plays(law):
    policy = tuned(2, 1, 0.3, law=law)
    found = margins(policy, DELAYED, episodes=2)
    for index, gain in enumerate(states(policy, DELAYED, "gain", 2)):
        agree(found, gain * DELAYED_MODEL * pid_model(2, 1, 0.3), index)
    assert found.peak_sensitivity_at_outputs == pytest.approx(found.peak_sensitivity_at_inputs)
    assert "Stable in 2 of 2" in str(found)


def test_a_population_with_saturating_reversed_and_zero_gains():
    gains = [(1, 0.5, 0), (40, 9, 0), (-5, -2, 0), (2, 0, 0.2), (0, 0, 0), (300, 0.01, 9)]
    policy = as_policy(tuned(1, 1, 1), DELAYED)
    analyser, weights = Analyser(DELAYED, policy.actor), policy.weights._replace(params=np.array(gains, float))
    played = steepest.evaluate(policy, DELAYED, 1, record=True).trajectories[0]
    found = analyser(weights, [played.seed])
    for member, each in enumerate(gains):
        if any(each):
            agree(found, played.states["gain"][0] * DELAYED_MODEL * pid_model(*each), (member, 0))
    assert (found.spectral_radius[4, 0], found.peak_sensitivity[4, 0]) == pytest.approx((np.exp(-DT), 1))
    assert "not stable in 3 of 6" in str(found)
    alone = analyser(weights._replace(params=weights.params[3]), [5, played.seed], names=[])
    assert set(alone.values) == {"spectral_radius", "stable"}
    assert alone.spectral_radius[1] == pytest.approx(found.spectral_radius[3, 0], rel=1e-12)
    with pytest.raises(steepest.SteepestError, match="Did you mean 'phase_margin'"):
        analyser(weights, [0], ["phase_margins"])


@pytest.mark.parametrize(
    ("a", "b", "gains"),
    [
        ([[0, 1], [1, 0]], [[0], [1]], (2.5, 0.5, 2)),  # Unstable at low gain.
        ([[0, 1, 0], [-400, -0.01, 400], [0, 0, -1]], [[0], [0], [1]], (0.006, 0.004, 0)),  # A sharp resonance.
    ],
)
def test_hard_frequency_responses(a, b, gains):
    model = sampled(a, b, np.eye(1, len(a)))
    task, policy = servo(model), tuned(*gains)
    found = margins(policy, task, episodes=1)
    assert found.stable[0]
    agree(found, model * pid_model(*gains))
    assert (found.gain_margin_down < found.gain_margin_up)[0] == (len(a) == 2)


@pytest.mark.parametrize("inputs", [1, 2])
def test_state_feedback_at_the_inputs_and_the_outputs(inputs):
    rng = np.random.default_rng(3)
    model = sampled(rng.normal(size=(3, 3)), rng.normal(size=(3, inputs)), np.eye(3))
    system = steepest.LinearSystem(model, Q=np.eye(3), R=np.eye(inputs), noise_std=0.1)
    found, gain = margins(system.K, system, episodes=3), ct.ss([], [], [], system.K, DT)
    agree(found, gain * model, 2, "_at_inputs")
    agree(found, model * gain, 2, "_at_outputs")
    sides = [found.peak_sensitivity_at_inputs[0], found.peak_sensitivity_at_outputs[0]]
    assert sides[1] > sides[0] and found.peak_sensitivity[0] == sides[inputs - 1]


def pendulum():
    def derivative(x, u):
        return jnp.array([x[1], 9 * jnp.sin(x[0]) - 0.5 * x[1] + u])

    return steepest.Plant.continuous(
        lambda key: jnp.array([0.2, 0]), derivative, lambda x, u: jnp.cos(x[0]), box(20.0), 200, DT
    )


def test_a_pendulum_that_falls_is_judged_upright():
    task, model = pendulum(), sampled([[0, 1], [9, -0.5]], [[0], [1]], np.eye(2))
    for gain in ([[20.0, 4]], [[6.0, 4]], [[0.0, 0]]):
        agree(margins(gain, task, episodes=1), ct.ss([], [], [], gain, DT) * model)


def test_a_network_with_history():
    task = steepest.Plant(
        lambda key: jnp.ones(2), lambda x, u, key: (LAG.A @ x + LAG.B @ u, 0.0, False), box(2.0, 1), 50,
        lambda x, key: x[1:], dt=DT,
    )  # fmt: skip
    network, rng = network_for(MLP((4,), history=2), task), np.random.default_rng(1)
    weights = network.initial(rng)._replace(params=rng.normal(0, 0.4, network.size).astype(np.float32))
    (w1, b1), (w2, b2) = network.layers(weights.params.astype(float))
    # The plant's gain at rest is 1, so the observation, the one before and the last action are all equal there.
    rest = scipy.optimize.brentq(lambda u: 2 * (np.tanh(u * w1.sum(0) + b1) @ w2 + b2).item() - u, -2, 2)
    now, before, last = 2 * (w1 / np.cosh(rest * w1.sum(0) + b1) ** 2) @ w2[:, 0]
    law = ct.ss(ct.tf([-now, -before], [1, -last], DT))
    agree(margins(steepest.Policy(network, weights), task, episodes=1), law * LAG)


def test_a_nonlinear_tank_after_its_set_point_steps():
    def level(x):
        return jnp.where(x["t"] > 1, 4.0, 1.0)

    task = steepest.Plant.continuous(
        lambda key: {"h": 1.0, "t": 0.0},
        lambda x, u: {"h": u - jnp.sqrt(x["h"]), "t": 1.0},
        lambda x, u: -abs(level(x) - x["h"]),
        box(3.0), 60, DT,
        observe=lambda x, key: {"r": level(x), "y": x["h"]},
        disturb=lambda x, key: x | {"h": x["h"] + 0.05 * jax.random.normal(key)},
    )  # fmt: skip
    for gains in ((1, 0.3, 0), (60, 1, 0)):
        agree(margins(tuned(*gains), task, episodes=1), sampled(-0.25, 1, 1) * pid_model(*gains))


def test_a_drive_trains_turning_is_not_a_pole():
    """Both angles grow without end, and only their difference acts on the speeds."""
    a = np.array([[0, 0, 1, 0], [0, 0, 0, 1], [-9, 9, -1, 0], [9, -9, 0, -1]])
    task, policy = servo(sampled(a, np.eye(4, 1, -2), np.eye(1, 4, 2))), tuned(2, 1, 0)
    twist = sampled([[0, 1, -1], [-9, -1, 0], [9, 0, -1]], np.eye(3, 1, -1), np.eye(1, 3, 1))
    agree(margins(policy, task, episodes=1), twist * pid_model(2, 1, 0))


def test_an_unstable_mode_that_nothing_observes_is_a_pole():
    found = margins(tuned(1, 1, 0), servo(sampled(np.diag([-1, 0.2]), [[1], [1]], [[1, 0]])), episodes=1)
    assert found.spectral_radius[0] == pytest.approx(np.exp(0.2 * DT)) and not found.stable[0]


def flow(derivative, start, limit=3.0, set_point=0.0):
    def observe(x, key):
        return {"r": set_point, "y": x[0]}

    return steepest.Plant.continuous(
        lambda key: jnp.array(start), derivative, lambda x, u: -(x[0] ** 2), box(limit), 100, DT, observe=observe
    )


def test_a_band_of_control_too_narrow_for_any_guess_to_hit():
    task = flow(lambda x, u: [x[1] - x[0], u - x[1]], [5.0, 9], set_point=2.0)
    agree(
        margins(tuned(5000, 9, 0), task, 1), sampled([[-1, 1], [0, -1]], [[0], [1]], [[1, 0]]) * pid_model(5000, 9, 0)
    )


def test_a_slow_pole_in_tiny_units_is_kept():
    task = flow(lambda x, u: [x[1], 1e-9 * (u + 0.2) - x[1]], [1e-9, 0])
    model = sampled([[0, 1], [0, -1]], [[0], [1]], [[1, 0]]) * pid_model(1, 1e-3, 0)
    found = margins(tuned(1e9, 1e6, 0), task, 1)
    assert 1 - found.spectral_radius[0] == pytest.approx(1 - abs(ct.feedback(model).poles()).max(), rel=1e-3)


def test_a_second_sample_rate_has_no_margins():
    def law(p, seen, memory):
        slow = jnp.where(memory[0] % 10 == 0, -seen["y"], memory[1])
        return slow - seen["y"], (memory[0] + 1, slow)

    with pytest.raises(steepest.SteepestError, match="second sample rate"):
        margins(steepest.Controller(law, {}, (0, 0)), flow(lambda x, u: u - x, [1.0]), 1)


def ring_buffer():
    def step(s, u, key):
        x = 0.9 * s["x"] + 0.1 * s["ring"][s["k"] % 4]
        return {"x": x, "ring": s["ring"].at[s["k"] % 4].set(u), "k": s["k"] + 1}, -(x**2), False

    def observe(s, key):
        return {"r": 0.0, "y": s["x"]}

    return steepest.Plant(lambda key: {"x": 1.0, "ring": jnp.zeros(4), "k": 0}, step, box(3.0), 50, observe, dt=DT)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: servo(LAG, set_point=lambda t: 0.01 * t), "changing with time"),
        (lambda: flow(lambda x, u: [u - x[0] + x[1], x[2], -x[1]], [0.0, 1, 0]), "changing with time"),
        (lambda: flow(lambda x, u: [jnp.cos(x[1]) - x[0], 2 + 0.1 * u], [0.0, 0]), "gait"),
        (ring_buffer, "changing with time"),
    ],
)
def test_nothing_is_invented_without_an_equilibrium(make, reason):
    with pytest.raises(steepest.SteepestError, match=f"No margins in 2 of 2 scenarios.*{reason}"):
        margins(tuned(1, 1, 0), make(), episodes=2)


def test_scenarios_without_margins_are_nan_beside_those_with():
    task, policy = servo(LAG, set_point=lambda t: 3.1, uncertain=True), tuned(1, 1, 0)
    found, reachable = margins(policy, task, episodes=8), 3 * np.array(states(policy, task, "gain", 8)) + 0.1 > 3.1
    assert 0 < reachable.sum() < 8 and found.exists.tolist() == found.stable.tolist() == reachable.tolist()
    assert np.isnan(found.phase_margin[~reachable]).all() and np.isfinite(found.worst["phase_margin"])
    assert "saturation" in found.notes[0]


def test_tasks_that_can_have_no_margins():
    def make(space, step):
        return steepest.Plant(lambda key: 1.0, lambda x, u, key: (step(x), 0.0, False), space, 5)

    law = steepest.Controller(lambda p, y, memory: (0, memory), {})
    for task, reason in [
        (make(gymnasium.spaces.Discrete(2), lambda x: x), "discrete"),
        (make(box(1.0), float), "cannot be differentiated"),
        ("Pendulum-v1", "neither a Plant"),
    ]:
        with pytest.raises(steepest.SteepestError, match=reason):
            margins(law, task)
    assert obstacle(DELAYED, as_policy(law, DELAYED).actor) is None
