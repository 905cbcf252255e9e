"""`train` with no flags on smooth plants: the cost that it ends at, and the CPU time of the whole process.

    python -m benchmarks.first_order quadrotor --seed 0

It uses only the public interface, so it also runs on an earlier release.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box

import steepest


def scattered(*half_widths):
    return lambda key: np.array(half_widths) * jax.random.uniform(key, (len(half_widths),), minval=-1)


def quadrotor():
    """12 states and 4 thrusts, from up to 1 m and 0.3 rad away. Its LQR costs 30.1."""
    mass, arm, inertia = 0.5, 0.17, np.array([3.2e-3, 3.2e-3, 5.5e-3])
    mixer = np.array([[0, arm, 0, -arm], [-arm, 0, arm, 0], [0.016, -0.016, 0.016, -0.016]])

    def rates(x, u):
        (sr, sp, sy), (cr, cp, cy), w = jnp.sin(x[3:6]), jnp.cos(x[3:6]), x[9:]
        up, turn = jnp.array([cr * sp * cy + sr * sy, cr * sp * sy - sr * cy, cr * cp]), w[1] * sr + w[2] * cr
        angles = jnp.array([w[0] + turn * sp / cp, w[1] * cr - w[2] * sr, turn / cp])
        spin = (mixer @ u - jnp.cross(w, inertia * w)) / inertia
        return jnp.concatenate([x[6:9], angles, up * u.sum() / mass - np.array([0, 0, 9.81]), spin])

    def reward(x, u):
        return -(np.repeat([1, 0.5, 0.1, 0.01], 3) @ x**2 + 0.1 * ((u - mass * 9.81 / 4) ** 2).sum())

    def lost(x):
        return (abs(x[:3]).max() > 5) | (abs(x[3:5]).max() > 1.4)

    reset = scattered(*np.repeat([1, 0.3, 0.5, 0.5], 3))
    return steepest.Plant.continuous(reset, rates, reward, Box(0, 4, (4,)), 200, 0.02, substeps=1, terminated=lost)


def swing_up():
    """A cart-pole that starts hanging."""

    def rates(x, u):
        sin, cos = jnp.sin(x[1]), jnp.cos(x[1])
        push = (u[0] + 0.05 * x[3] ** 2 * sin) / 1.1
        turn = (9.81 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
        return jnp.array([x[2], x[3], push - 0.05 * turn * cos / 1.1, turn])

    return steepest.Plant.continuous(
        lambda key: np.array([0, np.pi, 0, 0]) + scattered(0.2, 0.2, 0.2, 0.2)(key),
        rates,
        lambda x, u: jnp.cos(x[1]) - 1 - 0.05 * x[0] ** 2 - 0.001 * (x[3] ** 2 + u[0] ** 2),
        Box(-10, 10, (1,)),
        150,
        0.04,
        substeps=1,
        observe=lambda x, key: jnp.array([x[0], jnp.sin(x[1]), jnp.cos(x[1]), x[2], x[3]]),
    )


def chain():
    """15 masses on hardening springs, so 30 states, to be brought to rest by forces on five of them."""

    def rates(x, u):
        stretch = jnp.diff(x[:15], prepend=0.0, append=0.0)
        force = jnp.diff(4 * stretch + 2 * stretch**3) - 0.02 * x[15:]
        return jnp.concatenate([x[15:], force + np.eye(15)[:, 1::3] @ u])

    def reward(x, u):
        return -(x @ x + 0.1 * u @ u) / 10

    return steepest.Plant.continuous(scattered(*[0.5] * 30), rates, reward, Box(-2, 2, (5,)), 150, 0.1, substeps=1)


def arm():
    """Two links under gravity, to be moved to a pose that each episode draws."""

    def rates(state, u):
        (a, b), (da, db) = state["q"], state["v"]
        m11, m12, bend = 1.6 + jnp.cos(b), 0.3 + 0.5 * jnp.cos(b), 0.5 * jnp.sin(b)
        second = u[1] - bend * da**2 - 3 * jnp.cos(a + b) - 0.2 * db
        first = u[0] + bend * db * (2 * da + db) - 9 * jnp.cos(a) - 3 * jnp.cos(a + b) - 0.2 * da
        speeding = jnp.array([0.3 * first - m12 * second, m11 * second - m12 * first]) / (0.3 * m11 - m12**2)
        return {"q": state["v"], "v": speeding}

    def reset(key):
        q, goal = scattered(1, 1, 1, 1)(key).reshape(2, 2)
        return {"q": q, "v": jnp.zeros(2), "goal": goal}

    def reward(state, u):
        return -(((state["q"] - state["goal"]) ** 2).sum() + 0.01 * state["v"] @ state["v"] + 1e-4 * u @ u)

    return steepest.Plant.continuous(reset, rates, reward, Box(-np.float32([25, 10]), np.float32([25, 10])), 100, 0.02)


def reactor():
    """An exothermic stirred tank in kelvin, held at its unstable middle state against a noisy feed."""

    def rates(x, u):
        burn = 7.2e10 * jnp.exp(-8750 / x[1]) * x[0]
        return jnp.array([1 - x[0] - burn, 350 - x[1] + 209 * burn + 2.09 * (u[0] - x[1])])

    return steepest.Plant.continuous(
        lambda key: np.array([0.5, 350]) + scattered(0.1, 5)(key),
        rates,
        lambda x, u: -(100 * (x[0] - 0.5) ** 2 + 0.01 * (x[1] - 350) ** 2 + 0.001 * (u[0] - 300) ** 2),
        Box(250, 330, (1,)),
        100,
        0.05,
        terminated=lambda x: x[1] > 400,
        disturb=lambda x, key: x + np.array([0.003, 0.3]) * jax.random.normal(key, (2,)),
    )


PLANTS = {make.__name__: make for make in (quadrotor, swing_up, chain, arm, reactor)}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_order", description=__doc__)
    parser.add_argument("plant", choices=PLANTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--method", default="auto")
    options = parser.parse_args()
    plant = PLANTS[options.plant]()
    run = steepest.train(plant, options.method, seed=options.seed)
    seconds = time.process_time()
    result = steepest.evaluate(run.policy, plant, episodes=100)
    print(
        f"{options.plant}, seed {options.seed}: cost {-result.mean:.4g}, {result.failure_rate:.0%} failed, "
        f"{seconds:.1f} CPU-s, {run.steps:,} steps, {run.stopped}, chose {run.chosen} of {run.description}"
    )


if __name__ == "__main__":
    main()
